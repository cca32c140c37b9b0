"""Counter-based random numbers: Philox4x32-7, then Box-Muller.

Salmon, Moraes, Dror and Shaw (2011) report that seven rounds pass all of BigCrush.

A number is addressed by (key, stream, step, index), so any thread can draw any range in any order. The
functions fill complete groups: `first` is a multiple of `GROUP_SIZE`, and `count` is rounded up to one.
"""

import math
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_inline, compile_routine
from hwnoise.kernels.vector import Vector, compile_elementwise, emit_vector_loops

_ROUND_COUNT = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_LOW_WORD = 0xFFFFFFFF
_WORDS_PER_UPPER_COUNTER = 4 << 32


def _apply_rounds(counter: list[Vector], key: list[Vector]) -> list[Vector]:
    """Keep each 32-bit word in a 64-bit lane and ignore the upper half, which avoids all shuffles."""
    a, b, c, d = counter
    for _ in range(_ROUND_COUNT):
        first, second = (a & _LOW_WORD) * _MULTIPLIERS[0], (c & _LOW_WORD) * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ (b ^ key[0]), second, (first >> 32) ^ (d ^ key[1]), first
        key = [word + increment for word, increment in zip(key, _KEY_INCREMENTS, strict=True)]
    return [a, b, c, d]


def _compute_squared_radius(words: Vector) -> Vector:
    """Return -2 ln u for u in (0, 1]. With 31 bits in u, the tails extend to 6.66 sigma."""
    bits = ((words >> 1).to_float() + 0.5).to_bits() + (0x3F800000 - 0x3F3504F3)
    exponent = ((bits >> 23) - (127 + 31)).to_float()
    fraction = ((bits & 0x7FFFFF) + 0x3F3504F3).bitcast_float() - 1  # the mantissa is within sqrt(2) of 1
    series = fraction.evaluate_fit(lambda x: -2 * np.log1p(x) / x, 0.5**0.5 - 1, 2**0.5 - 1, 5)
    return fraction * series + exponent * (-2 * math.log(2))


def convert_to_polar(words: Vector) -> Vector:
    """Replace the first half of each group of `fill_words` with squared radii; the rest are angles."""
    radius_words, angle_words = words.to_bits().split_groups()
    return _compute_squared_radius(radius_words).join(angle_words.bitcast_float())


def convert_to_normal(polar: Vector, variance: Vector | None = None) -> Vector:
    """Return normal deviates, accurate to about 1e-5, from groups of `fill_polar`. For use in a pass."""
    square, angles = polar.split_groups()
    angle_words = angles.to_bits()
    # The variance goes under the same square root, because that is the slowest instruction.
    radii = square.sqrt().join(square.sqrt()) if variance is None else (square.join(square) * variance).sqrt()
    # The angle, in units of pi, covers a half circle; the lowest bit selects which half.
    angle, sign = angle_words.to_float() * 2.0**-32, angle_words << 31
    cosine = (angle * angle).evaluate_fit(lambda s: np.cos(np.pi * s**0.5), 0, 0.25, 3)
    return (radii.to_bits() ^ sign.join(sign)).bitcast_float() * cosine.join(angle.sinpi(degree=3))


# Two passes are faster than one, whose dependency chain is longer than the processor's scheduler can overlap.
_convert_to_polar = compile_elementwise(convert_to_polar)
_convert_to_normal = compile_elementwise(convert_to_normal)


@simd.compile_emitter
def _draw_words(
    builder: Any, out: Any, start: Any, count: Any, key: Any, stream: Any, step: Any, first: Any
) -> None:
    """Fill a range whose counters all have the same upper word, which keeps that word out of the loop."""
    counter = builder.lshr(first, simd.INDEX(2))
    for offset, size in emit_vector_loops(builder, count):
        scalars = builder.lshr(offset, simd.INDEX(2)), counter, step, stream, key
        index, counters, steps, streams, keys = (
            Vector(builder, simd.broadcast(builder, x, size // 4)) for x in scalars
        )
        index += counters + Vector(builder, index.value.type(list(range(size // 4))))
        lanes = _apply_rounds([index, steps, streams, counters >> 32], [keys, keys >> 32])
        # If shifts joined the words, LLVM would form 64-bit products, which NEON computes as scalars.
        a, b, c, d = (word.to_bits() for word in lanes)
        low_words = np.arange(0, a.size, 2)[:, None] + [0, a.size]
        words = a.shuffle_elements(low_words, b).join(c.shuffle_elements(low_words, d))
        simd.store(builder, words.value, out, builder.add(start, offset))


@compile_routine
def fill_words(out: Array, count: int, key: np.uint64, stream: int, step: int, first: int) -> None:
    """Fill an array of 32-bit elements with random bits. `stream` and `step` count modulo 2^32."""
    start = 0
    while start < count:
        size = min(count - start, _WORDS_PER_UPPER_COUNTER - (first + start) % _WORDS_PER_UPPER_COUNTER)
        _draw_words(out, start, size, key, stream, step, first + start)
        start += size


@compile_inline
def fill_polar(out: Array, count: int, key: np.uint64, stream: int, step: int, first: int) -> None:
    """Fill a float32 array with the squared radii and angles that `convert_to_normal` takes."""
    fill_words(out, count, key, stream, step, first)
    _convert_to_polar(count, out)


@compile_routine
def fill_normal(out: Array, count: int, key: np.uint64, stream: int, step: int, first: int) -> None:
    """Fill a float32 array with the standard normal deviates `first` to `first + count`."""
    fill_polar(out, count, key, stream, step, first)
    _convert_to_normal(count, out)

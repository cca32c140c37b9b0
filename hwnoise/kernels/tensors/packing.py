"""Conversion of a layer's weights to the layout and number format that `read_crossbar` reads."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.jit import compile_inline, compile_kernel
from hwnoise.kernels.layers.rows import TILE

_INT16_MAX = 2**15 - 1
_MIN_WEIGHT_STEPS = 2**13


@compile_inline
def _load_levels(values: Array, offset: float, gain: float, out: Array) -> None:
    for index in range(len(values)):
        out[index] = (values[index] + offset) * gain
    for index in range(len(values), len(out)):
        out[index] = 0


@compile_kernel
def _measure_levels(matrix: Array, offsets: Array, gains: Array, width: int) -> tuple[float, float]:
    """Return the maximum magnitude of a level, and the maximum sum of magnitudes of one output of a tile."""
    levels, max_bits, max_sum = np.empty(width, np.float32), np.zeros(1, np.int32), np.float32(0)
    bits = levels.view(np.int32)
    for output in range(len(matrix)):
        for tile in range(gains.shape[1]):
            values = matrix[output, tile * width : (tile + 1) * width]
            _load_levels(values, offsets[output, tile], gains[output, tile], levels)
            total, peak = np.float32(0), max_bits[0]
            for index in range(width):
                total += abs(levels[index])
                peak = max(peak, np.int32(bits[index] & 0x7FFFFFFF))  # unlike a float maximum, it vectorises
            max_sum, max_bits[0] = max(max_sum, total), peak
    return float(max_bits.view(np.float32)[0]), float(max_sum)


@compile_kernel
def _pack_levels(
    matrix: Array, offsets: Array, gains: Array, width: int, is_paired: bool, out: Array
) -> None:
    depth = out.shape[2]
    levels, steps = np.empty(2 * depth if is_paired else depth, np.float32), np.empty(2 * depth, np.int16)
    words = steps.view(np.int32) if is_paired else levels.view(np.int32)
    for output in range(len(matrix)):
        for tile in range(len(out)):
            values = matrix[output, tile * width : (tile + 1) * width]
            _load_levels(values, offsets[output, tile], gains[output, tile], levels)
            for index in range(2 * depth if is_paired else 0):
                steps[index] = np.int32(np.rint(levels[index]))
            group, row = out[tile, output // out.shape[3]], output % out.shape[3]
            for index in range(depth):
                group[index, row] = words[index]


def pack_levels(matrix: Array, offsets: Array, gains: Array, width: int, unit: float = 0.0) -> Array:
    """Return the levels (matrix + offsets) * gains as packed weights, one set per tile of `width` inputs.

    `matrix` is [output, input], and `offsets` and `gains` are [output, tile]. With `unit`, each word holds a
    pair of 16-bit multiples of it, and otherwise a float.
    """
    depth = round_up(width, 2) // (2 if unit else 1)
    out = np.zeros((gains.shape[1], -(-len(matrix) // TILE), depth, TILE), np.int32)
    _pack_levels(*_require_floats(matrix, offsets, gains / (unit or 1)), width, unit > 0, out)
    return out.view(np.float32)


def _require_floats(matrix: Array, offsets: Array, gains: Array) -> tuple[Array, Array, Array]:
    """Return the one array type for which the kernels are compiled."""
    return (
        np.require(matrix, np.float32, ["C", "W"]),
        np.require(offsets, np.float32, ["C", "W"]),
        np.require(gains, np.float32, ["C", "W"]),
    )


def choose_level_unit(slices: list[tuple[Array, Array, Array]], width: int, dac_steps: float) -> float:
    """Return the step of 16-bit levels if their only loss is rounding error, and otherwise 0.

    Each of `slices` holds the first three arguments of `pack_levels`.
    """
    if simd.LANES < 8 or not 0 < dac_steps <= _INT16_MAX:
        return 0.0
    max_level, max_sum = np.max([_measure_levels(*_require_floats(*item), width) for item in slices], axis=0)
    # The 32-bit sum keeps one bit of headroom, because rounding may double a small weight.
    unit = float(max(max_level / _INT16_MAX, max_sum * dac_steps / 2**30))
    return unit if max_level > unit * _MIN_WEIGHT_STEPS else 0.0

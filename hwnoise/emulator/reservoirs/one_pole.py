"""A one-pole filter along time, vectorised by look-ahead.

The scalar recurrence is bound by the latency of its multiply-add. Unrolled eight times, it is
x[k] = d^8 x[k - 8] + (1 - d) sum_j d^j v[k - j] over j < 8, which is a recurrence between whole vectors.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_inline
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.vector import Vector

_LANES = 8
_MIN_WEIGHT = 1e-15
"""Smaller weights are set to zero, because subnormal products are slow."""
_MIN_VECTOR_RATE = 3e-3
"""A slower pole needs the precision of the scalar float64 recurrence."""


class OnePole(NamedTuple):
    rate: float
    """The relaxation coefficient per sample, 1 - d; 0 if the filter is disabled."""
    weights: Array
    """d^(j + 1) for each j < 8, followed by (1 - d) d^j."""


def make_one_pole(frequency: float | None, sample_time: float) -> OnePole:
    exponent = -2 * math.pi * (frequency or 0.0) * sample_time
    rate, powers = -math.expm1(exponent), math.exp(exponent) ** np.arange(_LANES + 1)
    weights = np.concatenate([powers[1:], rate * powers[:-1]])
    return OnePole(rate, np.where(weights < _MIN_WEIGHT, 0, weights).astype(np.float32))


@simd.compile_emitter
def _filter_vectors(builder: Any, out: Any, values: Any, count: Any, weights: Any, level: Any) -> None:
    def load_vector(pointer: Any, offset: Any) -> Vector:
        return Vector(builder, simd.load(builder, pointer, offset, ir.VectorType(simd.FLOAT, _LANES)))

    powers, taps = (load_vector(weights, simd.INDEX(offset)) for offset in (0, _LANES))
    vector_decay = powers.shuffle_elements([_LANES - 1] * _LANES)
    lag_weights = [taps.shuffle_elements([lag] * _LANES) for lag in range(_LANES)]
    levels = Vector(builder, simd.broadcast(builder, level, _LANES))
    previous, decay = (cgutils.alloca_once_value(builder, vector.value) for vector in (levels, powers))
    with cgutils.for_range_slice(builder, simd.INDEX(0), count, simd.INDEX(_LANES)) as (offset, _):
        total = load_vector(values, offset) * lag_weights[0]
        for lag in range(1, _LANES):
            total = load_vector(values, builder.sub(offset, simd.INDEX(lag))) * lag_weights[lag] + total
        total = Vector(builder, builder.load(previous)) * Vector(builder, builder.load(decay)) + total
        simd.store(builder, total.value, out, offset)
        builder.store(total.value, previous)
        builder.store(vector_decay.value, decay)


@compile_inline
def apply_one_pole(out: Array, values: Array, count: int, pole: OnePole, level: Array) -> None:
    """Filter `count` values into `out`. The float64 `level[0]` is the filter's state.

    Eight zeros must precede `values` in memory, and both arrays must hold `count` rounded up to eight.
    """
    if pole.rate >= _MIN_VECTOR_RATE:
        _filter_vectors(out, values, count, pole.weights, level[0])
        level[0] = out[count - 1]
        return
    state, decay = level[0], 1 - pole.rate
    for i in range(count):
        state = decay * state + pole.rate * values[i]
        out[i] = state
    level[0] = state

"""Transfer curves and converters, each a pass over a tile."""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons import data
from hwnoise.emulator.neurons.data import Curve, Polyline
from hwnoise.kernels.jit import compile_routine
from hwnoise.kernels.vector import Vector, compile_elementwise
from hwnoise.physics.converters import Converter, quantise_value
from hwnoise.physics.memristor import compute_steady_state

_apply_linear = compile_elementwise(lambda x, slope, shift, gain: x * (slope * gain) + shift * gain)
_apply_tanh = compile_elementwise(lambda x, slope, shift, gain, low: (x * slope + shift).tanh() * gain + low)
_apply_relu = compile_elementwise(lambda x, slope, shift, gain: (x * slope + shift).clip(0, math.inf) * gain)
_set_steady_state = compile_elementwise(lambda _, x, slope, shift: compute_steady_state(x * slope + shift))
_quantise_values = compile_elementwise(quantise_value)


@compile_elementwise
def _apply_sine_squared(x: Vector, slope: Vector, shift: Vector, gain: Vector, floor: Vector) -> Vector:
    phase = x * slope + shift  # in units of pi
    amplitude = (phase - phase.round()).sinpi()
    return amplitude * amplitude * gain + floor


@compile_elementwise
def _apply_sinh(x: Vector, slope: Vector, shift: Vector, gain: Vector) -> Vector:
    v = x * slope + shift
    expm1 = abs(v).clip(0, 80).expm1()
    return (expm1 + expm1 / (expm1 + 1)) * v.select_below(0, -0.5, 0.5) * gain


@compile_routine
def apply_polyline(values: Array, count: int, line: Polyline) -> None:
    knots, bins_per_unit = line.knots, np.float32(line.bins_per_unit)
    low, high = knots[0], knots[-1]
    for i in range(count):
        x = values[i] if values[i] > low else low  # NaN also maps to `low`, so it never becomes an index
        x = min(x, high)
        segment = line.segment_by_bin[np.uint32((x - low) * bins_per_unit)]
        while x > knots[np.uint32(segment + 1)]:
            segment = np.uint32(segment + 1)
        values[i] = line.values[segment] + line.slopes[segment] * (x - knots[segment])


@compile_routine
def apply_curve(values: Array, count: int, curve: Curve) -> None:
    """Apply the static curve. A memristor's state is a separate factor."""
    slope, shift, gain = curve.slope, curve.shift, curve.gain
    if curve.kind == data.TANH:
        _apply_tanh(count, values, slope, shift, gain, curve.floor)
    elif curve.kind == data.RELU:
        _apply_relu(count, values, slope, shift, gain)
    elif curve.kind == data.MACH_ZEHNDER:
        _apply_sine_squared(count, values, slope, shift, gain, curve.floor)
    elif curve.kind == data.SINH or curve.kind == data.MEMRISTOR:
        _apply_sinh(count, values, slope, shift, gain)
    elif curve.kind == data.TABLE:
        apply_polyline(values, count, curve.table)
    elif slope * gain != 1 or shift != 0:
        _apply_linear(count, values, slope, shift, gain)


@compile_routine
def fill_steady_state(out: Array, drives: Array, count: int, curve: Curve) -> None:
    """Store a memristor's steady state under each of `drives` in `out`."""
    _set_steady_state(count, out, drives, curve.slope, curve.shift)


@compile_routine
def apply_converter(values: Array, count: int, converter: Converter) -> None:
    _quantise_values(count, values, converter.low, converter.high, converter.step)

"""Converts a `NeuronModel` into the parameters and the initial state of the kernels."""

import math
from collections.abc import Sequence

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.emulator.neurons import data
from hwnoise.emulator.neurons.data import Curve, Grid, Noise, OctaveBank, Physics, Polyline, Relaxation
from hwnoise.emulator.neurons.panels import MIN_GROUPED_ROWS, ROW_GROUP
from hwnoise.emulator.neurons.product import STRIDE_UNIT
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.vector import GROUP_SIZE
from hwnoise.physics.converters import make_converter
from hwnoise.physics.memristor import compute_steady_state

_VALUES_PER_TILE = 2048
_MIN_TILE_ROWS = 32
_BINS_PER_KNOT = 32
_ROW, _MATRIX, _CUBE = (np.zeros((0,) * ndim, np.float32) for ndim in (1, 2, 3))
_NO_CHANNELS = data.Channels(
    _CUBE, 0.0, 0.0, np.zeros((0, 0), np.uint32), _MATRIX, _ROW, _ROW, _MATRIX, _CUBE, _ROW, _MATRIX
)


def _make_floats(values: Sequence[float] | Array = ()) -> Array:
    return np.array(values, np.float32)


def make_grid(model: NeuronModel, key: Key, repeats: int, neuron_count: int) -> Grid:
    """Return a grid that depends only on the problem, so threads and CPU type do not affect the noise."""
    width = model.guard_slots + neuron_count
    stride = round_up(width, STRIDE_UNIT)
    cached_rows = max(_MIN_TILE_ROWS, _VALUES_PER_TILE // stride // ROW_GROUP * ROW_GROUP)
    tile_count = round_up(-(-repeats // cached_rows), 2)  # an even count balances better across threads
    tile_rows = repeats if repeats < MIN_GROUPED_ROWS else round_up(-(-repeats // tile_count), ROW_GROUP)
    timing = model.layout == "multiplexed", model.count_slots_per_step(repeats, neuron_count)
    return Grid(np.uint64(key), repeats, model.guard_slots, width, stride, tile_rows, *timing)


def compute_padded_size(grid: Grid, row_count: int) -> int:
    """Return the buffer size for `row_count` rows, plus the overrun of register tiles and deviate groups."""
    padded_rows = row_count if grid.repeats < MIN_GROUPED_ROWS else round_up(row_count, ROW_GROUP)
    return padded_rows * grid.stride + 4 * GROUP_SIZE


def _make_polyline(x: Sequence[float] | Array, y: Sequence[float] | Array) -> Polyline:
    if not len(x):
        return Polyline(_make_floats(), _make_floats(), _make_floats(), np.zeros(0, np.uint32), 0.0)
    # The last knot is duplicated, so that a single knot also has a segment.
    knots, values = _make_floats([*x, x[-1]]), _make_floats([*y, y[-1]])
    widths, bin_count = np.diff(knots), _BINS_PER_KNOT * len(knots)
    slopes = np.divide(np.diff(values), widths, out=np.zeros_like(widths), where=widths > 0)
    span = float(knots[-1] - knots[0])
    starts = knots[0] + (np.arange(bin_count + 2) - 0.5) * (span / bin_count)  # half a bin of rounding margin
    segments = (np.searchsorted(knots, starts, "right") - 1).clip(0, len(slopes) - 1).astype(np.uint32)
    return Polyline(knots, values, slopes, segments, bin_count / span if span > 1e-30 else 0.0)


def make_curve(model: NeuronModel) -> Curve:
    kinds = {"tanh": data.TANH, "relu": data.RELU, "sinh": data.SINH, "table": data.TABLE}
    kind, slope, gain, floor = kinds.get(model.transfer, data.LINEAR), model.alpha, model.gain, 0.0
    match model.transfer:
        case "sigmoid":
            kind, slope, gain, floor = data.TANH, slope / 2, gain / 2, gain / 2
        case "memristor":
            kind, gain = data.MEMRISTOR, gain / math.sinh(slope)
        case "mach_zehnder":
            leak = 10 ** (-model.extinction / 10) if model.extinction else 0.0
            kind, slope, gain, floor = data.MACH_ZEHNDER, 0.5 / model.v_pi, gain * (1 - leak), gain * leak
    knots = np.subtract(model.table_drive, model.bias), np.multiply(model.table_response, model.gain)
    return Curve(kind, slope, slope * model.bias, gain, floor, model.memory_share, _make_polyline(*knots))


def _make_relaxation(model: NeuronModel, grid: Grid, time_constant: float | None, level: float) -> Relaxation:
    if time_constant is None:
        return Relaxation(0.0, 0.0, level, _make_floats())
    exponent = -model.tick / time_constant
    gap_slots = grid.slots_per_step - grid.repeats * grid.width if grid.multiplexed else 0
    size = GROUP_SIZE if grid.multiplexed else compute_padded_size(grid, grid.repeats)
    state = np.full(size, level, np.float32)
    return Relaxation(-math.expm1(exponent), math.exp(exponent * gap_slots), level, state)


def _make_bank(grid: Grid, variances: Array, label: str) -> OctaveBank:
    if not variances.any():
        return OctaveBank(_make_floats(), np.zeros(0, np.int64), np.zeros((0, 0), np.float32))
    size = 0 if grid.multiplexed else compute_padded_size(grid, grid.repeats)
    phase_count = 1 if grid.multiplexed else grid.repeats
    phases = generator(derive_key(int(grid.key), label)).integers(2 ** len(variances), size=phase_count)
    samples = np.zeros((len(variances) + 1, size), np.float32)
    return OctaveBank(_make_floats(np.sqrt(variances)), phases, samples)


def _make_noise(model: NeuronModel, grid: Grid) -> Noise:
    def make_process(variance: float, time_constant: float) -> Relaxation:
        return _make_relaxation(model, grid, time_constant if variance else None, variance**0.5)

    fractions, flicker_variances = model.compute_octave_fractions(), model.compute_flicker_variances()
    return Noise(
        terms=data.TermValues(*(getattr(model, name) for name in data.FLOAT_TERMS)),
        white_fraction=float(fractions[0]),
        white_flicker=float(flicker_variances[0]),
        table=_make_polyline(model.noise_table_output, model.noise_table_variance),
        correlated=_make_bank(grid, fractions[1:], "correlated"),
        flicker=_make_bank(grid, flicker_variances[1:], "flicker"),
        telegraph=make_process(model.d_telegraph, model.telegraph_time),
        drift=make_process(model.d_drift, model.drift_time),
        bias_drift=make_process(model.d_bias_drift, model.bias_drift_time),
    )


def make_physics(
    model: NeuronModel, grid: Grid, spread: Sequence[Array], rest_drive: float, rest_output: float
) -> Physics:
    """Return the kernel's parameters. `spread` holds each column's gain and offset, or two empty arrays."""
    curve, taps = make_curve(model), _make_floats(model.impulse_response)
    memory_time = model.memory_time if curve.kind == data.MEMRISTOR else None
    rest_state = compute_steady_state(curve.slope * rest_drive + curve.shift)
    return Physics(
        dac=make_converter(model.dac_bits, model.drive_range),
        curve=curve,
        memory=_make_relaxation(model, grid, memory_time, rest_state),
        gains=_make_floats(spread[0]),
        offsets=_make_floats(spread[1]),
        noise=_make_noise(model, grid),
        low_pass=_make_relaxation(model, grid, model.response_time, rest_output),
        taps=taps,
        history=np.full(len(taps) + grid.width if len(taps) else 0, rest_output, np.float32),
        rest_output=rest_output,
        dark=model.dark,
        adc=make_converter(model.adc_bits, model.adc_range),
        channels=_NO_CHANNELS,
    )


def has_dependent_repeats(physics: Physics, grid: Grid) -> bool:
    """Return whether state carries over from one repeat to the next, so that repeats must run in order."""
    noise = physics.noise
    relaxations = physics.memory, physics.low_pass, noise.telegraph, noise.drift, noise.bias_drift
    return grid.multiplexed and (len(physics.taps) > 0 or any(item.rate for item in relaxations))

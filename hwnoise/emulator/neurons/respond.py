"""One tile of neurons from drive to reading, for `step`, the fused reservoir and the virtual benches."""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons import channel_passes, memory
from hwnoise.emulator.neurons.data import MEMRISTOR, Channels, Grid, Noise, Physics, Scratch, Tile
from hwnoise.emulator.neurons.memory import add_scaled, copy_scaled
from hwnoise.emulator.neurons.transfer import apply_converter, apply_curve, apply_polyline, fill_steady_state
from hwnoise.kernels.jit import compile_inline
from hwnoise.kernels.random import convert_to_normal, fill_normal, fill_polar
from hwnoise.kernels.vector import GROUP_SIZE, Vector, compile_elementwise
from hwnoise.physics.memristor import compute_state_factor
from hwnoise.physics.operations import Operand
from hwnoise.physics.white_noise import compute_noise_variance

# Random streams. Renumbering one changes seeded results. A bank uses one per octave, from its number up.
# They are NumPy integers, because Numba would compile a separate copy of a routine for each Python literal.
_WHITE, _COMMON, _DRIVE, _TELEGRAPH, _DRIFT, _FLOOR, _BIAS_DRIFT = np.array(range(7))
_FLICKER_BANK, _CORRELATED_BANK = np.array([64, 128])

_fill_constant = compile_elementwise(lambda _, value: value)
_scale_deviates = compile_elementwise(lambda deviate, variance: deviate * variance.sqrt())
_apply_state_factor = compile_elementwise(lambda x, w, fraction: x * compute_state_factor(w, fraction))


@compile_elementwise
def add_law_noise(x: Vector, polar: Vector, *law: Vector) -> Vector:
    """Draw one deviate for all independent Gaussian terms of an output; `law` is (d_a, d_s, d_m)."""
    return convert_to_normal(polar, compute_noise_variance(x, *law)) + x


@compile_elementwise
def _add_law_variance(variance: Vector, x: Vector, *law: Vector) -> Operand:
    # Interpolation towards a variance of zero can round to a negative value.
    return variance.clip(0, math.inf) + compute_noise_variance(x, *law)


@compile_elementwise
def _add_deviates(x: Vector, deviate: Vector, variance: Vector, fraction: Vector, extra: Vector) -> Vector:
    return (variance * fraction + extra).sqrt() * deviate + x


@compile_inline
def _add_constant_noise(scratch: Scratch, tile: Tile, grid: Grid, stream: int, variance: float) -> None:
    """Add white noise whose `variance` does not depend on the value."""
    if variance > 0:
        fill_normal(scratch.draws, tile.size, grid.key, stream, tile.step, tile.offset)
        add_scaled(tile.size, scratch.values, scratch.draws, math.sqrt(variance))


@compile_inline
def _add_common_noise(total: Array, x: Array, draws: Array, tile: Tile, grid: Grid, noise: Noise) -> None:
    sigma_a, sigma_m = math.sqrt(noise.terms.d_a_common), math.sqrt(noise.terms.d_m_common)
    skip = 2 * tile.first_row % GROUP_SIZE
    fill_normal(draws, skip + 2 * tile.row_count, grid.key, _COMMON, tile.step, 2 * tile.first_row - skip)
    for row in range(tile.row_count):
        additive = np.float32(sigma_a * draws[skip + 2 * row])
        factor = np.float32(sigma_m * draws[skip + 2 * row + 1])
        outputs, totals = x[row * grid.stride :], total[row * grid.stride :]
        for i in range(grid.stride):
            totals[i] += additive + factor * outputs[i]


@compile_inline
def _add_output_noise(scratch: Scratch, tile: Tile, grid: Grid, noise: Noise, channels: Channels) -> None:
    """Every term depends on the noise-free x, so all but the white one accumulate in `slow_noise` first."""
    x, draws, slow_noise, variance = scratch
    size, terms = tile.size, noise.terms
    has_common = terms.d_a_common > 0 or terms.d_m_common > 0
    has_correlated = len(noise.correlated.sigmas) > 0
    has_slow = has_common or has_correlated or len(noise.flicker.sigmas) > 0
    has_slow = has_slow or noise.telegraph.rate > 0 or noise.drift.rate > 0
    has_slow = has_slow or channels.loadings.size > 0
    stores_variance = has_correlated or len(noise.table.knots) > 0 or len(channels.law) > 0

    if has_slow:
        _fill_constant(size, slow_noise, 0.0)
    if len(noise.table.knots):
        copy_scaled(size, variance, x, 1.0)
        apply_polyline(variance, size, noise.table)
    elif stores_variance:
        _fill_constant(size, variance, 0.0)
    if stores_variance:
        _add_law_variance(size, variance, x, terms.d_a, terms.d_s, terms.d_m)
    if len(channels.law):
        channel_passes.add_channel_variance(variance, x, tile, grid, channels.law)
    if has_correlated:
        memory.add_bank(slow_noise, draws, tile, grid, noise.correlated, _CORRELATED_BANK)
        _scale_deviates(size, slow_noise, variance)
    if has_common:
        _add_common_noise(slow_noise, x, draws, tile, grid, noise)
    if channels.loadings.size:
        channel_passes.add_common_modes(slow_noise, x, draws, tile, grid, channels.loadings, _COMMON)
    if len(noise.flicker.sigmas):
        memory.add_bank(slow_noise, draws, tile, grid, noise.flicker, _FLICKER_BANK)
    if noise.telegraph.rate > 0:
        memory.add_telegraph(slow_noise, draws, tile, grid, noise.telegraph, _TELEGRAPH)
    if noise.drift.rate > 0:
        memory.add_drift(slow_noise, draws, tile, grid, noise.drift, _DRIFT)

    d_a = terms.d_a + noise.white_flicker
    if stores_variance:
        fill_normal(draws, size, grid.key, _WHITE, tile.step, tile.offset)
        _add_deviates(size, x, draws, variance, noise.white_fraction, noise.white_flicker)
    elif terms.d_s > 0 or terms.d_m > 0:
        fill_polar(draws, size, grid.key, _WHITE, tile.step, tile.offset)
        add_law_noise(size, x, draws, d_a, terms.d_s, terms.d_m)
    else:
        _add_constant_noise(scratch, tile, grid, _WHITE, d_a)
    if has_slow:
        add_scaled(size, x, slow_noise, 1.0)


@compile_inline
def compute_readings(scratch: Scratch, tile: Tile, grid: Grid, physics: Physics) -> None:
    """Replace the drives in `scratch.values` with readings."""
    values, draws = scratch.values, scratch.draws
    if physics.dac.step > 0:
        apply_converter(values, tile.size, physics.dac)
    _add_constant_noise(scratch, tile, grid, _DRIVE, physics.noise.terms.d_drive)
    if physics.noise.bias_drift.rate > 0:
        memory.add_drift(values, draws, tile, grid, physics.noise.bias_drift, _BIAS_DRIFT)

    if physics.curve.kind == MEMRISTOR:
        fill_steady_state(draws, values, tile.size, physics.curve)
        memory.apply_low_pass(draws, tile, grid, physics.memory)
    if len(physics.channels.segments):
        channel_passes.apply_channel_curves(values, draws, tile, grid, physics.channels)
    else:
        apply_curve(values, tile.size, physics.curve)
    if physics.curve.kind == MEMRISTOR:
        _apply_state_factor(tile.size, values, draws, physics.curve.memory_fraction)
    if len(physics.gains):
        for row in range(tile.row_count):
            outputs = values[row * grid.stride :]
            for i in range(grid.stride):
                outputs[i] = outputs[i] * physics.gains[i] + physics.offsets[i]

    _add_output_noise(scratch, tile, grid, physics.noise, physics.channels)

    if physics.low_pass.rate > 0:
        memory.apply_low_pass(values, tile, grid, physics.low_pass)
    if len(physics.taps):
        memory.mix_slots(values, tile, grid, physics.taps, physics.history, physics.rest_output)
    if physics.dark != 0:
        add_scaled(tile.size, values, physics.dark, 1.0)
    _add_constant_noise(scratch, tile, grid, _FLOOR, physics.noise.terms.d_floor)
    if len(physics.channels.segments):
        channel_passes.apply_detectors(values, tile, grid, physics.channels)
    if physics.adc.step > 0:
        apply_converter(values, tile.size, physics.adc)

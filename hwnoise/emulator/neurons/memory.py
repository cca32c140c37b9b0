"""State that carries over from one tick to the next: relaxation, mixing between slots, and slow noise.

A parallel neuron depends on its previous step. A multiplexed element depends on the previous slot, whichever
neuron or repeat that belonged to, and relaxes during the idle gap between steps.
"""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons.data import Grid, OctaveBank, Relaxation, Tile
from hwnoise.kernels.jit import compile_inline, compile_routine
from hwnoise.kernels.random import fill_normal, fill_words
from hwnoise.kernels.vector import GROUP_SIZE, Vector, compile_elementwise
from hwnoise.physics.slow_noise import advance_drift

_GAP_STREAM_OFFSET = 256
"""Added to a random stream for the draw that spans the idle gap between two multiplexed steps."""

add_scaled = compile_elementwise(lambda total, term, scale: term * scale + total)
copy_scaled = compile_elementwise(lambda _, source, scale: source * scale)
_relax_state = compile_elementwise(lambda state, value, rate, scale: state + (value * scale - state * rate))
_advance_drift = compile_inline(advance_drift)


@compile_elementwise
def _flip_signs(state: Vector, words: Vector, probability: Vector) -> Vector:
    return (words.to_bits() >> 1).to_float().select_below(probability * 2.0**31, state * -1, state)


@compile_routine
def _relax_tile(values: Array, tile: Tile, grid: Grid, state: Array, rate: float, scale: float) -> None:
    """Apply state += scale * value - rate * state at every tick, and replace each value with that state."""
    if not grid.multiplexed:
        tile_state = state[tile.offset :]
        _relax_state(tile.size, tile_state, values, rate, scale)
        copy_scaled(tile.size, values, tile_state, 1.0)
        return
    level, decay = np.float64(state[0]), 1.0 - rate
    for row in range(tile.row_count):
        slots = values[row * grid.stride :]
        for slot in range(grid.width):
            level = decay * level + scale * slots[slot]
            slots[slot] = level
    state[0] = level


@compile_routine
def apply_low_pass(values: Array, tile: Tile, grid: Grid, pole: Relaxation) -> None:
    if grid.multiplexed and tile.first_row == 0:
        pole.state[0] = pole.level + (pole.state[0] - pole.level) * pole.gap_decay
    _relax_tile(values, tile, grid, pole.state, pole.rate, pole.rate)


@compile_routine
def mix_slots(values: Array, tile: Tile, grid: Grid, taps: Array, history: Array, rest_output: float) -> None:
    """Convolve a multiplexed element's slots with its impulse response."""
    max_lag = len(taps) - 1
    if tile.first_row == 0:
        gap_slots = grid.slots_per_step - grid.repeats * grid.width
        for i in range(max_lag):
            history[i] = history[i + gap_slots] if i + gap_slots < max_lag else rest_output
    for row in range(tile.row_count):
        slots, current_row = values[row * grid.stride :], history[max_lag:]
        for slot in range(grid.width):
            current_row[slot] = slots[slot]
            slots[slot] = 0
        for lag in range(len(taps)):
            delayed, tap = history[max_lag - lag :], taps[lag]
            for slot in range(grid.width):
                slots[slot] += tap * delayed[slot]
        for i in range(max_lag):
            history[i] = history[i + grid.width]


@compile_routine
def add_drift(total: Array, draws: Array, tile: Tile, grid: Grid, drift: Relaxation, stream: int) -> None:
    """Add an Ornstein-Uhlenbeck process, sampled exactly and stationary from the first tick."""
    if grid.multiplexed and tile.first_row == 0:
        fill_normal(draws, 1, grid.key, stream + _GAP_STREAM_OFFSET, tile.step, 0)
        decay = drift.gap_decay if tile.step else 0.0
        drift.state[0] = _advance_drift(drift.state[0], decay, drift.level, draws[0])
    rate = drift.rate if tile.step or grid.multiplexed else 1.0
    fill_normal(draws, tile.size, grid.key, stream, tile.step, tile.offset)
    _relax_tile(draws, tile, grid, drift.state, rate, drift.level * math.sqrt(rate * (2 - rate)))
    add_scaled(tile.size, total, draws, 1.0)


@compile_routine
def add_telegraph(total: Array, draws: Array, tile: Tile, grid: Grid, noise: Relaxation, stream: int) -> None:
    """Add a level that flips between plus and minus one standard deviation."""
    if grid.multiplexed and tile.first_row == 0:
        fill_words(draws, 1, grid.key, stream + _GAP_STREAM_OFFSET, tile.step, 0)
        _flip_signs(1, noise.state, draws, (1 - noise.gap_decay) / 2 if tile.step else 0.5)
    fill_words(draws, tile.size, grid.key, stream, tile.step, tile.offset)
    if not grid.multiplexed:
        tile_state = noise.state[tile.offset :]
        _flip_signs(tile.size, tile_state, draws, noise.rate / 2 if tile.step else 0.5)
        add_scaled(tile.size, total, tile_state, 1.0)
        return
    words, level = draws.view(np.uint32), noise.state[0]
    for row in range(tile.row_count):
        for index in range(row * grid.stride, row * grid.stride + grid.width):
            if words[index] < noise.rate * 2.0**31:
                level = -level
            total[index] += level
    noise.state[0] = level


@compile_routine
def add_bank(total: Array, draws: Array, tile: Tile, grid: Grid, bank: OctaveBank, stream: int) -> None:
    """Add Voss-McCartney noise: one octave is redrawn per tick, so the cost is one deviate for any count."""
    if grid.multiplexed:
        _add_slot_bank(total, draws, tile, grid, bank, stream)
        return
    octave_count = len(bank.sigmas)
    running_sum = bank.samples[octave_count, tile.offset :]
    if tile.step == 0:
        for octave in range(octave_count):
            samples = bank.samples[octave, tile.offset :]
            fill_normal(draws, tile.size, grid.key, stream + octave + 1, 0, tile.offset)
            copy_scaled(tile.size, samples, draws, bank.sigmas[octave])
            add_scaled(tile.size, running_sum, samples, 1.0)
    else:
        fill_normal(draws, tile.size, grid.key, stream, tile.step, tile.offset)
        for row in range(tile.row_count):
            # Each repeat has a separate phase, or all would redraw their slowest octave at the same step.
            tick, octave = bank.phases[tile.first_row + row] + tile.step, 0
            while octave < octave_count and not tick >> octave & 1:
                octave += 1
            if octave < octave_count:
                start, sigma = row * grid.stride, bank.sigmas[octave]
                row_draws, row_sum = draws[start:], running_sum[start:]
                samples = bank.samples[octave, tile.offset + start :]
                for i in range(grid.stride):
                    row_sum[i] += sigma * row_draws[i] - samples[i]
                    samples[i] = sigma * row_draws[i]
    add_scaled(tile.size, total, running_sum, 1.0)


@compile_routine
def _add_slot_bank(total: Array, draws: Array, tile: Tile, grid: Grid, bank: OctaveBank, stream: int) -> None:
    """Address each held deviate by its time alone, so that the idle gap between steps needs no draws."""
    first_tick = bank.phases[0] + tile.step * grid.slots_per_step + tile.first_row * grid.width
    for octave in range(len(bank.sigmas)):
        sigma = bank.sigmas[octave]
        if sigma == 0:
            continue
        shift, start_tick = octave + 1, first_tick + (1 << octave)
        first_draw = (start_tick >> shift) // GROUP_SIZE * GROUP_SIZE
        draw_count = ((start_tick + tile.row_count * grid.width) >> shift) - first_draw + 1
        fill_normal(draws, draw_count, grid.key, stream + octave, 0, first_draw)
        for row in range(tile.row_count):
            slots, tick = total[row * grid.stride :], start_tick + row * grid.width - (first_draw << shift)
            for slot in range(grid.width):
                slots[slot] += sigma * draws[np.uint64((tick + slot) >> shift)]

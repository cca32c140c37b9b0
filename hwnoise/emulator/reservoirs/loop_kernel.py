"""The kernel of a delay loop. Each repeat is one multiplexed element whose tick is a sample.

Samples less than one delay apart do not depend on each other through the feedback, so such a chunk passes
through the neuron's vector code as one row.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons import respond
from hwnoise.emulator.neurons.data import Grid, Physics, Scratch, Tile
from hwnoise.emulator.neurons.fused import DIVERGENCE_CHECK_INTERVAL, clip_drives, has_diverged
from hwnoise.emulator.neurons.memory import add_scaled, copy_scaled, mix_slots
from hwnoise.emulator.neurons.transfer import apply_converter
from hwnoise.emulator.reservoirs.one_pole import OnePole, apply_one_pole
from hwnoise.kernels.jit import compile_inline, compile_kernel, compile_routine
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE, compile_elementwise
from hwnoise.physics.converters import Converter

# NumPy integers, because Numba would compile a separate copy of a routine for each Python literal.
_METER_STREAM, _FIRST_DRAW = np.array([1024, 0])
_PHASE_SHIFT = np.uint64(24)
"""The bits of a repeat's key above this many are the phase of its octave banks."""

_sum_drive = compile_elementwise(lambda _, delayed, gain, masked_input: delayed * gain + masked_input)


class Loop(NamedTuple):
    mask: Array
    """[input, sample of a step], including the input gain."""
    spread: Array
    """[(gain, offset), sample of a step], of the neuron's output; without samples if there is no spread."""
    step_samples: int
    delay_samples: int
    samples_per_node: int
    first_node_sample: int
    """The index, within a step, of the sample that is the first node's state."""
    feedback_gain: float
    min_drive: float
    max_drive: float
    dac: Converter
    low_pass: OnePole
    taps: Array
    high_pass: OnePole
    dark: float
    meter_sigma: float
    adc: Converter


class LoopState(NamedTuple):
    """What a sequence retains between calls. The first axis of each array is the repeat."""

    keys: Array
    delayed: Array
    """The last `delay_samples` values of x."""
    levels: Array
    """The float64 states of the low-pass and the high-pass filter."""
    tap_history: Array
    element: Array
    """The states of the neuron's memory and slow noise."""


class Workspace(NamedTuple):
    """One thread's buffers."""

    scratch: Scratch
    """Zeros precede its `values`, as `apply_one_pole` requires."""
    masked_input: Array
    readings: Array
    line: Array
    """The delay line: x in chronological order."""
    element: Array
    """The buffer of which the states in this thread's `Physics` are views."""


@compile_routine
def _copy_values(target: Array, source: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@compile_inline
def _mask_inputs(masked_input: Array, inputs: Array, loop: Loop) -> None:
    copy_scaled(loop.step_samples, masked_input, loop.mask[0], inputs[0])
    for channel in range(1, len(inputs)):
        add_scaled(loop.step_samples, masked_input, loop.mask[channel], inputs[channel])
    if loop.dac.step > 0:
        apply_converter(masked_input, loop.step_samples, loop.dac)


@compile_inline
def _apply_filters(
    out: Array, scratch: Scratch, tile: Tile, loop: Loop, levels: Array, history: Array
) -> None:
    """Filter the neuron's outputs in `scratch.values` into `out`."""
    values, count = scratch.values, tile.size
    if loop.low_pass.rate > 0:
        apply_one_pole(out, values, count, loop.low_pass, levels)
    else:
        copy_scaled(count, out, values, 1.0)
    if len(loop.taps):
        gapless_grid = Grid(np.uint64(0), 1, 0, count, count, 1, True, count)
        mix_slots(out, tile, gapless_grid, loop.taps, history, 0.0)
    if loop.high_pass.rate > 0:
        copy_scaled(count, values, out, 1.0)
        apply_one_pole(scratch.draws, values, count, loop.high_pass, levels[1:])
        add_scaled(count, out, scratch.draws, -1.0)


@compile_inline
def _apply_meter(readings: Array, count: int, draws: Array, key: np.uint64, step: int, loop: Loop) -> int:
    """Turn states into readings, and return the number that the ADC clipped."""
    if loop.dark != 0:
        add_scaled(count, readings, loop.dark, 1.0)
    if loop.meter_sigma > 0:
        fill_normal(draws, count, key, _METER_STREAM, step, _FIRST_DRAW)
        add_scaled(count, readings, draws, loop.meter_sigma)
    clipped_count = 0
    if loop.adc.step > 0:
        apply_converter(readings, count, loop.adc)
        for i in range(count):
            clipped_count += readings[i] <= np.float32(loop.adc.low) or readings[i] >= np.float32(
                loop.adc.high
            )
    return clipped_count


@functools.partial(compile_kernel, allocates=False, dependencies=[respond])
def advance_loops(
    loop: Loop,
    physics: Physics,
    state: LoopState,
    workspace: Workspace,
    inputs: Array,
    outputs: tuple[Array, Array],
    repeat_range: tuple[int, int],
    first_step: int,
) -> tuple[int, int]:
    """Fill `outputs`, the states [repeat, step, node] and the flagged counts, for `range(*repeat_range)`.

    Return the number of saturated slots, and the step at which a loop diverged or -1.
    """
    scratch, masked_input, readings, line, element = workspace
    states, flagged_counts = outputs
    values, delay, node_count = scratch.values, loop.delay_samples, states.shape[2]
    chunk_size, saturated_count = min(delay, loop.step_samples), 0
    for repeat in range(repeat_range[0], repeat_range[1]):
        key, position = state.keys[repeat], delay
        _copy_values(line, state.delayed[repeat], delay)
        _copy_values(element, state.element[repeat], len(element))
        for index in range(len(inputs)):
            step, offset = first_step + index, 0
            if position + loop.step_samples + GROUP_SIZE > len(line):
                _copy_values(line, line[position - delay :], delay)
                position = delay
            _mask_inputs(masked_input, inputs[index], loop)
            for start in range(0, loop.step_samples, chunk_size):
                count = min(chunk_size, loop.step_samples - start)
                _sum_drive(
                    count, values, line[position + start - delay :], loop.feedback_gain, masked_input[start:]
                )
                if loop.min_drive > -math.inf:
                    saturated_count += clip_drives(
                        values, count, np.float32(loop.min_drive), np.float32(loop.max_drive)
                    )
                # A bank's phase differs between repeats, and includes the chunk's time within the step.
                for bank in (physics.noise.correlated, physics.noise.flicker):
                    if len(bank.sigmas):
                        bank.phases[0] = np.int64(key >> _PHASE_SHIFT) + start
                if len(physics.gains):
                    _copy_values(physics.gains, loop.spread[0][start:], count)
                    _copy_values(physics.offsets, loop.spread[1][start:], count)
                tile = Tile(step, 0, 1, offset, count)
                grid = Grid(key, 1, 0, count, count, 1, True, loop.step_samples)
                respond.compute_readings(scratch, tile, grid, physics)
                out = line[position + start :]
                _apply_filters(out, scratch, tile, loop, state.levels[repeat], state.tap_history[repeat])
                offset += (count + GROUP_SIZE - 1) // GROUP_SIZE * GROUP_SIZE
            is_check_step = step % DIVERGENCE_CHECK_INTERVAL == 0 or index == len(inputs) - 1
            if is_check_step and has_diverged(line[position:], loop.step_samples):
                return saturated_count, step
            samples = line[position + loop.first_node_sample :]
            for node in range(node_count):
                readings[node] = samples[np.uint64(node * loop.samples_per_node)]
            flagged_counts[repeat, index] = _apply_meter(readings, node_count, scratch.draws, key, step, loop)
            _copy_values(states[repeat, index], readings, node_count)
            position += loop.step_samples
        _copy_values(state.delayed[repeat], line[position - delay :], delay)
        _copy_values(state.element[repeat], element, len(element))
    return -(-saturated_count // loop.samples_per_node), -1

"""The fused kernel: it advances a group of repeats through all steps while their state stays in cache."""

from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons.data import Coupling, Grid, Physics, Scratch, Tile
from hwnoise.emulator.neurons.memory import add_scaled, copy_scaled
from hwnoise.emulator.neurons.product import EXTERNAL_DRIVE, compute_drives, store_state_and_outputs
from hwnoise.emulator.neurons.respond import compute_readings
from hwnoise.emulator.neurons.team import Team
from hwnoise.kernels.jit import compile_inline, compile_nonallocating_kernel, compile_routine
from hwnoise.kernels.vector import compile_elementwise
from hwnoise.physics.converters import Converter
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD

DIVERGENCE_CHECK_INTERVAL = 8
"""In steps. Infinity and NaN feed back, so they persist until the next check."""

_apply_leak = compile_elementwise(lambda state, reading, leak: (reading - state) * leak + state)


type Buffers = tuple[Scratch, Array, Array, Team]
"""A job's scratch tiles, the drive that is common to all repeats, the product's workspace, and its team."""


class Network(NamedTuple):
    """A reservoir on the grid's columns. Guard slots and padding have zero weights and the rest drive."""

    coupling: Coupling
    inputs: Array
    """[step, input]."""
    w_in: Array
    bias: Array
    w_out: Array
    """[output, column]."""
    leak: float
    min_drive: float
    max_drive: float
    reads: int
    read_sums: Array
    """The size of the state if a step averages several reads, otherwise empty."""


class Trace(NamedTuple):
    outputs: Array
    """[step, repeat, output]."""
    flagged: Array
    states: Array
    """[step, repeat, neuron]; it has no steps unless states are recorded."""


@compile_inline
def _compute_base_drive(base: Array, network: Network, step: int) -> None:
    """Store the part of the drive that is common to all repeats in `base`."""
    copy_scaled(len(network.bias), base, network.bias, 1.0)
    for channel in range(network.inputs.shape[1]):
        add_scaled(len(network.bias), base, network.w_in[channel], network.inputs[step, channel])


@compile_routine
def clip_drives(drives: Array, count: int, low: np.float32, high: np.float32) -> int:
    """Clip `drives` to [low, high], and return the number that changed."""
    saturated_count = np.int32(0)
    for i in range(count):
        drive = drives[i]
        clipped = min(max(drive, low), high)
        saturated_count = np.int32(saturated_count + (clipped != drive))
        drives[i] = clipped
    return int(saturated_count)


@compile_routine
def has_diverged(state: Array, count: int) -> bool:
    # The bit patterns of float magnitudes have the same order as their values, with NaN last.
    bits, max_bits = state.view(np.uint32), np.uint32(0)
    for i in range(count):
        max_bits = max(max_bits, np.uint32(bits[i] & np.uint32(0x7FFFFFFF)))
    return bool(max_bits >= np.float32(DIVERGENCE_THRESHOLD).view(np.uint32))


@compile_routine
def _count_clipped(flagged: Array, readings: Array, row_count: int, grid: Grid, adc: Converter) -> None:
    low, high = np.float32(adc.low), np.float32(adc.high)
    for row in range(row_count):
        values, clipped_count = readings[row * grid.stride + grid.guard_slots :], np.int32(0)
        for i in range(grid.width - grid.guard_slots):
            clipped_count = np.int32(clipped_count + ((values[i] <= low) | (values[i] >= high)))
        flagged[row] = max(flagged[row], clipped_count)


@compile_routine
def _record_states(states: Array, state: Array, row_count: int, grid: Grid) -> None:
    for row in range(row_count):
        source, target = state[row * grid.stride + grid.guard_slots :], states[row]
        for i in range(len(target)):
            target[i] = source[i]


@compile_inline
def _average_reads(values: Array, sums: Array, size: int, read: int, reads: int) -> None:
    """Accumulate the reads in `sums`. After the last read, `values` holds their mean."""
    if read == 0:
        copy_scaled(size, sums, values, 1.0)
    else:
        add_scaled(size, sums, values, 1.0)
    if read == reads - 1:
        copy_scaled(size, values, sums, 1 / reads)


@compile_nonallocating_kernel
def advance_rows(
    grid: Grid,
    physics: Physics,
    network: Network,
    state: Array,
    trace: Trace,
    buffers: Buffers,
    row_range: tuple[int, int, int],
    first_tick: int,
) -> tuple[int, int]:
    """Run the repeats `range(*row_range)`, one group through all steps at a time.

    With an `EXTERNAL_DRIVE` coupling, `state` holds the drive and receives the readings. Return the number of
    saturated drives, and the step at which the state diverged or -1.
    """
    scratch, base, workspace, team = buffers
    values, last_step = scratch.values, len(network.inputs) - 1
    first_row, end_row, group_rows = row_range
    saturated_count = 0
    for group_start in range(first_row, end_row, group_rows):
        group_end = min(group_start + group_rows, end_row)
        step, read = 0, -1
        for tick in range(len(network.inputs) * network.reads):
            step, read = (step + 1, 0) if read == network.reads - 1 else (step, read + 1)
            _compute_base_drive(base, network, step)
            for row in range(group_start, group_end, grid.tile_rows):
                row_count = min(grid.tile_rows, group_end - row)
                tile = Tile(first_tick + tick, row, row_count, row * grid.stride, row_count * grid.stride)
                tile_state = state[tile.offset :]
                if network.coupling.kind == EXTERNAL_DRIVE:
                    copy_scaled(tile.size, values, tile_state, 1.0)
                else:
                    compute_drives(values, base, tile_state, workspace, tile, grid, network.coupling, team)
                    if network.min_drive > -np.inf:
                        low, high = np.float32(network.min_drive), np.float32(network.max_drive)
                        saturated_count += clip_drives(values, tile.size, low, high) * (read == 0)

                compute_readings(scratch, tile, grid, physics)

                if physics.adc.step > 0 and len(trace.flagged):
                    _count_clipped(trace.flagged[step, row:], values, row_count, grid, physics.adc)
                if network.reads > 1:
                    _average_reads(values, network.read_sums[tile.offset :], tile.size, read, network.reads)
                if read < network.reads - 1:
                    continue
                if network.coupling.kind == EXTERNAL_DRIVE:
                    copy_scaled(tile.size, tile_state, values, 1.0)
                    continue
                new_state, outputs = values, trace.outputs[step, row:]
                if network.leak != 1:
                    _apply_leak(tile.size, tile_state, values, network.leak)
                    new_state = tile_state
                store_state_and_outputs(tile_state, outputs, new_state, network.w_out, row_count, grid.stride)
                is_check_step = step % DIVERGENCE_CHECK_INTERVAL == 0 or step == last_step
                if is_check_step and has_diverged(tile_state, tile.size):
                    return saturated_count, tile.step // network.reads
                if len(trace.states):
                    _record_states(trace.states[step, row:], tile_state, row_count, grid)
    return saturated_count, -1

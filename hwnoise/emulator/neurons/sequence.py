"""An emulated sequence: `step` and `run` both call the fused kernel."""

import math
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import DivergenceError, InputError
from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag, Neurons, NeuronSequence, Readings, Trajectory
from hwnoise.device.reservoir import Reservoir
from hwnoise.emulator.neurons.coupling import NO_COUPLING, pack_coupling
from hwnoise.emulator.neurons.data import Coupling, Grid, Physics, Scratch
from hwnoise.emulator.neurons.fused import Buffers, Network, Trace, advance_rows
from hwnoise.emulator.neurons.panels import MAX_OVERRUN
from hwnoise.emulator.neurons.physics import compute_padded_size, has_dependent_repeats
from hwnoise.emulator.neurons.product import PANELS, SPARSE, SPARSE_LANES, STRIDE_UNIT
from hwnoise.emulator.neurons.team import Operands, build_team, run_with_workers
from hwnoise.kernels.buffers import allocate_aligned, round_up
from hwnoise.kernels.pool import get_thread_count, map_blocks
from hwnoise.kernels.vector import GROUP_SIZE

_MIN_UPDATES_PER_JOB = 100_000
"""This many neuron updates take about as long as submitting a job to the pool."""
_MIN_PRODUCTS_PER_TEAM = 2**24
_JOBS_PER_THREAD = 4
_ROW, _MATRIX = np.zeros(0, np.float32), np.zeros((1, 0), np.float32)
_NO_NETWORK = Network(NO_COUPLING, _MATRIX, _MATRIX, _ROW, _MATRIX, 1.0, 0.0, 0.0, 1, _ROW)
_couplings: WeakKeyDictionary[Reservoir, tuple[Grid, Coupling]] = WeakKeyDictionary()


def _get_coupling(reservoir: Reservoir, grid: Grid) -> Coupling:
    """Pack a constant reservoir once for all its sequences, because a short sequence takes less time."""
    if not reservoir.is_constant:
        return pack_coupling(reservoir, grid)
    geometry = grid._replace(key=np.uint64(0))
    if (entry := _couplings.get(reservoir)) is None or entry[0] != geometry:
        entry = _couplings[reservoir] = geometry, pack_coupling(reservoir, grid)
    return entry[1]


class EmulatedSequence(NeuronSequence):
    def __init__(self, neurons: Neurons, grid: Grid, physics: Physics) -> None:
        super().__init__(neurons, grid.repeats, grid.width - grid.guard_slots)
        self._grid, self._physics, self._tick_count = grid, physics, 0
        self._neuron_columns = slice(grid.guard_slots, grid.width)
        # A closed loop calls `run` once per step, where packing and allocating would take most of the time.
        self._packed: tuple[Reservoir, Network] | None = None
        self._kept_buffers: tuple[Coupling, Buffers] | None = None

    def step(self, drive: ArrayLike) -> Readings:
        grid, adc, drives = self._grid, self._physics.adc, self.check_drive(drive)
        buffer = allocate_aligned(compute_padded_size(grid, self.repeats))
        if rest_drive := self.neurons.rest_drive:
            buffer[:] = rest_drive
        values = buffer[: self.repeats * grid.stride].reshape(self.repeats, -1)[:, self._neuron_columns]
        with np.errstate(over="ignore"):
            values[:] = drives
        times = self._compute_times()
        self._run_network(_NO_NETWORK, buffer, self._allocate_trace(0, 0, record_states=False))
        if not np.isfinite(values).all():
            raise InputError(f"A drive of {np.abs(drives).max():g} is too large: the output overflows.")
        flags = np.zeros(values.shape, np.uint8)
        if adc.step:
            flags[(values <= np.float32(adc.low)) | (values >= np.float32(adc.high))] = Flag.CLIPPED
        return Readings(values.astype(np.float64), flags, times)

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        series = self._validate_run(reservoir, inputs)
        if self._state is None:
            self._state = allocate_aligned(compute_padded_size(self._grid, self.repeats))
        if self._packed and self._packed[0] is reservoir and self._packed[1].reads == self.reads:
            network = self._packed[1]
        else:
            network = self._pack_network(reservoir, self._state)
            self._packed = (reservoir, network) if reservoir.is_constant else None
        network = network._replace(inputs=np.array(series, np.float32, order="C"))
        trace = self._allocate_trace(len(series), len(network.w_out), record_states)
        saturated = self._run_network(network, self._state, trace)
        return Trajectory(trace.outputs, trace.states if record_states else None, saturated, trace.flagged)

    def _pack_network(self, reservoir: Reservoir, state: Array) -> Network:
        return Network(
            _get_coupling(reservoir, self._grid),
            _MATRIX,
            self._pad_columns(reservoir.input_matrix),
            self._pad_columns(reservoir.bias, padding=self.neurons.rest_drive),
            self._pad_columns(reservoir.output_matrix.T),
            reservoir.leak,
            *(self.neurons.drive_range or (-math.inf, math.inf)),
            self.reads,
            np.empty_like(state) if self.reads > 1 else _ROW,
        )

    def _compute_times(self) -> Array:
        grid, layout = self._grid, self.neurons.layout
        if not grid.multiplexed:
            return np.broadcast_to(self._tick_count * layout.step_time, (self.repeats, self.n))
        slots = np.arange(self.repeats * grid.width).reshape(self.repeats, -1)[:, self._neuron_columns]
        return (self._tick_count * grid.slots_per_step + slots) * layout.slot_time

    def _pad_columns(self, values: Array, padding: float = 0.0) -> Array:
        padded = np.full((*values.shape[:-1], round_up(self._grid.stride, GROUP_SIZE)), padding, np.float32)
        padded[..., self._neuron_columns] = values
        return padded

    def _allocate_trace(self, step_count: int, output_count: int, record_states: bool) -> Trace:
        return Trace(
            np.empty((step_count, self.repeats, output_count), np.float32),
            np.zeros((step_count, self.repeats), np.int32),
            np.empty((step_count if record_states else 0, self.repeats, self.n), np.float32),
        )

    def _allocate_buffers(self, coupling: Coupling, thread_count: int) -> Buffers:
        grid = self._grid
        tile_size = round_up(compute_padded_size(grid, grid.tile_rows) + MAX_OVERRUN, GROUP_SIZE)
        workspace_size = (grid.stride + STRIDE_UNIT) * SPARSE_LANES if coupling.kind == SPARSE else tile_size
        *tiles, base = allocate_aligned(len(Scratch._fields) + 1, tile_size)
        return Scratch(*tiles), base, allocate_aligned(workspace_size), build_team(coupling, thread_count)

    def _run_network(self, network: Network, state: Array, trace: Trace) -> int:
        """Run all repeats through the network's steps, and return the number of saturated drives."""
        grid, tick_count = self._grid, len(network.inputs) * network.reads
        coupling, row_ranges = network.coupling, self._partition_rows(tick_count)
        # Repeats that cannot be divided among threads share each product instead.
        is_shared = len(row_ranges) == 1 and coupling.kind == PANELS
        is_shared = is_shared and tick_count * grid.repeats * len(coupling.weights) >= _MIN_PRODUCTS_PER_TEAM

        def run_job(rows: tuple[int, int, int], buffers: Buffers | None = None) -> tuple[int, int]:
            buffers = buffers or self._allocate_buffers(coupling, 1)
            return advance_rows(grid, self._physics, network, state, trace, buffers, rows, self._tick_count)

        if is_shared:
            buffers = _, base, workspace, team = self._allocate_buffers(coupling, get_thread_count())
            job, operands = (
                partial(run_job, row_ranges[0], buffers),
                Operands(workspace, base, state, grid, coupling),
            )
            results = [run_with_workers(job, team, operands) if team.worker_count else job()]
        elif len(row_ranges) == 1 and self._packed:
            if not self._kept_buffers or self._kept_buffers[0] is not coupling:
                self._kept_buffers = coupling, self._allocate_buffers(coupling, 1)
            results = [run_job(row_ranges[0], self._kept_buffers[1])]
        else:
            results = map_blocks(run_job, row_ranges)
        self._tick_count += tick_count
        if diverged_steps := [step for _, step in results if step >= 0]:
            raise DivergenceError.at_step(min(diverged_steps))
        return sum(saturated_count for saturated_count, _ in results)

    def _partition_rows(self, tick_count: int) -> list[tuple[int, int, int]]:
        """Return one range of complete tiles per job. The partition does not affect any bit of the result."""
        grid, repeats = self._grid, self.repeats
        if has_dependent_repeats(self._physics, grid):
            return [(0, repeats, repeats)]
        if repeats <= grid.tile_rows:
            return [(0, repeats, grid.tile_rows)]
        job_limit = max(1, tick_count * repeats * grid.stride // _MIN_UPDATES_PER_JOB)
        job_count = min(job_limit, _JOBS_PER_THREAD * get_thread_count())
        job_rows = round_up(-(-repeats // job_count), grid.tile_rows)
        return [(row, min(row + job_rows, repeats), grid.tile_rows) for row in range(0, repeats, job_rows)]

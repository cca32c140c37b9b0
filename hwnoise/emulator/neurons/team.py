"""The product with a matrix of panels, which several threads can share within one step.

One thread runs the reservoir. For each product it publishes a ticket, and worker threads compute their ranges
of panels into a separate buffer. The first thread computes every panel that is not ready in time, with the
same code. So no bit depends on the workers, and a descheduled worker never blocks a step.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons.data import Coupling, Grid, Tile
from hwnoise.emulator.neurons.panels import COLUMN, DEPTH, WIDTH, multiply_panel
from hwnoise.kernels import simd
from hwnoise.kernels.buffers import allocate_aligned
from hwnoise.kernels.jit import compile_intrinsic, compile_nonallocating_kernel, compile_routine
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.pool import map_blocks
from hwnoise.kernels.simd import INDEX, LANES, compile_emitter, get_data_pointer

_MIN_WEIGHTS_PER_THREAD = 2**15
"""With fewer, passing the state between cores takes longer than the product."""
_FLAGS_PER_LINE = 8
_STOP = -1
_MIN_IDLE_POLLS, _PRODUCTS_PER_IDLE_POLL = 2**18, 64
"""An idle worker polls for 0.1 ms or a fraction of a product's time. It then sleeps, to release its core."""
_MIN_SLEEP, _MAX_SLEEP, _IDLE_TIMEOUT = 2e-4, 2e-2, 1.0


class Team(NamedTuple):
    bounds: Array
    """Thread i has the panels from bounds[i] to bounds[i + 1]. The last thread runs the reservoir."""
    flags: Array
    """One cache line for the current ticket, then one for each panel of a worker.

    A panel's line holds the ticket of its result, negated while the worker computes it, and then the last
    ticket for which the reservoir's thread computed that panel.
    """

    @property
    def worker_count(self) -> int:
        return len(self.bounds) - 2


class Operands(NamedTuple):
    """The arrays that workers share with the reservoir's thread. `state` holds all repeats."""

    results: Array
    base: Array
    state: Array
    grid: Grid
    coupling: Coupling


def build_team(coupling: Coupling, max_threads: int) -> Team:
    """Divide the panels among at most `max_threads` threads, in ranges of about equal work."""
    blocks = coupling.blocks
    thread_count = min(max_threads, len(coupling.weights) // _MIN_WEIGHTS_PER_THREAD, len(blocks))
    if thread_count < 2:
        return Team(np.array([0, len(blocks)], np.int64), np.zeros(0, np.int64))
    sizes = blocks[:, WIDTH] * blocks[:, DEPTH]
    starts = np.searchsorted(sizes.cumsum() - sizes / 2, np.arange(thread_count) * sizes.sum() / thread_count)
    # Only the last panel overruns its row, and it must not overwrite a worker's results.
    bounds = np.append(np.unique(starts.clip(0, len(blocks) - 1)), len(blocks)).astype(np.int64)
    return Team(bounds, allocate_aligned(2 * _FLAGS_PER_LINE * (len(blocks) + 1)).view(np.int64))


@compile_intrinsic
def _load_flag(typing_context: Any, flags_type: Any, index_type: Any) -> Any:
    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = get_data_pointer(context, builder, flags_type, arguments[0])
        return builder.load_atomic(builder.gep(flags, [arguments[1]]), "acquire", 8, typ=INDEX)

    return flags_type.dtype(flags_type, index_type), emit_load


@compile_emitter
def _store_flag(builder: Any, flags: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, builder.gep(flags, [index]), "release", 8)


@compile_routine
def multiply_panels(
    out: Array,
    base: Array,
    state: Array,
    results: Array,
    tile: Tile,
    grid: Grid,
    coupling: Coupling,
    team: Team,
) -> None:
    """Store base + state @ w_res in `out`. `results` is the workers' buffer, with the layout of `out`."""
    _, blocks, sources, weights = coupling
    bounds, flags = team
    row_count, stride, worker_count = tile.row_count, grid.stride, len(bounds) - 2
    ticket = tile.step * grid.repeats + tile.first_row + 1
    # The last panel may overrun into the next row; iterating right to left and downwards overwrites that.
    # A single row has no next row, and reverses direction at each step, to start with what is still in cache.
    is_reversed = (row_count == 1) & (tile.step & 1 == 1)
    if worker_count:
        _store_flag(flags, 0, ticket)
    for thread in range(worker_count, -1, -1):
        start, stop, is_worker = bounds[thread], bounds[thread + 1], thread < worker_count
        for i in range(stop - start):
            # A worker's range is traversed from the end that the worker arrives at last.
            index = start + i if is_reversed != is_worker else stop - 1 - i
            if is_worker:
                line, column = _FLAGS_PER_LINE * (index + 1), blocks[index, COLUMN]
                polls = blocks[index, WIDTH] * blocks[index, DEPTH] * row_count  # a few times its duration
                while polls > 0 and _load_flag(flags, line) == -ticket:
                    polls -= 1
                if _load_flag(flags, line) == ticket:
                    for offset in range(column, tile.size, stride):
                        _copy_panel_row(out, results, offset, blocks[index, WIDTH])
                    continue
                _store_flag(flags, line + 1, ticket)
            multiply_panel(out, base, state, blocks, sources, weights, index, row_count, stride, is_reversed)


@compile_emitter
def _copy_panel_row(builder: Any, out: Any, results: Any, offset: Any, width: Any) -> None:
    with cgutils.for_range_slice(builder, offset, builder.add(offset, width), INDEX(LANES)) as (index, _):
        simd.store(builder, simd.load(builder, results, index), out, index)


@compile_nonallocating_kernel
def _compute_worker_panels(operands: Operands, team: Team, thread: int, ticket: int) -> int:
    """Compute `thread`'s panels for each ticket after `ticket`. Return the last one when idle or stopped.

    A late worker reads a state that is being overwritten, but that result has an obsolete ticket.
    """
    results, base, state, grid, (_, blocks, sources, weights) = operands
    start, stop, flags = team.bounds[thread], team.bounds[thread + 1], team.flags
    idle_polls, product_count = 0, len(weights) * grid.tile_rows
    while idle_polls < _MIN_IDLE_POLLS + product_count // _PRODUCTS_PER_IDLE_POLL:
        current_ticket = _load_flag(flags, 0)
        if current_ticket == _STOP:
            return _STOP
        if current_ticket == ticket:
            idle_polls += 1
            continue
        ticket, idle_polls = current_ticket, 0
        step, first_row = divmod(ticket - 1, grid.repeats)
        row_count, rows = min(grid.tile_rows, grid.repeats - first_row), state[first_row * grid.stride :]
        is_reversed = (row_count == 1) & (step & 1 == 1)
        for i in range(stop - start):
            index = start + i if is_reversed else stop - 1 - i
            line = _FLAGS_PER_LINE * (index + 1)
            if _load_flag(flags, 0) != ticket or _load_flag(flags, line + 1) == ticket:
                break
            _store_flag(flags, line, -ticket)
            multiply_panel(
                results, base, rows, blocks, sources, weights, index, row_count, grid.stride, is_reversed
            )
            _store_flag(flags, line, ticket)
    return ticket


def _run_worker(operands: Operands, team: Team, thread: int, is_stopped: threading.Event) -> None:
    """Compute `thread`'s panels until the reservoir's thread ends or is idle for `_IDLE_TIMEOUT`."""
    ticket, sleep_time, deadline = 0, _MIN_SLEEP, time.monotonic() + _IDLE_TIMEOUT
    while time.monotonic() < deadline:
        last_ticket, start_time = ticket, time.thread_time()
        ticket = _compute_worker_panels(operands, team, thread, ticket)
        if ticket == _STOP:
            return
        if ticket != last_ticket:
            deadline = time.monotonic() + _IDLE_TIMEOUT
        # A worker that is soon idle again is not running alongside the reservoir, so it backs off.
        was_busy = time.thread_time() - start_time > _MAX_SLEEP / 2
        sleep_time = _MIN_SLEEP if was_busy else min(2 * sleep_time, _MAX_SLEEP)
        if is_stopped.wait(sleep_time):
            return


def run_with_workers[Result](run_reservoir: Callable[[], Result], team: Team, operands: Operands) -> Result:
    """Call `run_reservoir`, while the pool's free threads work on its products."""
    is_stopped = threading.Event()

    def run_and_stop() -> Result:
        try:
            return run_reservoir()
        finally:
            team.flags[0] = _STOP
            is_stopped.set()

    # The reservoir is the first block, so it starts before any worker, also in a nested or serial call.
    workers = (
        partial(_run_worker, operands, team, thread, is_stopped) for thread in range(team.worker_count)
    )
    jobs: list[Callable[[], Any]] = [run_and_stop, *workers]
    return cast(Result, map_blocks(lambda job: job(), jobs)[0])

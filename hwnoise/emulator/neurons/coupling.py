"""Detects the structure of a reservoir matrix, and packs it for the cheapest product."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.reservoir import Reservoir, UniformCoupling
from hwnoise.emulator.neurons import product
from hwnoise.emulator.neurons.data import Coupling, Grid
from hwnoise.emulator.neurons.panels import (
    BLOCK_FIELD_COUNT,
    GROUPED_SHAPES,
    MIN_GROUPED_ROWS,
    SHAPES,
    SINGLE_ROW_SHAPES,
    SOURCE_OFFSET,
    STREAMED_SHAPE,
    PanelShape,
)
from hwnoise.kernels.buffers import allocate_aligned, round_up
from hwnoise.kernels.pool import map_blocks
from hwnoise.kernels.simd import LANES
from hwnoise.kernels.vector import GROUP_SIZE

# Cycles per repeat, for one entry and for one column of a sparse matrix.
_SPARSE_COSTS, _SINGLE_ROW_SPARSE_COSTS = (1.3 / LANES, 1.0), (1.5, 8.0)
_MAX_SPARSE_DENSITY = 0.6
_DENSITY_SAMPLE_ROWS = 64
_MIN_STREAMED_SIZE = 2**21
_BALANCED_PANEL_COUNT = 8
_VALUES_PER_CHUNK, _VALUES_PER_JOB = 2**16, 2**19


def _estimate_costs(shape: PanelShape) -> tuple[float, float]:
    """Return the cycles per repeat for one entry of a panel, and for the panel itself."""
    if shape.row_counts == (1,):
        return max(3.0, shape.width / 8), 25.0  # the latency of a multiply-add, or the bandwidth of L2
    return (0.9 if shape.is_diagonal else max(0.68, shape.vector_count / 2)), 0.0


_WIDTHS = np.array([shape.width for shape in SHAPES])
_ENTRY_COSTS, _PANEL_COSTS = np.transpose([_estimate_costs(shape) for shape in SHAPES])


class _Entries(NamedTuple):
    """The non-zero entries, indexed by the grid's columns."""

    sources: Array
    columns: Array
    weights: Array


class _Panels(NamedTuple):
    shape_indices: Array
    entry_keys: Array
    """panel * stride + source, for every entry of the matrix."""
    row_keys: Array
    """The distinct `entry_keys`, in ascending order."""
    depths: Array

    @property
    def costs(self) -> Array:
        return np.asarray(_ENTRY_COSTS[self.shape_indices] * self.depths + _PANEL_COSTS[self.shape_indices])


def _make_coupling(kind: int, blocks: Any = (), sources: Any = (), weights: Any = ()) -> Coupling:
    aligned = allocate_aligned(len(weights) + GROUP_SIZE)
    aligned[: len(weights)] = weights
    table = np.array(blocks, np.int64).reshape(-1, BLOCK_FIELD_COUNT)
    return Coupling(kind, table, np.array(sources, np.uint32), aligned)


NO_COUPLING = _make_coupling(product.EXTERNAL_DRIVE)
"""For a step whose drive the caller supplies."""


def pack_coupling(reservoir: Reservoir, grid: Grid) -> Coupling:
    matrix, gamma = reservoir.w_res, reservoir.gamma
    if (weight := 0.0 if gamma == 0 else _find_uniform_weight(matrix)) is not None:
        mask = np.zeros(grid.stride)
        mask[grid.guard_slots : grid.width] = 1
        return _make_coupling(product.UNIFORM, weights=np.concatenate([mask, gamma * weight * mask]))
    by_row = grid.repeats < MIN_GROUPED_ROWS
    shapes = SINGLE_ROW_SHAPES if by_row else GROUPED_SHAPES
    if isinstance(matrix, np.ndarray) and _is_dense(matrix):
        shapes = (STREAMED_SHAPE,) if by_row and matrix.size >= _MIN_STREAMED_SIZE else shapes
        return _pack_dense(matrix, gamma, _partition_row(shapes, grid), grid)

    entries = _extract_entries(matrix, gamma, grid)
    plans = [
        _plan_panels(entries, _partition_row(subset, grid), grid)
        for subset in (shapes[:1], shapes[:2], shapes)
    ]
    plans[0] = _select_diagonals(entries, plans[0], grid)
    panels = min(plans, key=lambda plan: plan.costs.sum())
    entry_cost, column_cost = _SINGLE_ROW_SPARSE_COSTS if by_row else _SPARSE_COSTS
    if len(entries.weights) * entry_cost + grid.stride * column_cost < panels.costs.sum():
        return _pack_columns(entries, grid)
    return _pack_panels(entries, panels, grid)


def _is_dense(matrix: Array) -> bool:
    """Estimate the density from a sample of rows. It only selects the faster product."""
    rows = matrix[:: -(-len(matrix) // _DENSITY_SAMPLE_ROWS)]
    return bool(np.count_nonzero(rows != 0) > _MAX_SPARSE_DENSITY * rows.size)


def _find_uniform_weight(matrix: Any) -> float | None:
    if isinstance(matrix, UniformCoupling):
        return matrix.weight
    if isinstance(matrix, np.ndarray) and np.ptp(matrix[0]) == 0 and np.ptp(matrix) == 0:
        return float(matrix[0, 0])
    return None


def _extract_entries(matrix: Any, gamma: float, grid: Grid) -> _Entries:
    if isinstance(matrix, np.ndarray):
        sources, columns = np.nonzero(matrix != 0)
        weights = matrix[sources, columns]
    else:
        sources = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        columns, weights = matrix.indices.astype(np.int64), matrix.data
    return _Entries(sources + grid.guard_slots, columns + grid.guard_slots, gamma * weights)


def _partition_row(shapes: Sequence[PanelShape], grid: Grid) -> Array:
    """Return the indices in `SHAPES` of the panels that cover a row. `shapes` is ordered by width."""
    widest = shapes[-1]
    panel_count = -(-grid.stride // widest.width)
    if widest == SINGLE_ROW_SHAPES[-1] and panel_count > 2:
        panel_count = round_up(panel_count, 2)  # an even count balances better across threads
    # The last few panels share the remainder, so that none is much narrower than the rest.
    full_count = max(0, panel_count - _BALANCED_PANEL_COUNT)
    indices, remainder = [SHAPES.index(widest)] * full_count, grid.stride - full_count * widest.width
    for remaining_count in range(panel_count - full_count, 0, -1):
        shape = next(shape for shape in shapes if shape.width * remaining_count >= remainder)
        indices.append(SHAPES.index(shape))
        remainder -= shape.width
    return np.array(indices)


def _compute_offsets(sizes: Array) -> Array:
    return np.asarray(sizes.cumsum() - sizes)


def _collect_rows(shape_indices: Array, entry_keys: Array, grid: Grid) -> _Panels:
    row_keys = np.sort(entry_keys)
    row_keys = np.concatenate([row_keys[:1], row_keys[1:][row_keys[1:] != row_keys[:-1]]])
    depths = np.bincount(row_keys // grid.stride, minlength=len(shape_indices))
    return _Panels(shape_indices, entry_keys, row_keys, depths)


def _plan_panels(entries: _Entries, shape_indices: Array, grid: Grid) -> _Panels:
    key_by_column = (np.arange(len(shape_indices)) * grid.stride).repeat(_WIDTHS[shape_indices])
    return _collect_rows(shape_indices, key_by_column[entries.columns] + entries.sources, grid)


def _select_diagonals(entries: _Entries, panels: _Panels, grid: Grid) -> _Panels:
    """Given panels of one vector, store by diagonals each panel for which that is cheaper."""
    panel_indices, lanes = np.divmod(entries.columns, LANES)
    starts = entries.sources - lanes
    is_outside = (starts < 0) | (starts + LANES > grid.stride)  # such a load would read another repeat
    shape_index = SHAPES.index(SHAPES[panels.shape_indices[0]]._replace(is_diagonal=True))
    entry_keys = panels.entry_keys - lanes * ~is_outside
    diagonals = _collect_rows(np.full_like(panels.shape_indices, shape_index), entry_keys, grid)
    is_selected = diagonals.costs < panels.costs
    is_selected[panel_indices[is_outside]] = False
    if not is_selected.any():
        return panels
    entry_keys = np.where(is_selected[panel_indices], entry_keys, panels.entry_keys)
    return _collect_rows(np.where(is_selected, shape_index, panels.shape_indices), entry_keys, grid)


def _tabulate_blocks(widths: Array, depths: Array, shape_indices: Array) -> Array:
    data_offsets = _compute_offsets(depths), _compute_offsets(depths * widths)
    return np.column_stack([_compute_offsets(widths), widths, depths, *data_offsets, shape_indices])


def _pack_panels(entries: _Entries, panels: _Panels, grid: Grid) -> Coupling:
    panel_indices, sources = np.divmod(panels.row_keys, grid.stride)
    widths = _WIDTHS[panels.shape_indices]
    row_widths = widths[panel_indices]
    row_origins = _compute_offsets(row_widths) - _compute_offsets(widths)[panel_indices]
    entry_rows = np.searchsorted(panels.row_keys, panels.entry_keys)
    weights = np.bincount(row_origins[entry_rows] + entries.columns, entries.weights, row_widths.sum())
    blocks = _tabulate_blocks(widths, panels.depths, panels.shape_indices)
    return _make_coupling(product.PANELS, blocks, sources, weights)


def _pack_dense(matrix: Array, gamma: float, shape_indices: Array, grid: Grid) -> Coupling:
    depth, widths = len(matrix), _WIDTHS[shape_indices]
    padded_width = int(widths.sum())
    weights = allocate_aligned(depth * padded_width)
    blocks = _tabulate_blocks(widths, np.full(len(widths), depth), shape_indices)
    blocks[:, SOURCE_OFFSET] = 0  # all panels use the same sources
    # One assignment fills a range of rows in all adjacent panels of equal width.
    groups, start = [], 0
    for width, run in itertools.groupby(widths.tolist()):
        stop = start + width * len(list(run))
        groups.append(
            (start, stop, weights[depth * start : depth * stop].reshape(-1, depth, width).swapaxes(0, 1))
        )
        start = stop
    chunk_rows, job_rows = (max(1, size // padded_width) for size in (_VALUES_PER_CHUNK, _VALUES_PER_JOB))

    def pack_rows(first_row: int) -> None:
        buffer, end_row = (
            np.zeros((min(chunk_rows, depth), padded_width), np.float32),
            min(depth, first_row + job_rows),
        )
        for row in range(first_row, end_row, chunk_rows):
            rows = slice(row, min(row + chunk_rows, end_row))
            chunk = buffer[: rows.stop - row]
            np.multiply(matrix[rows], gamma, out=chunk[:, grid.guard_slots : grid.width])
            for start, stop, panels in groups:
                panels[rows] = chunk[:, start:stop].reshape(len(chunk), *panels.shape[1:])

    map_blocks(pack_rows, range(0, depth, job_rows))
    sources = np.arange(grid.guard_slots, grid.width, dtype=np.uint32)
    return Coupling(product.PANELS, blocks, sources, weights)


def _pack_columns(entries: _Entries, grid: Grid) -> Coupling:
    order = np.argsort(entries.columns, kind="stable")
    depths = np.bincount(entries.columns, minlength=grid.stride)
    blocks = _tabulate_blocks(np.ones_like(depths), depths, np.zeros_like(depths))
    return _make_coupling(product.SPARSE, blocks, entries.sources[order], entries.weights[order])

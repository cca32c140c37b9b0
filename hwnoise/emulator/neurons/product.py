"""Computes drive = base + state @ w_res for a tile of repeats, exploiting the structure of the matrix."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from hwnoise.core.types import Array
from hwnoise.emulator.neurons.data import Coupling, Grid, Tile
from hwnoise.emulator.neurons.panels import MIN_GROUPED_ROWS, ROW_GROUP
from hwnoise.emulator.neurons.team import Team, multiply_panels
from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_inline, compile_routine
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.simd import INDEX, LANES, Value, compile_emitter
from hwnoise.kernels.vector import Vector

EXTERNAL_DRIVE, UNIFORM, PANELS, SPARSE = range(4)

STRIDE_UNIT = 8
SPARSE_LANES = 32
_UNIT_VECTOR = ir.VectorType(simd.FLOAT, STRIDE_UNIT)


@compile_emitter
def _multiply_column(builder: Any, *arguments: Value) -> None:
    """Emit out = base + weights @ transposed[sources]; a row holds one neuron in `SPARSE_LANES` repeats."""
    out, base, transposed, sources, weights, depth = arguments
    offsets = [INDEX(lane) for lane in range(0, SPARSE_LANES, LANES)]

    def load_operands(k: Value) -> tuple[list[Value], list[Value]]:
        source = builder.zext(builder.load(builder.gep(sources, [k])), INDEX)
        row = builder.gep(transposed, [builder.mul(source, INDEX(SPARSE_LANES))])
        return [builder.load(builder.gep(weights, [k]))], [simd.load(builder, row, lane) for lane in offsets]

    initial = [[simd.broadcast(builder, base)] * len(offsets)]
    (sums,) = simd.accumulate_tile(builder, initial, depth, load_operands)
    for offset, total in zip(offsets, sums, strict=True):
        simd.store(builder, total, out, offset)


@compile_emitter
def _transpose_8x8(builder: Any, out: Value, out_stride: Value, block: Value, stride: Value) -> None:
    """Transpose a block of `STRIDE_UNIT` rows and columns."""
    starts = (builder.mul(stride, INDEX(row)) for row in range(STRIDE_UNIT))
    rows = [Vector(builder, simd.load(builder, block, start, _UNIT_VECTOR)) for start in starts]
    columns = np.arange(STRIDE_UNIT)
    for bit in (1, 2, 4):
        # Each round swaps one bit of the row index with the same bit of the column index.
        lower = np.where(columns & bit, columns - bit + STRIDE_UNIT, columns)
        rows = [rows[i & ~bit].shuffle_elements(lower + (i & bit), rows[i | bit]) for i in range(STRIDE_UNIT)]
    for index, row in enumerate(rows):
        simd.store(builder, row.value, out, builder.mul(out_stride, INDEX(index)))


@compile_routine
def multiply_sparse(
    out: Array, base: Array, state: Array, transposed: Array, row_count: int, stride: int, coupling: Coupling
) -> None:
    _, blocks, all_sources, all_weights = coupling
    if row_count < MIN_GROUPED_ROWS:
        for row in range(row_count):
            row_state = state[row * stride :]
            for column in range(stride):
                sources, weights = all_sources[blocks[column, 3] :], all_weights[blocks[column, 4] :]
                total = base[column]
                for k in range(blocks[column, 2]):
                    total += weights[k] * row_state[sources[k]]
                out[row * stride + column] = total
        return
    sums = transposed[stride * SPARSE_LANES :]
    for first_row in range(0, row_count, SPARSE_LANES):
        lane_count = min(SPARSE_LANES, row_count - first_row)
        for lane in range(0, lane_count, STRIDE_UNIT):
            rows = state[(first_row + lane) * stride :]
            for start in range(0, stride, STRIDE_UNIT):
                _transpose_8x8(transposed[start * SPARSE_LANES + lane :], SPARSE_LANES, rows[start:], stride)
        for start in range(0, stride, STRIDE_UNIT):
            for column in range(start, start + STRIDE_UNIT):
                sources, weights = all_sources[blocks[column, 3] :], all_weights[blocks[column, 4] :]
                column_sums = sums[(column - start) * SPARSE_LANES :]
                _multiply_column(column_sums, base[column], transposed, sources, weights, blocks[column, 2])
            for lane in range(0, lane_count, STRIDE_UNIT):
                _transpose_8x8(out[(first_row + lane) * stride + start :], stride, sums[lane:], SPARSE_LANES)


def _emit_dots(
    builder: Any, starts: list[Value], state: Value, weights: Value, stride: Value, copy: Value | None = None
) -> Vector:
    """Return the dot products with `weights` of the rows at `starts`, and store those rows in `copy`."""
    sums = [cgutils.alloca_once_value(builder, _UNIT_VECTOR(None)) for _ in starts]
    with cgutils.for_range_slice(builder, INDEX(0), stride, INDEX(STRIDE_UNIT)) as (offset, _):
        simd.disable_unrolling(builder)
        factors = simd.load(builder, weights, offset, _UNIT_VECTOR)
        for start, total in zip(starts, sums, strict=True):
            values = simd.load(builder, builder.gep(state, [start]), offset, _UNIT_VECTOR)
            if copy is not None:
                simd.store(builder, values, builder.gep(copy, [start]), offset)
            builder.store(simd.multiply_add(builder, values, factors, builder.load(total)), total)
    vectors = [Vector(builder, builder.load(total)) for total in sums]
    # One horizontal reduction serves all rows.
    while len(vectors) > 1:
        vectors = [a.join(b, 2 * a.size) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (totals,) = vectors
    while totals.size > len(starts):
        totals = operator.add(*totals.split_groups(2))
    return totals


def _emit_row_loops(builder: Any, row_count: Value, stride: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Emit loops over groups of rows, then single rows. In each body, yield the first row and all offsets."""
    start = INDEX(0)
    for size in (ROW_GROUP, 1):
        end = builder.and_(row_count, INDEX(-size))
        with cgutils.for_range_slice(builder, start, end, INDEX(size)) as (first_row, _):
            yield first_row, [builder.mul(stride, builder.add(first_row, INDEX(row))) for row in range(size)]
        start = end


def _emit_readout(copies_rows: bool, builder: Any, *arguments: Value) -> None:
    """Emit out[row * out_stride] = values[row] @ weights, and optionally state[row] = values[row]."""
    out, out_stride, state, values, weights, row_count, stride = arguments
    for first_row, starts in _emit_row_loops(builder, row_count, stride):
        totals = _emit_dots(builder, starts, values, weights, stride, state if copies_rows else None)
        for row in range(len(starts)):
            index = builder.mul(out_stride, builder.add(first_row, INDEX(row)))
            builder.store(builder.extract_element(totals.value, INDEX(row)), builder.gep(out, [index]))


_copy_and_project_rows, _project_rows = (
    compile_emitter(partial(_emit_readout, flag)) for flag in (True, False)
)


@compile_routine
def store_state_and_outputs(
    state: Array, outputs: Array, values: Array, w_out: Array, row_count: int, stride: int
) -> None:
    """Copy the rows of `values` to `state`, and store their readout in outputs[row, output]."""
    _copy_and_project_rows(outputs, len(w_out), state, values, w_out, row_count, stride)
    for output in range(1, len(w_out)):
        _project_rows(outputs[0, output:], len(w_out), state, values, w_out[output], row_count, stride)


@compile_emitter
def _emit_uniform(builder: Any, *arguments: Value) -> None:
    """`weights` holds a mask of the neurons' columns, then that mask times the matrix's constant entry."""
    out, base, state, weights, row_count, stride = arguments
    for _, starts in _emit_row_loops(builder, row_count, stride):
        totals = _emit_dots(builder, starts, state, weights, stride)
        row_totals = [totals.shuffle_elements([row] * STRIDE_UNIT) for row in range(len(starts))]
        with cgutils.for_range_slice(builder, INDEX(0), stride, INDEX(STRIDE_UNIT)) as (offset, _):
            simd.disable_unrolling(builder)
            factors, bias = (
                Vector(builder, simd.load(builder, pointer, offset, _UNIT_VECTOR))
                for pointer in (builder.gep(weights, [stride]), base)
            )
            for start, total in zip(starts, row_totals, strict=True):
                simd.store(builder, (factors * total + bias).value, builder.gep(out, [start]), offset)


@compile_routine
def multiply_uniform(
    out: Array, base: Array, state: Array, weights: Array, row_count: int, stride: int
) -> None:
    _emit_uniform(out, base, state, weights, row_count, stride)


@compile_inline
def compute_drives(
    out: Array,
    base: Array,
    state: Array,
    workspace: Array,
    tile: Tile,
    grid: Grid,
    coupling: Coupling,
    team: Team,
) -> None:
    if coupling.kind == PANELS:
        multiply_panels(out, base, state, workspace, tile, grid, coupling, team)
    elif coupling.kind == SPARSE:
        multiply_sparse(out, base, state, workspace, tile.row_count, grid.stride, coupling)
    else:
        multiply_uniform(out, base, state, coupling.weights, tile.row_count, grid.stride)

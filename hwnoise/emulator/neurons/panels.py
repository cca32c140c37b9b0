"""The product of a tile of repeats with one panel, which is a few adjacent columns of the matrix."""

import math
from typing import Any, NamedTuple

from hwnoise.kernels import simd
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.simd import INDEX, LANES, Value

ROW_GROUP = 8
"""Tiles of `MIN_GROUPED_ROWS` repeats or more are padded to a multiple of this."""
MIN_GROUPED_ROWS = 4
_PREFETCH_ROWS = 32
"""The rows in a tile of a large reservoir."""
BLOCK_FIELD_COUNT = 6
COLUMN, WIDTH, DEPTH, SOURCE_OFFSET, WEIGHT_OFFSET, SHAPE_INDEX = range(BLOCK_FIELD_COUNT)


class PanelShape(NamedTuple):
    """The register tile of a panel. Each of a panel's entries is a source and `width` weights."""

    row_counts: tuple[int, ...]
    """The rows of the tile, and of a smaller one for the remainder."""
    vector_count: int
    is_diagonal: bool = False
    """Whether an entry multiplies a vector of states that starts at its source, instead of one state."""
    stream_count: int = 1

    @property
    def width(self) -> int:
        return self.vector_count * LANES


# A tile needs a register for each sum, for each vector of weights and for a state. The widest is fastest,
# and the narrow ones fit a band closely.
_TILE_ROWS = ((ROW_GROUP,), (6, 4), (4,)) if simd.REGISTERS == 16 else ((ROW_GROUP,),) * 3
GROUPED_SHAPES = tuple(PanelShape(rows, index + 1) for index, rows in enumerate(_TILE_ROWS))
SINGLE_ROW_SHAPES = tuple(PanelShape((1,), vector_count) for vector_count in (1, 4, 7, 9, 11, 13))
STREAMED_SHAPE = PanelShape((1,), 7, stream_count=4)
"""For a matrix that exceeds the cache: several sequential streams are read from memory faster than one."""
_DIAGONAL_SHAPES = tuple(PanelShape((row_count,), 1, is_diagonal=True) for row_count in (ROW_GROUP, 1))
SHAPES = (*GROUPED_SHAPES, *SINGLE_ROW_SHAPES, STREAMED_SHAPE, *_DIAGONAL_SHAPES)
MAX_OVERRUN = STREAMED_SHAPE.width
"""The last panel writes fewer than this many values past the end of a row."""


class _Operands(NamedTuple):
    out: Value
    base: Value
    state: Value
    sources: Value
    weights: Value
    depth: Value
    stride: Value
    is_reversed: Value


def _interleave_entries(builder: Any, k: Value, depth: Value, stream_count: Value) -> Value:
    """Return the entry to visit at position k, so that `stream_count` parts of a panel are read in turn."""
    length = builder.udiv(depth, stream_count)
    entry = builder.add(builder.mul(builder.urem(k, stream_count), length), builder.udiv(k, stream_count))
    return builder.select(builder.icmp_unsigned("<", k, builder.mul(length, stream_count)), entry, k)


def _prefetch_next_panel(builder: Any, panel: _Operands, progress: Value, width: int) -> None:
    """Prefetch the panel on the left into L2, as `progress` goes from 0 to `_PREFETCH_ROWS` times the depth.

    A prefetch does not fault, so its address may lie outside the weights.
    """
    position = builder.udiv(builder.mul(progress, INDEX(width)), INDEX(_PREFETCH_ROWS))
    offset = builder.sub(position, builder.mul(panel.depth, INDEX(width)))
    simd.emit_prefetch(builder, builder.gep(panel.weights, [offset]))


def _emit_tile(builder: Any, shape: PanelShape, row_count: int, first_row: Value, panel: _Operands) -> None:
    """Emit out[rows, :width] = base + state[rows, sources] @ weights, summed in registers."""
    offsets = [INDEX(column) for column in range(0, shape.width, LANES)]
    starts = [builder.mul(panel.stride, builder.add(first_row, INDEX(row))) for row in range(row_count)]
    state_rows = [builder.gep(panel.state, [start]) for start in starts]
    first_entry, direction = INDEX(0), INDEX(1)
    if row_count == 1:
        first_entry = builder.mul(panel.is_reversed, builder.sub(panel.depth, INDEX(1)))
        direction = builder.sub(INDEX(1), builder.shl(panel.is_reversed, INDEX(1)))

    def load_operands(k: Value) -> tuple[list[Value], list[Value]]:
        simd.disable_unrolling(builder)
        entry = builder.add(first_entry, builder.mul(k, direction))
        if shape.stream_count > 1:
            entry = _interleave_entries(builder, entry, panel.depth, INDEX(shape.stream_count))
        source = builder.zext(builder.load(builder.gep(panel.sources, [entry])), INDEX)
        weights = builder.gep(panel.weights, [builder.mul(entry, INDEX(shape.width))])
        if shape == GROUPED_SHAPES[-1] and simd.REGISTERS == 16:  # with 32, it makes LLVM spill the tile
            progress = builder.add(builder.mul(first_row, panel.depth), builder.mul(k, INDEX(row_count)))
            _prefetch_next_panel(builder, panel, progress, shape.width)
        state_type = simd.VECTOR if shape.is_diagonal else simd.FLOAT
        states = [simd.load(builder, row, source, state_type) for row in state_rows]
        return states, [simd.load(builder, weights, offset) for offset in offsets]

    initial = [[simd.load(builder, panel.base, offset) for offset in offsets]] * row_count
    tile = simd.accumulate_tile(builder, initial, panel.depth, load_operands)
    for start, sums in zip(starts, tile, strict=True):
        for offset, total in zip(offsets, sums, strict=True):
            simd.store(builder, total, panel.out, builder.add(start, offset))


def _emit_rows(builder: Any, shape: PanelShape, row_count: Value, panel: _Operands) -> None:
    start, last_count = INDEX(0), shape.row_counts[-1]
    for count in shape.row_counts:
        # Each tile leaves a multiple of the last tile's rows.
        unit = INDEX(math.lcm(count, last_count))
        end = row_count if count == last_count else builder.sub(row_count, builder.urem(row_count, unit))
        with cgutils.for_range_slice(builder, start, end, INDEX(count)) as (first_row, _):
            _emit_tile(builder, shape, count, first_row, panel)
        start = end


@simd.compile_emitter
def multiply_panel(builder: Any, *arguments: Value) -> None:
    """Emit the columns of out = base + state @ w_res that belong to row `index` of a coupling's blocks."""
    out, base, state, blocks, sources, weights, index, row_count, stride, is_reversed = arguments
    block = builder.gep(blocks, [builder.mul(index, INDEX(BLOCK_FIELD_COUNT))])
    fields = [builder.load(builder.gep(block, [INDEX(field)])) for field in range(BLOCK_FIELD_COUNT)]
    out, base = (builder.gep(pointer, [fields[COLUMN]]) for pointer in (out, base))
    sources, weights = (
        builder.gep(sources, [fields[SOURCE_OFFSET]]),
        builder.gep(weights, [fields[WEIGHT_OFFSET]]),
    )
    panel = _Operands(out, base, state, sources, weights, fields[DEPTH], stride, is_reversed)
    exit_block = builder.append_basic_block()
    switch = builder.switch(fields[SHAPE_INDEX], exit_block)
    for shape_index, shape in enumerate(SHAPES):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INDEX(shape_index), builder.block)
        _emit_rows(builder, shape, row_count, panel)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)

"""Convolution as a matrix product whose rows are read in place, through tables of offsets."""

import functools
from typing import Any

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.buffers import allocate_aligned
from hwnoise.kernels.jit import compile_nonallocating_kernel, compile_routine

_VECTOR_COUNT = simd.REGISTERS // 8
BLOCK_WIDTH = _VECTOR_COUNT * simd.LANES
"""Output channels per register tile."""
_LARGE_TILE, _SMALL_TILE = 6, 4
"""Rows per register tile. Every even row count above 2 is a sum of these."""
_ROWS_PER_PASS = 96
"""The number of windows whose inputs stay in cache while all weights are read."""


def pack_columns(weights: Array) -> Array:
    """Return weights[..., input, output] as [..., block, input, BLOCK_WIDTH], the kernels' read order."""
    blocks = weights.reshape(*weights.shape[:-1], -1, BLOCK_WIDTH).swapaxes(-3, -2)
    packed = allocate_aligned(*blocks.shape)
    packed[:] = blocks
    return packed


def _emit_tile(row_count: int, builder: Any, *arguments: simd.Value) -> None:
    source, source_start, corners, first, last, offsets, depth, *arguments_tail = arguments
    weights, weight_start, prefetch_start, prefetch_step, out, out_start, out_stride = arguments_tail

    def load_element(pointer: simd.Value, index: simd.Value) -> simd.Value:
        return builder.load(builder.gep(pointer, [index]))

    # Rows beyond `last` repeat it.
    rows = [builder.add(first, simd.INDEX(row)) for row in range(row_count)]
    rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
    windows = [builder.gep(source, [builder.add(source_start, load_element(corners, row))]) for row in rows]
    lanes = [simd.INDEX(lane) for lane in range(0, BLOCK_WIDTH, simd.LANES)]

    def load_operands(k: simd.Value) -> tuple[list[simd.Value], list[simd.Value]]:
        prefetch_offset = builder.add(prefetch_start, builder.mul(k, prefetch_step))
        simd.emit_prefetch(builder, builder.gep(weights, [prefetch_offset]))
        line = builder.gep(weights, [builder.add(weight_start, builder.mul(k, simd.INDEX(BLOCK_WIDTH)))])
        offset = load_element(offsets, k)
        vectors = [simd.load(builder, line, lane) for lane in lanes]
        return [load_element(window, offset) for window in windows], vectors

    zeros = [[simd.VECTOR(None)] * _VECTOR_COUNT] * row_count
    for row, sums in zip(rows, simd.accumulate_tile(builder, zeros, depth, load_operands), strict=True):
        target = builder.gep(out, [builder.add(out_start, builder.mul(row, out_stride))])
        for lane, total in zip(lanes, sums, strict=True):
            simd.store(builder, total, target, lane)


_multiply_large_tile = simd.compile_emitter(functools.partial(_emit_tile, _LARGE_TILE))
_multiply_small_tile = simd.compile_emitter(functools.partial(_emit_tile, _SMALL_TILE))


@compile_routine
def multiply_windows(
    source: Array,
    source_start: int,
    corners: Array,
    offsets: Array,
    weights: Array,
    out: Array,
    out_start: int,
) -> None:
    """Set row r of `out` to source[source_start + corners[r] + offsets] @ packed `weights`.

    The starts are flat element indices. The next block of weights is prefetched while one is multiplied,
    because a large layer's weights come from main memory.
    """
    (block_count, depth, _), count = weights.shape, len(corners)
    block_size, stride = depth * BLOCK_WIDTH, block_count * BLOCK_WIDTH
    prefetch_step = -(-BLOCK_WIDTH // -(-count // _LARGE_TILE))
    for block in range(block_count):
        first, prefetch_start = 0, (block + 1) * block_size
        while first < count:
            remaining = count - first
            inputs = source, source_start, corners, first, count - 1, offsets, depth
            filters = weights, block * block_size, prefetch_start, prefetch_step
            arguments = inputs + filters + (out, out_start + block * BLOCK_WIDTH, stride)
            if remaining <= _SMALL_TILE or _LARGE_TILE < remaining <= 2 * _SMALL_TILE:
                _multiply_small_tile(*arguments)
                first += _SMALL_TILE
            else:
                _multiply_large_tile(*arguments)
                first += _LARGE_TILE
            prefetch_start += depth * prefetch_step


@compile_nonallocating_kernel
def convolve_windows(source: Array, corners: Array, offsets: Array, weights: Array, out: Array) -> None:
    """Set out[window] to the flat source[corners[window] + offsets] @ packed `weights`."""
    for first in range(0, len(corners), _ROWS_PER_PASS):
        rows = corners[first : first + _ROWS_PER_PASS]
        multiply_windows(source, 0, rows, offsets, weights, out, first * out.shape[1])

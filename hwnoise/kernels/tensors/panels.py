"""Conversion between row-major tensors and panels[panel, row, PANEL], whose lanes are vectors or windows."""

from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.layers.rows import (
    PANEL,
    compile_nonallocating_row_kernel,
    compile_row_kernel,
    fill_row,
    is_nonzero,
    load_row,
    multiply_add,
    store_row,
)
from hwnoise.kernels.simd import LANES
from hwnoise.kernels.vector import Vector


@simd.compile_emitter
def _transpose_block(
    builder: Any, source: Any, start: Any, stride: Any, out: Any, out_start: Any, out_stride: Any
) -> None:
    """Transpose `LANES` by `LANES` elements. Starts and strides are in elements."""

    def emit_offset(first: Any, step: Any, index: int) -> Any:
        return builder.add(first, builder.mul(step, simd.INDEX(index)))

    rows = [Vector(builder, simd.load(builder, source, emit_offset(start, stride, i))) for i in range(LANES)]
    lanes = np.arange(LANES)
    for bit in (2**power for power in range(LANES.bit_length() - 1)):
        # Each round exchanges one bit of the row index with that bit of the lane index.
        low = np.where(lanes & bit, lanes - bit + LANES, lanes)
        for index in lanes[lanes & bit == 0].tolist():
            pair = rows[index], rows[index + bit]
            rows[index], rows[index + bit] = (pair[0].shuffle_elements(i, pair[1]) for i in (low, low + bit))
    for index, row in enumerate(rows):
        simd.store(builder, row.value, out, emit_offset(out_start, out_stride, index))


@simd.compile_emitter
def _copy_row(builder: Any, source: Any, start: Any, out: Any, out_start: Any) -> None:
    """Copy `PANEL` elements between arbitrary element offsets."""
    for offset in map(simd.INDEX, range(0, PANEL, LANES)):
        vector = simd.load(builder, source, builder.add(start, offset))
        simd.store(builder, vector, out, builder.add(out_start, offset))


@compile_nonallocating_row_kernel
def gather_vectors(vectors: Array, out: Array) -> None:
    """Copy vectors[vector, row] into the lanes of `out`, and zero the remaining lanes."""
    count, depth = vectors.shape
    for first in range(0, len(out) * PANEL, LANES):
        panel, lane = first // PANEL, first % PANEL
        block_depth = depth - depth % LANES if first + LANES <= count else 0
        for row in range(0, block_depth, LANES):
            _transpose_block(
                vectors, first * depth + row, depth, out, (panel * depth + row) * PANEL + lane, PANEL
            )
        for index in range(LANES):
            for row in range(block_depth, depth):
                out[panel, row, lane + index] = vectors[first + index, row] if first + index < count else 0


@compile_nonallocating_row_kernel
def scatter_vectors(panels: Array, out: Array) -> None:
    """Copy the first rows of the first lanes of `panels` to out[vector, row]."""
    count, depth = out.shape
    for first in range(0, count, LANES):
        panel, lane = first // PANEL, first % PANEL
        block_depth = depth - depth % LANES if first + LANES <= count else 0
        for row in range(0, block_depth, LANES):
            start = (panel * panels.shape[1] + row) * PANEL + lane
            _transpose_block(panels, start, PANEL, out, first * depth + row, depth)
        for index in range(min(LANES, count - first)):
            for row in range(block_depth, depth):
                out[first + index, row] = panels[panel, row, lane + index]


@compile_row_kernel
def gather_windows(items: Array, corners: Array, taps: Array, first: int, count: int, out: Array) -> None:
    """Copy `count` windows from number `first` into the lanes of `out`, and zero the remaining lanes.

    Window number `item * len(corners) + window` consists of items[item, corners[window] + taps].
    """
    starts, run_lanes, values = np.empty(PANEL, np.int64), np.empty(PANEL, np.int64), items.reshape(-1)
    for panel in range(len(out)):
        lane_count, run_count = min(PANEL, count - panel * PANEL), 0
        for lane in range(lane_count):
            item, window = divmod(first + panel * PANEL + lane, len(corners))
            starts[lane] = item * items.shape[1] + corners[window]
            if lane == 0 or starts[lane] != starts[lane - 1] + 1:
                run_lanes[run_count] = lane
                run_count += 1
        # A run of adjacent windows is copied as a whole row, whose excess the next copy overwrites.
        has_margin = lane_count == PANEL and starts[PANEL - 1] + taps[-1] + PANEL <= len(values)
        run_row_count = len(taps) - 1 if has_margin and 4 * run_count <= PANEL else 0
        for row in range(run_row_count):
            for run in range(run_count):
                lane = run_lanes[run]
                _copy_row(values, starts[lane] + taps[row], out, (panel * len(taps) + row) * PANEL + lane)
        for row in range(run_row_count, len(taps)):
            store_row(out, panel * len(taps) + row, fill_row(0))
            for lane in range(lane_count):
                out[panel, row, lane] = values[np.uint64(starts[lane] + taps[row])]


@compile_nonallocating_row_kernel
def scatter_windows(panels: Array, first: int, count: int, out: Array) -> None:
    """Copy `count` lanes of `panels` to out[item, row, window], from window number `first`."""
    _, depth, window_count = out.shape
    for panel in range(len(panels)):
        item, window = divmod(first + panel * PANEL, window_count)
        lane_count = min(PANEL, count - panel * PANEL)
        if lane_count == PANEL and window + PANEL <= window_count:
            for row in range(depth):
                start = (panel * panels.shape[1] + row) * PANEL
                _copy_row(panels, start, out, (item * depth + row) * window_count + window)
            continue
        for lane in range(lane_count):
            item, window = divmod(first + panel * PANEL + lane, window_count)
            for row in range(depth):
                out[item, row, window] = panels[panel, row, lane]


@compile_nonallocating_row_kernel
def propagate_nan(inputs: Array, outputs: Array) -> None:
    """Make the outputs of every lane NaN whose inputs are not finite, which integer products do not."""
    for panel in range(len(inputs)):
        total = fill_row(0)
        for row in range(panel * inputs.shape[1], (panel + 1) * inputs.shape[1]):
            total = multiply_add(load_row(inputs, row), 0, total)
        if is_nonzero(total):
            for row in range(panel * outputs.shape[1], (panel + 1) * outputs.shape[1]):
                store_row(outputs, row, multiply_add(total, 1, load_row(outputs, row)))

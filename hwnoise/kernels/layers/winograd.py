"""Winograd convolution (Lavin and Gray, 2016) on patches of 8 by 8 pixels.

A patch and a filter are both transformed to 64 points and multiplied elementwise. For a 5 by 5 filter this
yields 4 by 4 outputs in 64 multiplications instead of 400. Each axis uses the points 0, 1, -1, 2, -2, 1/2,
-1/2 and infinity, which keep the relative rounding error near 1e-5.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_nonallocating_kernel
from hwnoise.kernels.layers.direct import pack_weights
from hwnoise.kernels.layers.rows import PANEL, TILE, fill_row, multiply_tile, store_row
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.pool import serial_blas
from hwnoise.kernels.vector import Vector

SIDE = 8
POINTS = SIDE * SIDE
MAX_OUTPUTS = 6
"""Outputs per patch axis, which requires at least 3 filter taps per axis."""
_FINITE_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
_POINT_WEIGHTS = np.array([1, -2 / 9, -2 / 9, 1 / 90, 1 / 90, 32 / 45, 32 / 45])
# The row stride between transform points. An odd stride avoids cache set conflicts.
_SUM_STRIDE = TILE | 1


def _build_filter_transform(taps: int) -> Array:
    finite = _POINT_WEIGHTS[:, None] * _FINITE_POINTS[:, None] ** np.arange(taps)
    return np.vstack([finite, np.eye(taps)[-1]])


def transform_filters(filters: Array) -> Array:
    """Return filters[output, channel, y, x] as packed weights [tile, point, channel, TILE]."""
    outputs, channels, height, width = filters.shape
    transform = np.kron(_build_filter_transform(height), _build_filter_transform(width))
    with serial_blas:
        points = transform.astype(filters.dtype) @ filters.reshape(outputs, channels, -1).swapaxes(1, 2)
    return pack_weights(points.reshape(outputs, -1)).reshape(-1, POINTS, channels, TILE)


def count_scratch_rows(channels: int) -> int:
    """Return the number of scratch rows that `convolve_patches` requires."""
    return POINTS * (1 + _SUM_STRIDE + (channels | 1)) + 1


def _apply_input_transform(*d: Vector) -> list[Vector]:
    halves = (
        (d[4] * -4.25 + (d[2] + d[6]), d[3] * -4.25 + (d[1] + d[5]), 1.0),
        (d[4] * -1.25 + (d[2] * 0.25 + d[6]), d[3] * -1.25 + (d[1] * 0.25 + d[5]), 2.0),
        (d[4] * -5 + (d[2] * 4 + d[6]), d[3] * -5 + (d[1] * 4 + d[5]), 0.5),
    )
    pairs = [odd * (sign * point) + even for even, odd, point in halves for sign in (1, -1)]
    return [(d[4] - d[2]) * 5.25 + (d[0] - d[6]), *pairs, (d[3] - d[5]) * 5.25 + (d[7] - d[1])]


def _apply_output_transform(start: Vector, *m: Vector) -> list[Vector]:
    even_and_odd = [m[k] + m[k + 1] for k in (1, 3, 5)], [m[k] - m[k + 1] for k in (1, 3, 5)]
    outputs = []
    for power in range(MAX_OUTPUTS):
        one, two, half = even_and_odd[power % 2]
        outputs.append(half * 0.5**power + (two * 2.0**power + (one + start)))
    return [outputs[0] + m[0], *outputs[1:]]


def _emit_row_pointer(builder: Any, array: simd.Value, row: simd.Value) -> simd.Value:
    return builder.gep(array, [builder.mul(row, simd.INDEX(PANEL))])


def _list_rows(builder: Any, array: Any, first: Any, step: Any, count: int = SIDE) -> list[simd.Value]:
    rows = (builder.add(first, builder.mul(step, simd.INDEX(index))) for index in range(count))
    return [_emit_row_pointer(builder, array, row) for row in rows]


def _emit_lane_loop(builder: Any, rows: list[simd.Value]) -> Iterator[tuple[simd.Value, list[Vector]]]:
    """Yield the offset and the values of one register of each row, because whole rows would spill."""
    with cgutils.for_range_slice(builder, *map(simd.INDEX, (0, PANEL, simd.LANES))) as (lane, _):
        simd.disable_unrolling(builder)
        yield lane, [Vector(builder, simd.load(builder, row, lane)) for row in rows]


def _emit_input_line(builder: Any, sources: list[simd.Value], targets: list[simd.Value]) -> None:
    for lane, values in _emit_lane_loop(builder, sources):
        for point, target in zip(_apply_input_transform(*values), targets, strict=True):
            simd.store(builder, point.value, target, lane)


@simd.compile_emitter
def _transform_pixels(
    builder: Any, source: Any, base: Any, pixels: Any, first: Any, scratch: Any, zero_row: Any, y: Any
) -> None:
    """Transform the source rows base + pixels[first : first + 8] into the scratch rows from `y` * 8."""
    rows = []
    for index in range(SIDE):
        pixel = builder.load(builder.gep(pixels, [builder.add(first, simd.INDEX(index))]))
        choices = (
            _emit_row_pointer(builder, scratch, zero_row),
            _emit_row_pointer(builder, source, builder.add(base, pixel)),
        )
        rows.append(builder.select(builder.icmp_signed("<", pixel, simd.INDEX(0)), *choices))
    _emit_input_line(
        builder, rows, _list_rows(builder, scratch, builder.mul(y, simd.INDEX(SIDE)), simd.INDEX(1))
    )


@simd.compile_emitter
def _transform_column(builder: Any, scratch: Any, x: Any, first: Any, step: Any) -> None:
    sources = _list_rows(builder, scratch, x, simd.INDEX(SIDE))
    _emit_input_line(builder, sources, _list_rows(builder, scratch, first, step))


@simd.compile_emitter
def _invert_line(
    builder: Any,
    scratch: Any,
    row: Any,
    step: Any,
    start: Any,
    count: Any,
    out: Any,
    out_row: Any,
    out_step: Any,
) -> None:
    """Transform eight points to `count` outputs. The point at infinity contributes to the last output."""
    targets, addend = (
        _list_rows(builder, out, out_row, out_step, MAX_OUTPUTS),
        Vector(builder, simd.broadcast(builder, start)),
    )
    for lane, (*points, infinity) in _emit_lane_loop(builder, _list_rows(builder, scratch, row, step)):
        done = builder.append_basic_block()
        for index, value in enumerate(_apply_output_transform(addend, *points)):
            with builder.if_then(builder.icmp_signed("==", count, simd.INDEX(index + 1))):
                simd.store(builder, (value + infinity).value, targets[index], lane)
                builder.branch(done)
            simd.store(builder, value.value, targets[index], lane)
        builder.branch(done)
        builder.position_at_end(done)


@compile_nonallocating_kernel
def convolve_patches(
    source: Array,
    channels: Array,
    pixels: Array,
    weights: Array,
    bias: Array,
    height: int,
    width: int,
    scratch: Array,
    out: Array,
) -> None:
    """Compute `height` by `width` outputs per patch of pixels[patch, 64], where a negative pixel is padding.

    Outputs are written to row ((patch * height + y) * width + x) * len(bias) + output of each panel of `out`.
    """
    depth, stride = len(channels), len(channels) | 1
    sums, points = POINTS, POINTS * (1 + _SUM_STRIDE)
    zero_row = points + POINTS * stride
    store_row(scratch, zero_row, fill_row(0))
    for panel in range(len(source)):
        for patch in range(len(pixels)):
            for channel in range(depth):
                base = panel * source.shape[1] + channels[channel]
                for y in range(SIDE):
                    _transform_pixels(source, base, pixels, patch * POINTS + y * SIDE, scratch, zero_row, y)
                for x in range(SIDE):
                    _transform_column(scratch, x, points + channel + x * stride, SIDE * stride)
            corner = panel * out.shape[1] + patch * height * width * len(bias)
            for tile in range(len(weights)):
                for point in range(POINTS):
                    filters = weights, (tile * POINTS + point) * depth * TILE
                    inputs = scratch, points + point * stride
                    multiply_tile(filters, inputs, depth, None, (scratch, sums + point * _SUM_STRIDE), None)
                for output in range(tile * TILE, (tile + 1) * TILE):
                    for x in range(SIDE):
                        column = sums + x * _SUM_STRIDE + output - tile * TILE
                        _invert_line(scratch, column, SIDE * _SUM_STRIDE, 0.0, height, scratch, x, SIDE)
                    for y in range(height):
                        line = corner + y * width * len(bias) + output
                        _invert_line(scratch, y * SIDE, 1, bias[output], width, out, line, len(bias))

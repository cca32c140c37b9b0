"""Winograd convolution by 3 by 3 filters (Lavin and Gray, 2016): 16 outputs in 36 multiplications.

Each axis uses the points 0, 1, -1, 2, -2 and infinity. Patches are smaller than those of
`hwnoise.kernels.layers.winograd`, so they fit small maps, and the filters grow only fourfold.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.buffers import allocate_aligned
from hwnoise.kernels.feature_maps.product import BLOCK_WIDTH, multiply_windows, pack_columns
from hwnoise.kernels.jit import compile_nonallocating_kernel
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.pool import serial_blas
from hwnoise.kernels.vector import Vector

TAPS, OUTPUT_SIDE = (3, 3), 4
SIDE = OUTPUT_SIDE + 2
POINTS = SIDE * SIDE
_FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_POINT_PADDING = 16
"""Elements between two points' planes, which avoid cache set conflicts."""


def transform_filters(filters: Array) -> Array:
    """Return filters[output, channel, y, x] as packed weights [point, block, channel, BLOCK_WIDTH]."""
    taps = pack_columns(filters.reshape(*filters.shape[:2], -1).T)
    points = allocate_aligned(POINTS, *taps.shape[1:])
    transform = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM).astype(np.float32)
    with serial_blas:
        np.matmul(transform, taps.reshape(len(taps), -1), out=points.reshape(POINTS, -1))
    return points


def count_scratch_elements(patch_count: int, channel_count: int, output_count: int) -> int:
    """Return the scratch size that `convolve_patches` requires for passes of `patch_count` patches."""
    return POINTS * (patch_count * (channel_count + output_count) + 2 * _POINT_PADDING) + output_count


def _apply_input_transform(*d: Vector) -> list[Vector]:
    near_even, near_odd = d[2] * -4 + d[4], d[1] * -4 + d[3]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    first, last = d[0] * 4 + (d[2] * -5 + d[4]), d[1] * 4 + (d[3] * -5 + d[5])
    far = far_odd * 2 + far_even, far_odd * -2 + far_even
    return [first, near_even + near_odd, near_even - near_odd, *far, last]


def _apply_output_transform(*m: Vector) -> list[Vector]:
    near_even, near_odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    first, last = m[0] + near_even + far_even, far_odd * 8 + near_odd + m[5]
    return [first, far_odd * 2 + near_odd, far_even * 4 + near_even, last]


def _emit_transform(
    builder: Any, transform: Callable[..., list[Vector]], sources: list[Any], targets: list[Any], count: Any
) -> None:
    """Apply `transform` along both axes, to `count` channels behind each pointer of `sources`."""
    with cgutils.for_range_slice(builder, simd.INDEX(0), count, simd.INDEX(simd.LANES)) as (channel, _):
        lines = [
            transform(*(Vector(builder, simd.load(builder, item, channel)) for item in sources[y : y + SIDE]))
            for y in range(0, POINTS, SIDE)
        ]
        for x, column in enumerate(zip(*lines, strict=True)):
            for value, target in zip(transform(*column), targets[x :: len(lines[0])], strict=True):
                simd.store(builder, value.value, target, channel)


def _emit_patch_transform(is_input: bool, builder: Any, *arguments: simd.Value) -> None:
    """Transform between the `pixels` of `maps` and the points' planes. `padding` is any negative pixel."""
    maps, map_start, pixels, padding, planes, plane_start, plane_size, channel_count = arguments
    pixel_pointers, maps = [], builder.gep(maps, [map_start])
    for index in range(POINTS if is_input else OUTPUT_SIDE**2):
        pixel = builder.load(builder.gep(pixels, [simd.INDEX(index)]))
        is_padding = builder.icmp_signed("<", pixel, simd.INDEX(0))
        pixel_pointers.append(builder.select(is_padding, padding, builder.gep(maps, [pixel])))
    starts = (builder.add(plane_start, builder.mul(plane_size, simd.INDEX(index))) for index in range(POINTS))
    point_pointers = [builder.gep(planes, [start]) for start in starts]
    if is_input:
        _emit_transform(builder, _apply_input_transform, pixel_pointers, point_pointers, channel_count)
    else:
        _emit_transform(builder, _apply_output_transform, point_pointers, pixel_pointers, channel_count)


_transform_inputs = simd.compile_emitter(functools.partial(_emit_patch_transform, True))
_transform_outputs = simd.compile_emitter(functools.partial(_emit_patch_transform, False))


@compile_nonallocating_kernel
def convolve_patches(
    source: Array,
    input_pixels: Array,
    output_pixels: Array,
    corners: Array,
    channels: Array,
    weights: Array,
    zeros: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Convolve source[image, element] into out[image, element], in passes of len(corners) patches.

    input_pixels[patch, 36] and output_pixels[patch, 16] are element indices, or negative outside the map.
    `channels` is the range of the channel count, `corners` holds the multiples of that count, and `zeros`
    one pixel of zeros.
    """
    channel_count, output_count = len(channels), weights.shape[1] * BLOCK_WIDTH
    input_plane = len(corners) * channel_count + _POINT_PADDING
    output_plane = len(corners) * output_count + _POINT_PADDING
    sums, total_count = POINTS * input_plane, len(source) * len(input_pixels)
    discarded = scratch[sums + POINTS * output_plane :]
    for first in range(0, total_count, len(corners)):
        count = min(len(corners), total_count - first)
        for row in range(count):
            image, patch = divmod(first + row, len(input_pixels))
            maps = source, image * source.shape[1], input_pixels[patch], zeros
            _transform_inputs(*maps, scratch, row * channel_count, input_plane, channel_count)
        rows = corners[:count]
        for point in range(POINTS):
            start = sums + point * output_plane
            multiply_windows(scratch, point * input_plane, rows, channels, weights[point], scratch, start)
        for row in range(count):
            image, patch = divmod(first + row, len(input_pixels))
            targets = out, image * out.shape[1], output_pixels[patch], discarded
            _transform_outputs(*targets, scratch, sums + row * output_count, output_plane, output_count)

"""Scaling, residual sums, activations and max pools. Channel counts are multiples of `LANES`."""

from typing import Any

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.layers import rows
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.vector import Vector


@simd.compile_emitter
def _activate_pixel(builder: Any, count: Any, *arguments: Any) -> None:
    *inputs, slope, low, high, out = arguments
    limits = [Vector(builder, simd.broadcast(builder, value)) for value in (slope, low, high)]
    with cgutils.for_range_slice(builder, simd.INDEX(0), count, simd.INDEX(simd.LANES)) as (channel, _):
        value, scale, shift, addend = (Vector(builder, simd.load(builder, item, channel)) for item in inputs)
        simd.store(builder, rows.activate(value * scale + shift + addend, *limits).value, out, channel)


@simd.compile_emitter
def _store_maximum(builder: Any, count: Any, left: Any, right: Any, out: Any) -> None:
    with cgutils.for_range_slice(builder, simd.INDEX(0), count, simd.INDEX(simd.LANES)) as (channel, _):
        operands = (Vector(builder, simd.load(builder, item, channel)) for item in (left, right))
        simd.store(builder, rows.select_max(*operands).value, out, channel)


@rows.compile_nonallocating_row_kernel
def activate_maps(
    source: Array, affine: Array, addends: Array, activation: tuple[float, float, float], out: Array
) -> None:
    """Set out[pixel, channel] to the activation of source * affine[0] + affine[1] + addends.

    `addends` has the shape of `source`, or one row for all pixels. `out` may be `source`.
    """
    for pixel in range(len(source)):
        addend = addends[min(pixel, len(addends) - 1)]
        _activate_pixel(source.shape[1], source[pixel], affine[0], affine[1], addend, *activation, out[pixel])


@rows.compile_nonallocating_row_kernel
def apply_max_pool(source: Array, windows: Array, out: Array) -> None:
    """Set out[image, window] to the maximum of source[image, pixel] over the pixels windows[window]."""
    for image in range(len(source)):
        for window in range(len(windows)):
            maximum, target = source[image, windows[window, 0]], out[image, window]
            for tap in range(min(1, windows.shape[1] - 1), windows.shape[1]):
                _store_maximum(len(target), maximum, source[image, windows[window, tap]], target)
                maximum = target

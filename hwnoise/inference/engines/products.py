"""A layer's digital product on panels of images, by direct or Winograd convolution."""

import math
import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.windows import PADDING, Windows, build_pointwise_windows
from hwnoise.kernels.buffers import allocate_aligned, round_up
from hwnoise.kernels.layers import direct, panels, winograd
from hwnoise.kernels.layers.rows import PANEL, TILE

# The cost, in multiplications, of the Winograd input or output transform of one channel of a patch.
_TRANSFORM_COST = 400


class Scratch(threading.local):
    """Thread-local buffers, reused across blocks because allocation costs as much as a small layer."""

    def __init__(self) -> None:
        self._arrays: dict[Any, Array] = {}

    def get_elements(self, name: object, size: int) -> Array:
        """Return a float32 buffer, which the next call with the same `name` overwrites."""
        if name not in self._arrays or self._arrays[name].size < size:
            self._arrays[name] = allocate_aligned(size)
        return self._arrays[name][:size]

    def get_rows(self, name: object, *shape: int) -> Array:
        """Return the buffer `name` as [*shape, PANEL]."""
        return self.get_elements(name, math.prod(shape) * PANEL).reshape(*shape, PANEL)


def to_panels(items: Array, channels: Array, pixels: Array, scratch: Scratch) -> Array:
    """Return the windows of items[item, feature], one per lane, in the scratch buffer "source"."""
    out = scratch.get_rows("source", -(-len(items) * len(pixels) // PANEL), len(channels) * pixels.shape[1])
    values = np.ascontiguousarray(items, np.float32).view()
    values.flags.writeable = False  # avoids compiling the kernel for both writable and read-only arrays
    panels.fill_panels(values, channels, pixels, out)
    return out


def from_panels(rows: Array, count: int) -> Array:
    """Return the first `count` lanes of rows[panel, row, PANEL], as [lane, row]."""
    return rows.swapaxes(1, 2).reshape(-1, rows.shape[1])[:count]


@dataclass(frozen=True)
class InputLayout:
    """The rows of a layer's inputs: channel c of pixel p is in row channels[c] + pixel_rows[p]."""

    channels: Array
    pixel_rows: Array
    windows: Windows


class DirectProduct:
    def __init__(self, layout: InputLayout, output_count: int) -> None:
        self.channels = layout.channels
        self.pixels = layout.windows.compute_pixel_indices(layout.pixel_rows)
        self.depth = len(self.channels) * self.pixels.shape[1]
        self.stride = round_up(output_count, TILE)
        self.row_count = len(self.pixels) * self.stride
        self.window_rows = np.arange(len(self.pixels)) * self.stride
        """The first row of each window's outputs."""
        self.cost = self.row_count * self.depth

    @classmethod
    def from_dense_shape(cls, output_count: int, input_count: int) -> DirectProduct:
        layout = InputLayout(np.arange(input_count), np.zeros(1, np.int64), build_pointwise_windows(1))
        return cls(layout, output_count)

    def compute_input_rows(self) -> Array:
        """Return the source row of each [window, input], or `PADDING`."""
        pixels = self.pixels[:, None].astype(np.int32)
        rows = np.where(pixels == PADDING, PADDING, pixels + self.channels[:, None].astype(np.int32))
        return rows.reshape(len(rows), -1)

    def pack_weights(self, matrix: Array) -> Array:
        return direct.pack_weights(matrix)

    def multiply(self, source: Array, weights: Array, bias: Array, scratch: Scratch, out: Array) -> None:
        patch, weight_offsets = scratch.get_rows("work", self.depth), np.empty(self.depth, np.int64)
        direct.convolve_direct(source, self.channels, self.pixels, weights, bias, patch, weight_offsets, out)


class WinogradProduct:
    def __init__(self, layout: InputLayout, output_count: int) -> None:
        windows = layout.windows
        height, width = (winograd.SIDE + 1 - taps for taps in windows.taps)
        self._taps, self._size = windows.taps, (height, width)
        counts = math.ceil(windows.counts[0] / height), math.ceil(windows.counts[1] / width)
        patches = replace(windows, taps=(winograd.SIDE,) * 2, counts=counts, strides=(height, width))
        self.channels = layout.channels
        self.pixels = np.ascontiguousarray(patches.compute_pixel_indices(layout.pixel_rows))
        stride = round_up(output_count, TILE)
        self.row_count = patches.count * height * width * stride
        by_patch = np.arange(0, self.row_count, stride).reshape(*counts, height, width)
        by_line = by_patch.swapaxes(1, 2).reshape(counts[0] * height, -1)
        self.window_rows = by_line[: windows.counts[0], : windows.counts[1]].ravel()
        depth = len(self.channels)
        self.cost = patches.count * (winograd.POINTS * depth * stride + _TRANSFORM_COST * (depth + stride))

    @staticmethod
    def supports_layout(layout: InputLayout) -> bool:
        windows = layout.windows
        if windows.strides != (1, 1) or windows.dilations != (1, 1):
            return False
        sizes = range(winograd.SIDE + 1 - winograd.MAX_OUTPUTS, winograd.SIDE)
        return all(taps in sizes for taps in windows.taps)

    def pack_weights(self, matrix: Array) -> Array:
        return winograd.transform_filters(matrix.reshape(len(matrix), -1, *self._taps))

    def multiply(self, source: Array, weights: Array, bias: Array, scratch: Scratch, out: Array) -> None:
        buffer = scratch.get_rows("work", winograd.count_scratch_rows(len(self.channels)))
        winograd.convolve_patches(source, self.channels, self.pixels, weights, bias, *self._size, buffer, out)


Product = DirectProduct | WinogradProduct


def select_product(layout: InputLayout, output_count: int) -> Product:
    """Return the algorithm with the lowest multiplication count."""
    products: list[Product] = [DirectProduct(layout, output_count)]
    if WinogradProduct.supports_layout(layout):
        products.append(WinogradProduct(layout, output_count))
    return min(products, key=lambda product: product.cost)

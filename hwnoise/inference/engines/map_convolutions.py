"""A convolution on feature maps [image, y, x, channel], computed directly or by Winograd's algorithm."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.chain_plan import Shapes
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.engines.windows import Windows
from hwnoise.inference.graph import get_attributes
from hwnoise.inference.layers import Layer
from hwnoise.kernels.buffers import allocate_aligned
from hwnoise.kernels.feature_maps import product, winograd
from hwnoise.kernels.simd import LANES

_TRANSFORM_COST = 500
"""The cost, in multiplications, of the input or output transform of one channel of a patch."""
_WEIGHT_READ_COST = 16
"""The cost, in multiplications, of reading one weight from main memory."""
_CACHED_WEIGHT_COUNT = 2**18
_CACHED_PASS_PATCHES, _MAX_PASS_PATCHES = 24, 96
"""Patches per pass: few enough to stay in cache, or enough to amortise weights that do not."""


class MapConvolution(ABC):
    """The geometry of a layer. `cost` is in multiplications per batch."""

    cost: int
    packed_weight_count: int

    def __init__(self, windows: Windows, filter_shape: tuple[int, ...]) -> None:
        self._windows, (self._output_count, self._channel_count, *_) = windows, filter_shape

    def _allocate_output(self, image_count: int) -> Array:
        return allocate_aligned(image_count, *self._windows.counts, self._output_count)

    @abstractmethod
    def pack_filters(self, filters: Array) -> Array:
        """Return filters[output, channel, y, x] as the `weights` of `convolve_maps`."""

    @abstractmethod
    def convolve_maps(self, maps: Array, weights: Array, scratch: Scratch) -> Array:
        """Return the convolution of `maps`, without a bias."""


class DirectConvolution(MapConvolution):
    def __init__(self, windows: Windows, filter_shape: tuple[int, ...], batch_size: int) -> None:
        super().__init__(windows, filter_shape)
        self.packed_weight_count = math.prod(filter_shape)
        self.cost = self.packed_weight_count * max(_WEIGHT_READ_COST, batch_size * windows.count)
        spans = np.subtract(windows.counts, 1) * windows.strides
        extents = spans + np.subtract(windows.taps, 1) * windows.dilations + 1
        self._padded_size = tuple(np.maximum(extents, np.add(windows.size, windows.pads)).tolist())
        pixels = replace(windows, size=self._padded_size, pads=(0, 0)).compute_pixel_indices()
        self._corners = pixels[:, 0] * self._channel_count
        self._offsets = (pixels[0, :, None] * self._channel_count + np.arange(self._channel_count)).ravel()

    def pack_filters(self, filters: Array) -> Array:
        return product.pack_columns(filters.transpose(2, 3, 1, 0).reshape(-1, len(filters)))

    def convolve_maps(self, maps: Array, weights: Array, scratch: Scratch) -> Array:
        padded, out = maps, self._allocate_output(len(maps))
        if self._padded_size != maps.shape[1:3]:
            (top, left), (height, width) = self._windows.pads, self._windows.size
            padded = allocate_aligned(len(maps), *self._padded_size, self._channel_count)
            padded[:, top : top + height, left : left + width] = maps
        corners = (np.arange(len(maps))[:, None] * padded[0].size + self._corners).ravel()
        product.convolve_windows(
            padded.ravel(), corners, self._offsets, weights, out.reshape(len(corners), -1)
        )
        return out


class WinogradConvolution(MapConvolution):
    def __init__(self, windows: Windows, filter_shape: tuple[int, ...], batch_size: int) -> None:
        super().__init__(windows, filter_shape)
        steps = (winograd.OUTPUT_SIDE,) * 2
        counts = tuple(math.ceil(count / winograd.OUTPUT_SIDE) for count in windows.counts)
        inputs = replace(windows, taps=(winograd.SIDE,) * 2, counts=counts, strides=steps)
        outputs = replace(inputs, size=windows.counts, taps=steps, pads=(0, 0))
        self._input_pixels = inputs.compute_pixel_indices() * self._channel_count
        self._output_pixels = outputs.compute_pixel_indices() * self._output_count
        self.packed_weight_count = weight_count = winograd.POINTS * self._channel_count * self._output_count
        self._max_patch_count = (
            _MAX_PASS_PATCHES if weight_count > _CACHED_WEIGHT_COUNT else _CACHED_PASS_PATCHES
        )
        patch_count = batch_size * inputs.count
        transform_cost = _TRANSFORM_COST * (self._channel_count + self._output_count)
        self.cost = weight_count * max(_WEIGHT_READ_COST, patch_count) + patch_count * transform_cost

    @staticmethod
    def is_supported(windows: Windows, channel_count: int) -> bool:
        is_dense = windows.strides == windows.dilations == (1, 1)
        return is_dense and windows.taps == winograd.TAPS and channel_count % LANES == 0

    def pack_filters(self, filters: Array) -> Array:
        return winograd.transform_filters(filters)

    def convolve_maps(self, maps: Array, weights: Array, scratch: Scratch) -> Array:
        out, total_count = self._allocate_output(len(maps)), len(maps) * len(self._input_pixels)
        # The passes have equal sizes, and even ones, which the register tiles cover exactly.
        pass_count = math.ceil(total_count / self._max_patch_count)
        patch_count = 2 * math.ceil(total_count / pass_count / 2)
        size = winograd.count_scratch_elements(patch_count, self._channel_count, self._output_count)
        winograd.convolve_patches(
            maps.reshape(len(maps), -1),
            self._input_pixels,
            self._output_pixels,
            np.arange(patch_count) * self._channel_count,
            np.arange(self._channel_count),
            weights,
            np.zeros(self._channel_count, np.float32),
            scratch.get_elements("work", size),
            out.reshape(len(maps), -1),
        )
        return out


def select_convolution(layer: Layer, shapes: Shapes, batch_size: int) -> MapConvolution | None:
    """Return the algorithm with the lowest cost, or None if the kernels do not support `layer`."""
    attributes, filter_shape = get_attributes(layer.node), layer.weights.shape
    if not (
        layer.op_type == "Conv"
        and layer.is_single_product
        and layer.weight_index == 1
        and layer.bias is not None
        and layer.weights.dtype == np.float32
        and len(filter_shape) == 4
        and attributes.get("group", 1) == 1
        and filter_shape[0] % product.BLOCK_WIDTH == 0
    ):
        return None
    size, counts = shapes[layer.input_name][2:], shapes[layer.node.output[0]][2:]
    windows = Windows.from_node(attributes, size, filter_shape[2:], counts)
    algorithms: list[MapConvolution] = [DirectConvolution(windows, filter_shape, batch_size)]
    if WinogradConvolution.is_supported(windows, filter_shape[1]):
        algorithms.append(WinogradConvolution(windows, filter_shape, batch_size))
    return min(algorithms, key=lambda algorithm: algorithm.cost)

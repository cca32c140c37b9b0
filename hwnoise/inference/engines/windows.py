"""The input pixels of each output of a convolution or pooling node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwnoise.core.types import Array

PADDING = -1


@dataclass(frozen=True)
class Windows:
    """A sliding window over a feature map with any number of axes."""

    size: tuple[int, ...]
    taps: tuple[int, ...]
    counts: tuple[int, ...]
    """The number of windows along each axis."""
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """The leading padding of each axis. `counts` determines the trailing padding."""

    @classmethod
    def from_node(
        cls, attributes: Mapping[str, Any], size: Sequence[int], taps: Sequence[int], counts: Sequence[int]
    ) -> Windows:
        """Build windows from an ONNX node's attributes and the sizes of its input, kernel and output."""
        strides, dilations = (tuple(attributes.get(key, [1] * len(size))) for key in ("strides", "dilations"))
        pads = tuple(attributes.get("pads", [0] * len(size)))[: len(size)]
        if (mode := attributes.get("auto_pad")) in (b"SAME_UPPER", b"SAME_LOWER"):
            extent = (np.array(counts) - 1) * strides + (np.array(taps) - 1) * dilations + 1
            pads = tuple((np.maximum(extent - size, 0) + (mode == b"SAME_LOWER")) // 2)
        return cls(tuple(size), tuple(taps), tuple(counts), strides, dilations, pads)

    def compute_pixel_indices(self, rows: Array | None = None) -> Array:
        """Return [window, tap]: each pixel's flat index, or its entry in `rows`, or `PADDING`."""
        indices, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        for axis, length in enumerate(self.size):
            starts = np.arange(self.counts[axis]) * self.strides[axis] - self.pads[axis]
            coordinates = (starts[:, None] + np.arange(self.taps[axis]) * self.dilations[axis])[:, None, :]
            shape = len(indices) * self.counts[axis], -1
            indices = (indices[:, None, :, None] * length + coordinates).reshape(shape)
            inside = (inside[:, None, :, None] & (coordinates >= 0) & (coordinates < length)).reshape(shape)
        if rows is not None:
            indices = rows.take(indices, mode="clip")
        return np.where(inside, indices, PADDING)

    @property
    def count(self) -> int:
        return math.prod(self.counts)


def compute_transposed_pixels(
    attributes: Mapping[str, Any], size: Sequence[int], taps: Sequence[int], counts: Sequence[int]
) -> Array:
    """Return the [window, tap] pixel indices of a ConvTranspose: a convolution of the upsampled input."""
    rank = len(size)
    strides, dilations = (np.array(attributes.get(key, [1] * rank)) for key in ("strides", "dilations"))
    upsampled_size, extent = (np.array(size) - 1) * strides + 1, (np.array(taps) - 1) * dilations
    pads, mode = np.array(attributes.get("pads", [0] * rank)[:rank]), attributes.get("auto_pad")
    if "output_shape" in attributes or mode in (b"SAME_UPPER", b"SAME_LOWER"):
        total = np.maximum(upsampled_size + extent + attributes.get("output_padding", 0) - counts, 0)
        pads = (total + (mode != b"SAME_UPPER")) // 2
    rows = np.full(upsampled_size, PADDING)
    rows[tuple(slice(None, None, stride) for stride in strides)] = np.arange(math.prod(size)).reshape(size)
    windows = Windows(
        rows.shape, tuple(taps), tuple(counts), (1,) * rank, tuple(dilations), tuple(extent - pads)
    )
    return np.ascontiguousarray(windows.compute_pixel_indices(rows.ravel())[:, ::-1])


def replace_padding(pixels: Array) -> Array:
    """Return pixels[window, tap] with a pixel of the same window for each `PADDING`, as a maximum allows."""
    return np.where(pixels == PADDING, pixels.max(axis=1, keepdims=True), pixels)


def build_pointwise_windows(count: int) -> Windows:
    """Return one single-tap window per pixel."""
    return Windows((count,), (1,), (count,), (1,), (1,), (0,))

"""The geometry of a convolution, and its input windows as vectors."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class Convolution(NamedTuple):
    """Each tuple has one entry per spatial axis."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilations: tuple[int, ...]
    output_padding: tuple[int, ...]
    group_count: int
    is_transposed: bool

    @property
    def extents(self) -> list[int]:
        """The distance from the first tap to the last."""
        return [(taps - 1) * dilation for taps, dilation in zip(self.taps, self.dilations, strict=True)]

    def compute_output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(size, self.extents, self.strides, self.padding, self.output_padding, strict=True)
        return tuple(
            (length - 1) * stride - 2 * padding + extent + extra + 1
            if self.is_transposed
            else (length + 2 * padding - extent - 1) // stride + 1
            for length, extent, stride, padding, extra in axes
        )

    def extract_windows(self, inputs: Tensor) -> Tensor:
        """Return the windows of inputs[item, channel, ...] as [group, item and window, channel and tap]."""
        rank, strides, pads = len(self.taps), self.strides, [(size, size) for size in self.padding]
        if self.is_transposed:  # a convolution of the upsampled input, with the taps reversed
            size = [(length - 1) * step + 1 for length, step in zip(inputs.shape[2:], strides, strict=True)]
            upsampled = inputs.new_zeros(*inputs.shape[:2], *size)
            upsampled[slice(None), slice(None), *(slice(None, None, step) for step in strides)] = inputs
            axes = zip(self.extents, self.padding, self.output_padding, strict=True)
            pads = [(extent - padding, extent - padding + extra) for extent, padding, extra in axes]
            inputs, strides = upsampled, (1,) * rank
        windows = functional.pad(inputs, [size for pair in reversed(pads) for size in pair])
        for axis, extent in enumerate(self.extents):
            windows = windows.unfold(2 + axis, extent + 1, strides[axis])[..., :: self.dilations[axis]]
        if self.is_transposed:
            windows = windows.flip(list(range(-rank, 0)))
        grouped: Tensor = windows.unflatten(1, (self.group_count, -1)).movedim(2, 2 + rank).transpose(0, 1)
        return grouped.reshape(
            self.group_count, -1, inputs.shape[1] // self.group_count * math.prod(self.taps)
        )

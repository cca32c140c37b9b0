"""The regions of an image that form channels."""

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer


class Regions:
    """Maps between an image of `shape` and one value per channel.

    `regions` is a grid (rows, columns) that tiles the image, an array [channel, 4] of rectangles
    (x, y, width, height), or an integer image that holds each pixel's channel, with -1 for unused pixels.
    """

    def __init__(self, name: str, regions: ArrayLike, shape: tuple[int, int]) -> None:
        self.name, self.shape, self.grid = name, shape, None
        array = validate_array(name, regions)
        if (array != array.round()).any():
            raise InputError(f"{name} must hold integers, but holds {array[array != array.round()][0]:g}.")
        array = array.astype(int)
        if array.shape == (2,):
            self.grid = tuple(
                validate_integer(name, n, 1, size) for n, size in zip(array, shape, strict=True)
            )
            rows, columns = (np.arange(size) * n // size for n, size in zip(array, shape, strict=True))
            self._labels = rows[:, None] * array[1] + columns
        elif array.shape == shape:
            self._labels = np.maximum(array, -1)
        elif array.ndim == 2 and array.shape[1] == 4:
            self._labels = self._label_rectangles(array)
        else:
            raise InputError(
                f"{name} must be (rows, columns), rectangles [channel, 4] or labels of shape {shape}, "
                f"not of shape {array.shape}."
            )
        self._pixels = np.flatnonzero(self._labels >= 0)
        self._pixel_channels = self._labels.ravel()[self._pixels]
        channels, self._sizes = np.unique(self._pixel_channels, return_counts=True)
        self.channel_count = len(channels)
        if not len(channels) or channels[-1] != len(channels) - 1:
            raise InputError(f"{name} must number its {len(channels):,} channels from 0, without gaps.")

    def _label_rectangles(self, rectangles: Array) -> Array:
        labels, (height, width) = np.full(self.shape, -1), self.shape
        for channel, (x, y, dx, dy) in enumerate(rectangles.tolist()):
            location = f"{self.name}[{channel}] = {(x, y, dx, dy)}"
            if not (0 <= x < x + dx <= width and 0 <= y < y + dy <= height):
                raise InputError(f"{location} is not inside the image of width {width} and height {height}.")
            if (other := labels[y : y + dy, x : x + dx].max()) >= 0:
                raise InputError(f"{location} overlaps region {other}.")
            labels[y : y + dy, x : x + dx] = channel
        return labels

    def expand_levels(self, levels: Array) -> Array:
        """Return the image in which each region has its level, and unused pixels are 0."""
        return np.asarray(np.append(levels, levels.dtype.type(0))[self._labels])

    def reduce_image(self, image: ArrayLike, full_scale: float) -> Array:
        """Return each region's mean; `full_scale` if any pixel reaches that, so that it is flagged."""
        if (pixels := np.asarray(image)).shape != self.shape:
            raise ValueError(f"the image has the shape {pixels.shape}, expected {self.shape}")
        values = pixels.ravel()[self._pixels]
        means = np.bincount(self._pixel_channels, values) / self._sizes
        means[self._pixel_channels[values >= full_scale]] = full_scale
        return means


def describe_camera(source: Regions | None, camera: Regions, full_scale: float) -> dict[str, object]:
    """Return the settings of `bench_from_arrays` derived from the regions and the camera's range."""
    if source is not None and source.channel_count != camera.channel_count:
        raise InputError(
            f"{source.name} has {source.channel_count:,} channels, {camera.name} {camera.channel_count:,}."
        )
    scale = {"response": (0, full_scale), "reading_range": (-1, full_scale)}
    return scale | {"channel_count": camera.channel_count, "frame_shape": camera.grid}

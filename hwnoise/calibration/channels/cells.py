"""The readings of a parallel bench, and their statistics per cell: one level of one channel."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.runfile.storage import check_memory

UNBOUNDED = 1e30
_RAIL_FRACTION, _MIN_RAIL_COUNT = 0.2, 3
"""A channel's extreme reading is a rail if this fraction and count of a cell equal it."""
_SMOOTHING_DOF = 200


@dataclass(frozen=True)
class Frames:
    """Readings in acquisition order."""

    level_indices: Array
    """[frame] if all channels have the same level, and otherwise [frame, channel]."""
    values: Array
    """[frame, channel], as float32."""
    is_flagged: Array


@dataclass(frozen=True)
class Cells:
    """Arrays are [level, channel] unless stated otherwise."""

    counts: Array
    """[level]."""
    mean: Array
    variance: Array
    residuals: Array
    """[level, repeat, channel], padded with zeros."""
    reading_range: Array
    """[2, channel]: the rails at which each channel clips, or -UNBOUNDED and UNBOUNDED."""
    is_clipped: Array
    """[2, level, channel]: whether any reading is at the lower rail, and at the upper rail or flagged."""

    @property
    def dof(self) -> Array:
        """[level, 1]."""
        return self.counts[:, None] - 1.0

    @property
    def is_usable(self) -> Array:
        """Whether the variance is that of the unclipped noise."""
        return np.asarray(~self.is_clipped.any(axis=0) & (self.variance > 0))

    def build_smoothing_window(self) -> Array:
        """Return [level, level]: 1 for the adjacent levels that together give a stable variance."""
        levels, radius = np.arange(len(self.counts)), math.ceil(_SMOOTHING_DOF / self.dof.mean()) // 2
        return np.asarray(np.abs(levels - levels[:, None]) <= radius, float)

    def smooth_variance(self, variance: Array) -> Array:
        """Average `variance` over adjacent usable levels, for weights that assume no law."""
        window, is_usable = self.build_smoothing_window() * self.dof.T, self.is_usable
        sums, weights = window @ (variance * is_usable), window @ is_usable
        return np.where(is_usable & (sums > 0), sums / np.maximum(weights, 1), np.inf)


def summarise_cells(frames: Frames, level_count: int) -> Cells:
    counts, channel_count = np.bincount(frames.level_indices, minlength=level_count), frames.values.shape[1]
    check_memory(16 * level_count * int(counts.max()) * channel_count, "The fit of these frames")
    residuals = np.zeros((level_count, counts.max(), channel_count), np.float32)
    mean, is_flagged = np.zeros((level_count, channel_count)), np.zeros((level_count, channel_count), bool)
    extremes = np.array([frames.values.min(axis=0), frames.values.max(axis=0)])
    extreme_counts = np.zeros((2, level_count, channel_count), int)
    order = np.argsort(frames.level_indices, kind="stable")
    for level, rows in enumerate(np.split(order, np.cumsum(counts)[:-1])):
        block, is_flagged[level] = frames.values[rows], frames.is_flagged[rows].any(axis=0)
        # Subtracting one reading first gives a constant channel a variance of exactly zero.
        shifted = block - block[0]
        shift = shifted.mean(axis=0)
        mean[level], residuals[level, : len(rows)] = block[0].astype(float) + shift, shifted - shift
        extreme_counts[:, level] = (block == extremes[:, None]).sum(axis=1, dtype=np.int32)
    variance = np.einsum("lrc,lrc->lc", residuals, residuals) / (counts[:, None] - 1.0)
    has_rail = (extreme_counts >= np.maximum(_RAIL_FRACTION * counts[:, None], _MIN_RAIL_COUNT)).any(axis=1)
    if not variance.any():
        has_rail[:] = False
    elif is_flagged.any():
        is_extreme = frames.values == extremes[:, None]
        has_rail |= (is_extreme & frames.is_flagged).any(axis=1)
    is_clipped = has_rail[:, None] & (extreme_counts > 0)
    is_clipped[1] |= is_flagged & ~is_clipped[0]
    reading_range = np.where(has_rail, extremes, [[-UNBOUNDED], [UNBOUNDED]])
    return Cells(counts, mean, variance, residuals, reading_range, is_clipped)

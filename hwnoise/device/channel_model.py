"""The per-channel part of a parallel bench's twin. See `docs/explanation/twin-models.md`."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import model_validator

from hwnoise.core.settings import Settings
from hwnoise.core.stored_array import StoredArray
from hwnoise.core.types import Array

MAX_CHANNELS = 2**15
MAX_NOISE_RANK = 6


class ChannelModel(Settings):
    """Noise arrays are relative to the terms of the twin's [neurons] table, so those remain settings."""

    drive_range: tuple[float, float]
    curves: StoredArray
    """[channel, knot]: the response x before crosstalk, at evenly spaced drives that span `drive_range`."""
    offsets: StoredArray
    """[channel]: the constant part of the detected signal m."""
    dark: StoredArray
    """[channel]: the reading for m = 0."""
    reading_range: StoredArray
    """[2, channel]: the minimum and the maximum reading."""
    crosstalk_sources: StoredArray
    """[channel, entry]: the channels whose x reaches each detector, including the detector's channel."""
    crosstalk_weights: StoredArray
    stray_light: StoredArray
    """[channel]: the weight of the mean x of all channels."""
    law_factors: StoredArray
    """[3, channel]: each channel's D_A, D_S and D_M, divided by the twin's `d_a`, `d_s` and `d_m`."""
    loadings: StoredArray
    """[2, mode, channel]: each common mode's weights, in units of sqrt(d_a_common) and sqrt(d_m_common) m."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.curves.ndim != 2 or self.curves.shape[1] < 2 or not 1 <= len(self.curves) <= MAX_CHANNELS:
            raise ValueError(f"curves must be [channel, knot] with 2 or more knots, not {self.curves.shape}")
        if self.drive_range[0] >= self.drive_range[1]:
            raise ValueError(f"drive_range must run from low to high, not {list(self.drive_range)}")
        count, sources = self.channel_count, self.crosstalk_sources
        rank = min(self.loadings.size // (2 * count), MAX_NOISE_RANK)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("offsets", "dark", "stray_light"), (count,))
        shapes |= dict.fromkeys(("crosstalk_sources", "crosstalk_weights"), (count, sources.size // count))
        shapes |= {"reading_range": (2, count), "law_factors": (3, count), "loadings": (2, rank, count)}
        for name, shape in shapes.items():
            if (actual := getattr(self, name).shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, not {actual}")
        if (invalid_indices := np.setdiff1d(sources, np.arange(count))).size:
            raise ValueError(
                f"crosstalk_sources must hold channel indices from 0 to {count - 1}, "
                f"not {invalid_indices[0]:g}"
            )
        if (self.law_factors < 0).any():
            raise ValueError(f"law_factors must not be negative, but reaches {self.law_factors.min():g}")
        return self

    @property
    def channel_count(self) -> int:
        return len(self.curves)

    @cached_property
    def segments(self) -> Array:
        """[channel, segment, 4]: each segment's cubic in its fraction from 0 to 1, highest power first."""
        from scipy.interpolate import Akima1DInterpolator

        knots = np.arange(self.curves.shape[1])
        spline = Akima1DInterpolator(knots, self.curves.T.astype(float), method="makima")
        return np.ascontiguousarray(spline.c.transpose(2, 1, 0), np.float32)

    def evaluate_curves(self, drives: Array) -> Array:
        """Return x for drives[..., channel], which may omit the last channels."""
        (low, high), segment_count = self.drive_range, self.segments.shape[1]
        positions = np.clip((drives - low) / (high - low), 0, 1) * segment_count
        indices = np.minimum(positions.astype(int), segment_count - 1)
        coefficients = np.moveaxis(self.segments[np.arange(drives.shape[-1]), indices], -1, 0)
        return np.asarray(np.polyval(coefficients, positions - indices))

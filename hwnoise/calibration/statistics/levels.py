"""The mean and variance of the response at each drive level, and the assignment of readings to levels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.pool import map_blocks

_CHUNK_SIZE = 2**18
_MIN_SLICE_LENGTH = 256
_FLOAT32_RESOLUTION = 1e-7
"""Relative to the range of the readings."""
_FLOAT64_RESOLUTION = 1e-13


@dataclass(frozen=True)
class Levels:
    """One entry per level, in order of drive."""

    drive: Array
    mean: Array
    variance: Array
    """Includes the slow noise that the sample variance of a finite series omits."""
    sample_variance: Array
    count: Array
    dof: Array
    """Of the variance: count - 1 for independent Gaussian readings, and less otherwise."""
    mean_error: Array
    reasons: Array
    """The reason for excluding each level; an empty string for a level in use."""
    difference_variance: Array
    """Half the mean squared first difference; NaN unless the levels' time correlations differ."""
    difference_dof: Array

    @classmethod
    def from_moments(cls, drive: Array, mean: Array, variance: Array, count: Array) -> Self:
        """Return the levels of independent Gaussian readings."""
        with np.errstate(divide="ignore", invalid="ignore"):
            error = np.sqrt(variance / count)
        reasons = np.where(count < 2, "fewer than two readings", "").astype(object)
        unknown = np.full(len(drive), np.nan)
        return cls(drive, mean, variance, variance, count, count - 1.0, error, reasons, unknown, unknown)

    def __len__(self) -> int:
        return len(self.drive)

    @property
    def used(self) -> Array:
        return np.asarray(self.reasons == "")

    @property
    def exclusion_summary(self) -> str:
        """The distinct reasons for exclusion, without the per-level percentages."""
        return "; ".join(dict.fromkeys(reason.split(" of its ")[-1] for reason in self.reasons if reason))

    def exclude_levels(self, mask: Array, reason: str) -> Self:
        return replace(self, reasons=np.where(mask & self.used, reason, self.reasons))

    def __getitem__(self, mask: Array) -> Self:
        return type(self)(**{name: values[mask] for name, values in vars(self).items()})

    @property
    def min_deviation(self) -> float:
        """The standard deviation below which scatter is floating-point rounding, not noise."""
        used = self.used if self.used.any() else slice(None)
        mean, deviation = self.mean[used], np.sqrt(self.variance[used])
        minimum = _FLOAT32_RESOLUTION * float(max(np.ptp(mean), deviation.max()) or np.abs(mean).max() or 1.0)
        # An autoranging meter resolves small levels far better than large ones.
        resolved = deviation[deviation > _FLOAT64_RESOLUTION * np.abs(mean)]
        if deviation.max() > minimum and len(resolved):
            minimum = min(minimum, float(resolved.min()) / 10)
        return max(minimum, _FLOAT64_RESOLUTION * float(np.abs(mean).max()) / 100)

    def select_for_fit(self) -> Self:
        """Return the levels in use, with variances and errors clipped above zero so that they can divide."""
        levels = self[self.used]
        minimum = levels.min_deviation
        variance, mean_error = np.maximum(levels.variance, minimum**2), np.maximum(levels.mean_error, minimum)
        return replace(levels, variance=variance, mean_error=mean_error)

    def compute_inverse_deviation(self, min_variance: float = 0.0) -> Array:
        """Return 1 / standard deviation; zero at levels that are excluded or not above `min_variance`."""
        is_noisy = self.used & (self.variance > min_variance)
        return np.asarray(np.divide(1, np.sqrt(self.variance), out=np.zeros(len(self)), where=is_noisy))


@dataclass(frozen=True)
class Grouping:
    """The drive of each level, and the level index of each reading."""

    drive: Array
    index: Array

    def map_chunks[T](self, function: Callable[[Array, slice], T]) -> list[T]:
        """Call `function` with the level indices and the slice of each chunk of the flattened readings."""
        flat = self.index.ravel()
        return map_chunks(lambda chunk: function(flat[chunk].astype(np.intp), chunk), flat.size)

    def _sum_by_level(self, get_values: Callable[[Array, slice], Array | None]) -> Array:
        sums = self.map_chunks(
            lambda index, chunk: np.bincount(index, get_values(index, chunk), len(self.drive))
        )
        return np.asarray(sum(sums))

    @cached_property
    def count(self) -> Array:
        return self._sum_by_level(lambda index, chunk: None)

    def compute_mean(self, values: Array) -> Array:
        flat = values.ravel()
        return np.asarray(self._sum_by_level(lambda index, chunk: flat[chunk]) / self.count.clip(1))

    def compute_moments(self, values: Array) -> tuple[Array, Array]:
        """Return each level's mean and sample variance."""
        flat, mean = values.ravel(), self.compute_mean(values)
        squares = self._sum_by_level(lambda index, chunk: (flat[chunk] - mean[index]) ** 2)
        return mean, squares / (self.count - 1).clip(1)

    def compute_fraction(self, mask: Array) -> Array:
        """Return the fraction of each level's readings for which `mask` is true."""
        return np.asarray(self[mask].count / self.count.clip(1))

    def __getitem__(self, selection: Array | tuple[slice, slice]) -> Grouping:
        return Grouping(self.drive, self.index[selection])

    @cached_property
    def is_blocked(self) -> bool:
        """Whether most readings follow a reading of the same level."""
        flat = self.index.ravel()
        return bool(np.count_nonzero(flat[1:] != flat[:-1]) < flat.size / 8)

    def split_by_level(self, values: Array) -> list[Array]:
        """Return each level's `values` in acquisition order."""
        flat_index, flat = self.index.ravel(), values.ravel()
        if self.is_blocked:
            starts = np.flatnonzero(flat_index[1:] != flat_index[:-1]) + 1
            if len(starts) < flat.size / _MIN_SLICE_LENGTH:
                runs = [[flat[:0]] for _ in self.drive]
                for level, run in zip(flat_index[np.append(0, starts)], np.split(flat, starts), strict=True):
                    runs[level].append(run)
                return [parts[1] if len(parts) == 2 else np.concatenate(parts) for parts in runs]

        def split_chunk(chunk: slice) -> list[Array]:
            stops = np.cumsum(np.bincount(flat_index[chunk], minlength=len(self.drive)))
            return np.split(flat[chunk][np.argsort(flat_index[chunk], kind="stable")], stops[:-1])

        return [np.concatenate(parts) for parts in zip(*map_chunks(split_chunk, flat.size), strict=True)]


def map_chunks[T](function: Callable[[slice], T], size: int) -> list[T]:
    """Call `function` on cache-sized slices, which is several times faster for millions of readings."""
    starts = range(0, max(size, 1), _CHUNK_SIZE)
    return map_blocks(function, [slice(start, start + _CHUNK_SIZE) for start in starts])


def subsample_values(values: Array, max_count: int = 100_000) -> Array:
    """Return at most `max_count` evenly spaced entries of `values`, flattened."""
    return values.ravel()[:: 1 + values.size // max_count]

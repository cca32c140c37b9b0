"""Detection of the step and the rails of the meter's ADC."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.statistics.levels import Grouping, subsample_values
from hwnoise.core.types import Array
from hwnoise.physics.converters import compute_quantisation_variance

_SAMPLE_SIZE = 200_000
_MIN_CODES, _MAX_CODES = 5, 2**18


@dataclass(frozen=True)
class ConverterEstimate:
    step: float | None = None
    minimum: float = -math.inf
    """The smallest reading; it is one of the converter's codes."""
    maximum: float = math.inf
    rails: tuple[float, ...] = ()
    """Those of `minimum` and `maximum` at which readings are clipped."""

    @property
    def variance(self) -> float:
        """The quantisation variance, valid for noise above half a step."""
        return compute_quantisation_variance(self.step or 0.0)

    @property
    def min_resolved_variance(self) -> float:
        """A smaller variance means noise below half a step, and mostly measures the quantisation."""
        return 4 * self.variance


def find_converter(grouping: Grouping, values: Array, flagged: Array) -> ConverterEstimate:
    unflagged = values[~flagged] if flagged.any() else values
    if step := find_step(unflagged):
        mean, variance = grouping.compute_moments(values)
        if step == 1 and _are_photon_counts(grouping, values, mean, variance):
            return ConverterEstimate()
        if (variance < 1e-9 * step**2).all():
            step = None  # Evenly spaced noise-free levels also lie on a grid.
    rails = _find_rails(grouping, values, step)
    return ConverterEstimate(step, float(unflagged.min()), float(unflagged.max()), tuple(rails))


def find_step(values: Array) -> float | None:
    """Return the spacing of the grid on which all `values` lie, if any. Exports round it to a few digits."""
    sample = subsample_values(values, _SAMPLE_SIZE)
    codes = np.unique(sample)
    # After averaging, rounding errors represent one code by several floats.
    codes = codes[np.diff(codes, prepend=-np.inf) > np.ptp(codes) / _MAX_CODES / 10]
    if not _MIN_CODES <= len(codes) <= 0.9 * len(sample):
        return None
    gaps, span = np.diff(codes), codes[-1] - codes[0]
    step = float(np.quantile(gaps, 0.1, method="lower"))
    for _ in range(3):
        multiples = np.round(gaps / step)
        is_small = (multiples >= 1) & (multiples <= 4 * max(1, np.median(multiples)))
        step = float(gaps[is_small].sum() / multiples[is_small].sum())
    is_grid = np.mean(np.abs(gaps / step - np.round(gaps / step).clip(1)) < 0.2) >= 0.95
    return float(span / np.round(gaps / step).sum()) if is_grid and span / step < _MAX_CODES else None


def _find_rails(grouping: Grouping, values: Array, step: float | None) -> list[float]:
    """Return the extreme values with an excess of readings: the rails of a meter that sets no flags."""
    rails = []
    for extreme, inward in ((values.min(), 1), (values.max(), -1)):
        if np.count_nonzero(is_extreme := values == extreme) < 5:
            continue
        count = grouping[is_extreme].count
        adjacent_count = grouping[np.abs(values - (extreme + inward * step)) < step / 2].count if step else 0
        # A level on one code may be noise-free, and the noise of a level on two may be below the step.
        has_other_codes = grouping.count - count - adjacent_count > 0.01 * count
        if ((count - adjacent_count > 2 * np.sqrt(count + adjacent_count)) & has_other_codes).any():
            rails.append(float(extreme))
    return rails


def _are_photon_counts(grouping: Grouping, values: Array, mean: Array, variance: Array) -> bool:
    """Return whether integer `values` are Poisson counts, which are not quantised or clipped at zero."""
    positive = np.flatnonzero((mean > 0) & (grouping.count > 1))
    if values.min() < 0 or not len(positive):
        return False
    lowest, tolerance = positive[np.argmin(mean[positive])], 4 / np.sqrt(grouping.count.clip(1))
    is_poisson = abs(variance[lowest] / mean[lowest] - 1) < 0.1 + 2 * tolerance[lowest]
    zero_fraction = grouping.compute_fraction(values == 0)
    return bool(is_poisson and (np.abs(zero_fraction - np.exp(-mean)) < tolerance / 2).all())

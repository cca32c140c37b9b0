"""Effective sample sizes of levels whose readings are correlated in time or heavy-tailed."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from hwnoise.calibration.statistics.correlation import Correlation, fit_correlation
from hwnoise.calibration.statistics.levels import Levels
from hwnoise.core.types import Array

_MAX_SAMPLED_LEVELS = 256
"""With more levels than this, the correlation is estimated from a subsample of them."""
_MIN_READINGS_FOR_LEVEL_CORRELATION = 1000
_HEAVY_TAIL_KURTOSIS = 0.5


def correct_for_dependence(levels: Levels, scores: list[Array]) -> tuple[Levels, Correlation, bool, float]:
    """Correct the variances, degrees of freedom and errors of `levels`, from each level's z-`scores`.

    Return the corrected levels, their pooled time correlation, whether the correlation differs between
    levels, and the pooled excess kurtosis. The pooled estimates apply unless the levels differ significantly:
    a per-level estimate is correlated with the level's measured variance, so its weights would bias the fit.
    """
    noisy = [index for index, level_scores in enumerate(scores) if level_scores.any()]
    sample = [scores[index] for index in noisy[:: 1 + len(noisy) // _MAX_SAMPLED_LEVELS]]
    pooled, kurtosis = fit_correlation(sample), _compute_excess_kurtosis(sample)
    differs = len(sample) == len(noisy) and _has_unequal_correlations(sample)
    groups = [([index], [scores[index]]) for index in noisy] if differs else [(noisy, sample)] * bool(noisy)
    variance, dof, error = levels.variance.copy(), levels.dof.copy(), levels.mean_error.copy()
    for members, series in groups:
        correlation, count = fit_correlation(series) if differs else pooled, levels.count[members]
        mean_inflation, median_count = correlation.compute_mean_inflation(count), int(np.median(count))
        # The sample variance omits the part of the variance that is in the series' mean.
        variance[members] /= (count - mean_inflation) / (count - 1)
        error[members] = np.sqrt(variance[members] * mean_inflation / count)
        tail_inflation = _compute_tail_inflation(series, median_count, None if differs else kurtosis)
        inflation = max(correlation.compute_variance_inflation(median_count), tail_inflation)
        dof[members] = np.maximum(dof[members] / inflation, 1)
    if differs:
        difference_variance, difference_dof = np.zeros(len(levels)), np.ones(len(levels))
        for index in noisy:
            steps = np.diff(scores[index])
            difference_variance[index] = levels.variance[index] * np.mean(steps**2) / 2
            # Adjacent differences have a reading in common, which removes a third of the degrees of freedom.
            difference_dof[index] = len(steps) / max(1.5, _compute_tail_inflation([steps], len(steps)))
        levels = replace(levels, difference_variance=difference_variance, difference_dof=difference_dof)
    return replace(levels, variance=variance, dof=dof, mean_error=error), pooled, differs, kurtosis


def _compute_tail_inflation(scores: list[Array], count: int, kurtosis: float | None = None) -> float:
    """Return the variance of a sample variance, relative to that of independent Gaussian readings.

    A variance is a mean of squares, so with heavy tails the scatter of the squares determines its error.
    """
    kurtosis = _compute_excess_kurtosis(scores) if kurtosis is None else kurtosis
    if kurtosis < _HEAVY_TAIL_KURTOSIS:
        return 1 + max(kurtosis, 0) / 2
    square_correlation = fit_correlation([series * series for series in scores])
    return (1 + kurtosis / 2) * float(square_correlation.compute_mean_inflation(count)[0])


def _compute_excess_kurtosis(scores: list[Array]) -> float:
    count = sum(map(len, scores))
    fourth_moment = sum(squares @ squares for squares in map(np.square, scores))
    return float(count * fourth_moment / sum(series @ series for series in scores) ** 2 - 3) if count else 0.0


def _has_unequal_correlations(scores: list[Array]) -> bool:
    count = np.array([len(series) for series in scores])
    if len(scores) < 2 or count.min() < _MIN_READINGS_FOR_LEVEL_CORRELATION:
        return False
    # The arcsine of a lag-1 correlation has the variance 1 / count for any correlation.
    angles = np.arcsin([series[1:] @ series[:-1] / (series @ series) for series in scores])
    chi_squared = count @ (angles - np.average(angles, weights=count)) ** 2
    return bool(chdtrc(len(scores) - 1, chi_squared / 2) < 1e-4)

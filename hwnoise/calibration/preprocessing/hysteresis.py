"""The difference between the responses to a rising and to a falling drive."""

import numpy as np
from scipy.special import chdtri

from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.statistics.correlation import fit_correlation
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_MIN_LEVELS, _MIN_BRANCH_READINGS = 3, 2
_SIGNIFICANCE = 1e-5
_MIN_FRACTION = 0.005
_MAX_REMOVABLE_GAP, _MIN_INTERPOLATED_GAP = 0.125, 0.02
"""Of the response range. Branches that are further apart have different outputs, and so different noise."""


def fit_hysteresis(
    clean: CleanReadings, values: Array, rising: Array, dwell: int
) -> tuple[Array, float, list[Nuisance]] | None:
    """Return each reading's branch offset, the fraction of the degrees of freedom absorbed, and the report.

    `values` are the readings of `clean` without their dependence on the drive's rate removed. `rising` is
    their direction, and `dwell` the number of consecutive readings at one level.
    """
    level_count, span = len(clean.levels), np.ptp(clean.levels.mean[clean.levels.used])
    branches = Grouping(clean.grouping.drive.repeat(2), 2 * clean.grouping.index + rising)
    valid = branches if clean.valid_grouping is clean.grouping else branches[clean.is_valid]
    mean, variance = (part.reshape(-1, 2) for part in valid.compute_moments(clean.select_valid(values)))
    count = valid.count.reshape(-1, 2) * clean.levels.used[:, None]
    is_known = count >= _MIN_BRANCH_READINGS
    if not span or not is_known.any(axis=0).all():
        return None
    is_shared = is_known.all(axis=1) & (variance.sum(axis=1) > clean.levels.min_deviation**2)
    has_two_curves = is_known.sum(axis=0).min() >= _MIN_LEVELS
    if not (has_two_curves or is_shared.any()):
        return None
    if has_two_curves and np.count_nonzero(is_shared) < max(_MIN_LEVELS, level_count / 4):
        gap = _interpolate_gap(clean.levels.drive, mean, np.sqrt(variance / count.clip(1)), is_known)
        return _report_branches(gap, span, values) if gap > _MIN_INTERPOLATED_GAP * span else None

    gaps, shared_count = (mean[:, 0] - mean[:, 1])[is_shared], count[is_shared]
    pooled = np.average(variance[is_shared], 1, shared_count - 1)
    chi_squared = float(np.sum(gaps**2 / pooled / (1 / shared_count).sum(axis=1)))
    dof = shared_count.sum(axis=1).mean() - 2
    threshold = chdtri(len(gaps), _SIGNIFICANCE) * (1 + 10 / dof)
    if chi_squared < threshold + _MIN_FRACTION * count.sum():
        return None
    # Slow noise also separates the means of two visits.
    window = np.s_[:, : clean.head_scores.shape[1]]
    index = branches.index[window]
    scale = clean.inverse_deviation[index // 2] * clean.is_valid[window]
    inflation = fit_correlation([(values[window] - mean.ravel()[index]) * scale]).compute_mean_inflation(
        dwell
    )
    if chi_squared < threshold * inflation.item():
        return None
    if (gap := float(np.quantile(abs(gaps), 0.9))) > _MAX_REMOVABLE_GAP * span:
        return _report_branches(gap, span, values)
    level_mean = (mean * count).sum(axis=1) / count.sum(axis=1).clip(1)
    offsets = ((mean - level_mean[:, None]) * is_shared[:, None]).ravel()[branches.index]
    gap = float(np.sqrt(np.mean(gaps**2)))
    description = (
        f"The sweeps up and down differ by {gap:.3g} rms (hysteresis, delay or drift); the noise is that "
        "about each branch, and the twin has their mean."
    )
    return offsets, len(gaps) / (count.sum() - level_count), [Nuisance("hysteresis", description, gap)]


def _interpolate_gap(drive: Array, mean: Array, error: Array, is_known: Array) -> float:
    """Return a high quantile of the significant gaps between branches that have different drives."""
    falling, rising = is_known.T
    inside = falling & (drive >= drive[rising][0]) & (drive <= drive[rising][-1])
    if np.count_nonzero(inside) < _MIN_LEVELS:
        return 0.0
    other, other_error = (np.interp(drive[inside], drive[rising], part[rising, 1]) for part in (mean, error))
    # The second differences bound the error of a linear interpolation.
    curvature = np.interp(drive[inside], drive[rising][1:-1], abs(np.diff(mean[rising, 1], 2)))
    tolerance = 4 * np.hypot(error[inside, 0], other_error) + curvature
    gaps = abs(mean[inside, 0] - other)
    return float(np.quantile(gaps * (gaps > tolerance), 0.9))


def _report_branches(gap: float, span: float, values: Array) -> tuple[Array, float, list[Nuisance]]:
    description = (
        f"The rising and the falling branch differ by {gap:.3g}, {gap / span:.0%} of the response range "
        "(hysteresis, an I-V loop, or drift between the sweeps); calibrate each branch separately."
    )
    return np.zeros(values.shape), 0.0, [Nuisance("hysteresis", description, 1.0, is_removed=False)]

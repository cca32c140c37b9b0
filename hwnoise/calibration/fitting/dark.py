"""Inference of the dark level, the origin of x. An error in it mixes the terms but leaves no residuals."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.fitting.transfer import fit_parametric_transfer
from hwnoise.calibration.fitting.variance_law import MIN_LEVELS, SIGNIFICANCE, fit_law
from hwnoise.calibration.statistics.levels import Levels
from hwnoise.core.errors import InputError

_Z_THRESHOLD = 3
_LOCAL_LEVELS = 7
_NEGLIGIBLE_OFFSET = 0.005
"""A fraction of the response range: a modulator's leakage, or the error of extrapolating its curve."""


@dataclass(frozen=True)
class Dark:
    value: float
    error: float = 0.0
    source: str = "the specified dark level"
    """Completes "x is measured from ..."."""


def infer_dark(levels: Levels) -> Dark:
    """Return the zero-drive level, or else zero, from the `levels` in use. Raise if neither is plausible."""
    at_zero = np.flatnonzero(np.abs(levels.drive) <= 1e-12 * np.abs(levels.drive).max())
    zero_drive = [(float(levels.mean[index]), float(levels.mean_error[index])) for index in at_zero]
    if zero_drive and not (_has_lower_variance(levels, at_zero[0]) or _has_dark_extreme(levels, at_zero[0])):
        return Dark(*zero_drive[0], "the zero-drive level")
    if len(levels) < MIN_LEVELS:
        return Dark(0.0, source="zero, because there are too few levels to infer a dark level")
    law, candidates = fit_law(levels, 0.0), _list_candidates(levels, has_zero_drive=bool(zero_drive))
    trials = [*_list_grid_values(levels), *(value for value, _ in candidates)]
    # If the data reject the law for every dark level, the twin's table does not depend on the choice.
    if not (law.fits or any(fit_law(levels, dark).fits for dark in trials)):
        return Dark(0.0, source="zero; no other dark level would make the law fit")
    if any(abs(value) <= _Z_THRESHOLD * error for value, error in candidates + zero_drive * law.fits):
        return Dark(0.0, source="zero, which is consistent with the data")
    estimate = candidates[0][0]
    if law.fits and abs(estimate) < _NEGLIGIBLE_OFFSET * np.ptp(levels.mean):
        pairs = zip(law.intervals, fit_law(levels, estimate).terms, strict=True)
        if all(interval.low <= term <= interval.high for interval, term in pairs):
            return Dark(0.0, source=f"zero; measuring it from {estimate:.4g} gives the same terms")
    cause = (
        "the zero-drive level does not have the lowest variance" if zero_drive else "no level has zero drive"
    )
    raise InputError(
        f"The dark level is unknown: {cause}, and the data suggest {estimate:.4g} rather than zero; "
        "pass the response with the source off as --dark (dark= in Python)."
    )


def _has_lower_variance(levels: Levels, index: int) -> bool:
    """Test every level against level `index`, on cube roots, which are near normal even for few readings."""
    roots = np.cbrt(levels.variance) / (1 - 2 / (9 * levels.dof))
    errors = (roots + roots[index]) / 2 * np.sqrt(2 / (9 * levels.dof) + 2 / (9 * levels.dof[index]))
    return bool((roots[index] - roots > _Z_THRESHOLD * errors).any())


def _has_dark_extreme(levels: Levels, index: int) -> bool:
    """Return whether the law fits from an extreme response but not from level `index`.

    The levels may show jointly what no pair of them does, as for a modulator biased at quadrature.
    """
    extremes = levels.mean.min(), levels.mean.max()
    if levels.mean[index] in extremes or fit_law(levels, levels.mean[index]).fits:
        return False
    return any(fit_law(levels, extreme).p_value > 10 * SIGNIFICANCE for extreme in extremes)


def _list_candidates(levels: Levels, has_zero_drive: bool) -> list[tuple[float, float]]:
    """Return the possible dark levels with their standard errors, the most likely first."""
    lowest = int(np.argmin(levels.variance))
    curve = fit_parametric_transfer(levels).align_null(float(levels.mean[lowest]))
    candidates = [(curve.offset, curve.compute_standard_error(-curve.bias))] if curve.kind == "sin2" else []
    if not has_zero_drive:
        candidates.append((float(curve(np.zeros(1))[0]), curve.compute_standard_error(0.0)))
        nearest = np.argsort(abs(levels.drive))[:_LOCAL_LEVELS]
        if len(levels) > 2 * _LOCAL_LEVELS and abs(levels.drive[nearest[0]]) < np.ptp(levels.drive[nearest]):
            # A sweep from zero has no bin at zero, and may follow no parametric curve.
            position = len(candidates) if _has_lower_variance(levels, nearest[0]) else 0
            candidates.insert(position, _estimate_intercept(levels[nearest]))
    candidates.append((float(levels.mean[lowest]), float(levels.mean_error[lowest])))
    # A bipolar response has its lowest variance at x = 0, which may lie between levels.
    if levels.mean.min() < 0 < levels.mean.max():
        min_deviance = min(fit_law(levels, dark).deviance for dark in _list_grid_values(levels))
        if fit_law(levels, 0.0).deviance - min_deviance < _Z_THRESHOLD**2:
            candidates.append((0.0, math.inf))
    return candidates


def _estimate_intercept(levels: Levels) -> tuple[float, float]:
    """Return the value at zero drive of a parabola through `levels`, and its standard error."""
    design = np.vander(levels.drive / abs(levels.drive).max(), 3) / levels.mean_error[:, None]
    coefficients = np.linalg.pinv(design)[-1]
    return float(coefficients @ (levels.mean / levels.mean_error)), float(np.linalg.norm(coefficients))


def _list_grid_values(levels: Levels) -> list[float]:
    return [*np.linspace(levels.mean.min(), levels.mean.max(), 17), levels.mean[np.argmin(levels.variance)]]

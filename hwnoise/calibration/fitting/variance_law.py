"""Fit of Var = D_A + D_S |x| + D_M x^2 to the levels, and its goodness-of-fit test."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc

from hwnoise.calibration.statistics.levels import Levels
from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.physics.white_noise import compute_noise_variance

MAX_MISFIT = 0.05
SIGNIFICANCE = 0.01
MIN_LEVELS = 3
_DRIVE_NOISE_THRESHOLD = 10.0
"""A decrease in deviance that a spurious term exceeds with p < 0.001."""


@dataclass(frozen=True)
class Law:
    """The terms are D_A, D_S, D_M, and the variance of the drive if it is significant."""

    problem: VarianceProblem
    """Its degrees of freedom include the misfit, so that the intervals widen with it."""
    terms: Array
    x: Array
    misfit: float
    """The rms relative residual in excess of the sampling error."""
    p_value: float
    deviance: float
    cause: str = ""
    """The name of a predictable component that remains in the variances, if there is one."""
    x_shift: float = 0.0
    """The systematic uncertainty of x, which widens the intervals."""

    @property
    def is_testable(self) -> bool:
        return len(self.x) >= MIN_LEVELS

    @property
    def fits(self) -> bool:
        is_rejected = self.misfit > MAX_MISFIT and self.p_value < SIGNIFICANCE
        return self.is_testable and not is_rejected and not self.cause

    @property
    def verdict(self) -> str:
        return "fits" if self.fits else f"no-fit: {self.cause}" if self.cause else "no-fit"

    @property
    def fitted(self) -> Array:
        return self.problem.predict_variance(self.terms)

    @cached_property
    def intervals(self) -> list[Interval]:
        intervals = [self.problem.compute_profile_interval(self.terms, i) for i in range(len(self.terms))]
        if shift := self.x_shift:
            d_s, d_m = self.terms[1:3].tolist()
            errors = d_s * shift + d_m * shift**2, 2 * d_m * shift, 2 * d_m * shift / float(self.x.max())
            intervals[:3] = (
                replace(term, low=max(0.0, term.low - error), high=term.high + error)
                for term, error in zip(intervals, errors, strict=False)
            )
        return intervals

    @property
    def covariance(self) -> Array:
        """Of D_A, D_S and D_M. The drive noise is fixed, because trading it for them changes no variance."""
        offset = self.problem.design[:, 3:] @ self.terms[3:]
        return replace(self.problem.select_terms([0, 1, 2]), offset=offset).compute_covariance(self.terms[:3])

    def inflate_errors(self, variance_inflation: float) -> Law:
        """Return the law with wider intervals, for levels whose errors are correlated."""
        return replace(self, problem=replace(self.problem, dof=self.problem.dof / variance_inflation))


def fit_law(levels: Levels, dark: float, slope: Array | None = None) -> Law:
    """Fit the law. `slope` is that of a nonlinear transfer curve at each level, which scales drive noise."""
    law = _select_model(levels, dark, slope)
    if law.fits and (levels.difference_variance > 0).all():
        # Slow noise makes a variance too uncertain to reject the law. But the law also holds for first
        # differences, whatever each term's spectrum, and their variance is precise.
        differences = replace(levels, variance=levels.difference_variance, dof=levels.difference_dof)
        if not (check := _select_model(differences, dark, slope)).fits:
            return replace(law, misfit=max(law.misfit, check.misfit), p_value=check.p_value)
    return law


def _select_model(levels: Levels, dark: float, slope: Array | None) -> Law:
    x = np.abs(levels.mean - dark)
    # At the dark level |x| is pure sampling error, which would bias D_S.
    if x[nearest := np.argmin(x)] < 3 * levels.mean_error[nearest]:
        x[nearest] = 0
    # The law is linear in its terms, so their unit vectors give the columns.
    design = compute_noise_variance(x[:, None], *np.eye(3))
    basic = _fit_design(levels, x, design)
    if slope is None or basic.deviance < _DRIVE_NOISE_THRESHOLD:
        return basic
    extended = _fit_design(levels, x, np.column_stack([design, slope * slope]))
    threshold = _DRIVE_NOISE_THRESHOLD * max(1, extended.deviance / (len(x) - 4))
    return extended if basic.deviance - extended.deviance > threshold and extended.fits else basic


def _fit_design(levels: Levels, x: Array, design: Array) -> Law:
    problem = VarianceProblem(design, levels.variance, levels.dof)
    terms = problem.fit_terms()
    # x is also measured, and its error propagates to the predicted variance.
    predicted = np.maximum(problem.predict_variance(terms), 1e-6 * levels.variance)
    x_error = (terms[1] + 2 * terms[2] * x) * levels.mean_error * (x > 0) / predicted
    sampling = 2 / levels.dof + x_error**2
    problem = replace(problem, dof=2 / sampling)
    terms = problem.fit_terms(terms)

    # Bartlett's correction makes the deviance chi-squared even for levels with few readings.
    bartlett, residual_dof = 1 + 1 / (3 * levels.dof), len(x) - int(np.count_nonzero(terms))
    deviance = float((problem.compute_unit_deviances(terms) / bartlett / sampling).sum())
    p_value = float(chdtrc(residual_dof, deviance)) if residual_dof > 0 else 1.0
    excess = 0.0
    for _ in range(3 if deviance > residual_dof > 0 else 0):
        excess = _estimate_overdispersion(
            problem.compute_unit_deviances(terms) / bartlett, sampling, residual_dof
        )
        problem = replace(problem, dof=2 / (sampling + excess))
        terms = problem.fit_terms(terms)
    return Law(problem, terms, x, math.sqrt(excess), p_value, deviance)


def _estimate_overdispersion(deviances: Array, sampling: Array, dof: int) -> float:
    """Return the variance to add to each level's `sampling` variance for chi-squared to equal `dof`."""
    if (deviances / sampling).sum() <= dof:
        return 0.0
    maximum = 2 * deviances.sum() / dof
    return float(brentq(lambda excess: (deviances / (sampling + excess)).sum() - dof, 0, maximum, rtol=1e-4))

"""Maximum-likelihood fit of measured variances by a sum of non-negative terms.

A variance with `dof` degrees of freedom is gamma distributed, so its error is proportional to its true value.
Maximising that likelihood weights each point by the fitted variance; weights from the measured variance would
bias the fit towards the low points.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq, nnls

from hwnoise.core.intervals import Z95, Interval
from hwnoise.core.types import Array

_MIN_DIVISOR = 1e-150
_MAX_ITERATIONS = 60
_MAX_BRACKET_WIDTH = 1e12
"""In approximate standard errors. A term whose interval extends further is not bounded by the data."""


@dataclass(frozen=True)
class VarianceProblem:
    """measured[point] ~ offset[point] + design[point, term] @ terms."""

    design: Array
    measured: Array
    dof: Array
    offset: Array | float = 0.0

    def predict_variance(self, terms: Array) -> Array:
        return np.asarray(self.offset + self.design @ terms)

    def compute_unit_deviances(self, terms: Array) -> Array:
        """Return each point's gamma deviance, which is (measured / fitted - 1)^2 for small residuals."""
        ratio = self.measured / np.maximum(self.predict_variance(terms), _MIN_DIVISOR)
        return np.asarray(2 * (ratio - 1 - np.log(ratio)))

    def compute_deviance(self, terms: Array) -> float:
        return float(self.dof @ self.compute_unit_deviances(terms)) / 2

    def select_terms(self, columns: list[int]) -> Self:
        return replace(self, design=self.design[:, columns])

    def fit_terms(self, terms: Array | None = None) -> Array:
        """Return the maximum-likelihood terms, by Fisher scoring with step halving from these `terms`."""
        if not self.design.shape[1]:
            return np.zeros(0)
        if terms is None or (self.predict_variance(terms) <= 0).any():
            terms = self._solve_weighted_nnls(self.measured)
        deviance = self.compute_deviance(terms)
        for _ in range(_MAX_ITERATIONS):
            expected = np.maximum(self.predict_variance(terms), 1e-6 * self.measured)
            step = self._solve_weighted_nnls(expected) - terms
            for _ in range(20):
                if (new_deviance := self.compute_deviance(terms + step)) <= deviance + 1e-9:
                    break
                step /= 2
            else:
                break
            terms, decrease, deviance = terms + step, deviance - new_deviance, new_deviance
            if decrease < 1e-5:
                break
        return np.maximum(terms, 0)

    def _solve_weighted_nnls(self, expected: Array) -> Array:
        weights = np.sqrt(self.dof) / expected
        columns, target = self.design * weights[:, None], (self.measured - self.offset) * weights
        norms = np.maximum(np.linalg.norm(columns, axis=0), _MIN_DIVISOR)
        return np.asarray(nnls(columns / norms, target, maxiter=500)[0] / norms)

    def fit_forward_selection(self, min_decrease: float) -> Array:
        """Start from the first term, and add others while each lowers the deviance by `min_decrease`.

        In an unrestricted fit, every term whose true value is zero would absorb some sampling error.
        """
        term_count = self.design.shape[1]

        def fit_columns(columns: list[int], initial: Array | None) -> tuple[float, list[int], Array]:
            problem = self.select_terms(columns)
            terms = problem.fit_terms(initial)
            return problem.compute_deviance(terms), columns, terms

        deviance, selected, terms = fit_columns([0], None)
        while len(selected) < term_count and deviance > min_decrease:
            candidates = ([*selected, column] for column in range(term_count) if column not in selected)
            best = min(fit_columns(columns, np.append(terms, 0.0)) for columns in candidates)
            if deviance - best[0] < min_decrease:
                break
            deviance, selected, terms = best
        return np.bincount(selected, terms, term_count)

    def compute_covariance(self, terms: Array) -> Array:
        """Return the covariance of the non-zero `terms`, with the others fixed at zero."""
        free = np.flatnonzero(terms > 0)
        columns = self.design[:, free] * (np.sqrt(self.dof / 2) / self.predict_variance(terms))[:, None]
        norms = np.linalg.norm(columns, axis=0)
        inverse = np.linalg.pinv((columns / norms).T @ (columns / norms), hermitian=True)
        covariance = np.zeros((len(terms), len(terms)))
        covariance[np.ix_(free, free)] = inverse / np.outer(norms, norms)
        return covariance

    def compute_profile_interval(self, terms: Array, index: int) -> Interval:
        """Return the profile-likelihood interval of `terms[index]`.

        Unlike an interval centred on the estimate, it keeps its coverage when the term is at or near zero.
        """
        column, value = self.design[:, index], float(terms[index])
        if not column.any():
            return Interval(0.0, 0.0, math.inf)
        others = [other for other in range(len(terms)) if other != index]
        nuisance, min_deviance = self.select_terms(others), self.compute_deviance(terms)

        def compute_excess(trial: float) -> float:
            profile = replace(nuisance, offset=self.offset + trial * column)
            deviance = profile.compute_deviance(profile.fit_terms(terms[others]))
            return math.sqrt(max(deviance - min_deviance, 0)) - Z95

        error = 1 / float(np.linalg.norm(column * np.sqrt(self.dof / 2) / self.predict_variance(terms)))
        width = 4 * error
        while compute_excess(value + width) < 0:
            width *= 4
            if width > _MAX_BRACKET_WIDTH * error:
                return Interval(value, 0.0, math.inf)
        high = brentq(compute_excess, value, value + width, xtol=1e-4 * width)
        if value == 0 or compute_excess(0.0) <= 0:
            return Interval(value, 0.0, high)
        trial = value - min(4 * error, value / 2)
        bracket_start = trial if compute_excess(trial) > 0 else 0.0
        low = brentq(compute_excess, bracket_start, value, xtol=1e-4 * min(value, width))
        return Interval(value, low, high)

"""Estimators of the information processing capacity (Dambre et al., Sci. Rep. 2, 514, 2012).

The capacity of a target is the fraction of its variance that lies in the span of the states. With
orthonormal states this is a sum of squared inner products, so one factorisation serves every target.
"""

from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import generator
from hwnoise.experiments.recordings.bootstrap import compute_autocovariance
from hwnoise.experiments.recordings.polynomials import InputPolynomials, accumulate_term_moments
from hwnoise.kernels.pool import map_blocks

_TILE_TERMS = 128
_INITIAL_TERMS, _MAX_SEARCHED_TERMS = 2000, 40_000
"""For each degree: the terms that are always evaluated, and the count at which the search stops."""
_EMPTY_DELAYS = 3
"""The search ends after this many delays that add no capacity."""
_BIAS_TOLERANCE = 0.1
"""A delay adds capacity only if that exceeds this fraction of its bias, which is itself an estimate."""
_WINDOW_SCORE, _ISOLATED_TERM_RATE = 3.0, 1e-3
_MAX_CORRELATION_LAG, _MAX_CORRELATION_STEPS, _PROBE_COUNT = 100, 4096, 64


class DegreeCapacities(NamedTuple):
    terms: Array
    capacities: Array
    """For each term, without bias; 0 where it is indistinguishable from the bias."""
    is_truncated: bool
    """Whether the capacity had not decayed at the longest delay that was evaluated."""


class CapacityEstimator:
    """`components[step, component]` are orthonormal, and start at the step `max_delay` of `polynomials`."""

    def __init__(self, polynomials: InputPolynomials, components: Array, max_delay: int) -> None:
        self._polynomials, self._components, self._max_delay = polynomials, components, max_delay
        self._step_count, self._rank = components.shape
        leverages = np.einsum("ij,ij->i", components, components)
        self._step_weights = np.column_stack([np.ones_like(leverages), leverages])

    def _project_terms(self, terms: Array) -> Array:
        """Return each term's squared correlation with its fit, and the value that chance alone gives."""
        projections, sums = np.zeros((len(terms), self._rank)), np.zeros(len(terms))
        squares = np.zeros((len(terms), 2))
        for rows, tile in self._polynomials.iterate_tiles(terms, self._max_delay):
            projections += tile @ self._components[rows]
            sums += tile @ np.ones(tile.shape[1], np.float32)
            squares += np.square(tile, out=tile) @ self._step_weights[rows]
        variation = squares[:, 0] - sums**2 / self._step_count
        is_varying = variation > 1e-4 * squares[:, 0]
        # The bias is rank / steps only if a term's magnitude is unrelated to the states' leverage.
        bias = np.divide(squares[:, 1], squares[:, 0], np.zeros(len(terms)), where=is_varying)
        raw = np.divide(np.sum(projections**2, axis=1), variation, np.zeros(len(terms)), where=is_varying)
        return np.array([raw.clip(0, 1), bias])

    def estimate_degree(
        self, degree: int, *, is_exhaustive: bool, inflation: float = 1.0
    ) -> DegreeCapacities:
        """Evaluate the terms of `degree`, extending their delays for as long as that adds capacity."""
        polynomials, limit = self._polynomials, self._max_delay
        if is_exhaustive or degree == 1:
            delay = limit
        else:
            delay = max(0, polynomials.find_max_delay(degree, _INITIAL_TERMS, limit))
            limit = max(delay, polynomials.find_max_delay(degree, _MAX_SEARCHED_TERMS, limit))
        terms, estimates, min_delay = np.empty((0, degree), np.int64), np.empty((2, 0)), 0
        while True:
            new_terms = polynomials.list_terms(degree, min_delay, delay)
            tiles = [
                new_terms[start : start + _TILE_TERMS] for start in range(0, len(new_terms), _TILE_TERMS)
            ]
            terms = np.concatenate([terms, new_terms])
            estimates = np.hstack([estimates, *map_blocks(self._project_terms, tiles)])
            raw, bias = estimates[0], np.minimum(inflation * estimates[1], 0.9)
            delays = terms[:, -1] // polynomials.input_count
            window_end = self._find_window_end(delays, raw, bias)
            if delay == limit or window_end <= max(delay - _EMPTY_DELAYS, -1):
                break
            min_delay, delay = delay + 1, min(limit, delay + max(1, delay // (2 * degree)))
        from scipy.special import chdtri

        is_isolated = raw > bias * chdtri(self._rank, _ISOLATED_TERM_RATE / len(terms)) / self._rank
        capacities = np.where((delays <= window_end) | is_isolated, (raw - bias) / (1 - bias), 0)
        return DegreeCapacities(terms, capacities, window_end == delay)

    def _find_window_end(self, delays: Array, raw: Array, bias: Array) -> int:
        """Return the last delay whose terms are summed; -1 if the terms together are not significant.

        Summing all terms of a window, unlike a threshold on each, keeps the many small capacities.
        """
        excess = np.bincount(delays, raw - bias)
        variance = np.bincount(delays, 2 * bias**2 * (1 - bias) / self._rank)
        margins = np.maximum(np.sqrt(variance), _BIAS_TOLERANCE * np.bincount(delays, bias))
        end = int(np.argmax(gains := np.cumsum(excess - margins)))
        is_significant = excess[: end + 1].sum() > _WINDOW_SCORE * np.sqrt(variance[: end + 1].sum())
        return end if is_significant and gains[end] > 0 else -1

    def estimate_inflation(self, series: Array) -> float:
        """Return the factor by which autocorrelation raises the bias of series[step, column] (Bartlett)."""
        step_count = min(len(series), self._step_count, _MAX_CORRELATION_STEPS)
        lag_count = min(_MAX_CORRELATION_LAG, step_count // 10)
        products = np.ones(lag_count)
        for values in (series[:step_count], self._components[:step_count]):
            covariance = compute_autocovariance(values - values.mean(axis=0), lag_count).sum(axis=1)
            products *= covariance / (covariance[0] or 1)
        return max(1.0, float(2 * products @ (1 - np.arange(lag_count) / lag_count) - 1))

    def estimate_nested(self, terms: Array) -> Array:
        """Return what each degree adds to the lower ones, for `terms` that need not be orthogonal."""
        moments = accumulate_term_moments(self._polynomials, terms, self._max_delay, self._components)
        stop = self._max_delay + min(self._step_count, _MAX_CORRELATION_STEPS)
        sample, degrees = (
            self._polynomials.evaluate_terms(terms, self._max_delay, stop),
            np.sum(terms >= 0, 1),
        )
        totals = [0.0]
        for degree in range(1, terms.shape[1] + 1):
            whitening = moments.compute_whitening(count := int(np.count_nonzero(degrees <= degree)))
            raw = float(np.sum((whitening.T @ moments.cross_product[:count]) ** 2))
            probes = whitening @ generator(0).standard_normal((whitening.shape[1], _PROBE_COUNT))
            sizes = self._rank, whitening.shape[1]
            steps = max(
                (self._step_count - 1) / self.estimate_inflation(sample[:count].T @ probes), sum(sizes)
            )
            # Subspaces of dimensions r and m with S in common overlap by S + (r - S)(m - S) / (steps - S).
            total = (raw * steps - sizes[0] * sizes[1]) / max(steps - sum(sizes) + raw, 1e-9)
            totals.append(max(totals[-1], min(total, raw)))
        return np.diff(totals)

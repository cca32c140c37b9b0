"""Time correlation of noise, as the fractions of its variance that are held for 1, 2, 4, ... readings.

The emulator generates it in that form (`NeuronModel.correlation_shares`). The fractions are fitted to the
Allan variance, which takes one pass over the readings and, unlike the autocovariance, is independent between
octaves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.types import Array
from hwnoise.physics.slow_noise import compute_hold_correlation

type SumVariance = Callable[[Array], Array]
"""A noise process, as the map from a count to the variance of the sum of that many consecutive readings."""

MIN_DEVIANCE_DECREASE = 15.0
"""White noise exceeds this with p < 0.001. It is strict because a spurious slow term biases a twin."""
_SHAPE_ERROR = 0.02
_MIN_SERIES_LENGTH = 8


@dataclass(frozen=True)
class AllanCurve:
    """Half the mean squared difference of adjacent averages over each of `spans` readings."""

    spans: Array
    variance: Array
    dof: Array
    length: int
    """The median length of the series."""
    sample_variance: float
    """About the mean of each series."""


def compute_allan_curve(series: Sequence[Array]) -> AllanCurve | None:
    """Pool all `series`, each a vector or the rows of a matrix. Return None if they are short or constant."""
    usable = [np.atleast_2d(rows) for rows in series if rows.shape[-1] >= _MIN_SERIES_LENGTH]
    if not usable:
        return None
    length = int(np.median([rows.shape[1] for rows in usable]))
    octave_count = length.bit_length() - 1
    squares, pair_counts = np.zeros((2, octave_count))
    total, total_dof = 0.0, sum(rows.size - len(rows) for rows in usable)
    for sums in usable:
        centred = (sums - sums.mean(axis=1, keepdims=True)).ravel()
        total += float(centred @ centred)
        for octave in range(min(octave_count, sums.shape[1].bit_length() - 1)):
            # Non-overlapping pairs make the octaves of white noise exactly independent.
            first, second = sums[:, :-1:2], sums[:, 1::2]
            differences = (second - first).ravel()
            squares[octave] += differences @ differences
            pair_counts[octave] += differences.size
            sums = first + second
    spans = 2 ** np.arange(octave_count)
    variance = squares / spans**2 / pair_counts / 2
    return AllanCurve(spans, variance, pair_counts, length, total / total_dof) if squares.all() else None


def add_shape_error(dof: Array) -> Array:
    """Return `dof` reduced to allow for the mismatch between a model's Allan curve and a real one."""
    return 2 / (2 / dof + _SHAPE_ERROR**2)


def make_hold_process(hold_ticks: Array) -> SumVariance:
    """Return unit-variance processes that are redrawn every `hold_ticks` readings."""

    def compute_sum_variance(count: Array) -> Array:
        lags = np.minimum(count, hold_ticks) - 1.0
        lag_sum, square_sum = lags * (lags + 1) / 2, lags * (lags + 1) * (2 * lags + 1) / 6
        covariance = count * lags - (1 + count / hold_ticks) * lag_sum + square_sum / hold_ticks
        return np.asarray(count + 2 * covariance)

    return compute_sum_variance


def make_relaxation_process(ticks: Array) -> SumVariance:
    """Return processes whose autocorrelation is exp(-lag / ticks), as that of telegraph noise is."""
    pole = np.exp(-1 / ticks)
    return lambda count: count * (1 + pole) / (1 - pole) - 2 * pole * (1 - pole**count) / (1 - pole) ** 2


def make_process(autocovariance: Array) -> SumVariance:
    lags, covariances = np.arange(1, len(autocovariance)), autocovariance[1:, None]
    return lambda count: count * autocovariance[0] + 2 * np.maximum(count - lags, 0) @ covariances


def predict_allan_variance(process: SumVariance, spans: Array) -> Array:
    """Return the expected Allan variance as [span, process]."""
    count = spans[:, None].astype(float)
    return np.asarray((4 * process(count) - process(2 * count)) / (2 * count**2))


@dataclass(frozen=True)
class Correlation:
    fractions: Array
    """Of the variance, by octave of hold time. They sum to one."""

    @property
    def is_white(self) -> bool:
        return len(self.fractions) == 1

    @property
    def _hold_ticks(self) -> Array:
        return np.asarray(2.0 ** np.arange(len(self.fractions)))

    def compute_autocorrelation(self, lags: Array) -> Array:
        return np.asarray(compute_hold_correlation(lags[:, None], self._hold_ticks) @ self.fractions)

    def compute_mean_inflation(self, count: Array | int) -> Array:
        """Return the variance of the mean of `count` readings, relative to that of independent readings."""
        count = np.array(count, float, ndmin=1)
        return np.asarray(make_hold_process(self._hold_ticks)(count[:, None]) @ self.fractions / count)

    def compute_variance_inflation(self, count: int) -> float:
        """Return the same ratio as `compute_mean_inflation`, for the sample variance of Gaussian noise."""
        if self.is_white:
            return 1.0
        lags = np.unique(np.append(np.geomspace(1, count, 200).round(), 0))
        mean_variance = self.compute_mean_inflation(count).item() / count
        centred = (self.compute_autocorrelation(lags) - mean_variance) / (1 - mean_variance)
        return max(1.0, 2 * float(np.trapezoid(centred**2 * (1 - lags / count), lags)))


WHITE = Correlation(np.ones(1))


def fit_correlation(series: Sequence[Array], known_autocovariance: Array | None = None) -> Correlation:
    """Return the fewest fractions that explain `series`, apart from a term with `known_autocovariance`."""
    if (curve := compute_allan_curve(series)) is None:
        return WHITE

    def predict_variances(process: SumVariance) -> Array:
        count = np.array([[float(curve.length)]])
        sample_variance = (count * process(np.ones((1, 1))) - process(count) / count) / (count - 1)
        return np.vstack([predict_allan_variance(process, curve.spans), sample_variance])

    # The slowest octaves have few degrees of freedom and much of the variance. Fitting the sample variance
    # with the weight of the fastest octave makes the fractions sum to the measured variance.
    problem = VarianceProblem(
        predict_variances(make_hold_process(2.0 ** np.arange(len(curve.spans) + 1))),
        np.append(curve.variance, curve.sample_variance),
        np.append(curve.dof, curve.dof[0]),
        0.0 if known_autocovariance is None else predict_variances(make_process(known_autocovariance))[:, 0],
    )
    terms = problem.fit_forward_selection(MIN_DEVIANCE_DECREASE)
    if problem.compute_deviance(terms) > 3 * len(problem.dof):
        # Octave-spaced holds cannot match every curve; without this, the slow octaves take all the misfit.
        problem = replace(problem, dof=add_shape_error(problem.dof))
        terms = problem.fit_forward_selection(MIN_DEVIANCE_DECREASE)
    terms = np.trim_zeros(terms, "b")
    return Correlation(terms / terms.sum()) if len(terms) else WHITE

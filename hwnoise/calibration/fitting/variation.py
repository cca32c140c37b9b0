"""Variance that is not independent per reading: fixed pattern, drift between passes and common noise."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import chdtri, stdtrit

from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.statistics.correlation import fit_correlation
from hwnoise.core.intervals import Z95, Interval, compute_normal_interval, compute_standard_error
from hwnoise.core.types import Array
from hwnoise.core.variance_bounds import compute_variance_bounds

_SIGNIFICANCE = 1e-3
_BATCH_COUNT = 32
_MIN_BIAS_LEVELS, _MIN_BIAS_INFORMATION, _BIAS_MARGIN = 8, 0.01, 1.5
_SLOTS_PER_STEP = 100
"""The reservoir size for which `common_share` of a multiplexed element is stated."""


@dataclass
class Variation:
    estimates: dict[str, Interval] = field(default_factory=dict)
    """By the names of `NeuronModel`'s settings, plus `common_share`."""
    significant: set[str] = field(default_factory=set)
    """The names of the estimates that are significantly above zero, which the twin includes."""
    drift_passes: float = 1.0
    """The drift's correlation time, in passes."""
    error_inflation: float = 1.0
    """The number of readings that common noise makes equivalent to one independent reading."""
    is_common_removed: bool = False
    """Whether the levels' variances exclude common noise, as when each pass is one multiplexed repeat."""

    def get_significant_term(self, name: str) -> tuple[float, float]:
        """Return an estimate and its standard error, or zeros if it is not significant."""
        if name not in self.significant:
            return 0.0, 0.0
        return self.estimates[name].value, compute_standard_error(self.estimates[name])

    def get_common_term(self, name: str) -> tuple[float, float]:
        """Return the part of a common term that the levels' variances contain, and its standard error."""
        return (0.0, 0.0) if self.is_common_removed else self.get_significant_term(name)

    def add_excess_variance(self, name: str, variance: float, dof: int, expected: float) -> bool:
        """Record the excess of `variance` over the `expected` sampling variance; return its significance."""
        low, high = (float(bound) - expected for bound in compute_variance_bounds(variance, dof))
        self.estimates[name] = Interval(
            max(variance - expected, 0.0), max(low, 0.0), max(high, expected / dof)
        )
        if variance * dof > expected * chdtri(dof, _SIGNIFICANCE):
            self.significant.add(name)
        return name in self.significant


def split_variation(
    clean: CleanReadings, passes: int, dark: float, common: Variation | None = None
) -> tuple[CleanReadings, Variation]:
    """Estimate the variation, and return `clean` without drift and fixed pattern.

    The series of `clean` are ordered by pass, then by neuron. `common` is the common noise of a multiplexed
    element, which shifts each pass as a whole, with the drift that was measured apart from it.
    """
    variation, levels = common or Variation(), clean.levels
    variation.is_common_removed = passes > 1 and bool(variation.significant)
    neurons, length = len(clean.values) // passes, clean.values.shape[1]
    if np.count_nonzero(levels.used) < 2 or levels.variance[levels.used].max() <= levels.min_deviation**2:
        return clean, variation

    clean = _remove_bias_drift(clean, passes, dark, variation)
    for is_per_neuron, group_count in ((True, neurons), (False, passes)):
        if group_count < 2:
            continue
        x, weights, residuals = _compute_residuals(clean, passes, dark)
        line, covariance = _fit_lines(x, weights, residuals, (0, 2) if is_per_neuron else (2,))
        detrended = residuals - line[0] - line[1] * x
        # The scatter about each line is the noise itself; slow noise inflates the error of the line.
        scores = (np.sqrt(weights) * detrended).reshape(-1, length)
        inflation = fit_correlation([scores]).compute_mean_inflation(length).item()
        covariance *= inflation * np.sum(scores**2) / np.count_nonzero(weights)
        if is_per_neuron:
            # A neuron's drift is not fixed pattern, so the test is against the scatter between its passes.
            by_pass = _fit_lines(x, weights, residuals, (2,))[0]
            by_pass -= by_pass.mean(axis=2, keepdims=True)
            pass_variance = by_pass.var(axis=1).mean(axis=(1, 2)) / max(passes - 1, 1)
            expected = np.maximum(np.diag(covariance), pass_variance * neurons / (neurons - 1))
            is_significant = False
            for name, values, variance in zip(("d_offset", "d_gain"), line, expected.tolist(), strict=True):
                is_significant |= variation.add_excess_variance(
                    name, float(values.var(ddof=1)), neurons - 1, variance
                )
        else:
            mean_x = np.average(x, weights=weights)
            is_significant = variation.is_common_removed or _add_drift(variation, line, covariance, mean_x)
        if is_significant:
            # Each line absorbs two degrees of freedom of the noise.
            correction = detrended * math.sqrt(1 + 2 * line[0].size / weights.size) - residuals
            clean = replace(clean, values=clean.values + correction.reshape(-1, length))

    x, weights, residuals = _compute_residuals(clean, passes, dark)
    scores = np.sqrt(weights) * residuals
    if neurons == 1:
        steps = scores[..., : length // _SLOTS_PER_STEP * _SLOTS_PER_STEP].reshape(-1, _SLOTS_PER_STEP)
    else:
        steps = scores.transpose(0, 2, 1).reshape(-1, neurons)
        _add_common_terms(variation, x, weights, residuals)
    if len(steps) > 1:
        squares = np.sum(steps**2, axis=1)
        products = (steps.sum(axis=1) ** 2 - squares) / (steps.shape[1] - 1) / squares.mean()
        correlation = compute_normal_interval(
            products.mean(), products.std(ddof=1) / math.sqrt(len(steps)), 0.0
        )
        variation.estimates["common_share"] = correlation
        variation.error_inflation += (neurons - 1) * correlation.value**2
    return clean, variation


def _remove_bias_drift(clean: CleanReadings, passes: int, dark: float, variation: Variation) -> CleanReadings:
    """Record and remove each series' shift along the drive axis, if the shifts vary significantly."""
    levels, used = clean.levels, clean.levels[clean.levels.used]
    if len(used) < _MIN_BIAS_LEVELS or passes < 2:
        return clean
    slopes = np.interp(levels.drive, used.drive, np.gradient(used.mean, used.drive))[clean.grouping.index]
    x, weights, residuals = _compute_residuals(clean, passes, dark)
    slopes = slopes.reshape(x.shape)

    def subtract_lines(values: Array) -> Array:
        line = _fit_lines(x, weights, values, (2,))[0]
        return np.asarray(values - line[0] - line[1] * x)

    # Only the part of the slope that no change of offset or gain explains identifies a shift.
    regressor, detrended = subtract_lines(slopes), subtract_lines(residuals)
    information = np.sum(weights * regressor**2, axis=2, keepdims=True)
    if not (information > _MIN_BIAS_INFORMATION * np.sum(weights * slopes**2, axis=2, keepdims=True)).all():
        return clean
    shifts = np.sum(weights * regressor * detrended, axis=2, keepdims=True) / information
    scatter = np.sum(weights * (detrended - shifts * regressor) ** 2) / np.count_nonzero(weights)
    # The errors of the noise at one level may exceed this mean, hence the margin.
    variance, expected = float(shifts.var(ddof=1)), float(scatter * np.mean(1 / information))
    dof = shifts.size - 1
    if variance * dof <= _BIAS_MARGIN * expected * chdtri(dof, _SIGNIFICANCE):
        return clean
    variation.add_excess_variance("d_bias_drift", variance, dof, expected)
    return replace(
        clean, values=clean.values - ((shifts - shifts.mean()) * slopes).reshape(clean.values.shape)
    )


def _compute_residuals(clean: CleanReadings, passes: int, dark: float) -> list[Array]:
    """Return x, weights and residuals, each as [pass, neuron, time]."""
    levels, index = clean.levels, clean.grouping.index
    weights = levels.used / np.maximum(levels.variance, 1e-3 * levels.variance.mean())
    arrays = (levels.mean - dark)[index], clean.is_valid * weights[index], clean.values - levels.mean[index]
    return [array.reshape(passes, -1, index.shape[1]) for array in arrays]


def _fit_lines(x: Array, weights: Array, residuals: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the offsets and gains of lines fitted along `axes`, and their mean covariance."""

    def sum_weighted(arrays: list[Array]) -> Array:
        return np.stack([(weights * values).sum(axis=axes, keepdims=True) for values in arrays], axis=-1)

    gram = sum_weighted([x**power for power in (0, 1, 1, 2)])
    inverse = np.linalg.pinv(gram.reshape(*gram.shape[:-1], 2, 2), hermitian=True)
    line = inverse @ sum_weighted([residuals, residuals * x])[..., None]
    return np.moveaxis(line[..., 0], -1, 0), inverse.reshape(-1, 2, 2).mean(axis=0)


def _add_drift(variation: Variation, line: Array, covariance: Array, mean_x: float) -> bool:
    """Record how each pass's `line` varies at `mean_x`, and return whether that is significant."""
    shift, basis = (line[0] + line[1] * mean_x)[..., 0], np.array([1, mean_x])
    shift -= shift.mean(axis=0)
    passes, dof = len(shift), shift[1:].size
    lag_one = np.sum(shift[1:] * shift[:-1]) / np.sum(shift**2) + 1 / passes
    variation.drift_passes = -1 / math.log(min(max(lag_one, math.exp(-1 / 2)), math.exp(-1 / passes)))
    variance, expected = float(np.sum(shift**2)) / dof, float(basis @ covariance @ basis)
    return variation.add_excess_variance("d_drift", variance, dof, expected)


def _add_common_terms(variation: Variation, x: Array, weights: Array, residuals: Array) -> None:
    """Fit d_a_common + d_m_common x x' to the products of two neurons' residuals in one step."""

    def sum_pair_products(values: Array) -> Array:
        return np.asarray((weights * values).sum(axis=1) ** 2 - ((weights * values) ** 2).sum(axis=1))

    gram = np.array([sum_pair_products(x**power).mean() for power in (0, 1, 1, 2)]).reshape(2, 2)
    products = np.stack([sum_pair_products(residuals).ravel(), sum_pair_products(residuals * x).ravel()])
    count = min(_BATCH_COUNT, products.shape[1])
    # The error comes from batches of steps, because common noise may also be slow.
    batches = np.array(
        [part.mean(axis=1) for part in np.array_split(np.linalg.pinv(gram) @ products, count, 1)]
    )
    means, errors = batches.mean(axis=0), batches.std(axis=0, ddof=1) / math.sqrt(count)
    for name, mean, error in zip(("d_a_common", "d_m_common"), means, errors, strict=True):
        variation.estimates[name] = compute_normal_interval(
            mean, stdtrit(count - 1, 0.975) / Z95 * error, 0.0
        )
        if mean > stdtrit(count - 1, 1 - _SIGNIFICANCE) * error:
            variation.significant.add(name)

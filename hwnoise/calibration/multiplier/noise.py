"""The noise law and the covariance of a multiplier's residuals, and their outliers."""

import numpy as np

from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.device.multiplier_model import OutputNoise
from hwnoise.physics.white_noise import LAW_TERMS, compute_noise_variance

_BIN_COUNT, _MIN_BIN_SIZE = 16, 25
_OUTLIER_DEVIATIONS = 10
_MEDIAN_TO_DEVIATION = 1.4826


def _split_by_magnitude(means: Array) -> list[Array]:
    """Return the flat indices of `means` in bins of equal size and rising magnitude."""
    order = np.argsort(np.abs(means), axis=None)
    return np.array_split(order, np.clip(means.size // _MIN_BIN_SIZE, 1, _BIN_COUNT))


def find_outliers(means: Array, residuals: Array, floor: float) -> Array:
    """Return which rows have a residual far beyond those of the same output at a similar magnitude."""
    is_outlier = np.zeros(len(means), bool)
    for mean, residual in zip(means.T, residuals.T, strict=True):
        for rows in _split_by_magnitude(mean):
            deviations = np.abs(residual[rows] - np.median(residual[rows]))
            limit = _OUTLIER_DEVIATIONS * max(_MEDIAN_TO_DEVIATION * np.median(deviations), floor)
            is_outlier[rows[deviations > limit]] = True
    return is_outlier


def fit_noise(
    means: Array, residuals: Array, dof_fraction: float = 1.0
) -> tuple[OutputNoise, dict[str, Interval]]:
    """Fit residuals[repeat, row, output] about means[row, output]; return the noise and its law's intervals.

    `dof_fraction` is the fraction of the residuals' degrees of freedom that their mean has left.
    """
    squares = np.mean(residuals**2, axis=0).ravel() / dof_fraction
    magnitudes, bins = np.abs(means).ravel(), _split_by_magnitude(means)
    design = np.array([[np.mean(magnitudes[rows] ** power) for power in range(3)] for rows in bins])
    measured = np.array([squares[rows].mean() for rows in bins]).clip(1e-30 * design[:, 2].max())
    dof = np.array([len(rows) for rows in bins]) * len(residuals) * dof_fraction
    terms = VarianceProblem(design, measured, dof).fit_terms()

    deviations = np.sqrt(compute_noise_variance(means, *terms)).clip(1e-6 * measured.min() ** 0.5)
    scaled = (residuals / deviations).reshape(-1, means.shape[1])
    variances, directions = np.linalg.eigh(scaled.T @ scaled / (len(scaled) * dof_fraction))
    loadings = (directions * np.sqrt(variances.clip(0))).T
    # Correlated outputs, and heavy tails, carry less information than their count suggests.
    kurtosis = max(3.0, np.mean(scaled**4) / max(np.mean(scaled**2) ** 2, 1e-300))
    correlation_factor = max(1.0, np.mean(variances**2) / max(np.mean(variances) ** 2, 1e-300))
    problem = VarianceProblem(design, measured, dof * 2 / ((kurtosis - 1) * correlation_factor))
    intervals = {name: problem.compute_profile_interval(terms, index) for index, name in enumerate(LAW_TERMS)}
    return OutputNoise(**dict(zip(LAW_TERMS, terms, strict=True)), loadings=loadings), intervals

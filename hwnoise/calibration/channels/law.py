"""The variance law of every channel, as a random-effects model.

Each channel's terms are the pooled terms plus a deviation. A term whose spread between the channels is not
significant has no deviation; the others are shrunk towards the pooled value by their uncertainty.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.fitting.variance_law import MAX_MISFIT
from hwnoise.core.types import Array
from hwnoise.physics.white_noise import LAW_TERMS, compute_noise_variance

_POOLED_ITERATIONS, _MIXED_ITERATIONS = 3, 4
_SPREAD_THRESHOLD = 12.0
"""The chi-squared that the spread of a term must explain."""
_MISFIT_Z = 3.0
_MIN_FITTED_FRACTION = 0.02
"""Of the measured variance. It bounds the weight of a cell for which the law predicts almost no noise."""


@dataclass(frozen=True)
class ChannelLaw:
    """The terms are D_A, D_S, D_M, and the variance of the drive if it was fitted."""

    pooled: Array
    covariance: Array
    """Of `pooled`."""
    terms: Array
    """[channel, term]."""
    is_pooled: Array
    """[term]."""
    fitted: Array
    """[level, channel]."""
    misfit: float
    """The rms relative residual in excess of the sampling error."""
    fits: bool


def _solve_nonnegative(matrix: Array, target: Array, penalty: float = 0.0) -> Array:
    """Maximise 2 target x - x matrix x - penalty count(x) over x >= 0, by trying every support."""
    scale = np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    supports = np.array(list(itertools.product((0.0, 1.0), repeat=len(target))))
    systems = matrix / np.outer(scale, scale) * supports[:, None] * supports[..., None]
    systems += np.eye(len(target)) * (1 + 1e-10 - supports[:, None])
    solutions = np.linalg.solve(systems, (supports * target / scale)[..., None])[..., 0] / scale
    gains = solutions @ target - penalty * supports.sum(axis=1)
    return np.asarray(solutions[np.where((solutions >= 0).all(axis=1), gains, -np.inf).argmax()])


def fit_channel_law(signal: Array, variance: Array, dof: Array, slope: Array | None = None) -> ChannelLaw:
    """Fit variance[level, channel] as a function of `signal`. Cells whose `dof` is 0 are ignored.

    With `slope`, the curves' derivative, noise on the drive is a fourth term.
    """
    # The law is linear in its terms, so their unit vectors give the columns.
    columns = [compute_noise_variance(signal.T, *unit) for unit in np.eye(len(LAW_TERMS))]
    design = np.stack(columns if slope is None else [*columns, slope.T**2], axis=1)
    variance, dof, (channel_count, term_count, _) = variance.T, dof.T, design.shape
    terms, spread, identity = np.zeros((channel_count, term_count)), np.zeros(term_count), np.eye(term_count)
    if not (cell_count := np.count_nonzero(dof)):
        return ChannelLaw(spread, 0 * identity, terms, spread == 0, np.zeros(signal.shape), 0.0, True)
    floor = np.where(dof > 0, _MIN_FITTED_FRACTION * variance, np.inf)
    fitted = variance + variance[dof > 0].mean() / 4
    for iteration in range(_POOLED_ITERATIONS + _MIXED_ITERATIONS):
        weighted = design * (dof / 2 / np.maximum(fitted, floor) ** 2)[:, None]
        information, target = weighted @ design.swapaxes(1, 2), np.matvec(weighted, variance)
        if iteration == _POOLED_ITERATIONS and channel_count > 1:
            spread = _estimate_spread(information, target - np.matvec(information, terms))
        # Woodbury's identity marginalises each channel's deviation.
        shrinkage = np.linalg.inv(identity + information * spread) if spread.any() else identity
        total_information = (shrinkage @ information).sum(axis=0)
        pooled = _solve_nonnegative(total_information, np.matvec(shrinkage, target).sum(axis=0))
        deviations = spread * np.matvec(shrinkage, target - information @ pooled)
        terms = np.maximum(pooled + deviations, 0)
        fitted = np.vecmat(terms, design)
        retained = np.broadcast_to(np.diagonal(shrinkage, axis1=-2, axis2=-1), terms.shape)
        spread = (deviations**2 + spread * retained).mean(axis=0)
        if iteration >= _POOLED_ITERATIONS and not spread.any():
            break

    squares = (variance / np.maximum(fitted, floor) - 1)[dof > 0] ** 2
    sampling = 2 / dof[dof > 0]
    parameter_count = np.count_nonzero(pooled) + (1 - retained).sum()
    expected = sampling.mean() * max(1 - parameter_count / cell_count, 0.0)
    excess = max(squares.mean() - expected, 0.0)
    error = math.sqrt(np.mean(sampling**2 * (2 + 6 * sampling)) / cell_count)
    fits = excess < max(MAX_MISFIT**2, _MISFIT_Z * error)
    scale = np.outer(*2 * [np.sqrt(np.maximum(total_information.diagonal(), 1e-300))])
    covariance = np.linalg.inv(total_information / scale + 1e-10 * identity) / scale
    covariance *= 1 + excess / sampling.mean()
    return ChannelLaw(pooled, covariance, terms, spread == 0, fitted.T, math.sqrt(excess), bool(fits))


def _estimate_spread(information: Array, score: Array) -> Array:
    """Return each term's variance between channels, from E[score^2] = diag(H + H spread H)."""
    count, spread = len(LAW_TERMS), np.zeros(score.shape[1])
    excess = (score**2 - np.diagonal(information, axis1=1, axis2=2)).sum(axis=0)[:count]
    matrix = (information**2).sum(axis=0)[:count, :count]
    # The covariance of `excess` is twice `matrix`, and with few channels its distribution is skewed.
    threshold = _SPREAD_THRESHOLD * (1 + 4 / math.sqrt(len(score)))
    spread[:count] = _solve_nonnegative(matrix, excess, 2 * threshold)
    return spread

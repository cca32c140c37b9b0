"""Low-rank common noise of channels: mode k adds z_k (a_kc + b_kc m_c) to channel c.

It is a factor analysis whose loadings depend on the signal m, fitted by expectation maximisation.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, rfft

from hwnoise.calibration.channels.cells import Cells
from hwnoise.core.types import Array
from hwnoise.device.channel_model import MAX_NOISE_RANK
from hwnoise.device.keys import derive_key, generator

_MAX_ITERATIONS, _TOLERANCE = 40, 1e-3
_POWER_ITERATIONS, _PROBE_COUNT = 2, 6
_MIN_CORRELATION, _CORRELATION_Z = 0.02, 6.0
_CORRELATION_SAMPLE_SIZE = 2**18


class NeighbourCorrelation(NamedTuple):
    """The mean correlation between the noise of channel c and of channel c + `offset`."""

    offset: int
    value: float


@dataclass(frozen=True)
class CommonModes:
    loadings: Array
    """[2, mode, channel]: a and b."""
    loading_variance: Array
    """[2]: the sampling variance of a and of b, summed over modes and averaged over channels."""
    independent_variance: Array
    """[level, channel]: the measured variance without the modes."""
    remaining_eigenvalue: float
    """The strength of the next mode in units of its detection threshold."""
    neighbour_correlation: NeighbourCorrelation | None = None
    """The strongest one that remains after the modes, if it is significant."""

    @property
    def rank(self) -> int:
        return int(self.loadings.shape[1])

    def evaluate_loadings(self, signal: Array) -> Array:
        """Return [..., mode, channel] for signal[..., channel]."""
        return np.asarray(self.loadings[0] + self.loadings[1] * signal[..., None, :])

    def compute_variance(self, signal: Array) -> Array:
        a, b = self.loadings
        return np.asarray((a * a).sum(0) + signal * (2 * (a * b).sum(0) + signal * (b * b).sum(0)))


def _find_leading_scores(
    residuals: Array, scores: Array, loadings: Array, scales: Array
) -> tuple[float, Array]:
    """Return the largest squared singular value of the whitened residuals, and its left vector.

    They are (residuals - scores @ loadings) scales[level, channel]. Storing them would double the time.
    """
    rng, channel_count = generator(derive_key(0, "common modes")), residuals.shape[2]
    probe_count = min(_PROBE_COUNT, channel_count, residuals.size // channel_count)
    vectors = rng.standard_normal((channel_count, probe_count), np.float32)
    vectors[:, 0] = 1

    def project_frames(vectors: Array) -> Array:
        scaled = scales[..., None] * vectors
        return np.asarray(residuals @ scaled - scores @ (loadings @ scaled))

    for _ in range(_POWER_ITERATIONS):
        projections = project_frames(vectors).swapaxes(1, 2)
        products = projections @ residuals - projections @ scores @ loadings
        vectors = np.linalg.qr((products * scales[:, None]).sum(axis=0).T).Q
    left, values, _ = np.linalg.svd(project_frames(vectors).reshape(-1, probe_count), full_matrices=False)
    return float(values[0]) ** 2, left[:, 0]


def _find_neighbour_correlation(whitened: Array, rank: int) -> NeighbourCorrelation | None:
    """Average the correlation of whitened[frame, channel] along each diagonal.

    Correlation between neighbours has a high rank and small eigenvalues, so no mode reveals it.
    """
    frame_count, channel_count = whitened.shape
    # One term per frame, so that the standard error also holds for outliers and for clipped channels.
    products = irfft(np.square(np.abs(rfft(whitened))), channel_count)[:, : channel_count // 2 + 1]
    if not (variance := float(products[:, 0].mean())):
        return None
    correlations = products[:, 1:].mean(axis=0) / variance
    errors = products[:, 1:].std(axis=0) / variance / math.sqrt(frame_count)
    # Subtracting a mode correlates the residuals by up to about 2 / channel_count.
    thresholds = np.maximum(_MIN_CORRELATION, _CORRELATION_Z * errors) + 2 * rank / channel_count
    index = int(np.argmax(margins := np.abs(correlations) - thresholds))
    return NeighbourCorrelation(index + 1, float(correlations[index])) if margins[index] > 0 else None


def _regress_loadings(signal: Array, weights: Array, products: Array, moments: Array) -> tuple[Array, Array]:
    """Return a and b, and their sampling variances, from each level's sums of z e and of z z."""
    rank, powers = moments.shape[1], [weights, weights * signal, weights * signal**2]
    blocks = [np.tensordot(power, moments, (0, 0)) for power in powers]
    matrix = np.block([blocks[:2], blocks[1:]])
    target = np.hstack([np.einsum("lc,lkc->ck", power, products) for power in powers[:2]])
    # A channel without response does not determine b, and the ridge then sets it to zero.
    ridge = np.kron([1e-9, 1e-5 * np.mean(signal**2) + 1e-30], np.ones(rank))
    inverse = np.linalg.inv(matrix + (blocks[0][:, :1, :1] + 1e-30) * np.diag(ridge))
    errors = np.median(np.diagonal(inverse, axis1=1, axis2=2), axis=0).reshape(2, rank).sum(axis=1)
    return np.matvec(inverse, target).T.reshape(2, rank, -1), errors


def _update_loadings(
    cells: Cells, signal: Array, weights: Array, scores: Array, posterior: Array
) -> CommonModes:
    """The maximisation step, for scores[level, repeat, mode] with the covariance posterior[level]."""
    products = (scores.swapaxes(1, 2) @ cells.residuals).astype(float)
    moments = scores.swapaxes(1, 2) @ scores + cells.dof[..., None] * posterior
    a, b = _regress_loadings(signal, weights, products, moments)[0]
    by_level = a + b * signal[:, None]
    explained = (by_level * (2 * products - moments @ by_level)).sum(axis=1)
    variance = np.maximum(cells.variance - explained / cells.dof, 1e-9 * cells.variance)
    # The scores' scale at a level trades against the loadings, a direction in which plain EM hardly moves.
    # Their true covariance is the identity at every level, so they are rescaled to that.
    window = cells.build_smoothing_window()
    values, vectors = np.linalg.eigh(np.tensordot(window, moments, 1) / (window @ cells.dof)[..., None])
    whitening = vectors / np.sqrt(values.clip(1e-6))[:, None] @ vectors.swapaxes(1, 2)
    loadings, errors = _regress_loadings(
        signal, weights, whitening @ products, whitening @ moments @ whitening
    )
    return CommonModes(loadings, errors, variance, 0.0)


def fit_common_modes(cells: Cells, signal: Array) -> CommonModes:
    """Add modes while the largest eigenvalue of the whitened residuals exceeds that of independent noise."""
    (level_count, repeat_count, channel_count), dof = cells.residuals.shape, float(cells.dof.sum())
    modes = CommonModes(np.zeros((2, 0, channel_count)), np.zeros(2), cells.variance, 0.0)
    scores = np.zeros((level_count, repeat_count, 0), np.float32)
    weights = 1 / cells.smooth_variance(cells.variance)
    noisy_count = np.count_nonzero(weights.any(axis=0))
    # The Marchenko-Pastur edge, with a margin for its fluctuation.
    threshold = (1 + math.sqrt(noisy_count / dof)) ** 2 * (1.03 + 4 / math.sqrt(dof))
    # With few channels, each iteration is cheaper and gains less.
    tolerance = _TOLERANCE * min(1.0, noisy_count / 512)
    while noisy_count > 1:
        loadings = modes.evaluate_loadings(signal).astype(np.float32)
        scales = np.sqrt(weights, dtype=np.float32)
        energy, new_scores = _find_leading_scores(cells.residuals, scores, loadings, scales)
        strength = energy / dof / threshold
        if strength < 1 or modes.rank == min(MAX_NOISE_RANK, noisy_count // 2):
            rows = slice(max(2, _CORRELATION_SAMPLE_SIZE // (level_count * channel_count)))
            sample = (cells.residuals[:, rows] - scores[:, rows] @ loadings) * scales[:, None]
            correlation = _find_neighbour_correlation(sample.reshape(-1, channel_count), modes.rank)
            return replace(modes, remaining_eigenvalue=strength, neighbour_correlation=correlation)
        new_scores = new_scores.reshape(level_count, -1)
        new_scores /= np.sqrt(np.vecdot(new_scores, new_scores)[:, None] / cells.dof) + 1e-12
        posterior = np.zeros((level_count, modes.rank + 1, modes.rank + 1))
        if np.ptp(signs := np.sign(signal.mean(axis=1, keepdims=True), dtype=np.float32)):
            # The sign of a level's scores is arbitrary, and a multiplicative mode follows that of the signal.
            options = new_scores, signs * new_scores
            trials = [
                _update_loadings(cells, signal, weights, np.dstack([scores, x]), posterior) for x in options
            ]
            new_scores = options[int(np.argmin([np.vdot(x.independent_variance, weights) for x in trials]))]
        scores = np.dstack([scores, new_scores])
        for iteration in range(_MAX_ITERATIONS):
            previous = modes.compute_variance(signal)
            modes = _update_loadings(cells, signal, weights, scores, posterior)
            weights = 1 / cells.smooth_variance(modes.independent_variance)
            by_level = modes.evaluate_loadings(signal)
            weighted = by_level * weights[:, None]
            posterior = np.linalg.inv(np.eye(modes.rank) + weighted @ by_level.swapaxes(1, 2))
            scores = cells.residuals @ (posterior @ weighted).swapaxes(1, 2).astype(np.float32)
            variance = modes.compute_variance(signal)
            if (
                iteration
                and np.mean(np.abs(variance - previous) * weights / (1 + variance * weights)) < tolerance
            ):
                break
    return modes

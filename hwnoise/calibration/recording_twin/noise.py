"""The fit of correlated noise to residuals, and its scaling to the information in the real states."""

from collections.abc import Callable

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.recording_model import GaussianProcess
from hwnoise.experiments.recordings.cross_validation import BlockedRidge

_LAGS = np.arange(1, 21)
_CORRELATIONS = np.append(np.exp(-(2.0 ** -np.arange(-1, 8, 0.5))), [-0.25, -0.5, -0.9])
_STEPS_PER_ROTATED_MODE = 50
_MIN_SLOW_SCORE = 2.0
"""A mode has an autoregressive part only if that part exceeds this many standard errors."""
_LOG2_VARIANCE_FACTORS = np.array([-1.0, 0.0, 1.0])
_READOUT_PENALTIES = np.array([1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0])
_READOUT_FOLD_COUNT = 5
PROBE_LAG_COUNT = 12
SIMULATION_COUNT = 3


def compute_covariance(residuals: Array) -> Array:
    """Return the second moment of residuals[..., component] about zero."""
    rows = residuals.reshape(-1, residuals.shape[-1])
    return np.asarray(rows.T @ rows / len(rows))


def fit_process(residuals: Array, covariance: Array) -> GaussianProcess:
    """Return noise with the positive part of `covariance`, and the autocorrelation of `residuals`.

    `residuals` is [repeat, step, component].
    """
    variances, directions = np.linalg.eigh(covariance)
    modes, loadings = residuals @ directions, (directions * np.sqrt(variances.clip(0))).T
    modes /= np.sqrt(np.mean(modes**2, axis=(0, 1))).clip(np.finfo(float).tiny)
    # Rotate the strongest modes so that they are also uncorrelated with each other's previous step.
    strongest = slice(-max(1, modes[..., 0].size // _STEPS_PER_ROTATED_MODE), None)
    lagged = np.tensordot(modes[:, 1:, strongest], modes[:, :-1, strongest], axes=((0, 1), (0, 1)))
    rotation = np.linalg.eigh(lagged + lagged.T).eigenvectors
    modes[..., strongest], loadings[strongest] = (
        modes[..., strongest] @ rotation,
        rotation.T @ loadings[strongest],
    )
    measured = np.array([np.einsum("rtm,rtm->m", modes[:, lag:], modes[:, :-lag]) for lag in _LAGS])
    measured /= len(modes) * (modes.shape[1] - _LAGS[:, None])
    # Weighted least squares of fraction * correlation^lag, for each candidate correlation.
    shapes = _CORRELATIONS[:, None] ** _LAGS
    overlap, norm = (shapes / _LAGS) @ measured, (shapes**2 / _LAGS).sum(axis=1, keepdims=True)
    fractions = (overlap / norm).clip(0, 1)
    best = np.argmax(fractions * (2 * overlap - fractions * norm), axis=0), np.arange(len(loadings))
    standard_error = np.linalg.norm(shapes / _LAGS, axis=1)[best[0]] / np.sqrt(modes[..., 0].size)
    return GaussianProcess(
        loadings=loadings,
        slow_fraction=np.where(overlap[best] > _MIN_SLOW_SCORE * standard_error, fractions[best], 0.0),
        correlation=_CORRELATIONS[best[0]],
    )


def build_probes(windows: Array) -> Array:
    """Return [step, probe]: the delayed inputs, then low-order products of the most recent ones."""
    recent = windows[..., :PROBE_LAG_COUNT].swapaxes(1, 2)
    products = [recent[:, :3] ** 2, recent[:, :2] ** 3, recent[:, :1] * recent[:, 1:2]]
    probes = np.concatenate([recent, *products], axis=1).reshape(len(windows), -1)
    # The square of a binary input is constant.
    return probes[:, probes.std(axis=0) > 1e-6]


def _compute_readout_error(components: Array, probes: Array) -> float:
    """Return the mean logarithm of the cross-validated error with which a readout recovers `probes`."""
    errors = BlockedRidge(components, probes, _READOUT_FOLD_COUNT).compute_errors(_READOUT_PENALTIES)
    return float(np.log(errors).mean(axis=1).min(axis=0).mean())


def match_variance_factor(components: Array, probes: Array, simulate: Callable[[float], Array]) -> float:
    """Return the factor on the residual variance at which simulated states are as informative as real ones.

    With about as many nodes as steps, the fitted dynamics absorb noise that a readout then finds as signal;
    with few nodes, held-out residuals overstate the noise. Both `components` and the result of
    `simulate(factor)` are [repeat, step, component].
    """

    def compute_mean_error(repeats: Array) -> float:
        return float(
            np.mean([_compute_readout_error(repeat, probes) for repeat in repeats[:SIMULATION_COUNT]])
        )

    errors = [compute_mean_error(simulate(2**exponent)) for exponent in _LOG2_VARIANCE_FACTORS]
    if not (np.diff(errors) > 0).all():  # the states carry no information that noise could reduce
        return 1.0
    return float(2 ** np.interp(compute_mean_error(components), errors, _LOG2_VARIANCE_FACTORS))

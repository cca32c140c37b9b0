"""The fit of the states' dependence on the input history, by kernel ridge regression."""

import functools
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.recording_model import HISTORY_STEPS, KERNEL_LAG_COUNT, InputHistory
from hwnoise.experiments.recordings.cross_validation import BlockedRidge

_CENTRE_COUNT = 300
_FOLD_COUNT = 8
_PENALTIES = 10.0 ** np.arange(-10, 2.1, 0.5)
_SELECTION_STEPS, _SELECTION_COMPONENTS = 3000, 48
_KERNELS = (
    ("matern", 0.3, 1.0),
    ("matern", 0.6, 1.0),
    ("matern", 0.6, 3.0),
    ("matern", 0.85, 1.0),
    ("matern", 0.85, 3.0),
    ("gaussian", 0.85, 3.0),
    ("matern", 0.95, 3.0),
)
"""Candidate (kernel, decay, length), from a short and sharp response to a long and smooth one."""
_STEPS_PER_LAG = 8
"""A longer linear memory is tried only if the recording has this many steps for each of its weights."""


@dataclass(frozen=True)
class Dynamics:
    history: InputHistory
    centres: Array
    weights: Array
    intercept: Array
    predictions: Array
    """[step, component], from the fit to all steps."""
    residuals: Array
    """[step, component], each from a fit without its block of steps."""


def _build_features(history: InputHistory, windows: Array) -> tuple[Array, Array, Array]:
    """Return features[step, feature], the kernel's centres, and the whitening of the last features."""
    points = history.embed_windows(windows)
    centres = points[np.linspace(0, len(points) - 1, min(_CENTRE_COUNT, len(points))).astype(int)]
    # In these Nystroem features, the ridge penalty equals the kernel's norm.
    eigenvalues, basis = np.linalg.eigh(history.evaluate_kernel(centres, centres))
    is_resolved = eigenvalues > 1e-10 * eigenvalues[-1]
    whitening = basis[:, is_resolved] / np.sqrt(eigenvalues[is_resolved])
    linear = history.compute_linear_features(windows)
    return np.hstack([linear, history.evaluate_kernel(points, centres) @ whitening]), centres, whitening


def _compute_losses(ridge: BlockedRidge, components: Array) -> Array:
    # The logarithm rewards precision in a well-predicted component; the weights discount the weakest ones.
    return np.asarray(np.log(ridge.compute_errors(_PENALTIES).mean(axis=1)) @ components.std(axis=0))


def fit_dynamics(history: InputHistory, windows: Array, components: Array) -> Dynamics:
    """Fit components[step, component] to windows[step, input, lag].

    All components use one penalty. A readout combines components so that their noise cancels, and a
    separate penalty for each would destroy the signal in those combinations.
    """
    features, centres, whitening = _build_features(history, windows)
    ridge = BlockedRidge(features, components, _FOLD_COUNT)
    penalty = _PENALTIES[_compute_losses(ridge, components).argmin()]
    weights, intercept = ridge.solve_weights(penalty)
    predictions, residuals = features @ weights + intercept, np.vstack([*ridge.iterate_residuals(penalty)])
    linear_weights, kernel_weights = np.split(weights, [-whitening.shape[1]])
    weights = np.vstack([linear_weights, whitening @ kernel_weights])
    return Dynamics(history, centres, weights, intercept, predictions, residuals)


def select_history(windows: Array, components: Array) -> InputHistory:
    """Return the kernel, and then the linear memory, with the lowest cross-validated loss."""
    windows, components = windows[-_SELECTION_STEPS:], components[-_SELECTION_STEPS:, :_SELECTION_COMPONENTS]

    @functools.cache
    def compute_loss(history: InputHistory) -> float:
        ridge = BlockedRidge(_build_features(history, windows)[0], components, _FOLD_COUNT)
        return float(_compute_losses(ridge, components).min())

    candidates = (
        InputHistory(lag_count=KERNEL_LAG_COUNT, kernel=kernel, decay=decay, length=length)  # type: ignore[arg-type]
        for kernel, decay, length in _KERNELS
    )
    best = min(candidates, key=compute_loss)
    lag_count = min(HISTORY_STEPS, len(windows) // (_STEPS_PER_LAG * windows.shape[1]))
    if lag_count < 2 * KERNEL_LAG_COUNT:
        return best
    return min(best, best.replace(lag_count=lag_count), key=compute_loss)

"""The fit of a `RecordingModel`: principal components of the states, their dynamics, and their noise."""

from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.recording_twin import noise
from hwnoise.calibration.recording_twin.dynamics import Dynamics, fit_dynamics, select_history
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.recording_model import GaussianProcess, InputHistory, RecordingModel, build_windows
from hwnoise.device.recording_twin import ProcessSampler
from hwnoise.experiments.recordings.recording import Recording

_MAX_COMPONENTS = 400
_MATCHING_STEPS = 3000


@dataclass(frozen=True)
class ModelFit:
    model: RecordingModel
    variance_factor: float
    node_scales: Array
    """Each node's standard deviation, and infinity for a constant node."""
    noise_fraction: float
    """The variance between repeats or cycles over the total, averaged over nodes; NaN without either."""
    residual_fraction: float
    """The cross-validated NMSE of the states, averaged over the nodes."""


def fit_model(recording: Recording, steps: slice, history: InputHistory | None = None) -> ModelFit:
    """Fit these `steps`. Earlier inputs serve as their history; `history` is selected if it is None."""
    inputs, states = recording.inputs[steps], recording.states[:, steps].astype(np.float64)
    if not (input_ranges := np.ptp(inputs, axis=0)).all():
        name = recording.input_names[input_ranges.argmin()]
        raise InputError(f"The input {name!r} is constant over steps {steps.start:,} to {steps.stop:,}.")
    if not (is_varying := np.ptp(states, axis=(0, 1)) > 0).any():
        raise InputError(f"All nodes are constant over steps {steps.start:,} to {steps.stop:,}.")
    input_mean, input_deviation = inputs.mean(axis=0), inputs.std(axis=0)
    windows = build_windows((recording.inputs[: steps.stop] - input_mean) / input_deviation)[steps]

    state_mean, deviations = states.mean(axis=(0, 1)), states.std(axis=(0, 1)) * is_varying
    node_scales = np.where(is_varying, deviations, np.inf)
    states -= state_mean
    states /= node_scales
    directions = _find_principal_directions(states.reshape(-1, recording.node_count)) * is_varying
    components = states @ directions.T
    remainder = np.zeros(recording.node_count)
    if len(directions) == _MAX_COMPONENTS:
        remainder = np.mean((states - components @ directions) ** 2, axis=(0, 1))

    mean_components = components.mean(axis=0)
    dynamics = fit_dynamics(history or select_history(windows, mean_components), windows, mean_components)
    scatter = components - mean_components
    measured_noise = None
    if (repeat_count := len(components)) > 1:
        covariance = noise.compute_covariance(scatter) * (repeat_count / (repeat_count - 1))
        measured_noise = noise.fit_process(scatter, covariance)
    residual = _fit_residual(dynamics, measured_noise, repeat_count)
    factor = _match_information(components, dynamics, windows, residual, measured_noise)
    residual = residual.model_copy(update={"loadings": residual.loadings * factor**0.5})

    basis = directions * deviations
    model = RecordingModel(
        input_names=recording.input_names,
        node_names=recording.node_names,
        input_minimum=inputs.min(axis=0).tolist(),
        input_maximum=inputs.max(axis=0).tolist(),
        input_mean=input_mean.tolist(),
        input_deviation=input_deviation.tolist(),
        input_change=np.sqrt(np.mean(np.diff(inputs, axis=0) ** 2, axis=0)).tolist(),
        history=dynamics.history,
        centres=dynamics.centres,
        weights=dynamics.weights,
        # Single precision keeps the twin of thousands of nodes within the size limit of a settings file.
        basis=basis.astype(np.float32) if recording.node_count > _MAX_COMPONENTS else basis,
        state_mean=state_mean + dynamics.intercept @ basis,
        node_deviation=np.sqrt(remainder) * deviations,
        noise=measured_noise or residual,
        model_error=measured_noise and residual,
    )
    noise_variance = np.sum(measured_noise.loadings**2) + remainder.sum() if measured_noise else np.nan
    residual_variance = np.mean((scatter + dynamics.residuals) ** 2, axis=(0, 1)).sum() + remainder.sum()
    node_count = int(is_varying.sum())
    return ModelFit(model, factor, node_scales, noise_variance / node_count, residual_variance / node_count)


def _find_principal_directions(rows: Array) -> Array:
    """Return the leading directions [component, node] of centred `rows`, without those of zero variance."""
    if len(rows) > 2 * rows.shape[1]:
        rows = np.linalg.qr(rows, mode="r")
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    return np.asarray(directions[singular_values > 1e-7 * singular_values[0]][:_MAX_COMPONENTS])


def _fit_residual(
    dynamics: Dynamics, measured_noise: GaussianProcess | None, repeat_count: int
) -> GaussianProcess:
    """Return the residual of the repeats' mean, without the part that `measured_noise` explains."""
    covariance = noise.compute_covariance(dynamics.residuals)
    if measured_noise:
        covariance -= measured_noise.loadings.T @ measured_noise.loadings / repeat_count
    return noise.fit_process(dynamics.residuals[None], covariance)


def _match_information(
    components: Array,
    dynamics: Dynamics,
    windows: Array,
    residual: GaussianProcess,
    measured_noise: GaussianProcess | None,
) -> float:
    """Return the factor on the variance of `residual`; noise measured between repeats is not scaled."""
    steps = slice(-_MATCHING_STEPS, None)
    predictions = dynamics.predictions[steps]

    def draw_repeats(process: GaussianProcess, key: int) -> Array:
        sampler = ProcessSampler(process, key, noise.SIMULATION_COUNT)
        return sampler.draw_steps(len(predictions)).swapaxes(0, 1)

    fixed = predictions + (draw_repeats(measured_noise, 1) if measured_noise else 0)
    scaled, probes = draw_repeats(residual, 2), noise.build_probes(windows[steps])
    return noise.match_variance_factor(
        components[:, steps], probes, lambda factor: fixed + factor**0.5 * scaled
    )

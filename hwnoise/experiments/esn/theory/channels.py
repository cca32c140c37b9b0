"""First-order moments of a reservoir on parallel channels, by iterating the covariance of its state."""

import numpy as np
from scipy import sparse

from hwnoise.core.errors import DivergenceError, InputError
from hwnoise.core.types import Array
from hwnoise.device.channel_model import ChannelModel
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.reservoir import Reservoir
from hwnoise.experiments.esn.theory.validity import PairedRuns, Responder, estimate_variance_ratios
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD
from hwnoise.physics.white_noise import LAW_TERMS, compute_noise_variance
from hwnoise.runfile.storage import check_memory

_MODELLED_TERMS = (*LAW_TERMS, "d_a_common", "d_m_common", "d_drive", "d_floor")
_FINITE_DIFFERENCE_STEP = 1e-4


def compute_channel_moments(
    neurons: ModelledNeurons, channels: ChannelModel, reservoir: Reservoir, inputs: Array
) -> tuple[Array, Array, Array]:
    """Return the output's mean and variance, and `estimate_variance_ratios`, each [step, output]."""
    model, n, leak, w_out = neurons.model, reservoir.n, reservoir.leak, reservoir.output_matrix
    neurons.check_neuron_count(n)
    if names := [name for name in model.list_active_terms() if name not in _MODELLED_TERMS]:
        raise InputError(f"predict_noise does not model {names[0]} on parallel channels; use esn_noise.")
    check_memory(8 * 8 * n * n, f"The covariance of {n:,} neurons")
    count, columns = channels.channel_count, channels.crosstalk_sources[:n].astype(int)
    indices = np.arange(n).repeat(columns.shape[1]), columns.ravel()
    mixing = sparse.csr_array((channels.crosstalk_weights[:n].ravel(), indices), (n, count))
    stray_light, w_res = channels.stray_light[:n] / count, reservoir.gamma * reservoir.to_dense_coupling()
    used_mixing = model.gain * (mixing[:, :n].toarray() + stray_light[:, None])
    law = np.array([getattr(model, name) for name in LAW_TERMS])[:, None] * channels.law_factors[:, :n]
    a, b = np.sqrt([model.d_a_common, model.d_m_common])[:, None, None] * channels.loadings[..., :n]
    drives, y, covariance = np.full(count, neurons.rest_drive), np.zeros(n), np.zeros((n, n))
    means, variances = np.empty((2, len(inputs), w_out.shape[1]))
    for step, sample in enumerate(inputs):
        raw_drive = sample @ reservoir.input_matrix + y @ w_res + reservoir.bias
        drives[:n] = raw_drive.clip(*neurons.drive_range or (-np.inf, np.inf))
        below, x, above = (
            channels.evaluate_curves(drives + model.bias + k * _FINITE_DIFFERENCE_STEP) for k in (-1, 0, 1)
        )
        signal = model.gain * (channels.offsets[:n] + mixing @ x + stray_light * x.sum())
        raw_reading = signal + channels.dark[:n] + model.dark
        reading = raw_reading.clip(*channels.reading_range[:, :n])
        by_drive = used_mixing * (above - below)[:n] / (2 * _FINITE_DIFFERENCE_STEP)
        loadings, gains = a + b * signal, leak * (reading == raw_reading)
        noise = loadings.T @ loadings + np.diag(compute_noise_variance(signal, *law) + model.d_floor)
        if model.d_drive:
            noise += model.d_drive * by_drive @ by_drive.T
        jacobian = gains[:, None] * (by_drive * (drives[:n] == raw_drive)) @ w_res.T + (1 - leak) * np.eye(n)
        covariance = jacobian @ covariance @ jacobian.T + np.outer(gains, gains) * noise
        y = (1 - leak) * y + leak * reading
        if not covariance.diagonal().max() < DIVERGENCE_THRESHOLD**2:
            raise DivergenceError.at_step(step)
        means[step], variances[step] = y @ w_out, np.sum(w_out * (covariance @ w_out), axis=0)
    # The light of the unused channels is constant.
    signal_offsets = signal - used_mixing @ x[:n]

    def build_responder(runs: PairedRuns) -> Responder:
        def respond(raw_drives: Array) -> Array:
            drives = runs.clip_values(raw_drives, *neurons.drive_range or (-np.inf, np.inf)) + model.bias
            if model.d_drive:
                drives += model.d_drive**0.5 * runs.draw_noise(n)
            x = runs.apply_function(channels.evaluate_curves, drives, _FINITE_DIFFERENCE_STEP)
            levels = runs.select_noise_levels(signals := x @ used_mixing.T + signal_offsets)
            scores = runs.draw_noise(len(a))
            signals += scores @ a + scores @ b * levels + channels.dark[:n] + model.dark
            signals += np.sqrt(compute_noise_variance(levels, *law) + model.d_floor) * runs.draw_noise(n)
            return runs.clip_values(signals, *channels.reading_range[:, :n])

        return respond

    coupling = reservoir.to_dense_coupling()
    return (
        means,
        variances,
        estimate_variance_ratios(build_responder, lambda y: y @ coupling, reservoir, inputs),
    )

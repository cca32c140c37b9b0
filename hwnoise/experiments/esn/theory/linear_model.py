"""Linear neurons with white noise, and the recursion of their state's mean and covariance."""

import math

import numpy as np

from hwnoise.core.errors import DivergenceError
from hwnoise.core.types import Array
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.reservoir import Reservoir
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD
from hwnoise.physics.white_noise import compute_mean_noise_variance
from hwnoise.runfile.storage import check_memory


def _compute_mean_magnitude(mean: Array, variance: Array) -> Array:
    """Return E|x| for a Gaussian x."""
    from scipy.special import erf

    sigma = np.sqrt(np.maximum(variance, 1e-200))
    ratio = np.clip(mean / sigma, -40, 40)
    return np.asarray(sigma * math.sqrt(2 / math.pi) * np.exp(-(ratio**2) / 2) + mean * erf(ratio / 2**0.5))


class LinearModel:
    """x = slopes * drive + offsets is the neurons' output before the noise of the variance law."""

    def __init__(self, neurons: ModelledNeurons, reservoir: Reservoir) -> None:
        self.model, self.reservoir = neurons.model, reservoir
        gains, self._offsets = neurons.draw_frozen_spread(reservoir.n)
        self._slopes = gains * self.model.gain * self.model.alpha
        self.feedback = self._slopes * reservoir.gamma
        self.drive_variance = self._slopes**2 * self.model.d_drive

    def advance_mean(self, sample: Array, mean: Array, coupled_mean: Array) -> tuple[Array, Array]:
        """Return the next means of x and y. `coupled_mean` is the mean of y times w_res."""
        model, reservoir = self.model, self.reservoir
        x = self._slopes * (sample @ reservoir.input_matrix + reservoir.bias + model.bias) + self._offsets
        x += self.feedback * coupled_mean
        return x, (1 - reservoir.leak) * mean + reservoir.leak * (x + model.dark)

    def compute_independent_variance(self, x: Array, x_variance: Array) -> Array:
        """Return the variance that each neuron adds independently, from the mean and variance of x."""
        model = self.model
        magnitude = _compute_mean_magnitude(x, x_variance) if model.d_s else x  # it cancels if d_s is 0
        law = model.d_a + model.d_floor, model.d_s, model.d_m
        return np.asarray(compute_mean_noise_variance(magnitude, x**2 + x_variance, *law))

    def iterate_moments(self, inputs: Array) -> tuple[Array, Array]:
        """Return the output's mean and variance. The recursion is closed because every term is linear."""
        model, reservoir, feedback = self.model, self.reservoir, self.feedback
        n, leak, w_out = reservoir.n, reservoir.leak, reservoir.output_matrix
        check_memory(6 * 8 * n * n, f"The covariance of {n:,} neurons")
        w_res = reservoir.select_coupling_format()
        mean, covariance, diagonal = np.zeros(n), np.zeros((n, n)), np.diag_indices(n)
        means, variances = np.empty((2, len(inputs), w_out.shape[1]))
        for step, sample in enumerate(inputs):
            x, mean = self.advance_mean(sample, mean, mean @ w_res)
            cross_covariance = (covariance @ w_res) * feedback
            reading_covariance = (cross_covariance.T @ w_res) * feedback
            reading_covariance[diagonal] += self.drive_variance
            independent_variance = self.compute_independent_variance(x, reading_covariance.diagonal())
            if model.d_m_common or model.d_a_common:
                common_covariance = model.d_m_common * (np.outer(x, x) + reading_covariance)
                reading_covariance += common_covariance + model.d_a_common
            reading_covariance[diagonal] += independent_variance

            if leak < 1:
                state_terms = (1 - leak) * covariance + leak * (cross_covariance + cross_covariance.T)
                reading_covariance = leak**2 * reading_covariance + (1 - leak) * state_terms
            covariance = reading_covariance
            if not np.max(mean**2 + covariance.diagonal()) < DIVERGENCE_THRESHOLD**2:
                raise DivergenceError.at_step(step)
            means[step], variances[step] = mean @ w_out, np.sum(w_out * (covariance @ w_out), axis=0)
        return means, variances

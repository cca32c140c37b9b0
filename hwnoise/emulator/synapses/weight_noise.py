"""The two weight noises of Paul Lee, "Impact of parameter perturbation on the neural network performance"."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.mapping.weights import compute_target_weights
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.device.synapses import StoredValues, Synapses, validate_time
from hwnoise.emulator.draws import draw_normal, draw_uniform


def compute_quartiles(rows: Array) -> tuple[Array, Array]:
    """Return each row's first and third quartiles as columns, by Hazen's definition, which Lee uses."""
    # np.sort is several times faster than the selection in np.quantile.
    sorted_rows, last_index = np.sort(rows), rows.shape[1] - 1

    def compute_quantile(probability: float) -> Array:
        index, fraction = divmod(min(max(probability * (last_index + 1) - 0.5, 0), last_index), 1)
        low, high = sorted_rows[:, int(index), None], sorted_rows[:, min(int(index) + 1, last_index), None]
        return np.asarray(low + fraction * (high - low))

    return compute_quantile(0.25), compute_quantile(0.75)


class WeightNoise(Synapses):
    """Noise with the layer's statistics: uniform on [Q1, Q3], or normal with its mean and variance."""

    repeatable = True
    model: SynapseModel

    def __init__(self, model: SynapseModel) -> None:
        self.model = model

    def replace_model(self, model: SynapseModel) -> Synapses:
        return WeightNoise(model)

    def program(self, weights: Array, key: Key) -> StoredValues:
        targets = compute_target_weights(weights, self.model)
        rows = targets.weights if self.model.scaling == "channel" else targets.weights.reshape(1, -1)
        location, scale = (value.astype(rows.dtype) for value in self._compute_location_and_scale(rows))
        draw_deviates = draw_uniform if self.model.cell == "uniform" else draw_normal
        total = draw_deviates(rows.shape, key, "copy", 0)
        for copy_index in range(1, self.model.cells_per_weight):
            total += draw_deviates(rows.shape, key, "copy", copy_index)
        noisy = total * (scale / self.model.cells_per_weight)
        noisy += location
        noisy += rows
        return _PerturbedWeights(noisy.reshape(targets.weights.shape), targets.note)

    def _compute_location_and_scale(self, rows: Array) -> tuple[Array, Array]:
        """Return the location and scale that map a uniform [0, 1) or standard normal deviate to noise."""
        if self.model.cell == "uniform" and not self.model.equal_variance:
            first, third = compute_quartiles(rows)
            return first, third - first
        sigma = rows.std(axis=1, ddof=min(1, rows.shape[1] - 1), keepdims=True)
        if self.model.cell == "uniform":
            return -math.sqrt(3) * sigma, math.sqrt(12) * sigma
        return np.zeros_like(sigma) if self.model.equal_variance else rows.mean(axis=1, keepdims=True), sigma


@dataclass(frozen=True)
class _PerturbedWeights(StoredValues):
    weights: Array
    note: str = ""

    def values(self, time: float = 0.0) -> Array:
        validate_time(time)
        return self.weights.copy()

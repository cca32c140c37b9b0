"""Additive slow noise, such as an amplifier's 1/f noise, in addition to white signal-dependent noise.

A twin's `correlation_shares` would apply one correlation to all its noise, and overstate it at high levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, starmap

import numpy as np

from hwnoise.calibration.statistics import correlation
from hwnoise.calibration.statistics.correlation import predict_allan_variance
from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.types import Array
from hwnoise.device.neuron_model import NeuronModel

type FlickerShape = tuple[float, int]
"""The exponent of 1/f noise and the number of octaves that it spans."""

_BLOCK_SIZE = 16
_EXPONENTS = (0.6, 0.8, 1.0, 1.2, 1.4)
_TIME_CONSTANT_COUNT = 48
_COMPONENT_PENALTY = 8.0
"""A decrease in deviance that a spurious component with a free shape rarely exceeds."""


@dataclass(frozen=True)
class AdditiveNoise:
    d_flicker: float
    flicker_shape: FlickerShape | None
    d_relaxation: float
    """The variance of a component whose autocorrelation is exp(-lag / ticks)."""
    ticks: float | None

    @property
    def variance(self) -> float:
        return self.d_flicker + self.d_relaxation


def is_additive(scores: Array, inverse_deviation: Array) -> bool:
    """Return whether nearby scores[series, time] have a constant covariance, not a constant correlation."""

    def sum_pair_products(values: Array) -> float:
        blocks = values[:, : values.shape[1] // _BLOCK_SIZE * _BLOCK_SIZE].reshape(-1, _BLOCK_SIZE)
        return float(np.sum(blocks.sum(axis=1) ** 2) - np.sum(blocks**2))

    def compute_statistic(weights: Array) -> float:
        return sum_pair_products(scores * weights) ** 2 / (2 * sum_pair_products(weights**2) or np.inf)

    threshold = 1.02 * compute_statistic(1.0 * (inverse_deviation > 0)) + correlation.MIN_DEVIANCE_DECREASE
    return compute_statistic(inverse_deviation) > threshold


def fit_additive_noise(residuals: Sequence[Array], known_autocovariance: Array) -> AdditiveNoise | None:
    """Fit white, 1/f and single-pole noise in addition to a known term. Return None if no model fits."""
    if (curve := correlation.compute_allan_curve(residuals)) is None:
        return None
    spans, dof = curve.spans, correlation.add_shape_error(curve.dof)
    offset = predict_allan_variance(correlation.make_process(known_autocovariance), spans)[:, 0]
    holds = predict_allan_variance(correlation.make_hold_process(spans), spans)

    def fit_model(shape: FlickerShape | None, ticks: float | None) -> tuple[float, AdditiveNoise]:
        """Return the penalised deviance and the fit of the model with these components."""
        flicker, relaxation = np.zeros((2, len(spans)))
        if shape:
            model = NeuronModel(d_flicker=1.0, flicker_exponent=shape[0], flicker_octaves=shape[1])
            flicker = holds[:, : shape[1]] @ model.compute_flicker_variances()
        if ticks:
            relaxation = predict_allan_variance(correlation.make_relaxation_process(np.array([ticks])), spans)
        problem = VarianceProblem(
            np.column_stack([1 / spans, flicker, relaxation]), curve.variance, dof, offset
        )
        terms = problem.fit_terms()
        cost = problem.compute_deviance(terms) + _COMPONENT_PENALTY * (bool(shape) + bool(ticks))
        return cost, AdditiveNoise(float(terms[1]), shape, float(terms[2]), ticks)

    time_constants = np.geomspace(0.5, curve.length / 4, _TIME_CONSTANT_COUNT).tolist()
    models = [
        *product(product(_EXPONENTS, range(2, len(spans) + 1)), [None]),
        *product([None], time_constants),
        *product(product(_EXPONENTS, [len(spans)]), time_constants[::2]),
    ]
    cost, noise = min(starmap(fit_model, models), key=lambda fit: fit[0])
    return noise if cost < 3 * len(spans) + 2 * _COMPONENT_PENALTY else None

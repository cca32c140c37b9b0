"""From a loop's runs to its physical parameters, their intervals, and the check on held-out inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.calibration.loops.dynamics import DynamicsFit, Series, fit_dynamics
from hwnoise.calibration.loops.noise import NOISE_TERMS, fit_noise_terms
from hwnoise.calibration.loops.simulation import Layout, Parameters, simulate_loop
from hwnoise.core.intervals import Z95, Interval, compute_normal_interval
from hwnoise.core.types import Array
from hwnoise.device.keys import generator

V_PI = 2.0
"""The twin's, which defines the unit of its drive."""
_INTERVAL_DRAWS = 2000
_MAX_MODEL_ERROR = 0.005
"""The reproducible variance of the held-out states that the model misses, over the states' variance."""
_MAX_NOISE_RATIO = 1.3
_NEGLIGIBLE_VARIANCE = 1e-5
"""Relative to the states' variance."""
_ALIGNMENT_VARIANCE = 5e-4
"""Likewise, for the read time's difference between two captures of a bench."""
_MIN_SIGNAL_FRACTION = 0.02
_MIN_FEEDBACK_SIGMAS = 6
"""The search over all delays finds a less significant feedback in noise alone."""


class Check(NamedTuple):
    quantity: str
    measured: float
    predicted: float
    accepted: str
    """The range of `measured` that passes."""
    failure: str
    """The reason if the check fails; otherwise empty."""


@dataclass(frozen=True)
class LoopFit:
    dynamics: DynamicsFit
    values: dict[str, float]
    """The twin's parameters. Frequencies are per slot."""
    intervals: dict[str, Interval]
    prediction: Array
    """The noise-free twin's held-out readings, as [step, node]."""
    checks: list[Check]

    @property
    def passes_checks(self) -> bool:
        return not any(check.failure for check in self.checks)

    @property
    def phase_width(self) -> float:
        return self.intervals["phase"].high - self.intervals["phase"].low


def _convert_parameters(parameters: Parameters, mean: float) -> dict[str, float]:
    """Return the settings of a Mach-Zehnder loop whose output x is a reading less `dark`."""
    centre, amplitude, wavenumber, phase = parameters.compute_sinusoid()
    # z = 0 is the output `level`, which a high-pass filter blocks.
    level = 0.0 if parameters.highpass_rate else amplitude - centre
    input_gain = wavenumber * V_PI / math.pi
    return {
        "feedback_gain": input_gain * parameters.feedback,
        "input_gain": input_gain,
        "phase": phase - wavenumber * parameters.feedback * level,
        "gain": 2 * amplitude,
        "dark": mean + (parameters.offset if parameters.highpass_rate else -level),
        "loop_gain": parameters.slope * parameters.feedback,
        "bandwidth": abs(math.log(parameters.retention)) / (2 * math.pi)
        if parameters.retention > 0
        else math.inf,
        "highpass_frequency": parameters.highpass_rate / (2 * math.pi),
    }


def _compute_intervals(fit: DynamicsFit, mean: float) -> dict[str, Interval]:
    """Propagate the covariance by sampling, since the conversion is far from linear for a small drive."""
    centre, errors = np.array(fit.parameters), np.sqrt(np.diag(fit.covariance))
    correlation = fit.covariance / np.outer(errors + 1e-150, errors + 1e-150)
    deviates = generator(0).multivariate_normal(
        0 * centre, correlation, _INTERVAL_DRAWS, check_valid="ignore"
    )
    draws = centre + errors * deviates
    draws[:, 4] = draws[:, 4].clip(1e-6 * fit.parameters.wavenumber_squared)
    draws[:, 5], draws[:, 7] = draws[:, 5].clip(0, 1), draws[:, 7].clip(1e-6 * fit.parameters.highpass_rate)
    values = _convert_parameters(fit.parameters, mean)
    samples = np.array([[*_convert_parameters(Parameters(*draw), mean).values()] for draw in draws.tolist()])
    # The arctangent's branch cut must not split the interval of the phase.
    branches = np.round((np.arctan2(draws[:, 1], draws[:, 2]) - math.atan2(*centre[1:3])) / (2 * math.pi))
    samples[:, list(values).index("phase")] -= 2 * math.pi * branches
    bounds = np.quantile(samples, [0.025, 0.975], axis=0, method="nearest").T.tolist()
    intervals = {
        name: Interval(value, min(low, value), max(high, value))
        for (name, value), (low, high) in zip(values.items(), bounds, strict=True)
    }
    phase = intervals["phase"]
    shift = phase.value % (2 * math.pi) - phase.value
    low, high = max(phase.low, phase.value - math.pi), min(phase.high, phase.value + math.pi)
    return intervals | {"phase": Interval(phase.value + shift, low + shift, high + shift)}


def _check_held_out(
    fits: tuple[DynamicsFit, DynamicsFit], held_out: Sequence[Series], values: dict[str, float], mean: float
) -> tuple[Array, list[Check]]:
    """Compare two repeats of new inputs with the twin's dynamics, and with the noise around the free fit."""
    (free_fit, twin_fit), steps, rng = fits, slice(held_out[0].washout, None), generator(1)
    # The twin starts at x = 0, from which a bistable loop may reach another state than the device's.
    initial_state = 0.0 if twin_fit.parameters.highpass_rate else values["dark"] - mean
    inputs, law = held_out[0].inputs, (values["d_a"], values["d_m"])
    clean = simulate_loop(twin_fit.parameters, twin_fit.layout, inputs, initial_state=initial_state)[steps]
    free, *noisy = (
        simulate_loop(free_fit.parameters, free_fit.layout, inputs, law, source)[steps]
        for source in (None, rng, rng)
    )
    repeats = np.array([series.deviations[steps] for series in held_out])
    variance = float(repeats[0].var(axis=0).mean()) or math.inf
    shared = (repeats - clean).prod(axis=0).mean(axis=1) / variance
    model_error = float(shared.mean())
    margin = 3 * np.std([block.mean() for block in np.array_split(shared, 12)]) / math.sqrt(11)
    measured = float(np.mean((repeats - free) ** 2) / variance)
    predicted = float((np.mean((noisy - free) ** 2) + values["d_floor"]) / variance)
    floor = _NEGLIGIBLE_VARIANCE if free_fit.layout.is_read_time_exact else _ALIGNMENT_VARIANCE
    ratio = (measured + floor) / (predicted + floor)
    low, high = ((predicted + floor) * _MAX_NOISE_RATIO**power - floor for power in (-1, 1))
    checks = [
        (
            "model error",
            max(model_error, 0.0),
            0.0,
            f"below {_MAX_MODEL_ERROR + margin:.2g}",
            model_error > _MAX_MODEL_ERROR + margin,
            f"the model misses {model_error:.1%} of the states' variance, which repeats reproduce",
        ),
        (
            "residual variance",
            measured,
            predicted,
            f"{low:.3g} to {high:.3g}" if low > 0 else f"below {high:.3g}",
            not 1 / _MAX_NOISE_RATIO < ratio < _MAX_NOISE_RATIO,
            f"the residual variance is {ratio:.3g} times that of the fitted white noise",
        ),
        (
            "explained variance",
            1 - measured,
            1 - predicted,
            f"above {_MIN_SIGNAL_FRACTION:g}",
            1 - measured < _MIN_SIGNAL_FRACTION,
            "the states do not follow the inputs; the loop may oscillate, or have no signal",
        ),
    ]
    return clean + mean, [Check(*check[:4], check[5] if check[4] else "") for check in checks]


def fit_loop(layouts: Sequence[Layout], inputs: Array, states: Array, washout: int, run: int) -> LoopFit:
    """Fit one `run` of inputs[run, step, input], and check on runs 1 and 2, which have equal inputs."""
    mean = float(states[run, washout:].mean())
    training, *held_out = (Series(inputs[index], states[index] - mean, washout) for index in (run, 1, 2))
    free_fit, fit = fit_dynamics(training, layouts)
    variances, covariance = fit_noise_terms(training, free_fit)
    values = _convert_parameters(fit.parameters, mean) | dict(
        zip(NOISE_TERMS, variances.tolist(), strict=True)
    )
    values["delay"] = fit.parameters.delay

    intervals = _compute_intervals(free_fit, mean)
    resolution = 0.5 / fit.layout.samples_per_node
    delay_error = math.hypot(free_fit.get_error("delay"), resolution / Z95)
    intervals["delay"] = compute_normal_interval(free_fit.parameters.delay, delay_error)
    if abs(free_fit.parameters.feedback) <= _MIN_FEEDBACK_SIGMAS * free_fit.get_error("feedback"):
        intervals["delay"] = Interval(values["delay"], 0.0, math.inf)
    for index, name in enumerate(NOISE_TERMS):
        intervals[name] = compute_normal_interval(variances[index], math.sqrt(covariance[index, index]), 0)
    # d_a and d_m are separable only over a wide range of outputs, unlike their sum at the working point.
    _, amplitude, _, phase = fit.parameters.compute_sinusoid()
    weights = np.array([1, (amplitude * (1 - math.cos(phase))) ** 2, 0])
    error = math.sqrt(max(0.0, weights @ covariance @ weights))
    intervals["loop_noise"] = compute_normal_interval(weights @ variances, error, 0)
    return LoopFit(fit, values, intervals, *_check_held_out((free_fit, fit), held_out, values, mean))

"""The fit of a `PulseResponse` to ramps of identical pulses."""

import numpy as np
from scipy.optimize import least_squares, nnls

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.pulse_model import PulseResponse
from hwnoise.physics.pulses import advance_level, compute_mean_step

_MIN_READINGS, _MIN_RAMPS_FOR_SPREAD = 8, 3
_CANDIDATES = ((2, False), (4, False), (2, True), (4, True))
"""The coefficient count and whether there is a lag, from the simplest model to the most flexible."""
_MAX_COST_RATIO = 1.2
"""The simplest model is selected whose squared error is within this factor of the minimum."""
_DIFFERENCE_STEP = 1e-6


def _simulate_ramps(starts: Array, length: int, parameters: Array) -> Array:
    """Return noise-free levels[pulse, model, ramp] for parameters[parameter, model]."""
    *coefficients, lag, lag_pulses = parameters[..., None]
    levels = np.empty((length, parameters.shape[1], len(starts)))
    levels[0] = starts
    for pulse in range(length - 1):
        step = compute_mean_step(levels[pulse], float(pulse), coefficients, lag, lag_pulses)
        levels[pulse + 1] = advance_level(levels[pulse], step, 0.0, 0.0)
    return levels


def _fit_mean(ramps: Array, coefficient_count: int, has_lag: bool) -> tuple[float, Array]:
    """Return the squared error and the parameters. Whole ramps are fitted, which averages the read noise."""
    is_read, length, starts = np.isfinite(ramps), ramps.shape[1], ramps[:, 0].clip(0, 1)
    steps = np.diff(ramps)
    has_step, scale = np.isfinite(steps), 1 / length
    line = np.polynomial.polynomial.polyfit(
        ((ramps[:, 1:] + ramps[:, :-1]) / 2)[has_step], steps[has_step], 1
    )
    initial = np.r_[line / scale, np.zeros(coefficient_count - 2), [0.3, np.log(length / 10)][: 2 * has_lag]]
    lower, upper = np.full((2, len(initial)), [[-np.inf], [np.inf]])
    if has_lag:
        lower[-2:], upper[-2:] = (-10, np.log(0.3)), (1, np.log(length / 3))

    def convert_parameters(values: Array) -> Array:
        lag = [values[-2], np.exp(values[-1])] if has_lag else [0 * values[0], 0 * values[0] + 1]
        return np.array([*values[:coefficient_count] * scale, *lag])

    def compute_residuals(values: Array) -> Array:
        levels = _simulate_ramps(starts, length, convert_parameters(values))
        return np.asarray((levels.transpose(2, 0, 1) - ramps[..., None])[is_read])

    def compute_jacobian(values: Array) -> Array:
        residuals = compute_residuals(
            values[:, None] + _DIFFERENCE_STEP * np.eye(len(values), len(values) + 1, 1)
        )
        return np.asarray((residuals[:, 1:] - residuals[:, :1]) / _DIFFERENCE_STEP)

    solution = least_squares(
        lambda values: compute_residuals(values[:, None])[:, 0],
        initial,
        compute_jacobian,
        (lower, upper),
        ftol=1e-4,
        max_nfev=60,
    )
    return float(solution.cost), convert_parameters(solution.x)


def _fit_variances(ramps: Array, response: PulseResponse, predicted: Array) -> dict[str, float]:
    """Separate the read noise, which does not accumulate, from the noise that spreads the ramps."""
    residuals = ramps - predicted
    length = int(
        np.count_nonzero(np.isfinite(ramps).sum(axis=0) >= max(_MIN_RAMPS_FOR_SPREAD, len(ramps) / 2))
    )
    steps = np.diff(residuals)
    d_read = max(0.0, -float(np.nanmean(steps[:, 1:] * steps[:, :-1])))
    if length < _MIN_READINGS:
        return {"d_read": d_read, "d_step": max(0.0, float(np.nanmean(steps**2)) - 2 * d_read)}
    path, pulses = predicted[:, :length].mean(axis=0), np.arange(length, dtype=float)
    means = response.compute_step(path, pulses)
    growths = 1 + (response.compute_step(path + _DIFFERENCE_STEP, pulses) - means) / _DIFFERENCE_STEP
    # The first-order effects of the start level's error, of each pulse's noise, and of the ramp's gain.
    effects = np.zeros((length, 3))
    effects[0, 0] = 1
    for pulse, growth in enumerate(growths[:-1]):
        effects[pulse + 1] = effects[pulse] * [growth, growth**2, growth] + [0, 1, means[pulse]]
    # Differences of successive ramps exclude a slow trend, such as a new cell's conditioning.
    squares = np.diff(residuals[:, 1:length], axis=0) ** 2 / 2
    variances = np.nansum(squares, axis=0) / np.isfinite(squares).sum(axis=0).clip(1)
    weights = 1 / (variances + variances.mean() + 1e-30)
    design = np.column_stack([effects[1:, 1], effects[1:, 2] ** 2]) * weights[:, None]
    d_step, d_gain = nnls(design, (variances - d_read * (1 + effects[1:, 0] ** 2)) * weights)[0]
    return {"d_read": d_read, "d_step": float(d_step), "d_gain": float(d_gain)}


def fit_pulse_response(name: str, levels: Array, sign: int) -> PulseResponse:
    """Fit levels[ramp, pulse], whose first column precedes the first pulse. NaN marks a missing reading."""
    # A twin's levels end at 0 and 1, so a ramp is used until it leaves that range.
    is_out_of_range = np.maximum.accumulate(levels > 1 if sign > 0 else levels < 0, axis=1)
    ramps = np.where(is_out_of_range, np.nan, levels)
    is_valid = np.isfinite(ramps)
    ramps = ramps[is_valid[:, 0] & (is_valid.sum(axis=1) >= _MIN_READINGS)]
    if not np.isfinite(np.diff(ramps, 2)).any():
        raise InputError(
            f"{name} needs a ramp of {_MIN_READINGS} consecutive readings "
            "within the conductance range; use weaker pulses."
        )
    ramps = ramps[:, : np.flatnonzero(np.isfinite(ramps).any(axis=0))[-1] + 1]
    if sign * np.nanmean(ramps - ramps[:, :1]) <= 0:
        raise InputError(
            f"The conductance must {'rise' if sign > 0 else 'fall'} along the ramps of {name}, but does not."
        )
    fits = [_fit_mean(ramps, *candidate) for candidate in _CANDIDATES]
    max_cost = _MAX_COST_RATIO * min(cost for cost, _ in fits) + 1e-12
    parameters = next(values for cost, values in fits if cost <= max_cost)
    *step, lag, lag_pulses = parameters.tolist()
    response = PulseResponse(step=tuple(step), lag=lag, lag_pulses=lag_pulses)
    predicted = _simulate_ramps(ramps[:, 0].clip(0, 1), ramps.shape[1], parameters[:, None])[:, 0].T
    return response.replace(**_fit_variances(ramps, response, predicted))

"""Detection and removal of a delay between the drive and the response channel.

A delay is the shift at which a polynomial in the drive predicts the response best.
"""

import math

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.fft import irfft, next_fast_len, rfft
from scipy.optimize import minimize_scalar

from hwnoise.calibration.preprocessing.nuisance import MAX_UNEXPLAINED_FRACTION, Nuisance
from hwnoise.calibration.preprocessing.visits import compute_directions, is_ordered
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD

_MIN_READINGS, _WINDOW_SIZE, _FRACTION_WINDOW_SIZE = 100, 2**16, 2**14
_DEGREE = 8
_MIN_CHI_SQUARED, _TIE_CHI_SQUARED = 100, 12
_TIE_RATIO = 1.04
_MIN_FRACTION, _MAX_INVERTIBLE_FRACTION = 0.1, 0.46
_INVERSE_LENGTH = 128


def align_channels(drive: Array, response: Array) -> tuple[Array, Array, int, Nuisance | None]:
    """Return the aligned vectors, the number of leading responses that were dropped, and the delay if any."""
    position, head = _normalise_range(drive[:_WINDOW_SIZE]), response[:_WINDOW_SIZE]
    if len(head) < _MIN_READINGS or not position.any():
        return drive, response, 0, None
    if not (is_finite := abs(head) < OVERLOAD_THRESHOLD).any():
        return drive, response, 0, None
    # Clipping keeps overloads and large spikes from dominating the sums of squares.
    low, high = np.quantile(head[is_finite], [0.02, 0.98])
    head = head.clip(low - (high - low) / 4, high + (high - low) / 4)
    head, has_order = head - head.mean(), is_ordered(position)
    lag = _find_integer_lag(position, head, has_order)
    start, fraction = max(lag, 0), 0.0
    drive, response = _shift_pair(drive, response, lag)
    if not has_order:
        position, head = (series[:_FRACTION_WINDOW_SIZE] for series in _shift_pair(position, head, lag))
        if fraction := _find_drive_fraction(position, head):
            drive, response, start = _interpolate_drive(drive, fraction), response[1:-1], start + 1
        elif is_finite.all() and (fraction := _find_response_fraction(position, head)):
            drive, response = drive[:-_INVERSE_LENGTH], _invert_precursor(response, -fraction)
    if not (delay := lag + fraction):
        return drive, response, 0, None
    description = f"The response has a delay of {round(delay, 2):g} readings, so the channels were aligned."
    return drive, response, start, Nuisance("delay", description, delay)


def _normalise_range(values: Array) -> Array:
    return np.asarray((2 * values - values.min() - values.max()) / (np.ptp(values) or 1.0))


def _shift_pair(drive: Array, response: Array, lag: int) -> tuple[Array, Array]:
    count = len(drive) - abs(lag)
    return drive[max(-lag, 0) :][:count], response[max(lag, 0) :][:count]


def _compute_residuals(basis: Array, values: Array) -> Array:
    return np.asarray(values - basis @ np.linalg.lstsq(basis.T @ basis, basis.T @ values, rcond=1e-12)[0])


def _is_improvement(before: Array, after: Array, values: Array) -> bool:
    """Return whether the residuals `after` are substantially and significantly below those `before`."""
    threshold = max(MAX_UNEXPLAINED_FRACTION, _MIN_CHI_SQUARED / len(after))
    return bool(before @ before > (1 + threshold) * (after @ after) + 1e-9 * (values @ values))


def _find_integer_lag(position: Array, values: Array, has_order: bool) -> int:
    basis = chebvander(position, _DEGREE)
    if has_order and abs((directions := compute_directions(position)).mean()) < 0.5:
        # Hysteresis also opens a loop, and must not be compensated by a shift.
        basis = np.hstack([basis, basis[:, :2] * directions[:, None]])
    count, max_lag = len(values), len(values) // 4
    errors = _scan_lags(basis[max_lag:-max_lag], values)
    radii = (min(2**power, max_lag) for power in range(max_lag.bit_length() + 1))
    minima = (int(np.argmin(errors[max_lag - radius : max_lag + radius + 1])) - radius for radius in radii)
    lags = [0]
    for lag in dict.fromkeys(minima):
        is_local_minimum = (
            errors[max_lag + lag] <= errors[max(0, max_lag + lag - 2) : max_lag + lag + 3].min()
        )
        if is_local_minimum and errors[max_lag + lag] < 0.99 * errors[max_lag]:
            lags.append(lag)
    if len(lags) == 1:
        return 0
    # The noise depends on the level, so the candidates are compared on the same responses.
    start, stop = max(lags), count + min(lags)
    residuals = [_compute_residuals(basis[start - lag : stop - lag], values[start:stop]) for lag in lags]
    squares = np.array([series @ series for series in residuals])
    # A periodic drive has equivalent delays, of which this is the shortest.
    best = int(np.argmax(squares <= squares.min() * (_TIE_RATIO + _TIE_CHI_SQUARED / (stop - start))))
    return lags[best] if _is_improvement(residuals[0], residuals[best], values) else 0


def _scan_lags(basis: Array, values: Array) -> Array:
    """Return the residual sum of squares of each window of `values` that has the length of `basis`."""
    eigenvalues, vectors = np.linalg.eigh(basis.T @ basis)
    is_independent = eigenvalues > 1e-10 * eigenvalues[-1]
    orthonormal = (vectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T @ basis.T
    size, length = next_fast_len(len(values), real=True), len(basis)
    projections = irfft(rfft(values, size) * rfft(orthonormal, size).conj(), size)
    squares = np.append(0, np.cumsum(values**2))
    totals = squares[length:] - squares[:-length]
    return np.asarray(totals - np.sum(projections[:, : len(totals)] ** 2, axis=0))


def _interpolate_drive(drive: Array, fraction: float) -> Array:
    """Return drive[1:-1] delayed by `fraction`, from -1 to 1, of a reading."""
    return np.asarray(
        drive[1:-1] + abs(fraction) * ((drive[:-2] if fraction > 0 else drive[2:]) - drive[1:-1])
    )


def _invert_precursor(response: Array, fraction: float) -> Array:
    """Solve response[t] = (1 - fraction) z[t] + fraction z[t + 1] for all but the last entries of z."""
    taps = (-fraction / (1 - fraction)) ** np.arange(_INVERSE_LENGTH + 1) / (1 - fraction)
    return np.correlate(response, taps, "valid")


def _is_unpredictable(position: Array, residuals: Array) -> bool:
    """Return whether `residuals` are white and independent of the adjacent drives."""
    basis, inner = chebvander(position, 3), residuals[2:-2]
    adjacent = np.hstack([np.roll(basis, lag, axis=0)[2:-2] for lag in (-2, -1, 1, 2)])
    is_white = abs(inner[1:] @ inner[:-1]) < (0.01 + 3.5 / math.sqrt(len(inner))) * (inner @ inner)
    return bool(is_white) and not _is_improvement(inner, _compute_residuals(adjacent, inner), inner)


def _find_drive_fraction(position: Array, values: Array) -> float:
    """Return the fractional delay of a shuffled drive, if the noise is added after that delay; else 0."""

    def compute_residuals(fraction: float) -> Array:
        return _compute_residuals(chebvander(_interpolate_drive(position, fraction), _DEGREE), values[1:-1])

    initial = compute_residuals(0.0)
    for sign in (1, -1):
        if _is_improvement(initial, compute_residuals(sign * _MIN_FRACTION), values):
            bounds = sorted((0, sign))
            fraction = minimize_scalar(lambda x: np.sum(compute_residuals(x) ** 2), bounds=bounds).x
            if abs(fraction) > _MIN_FRACTION and _is_unpredictable(
                position[1:-1], compute_residuals(fraction)
            ):
                return float(fraction)
    return 0.0


def _find_response_fraction(position: Array, values: Array) -> float:
    """Return the negative fractional delay of a response that was interpolated with its noise; else 0.

    A positive one is a causal filter, which `find_mixing` removes.
    """
    if len(values) < 4 * _INVERSE_LENGTH:
        return 0.0
    basis = chebvander(position[:-_INVERSE_LENGTH], _DEGREE)

    def compute_residuals(fraction: float) -> Array:
        return _compute_residuals(basis, _invert_precursor(values, fraction))

    if not _is_improvement(compute_residuals(0.0), compute_residuals(_MIN_FRACTION / 2), values):
        return 0.0
    bounds = 0, _MAX_INVERTIBLE_FRACTION
    fraction = minimize_scalar(lambda x: np.sum(compute_residuals(x) ** 2), bounds=bounds).x
    return -float(fraction) if _is_unpredictable(position[: len(basis)], compute_residuals(fraction)) else 0.0

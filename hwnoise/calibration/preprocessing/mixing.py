"""Identification and inversion of the linear filter that mixes consecutive readings.

With shuffled levels this crosstalk resembles noise, and in a reservoir it acts as memory. It is therefore
measured, removed from the readings before their variance is computed, and reproduced by the twin.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize_scalar

from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array

MAX_LAG = 32
"""The longest delay, in readings, at which mixing is fitted."""
_MIN_LEVEL_CHANGES = 4
_MAX_INVERSE_LENGTH = 512
_MIN_INVERSE_TAP = 1e-6


@dataclass(frozen=True)
class Mixing:
    """Either an FIR filter with these `taps`, or a first-order low-pass with this `pole`."""

    taps: tuple[float, ...] = (1.0,)
    pole: float = 0.0

    @property
    def is_present(self) -> bool:
        return self.pole > 0 or len(self.taps) > 1

    def compute_impulse_response(self, length: int = MAX_LAG + 1) -> Array:
        return np.convolve(self.taps, (1 - self.pole) * self.pole ** np.arange(length))[:length]

    @cached_property
    def inverse(self) -> Array:
        """The taps of the inverse filter."""
        inverse, delayed_taps = np.zeros(_MAX_INVERSE_LENGTH), np.array(self.taps[1:])
        inverse[0] = 1 / self.taps[0]
        with np.errstate(over="ignore", invalid="ignore"):
            for lag in range(1, _MAX_INVERSE_LENGTH):
                count = min(lag, len(delayed_taps))
                inverse[lag] = -(delayed_taps[:count] @ inverse[lag - 1 :: -1][:count]) / self.taps[0]
        if not np.abs(inverse[-8:]).max() < 1e-4:
            raise InputError(
                f"The impulse response has only {self.taps[0]:.0%} of its gain at lag 0 and cannot be "
                "inverted; shift the response by the delay, or lengthen the slots."
            )
        inverse = np.convolve(inverse, [1, -self.pole]) / (1 - self.pole)
        return np.asarray(inverse[: np.flatnonzero(np.abs(inverse) > _MIN_INVERSE_TAP)[-1] + 1])

    @property
    def floor_autocovariance(self) -> Array:
        """The autocovariance, after deconvolution, of unit white noise that is added after the mixing."""
        return np.correlate(self.inverse, self.inverse, "full")[len(self.inverse) - 1 :]

    def compute_bandwidth(self, tick: float) -> float | None:
        """Return the corner frequency of the single pole with the same delay, or None without a delay."""
        delay = max(0.0, float(np.arange(len(self.taps)) @ self.taps))
        pole = self.pole or delay / (1 + delay)
        return -math.log(pole) / (2 * math.pi * tick) if pole else None

    def invert_mixing(self, readings: Array) -> Array:
        """Deconvolve readings[series, time]. The first few of each series depend on edge padding."""
        if not self.is_present:
            return readings
        padded = np.pad(readings, ((0, 0), (len(self.inverse) - 1, 0)), "edge")
        return np.array([np.convolve(series, self.inverse, "valid") for series in padded])

    def propagate_variance(self, variance: Array) -> Array:
        """Return the mixed variance[series, time], clipped so that no reading dominates a weighted fit."""
        taps, clipped = self.compute_impulse_response() ** 2, np.maximum(variance, 1e-3 * variance.mean())
        return np.array([np.convolve(series, taps)[: len(series)] for series in clipped])

    def propagate_flags(self, flagged: Array) -> Array:
        """Return the mask of the readings whose deconvolution uses a `flagged` one."""
        affected = flagged.copy()
        for lag in np.flatnonzero(np.abs(self.inverse) > 0.01)[1:]:
            affected[:, lag:] |= flagged[:, :-lag]
        return affected


def find_mixing(grouping: Grouping, readings: Array, is_valid: Array) -> Mixing:
    """Alternate between the levels' moments and the mixing. All arrays are [series, time]."""
    index, mixing = grouping.index, Mixing()
    if index.shape[1] < 4 * MAX_LAG or np.count_nonzero(index[:, 1:] != index[:, :-1]) < _MIN_LEVEL_CHANGES:
        return mixing
    # The true value of a clipped reading is unknown, so the two readings that it affects most are excluded.
    usable = is_valid & np.roll(is_valid, 1, 1) & np.roll(is_valid, 2, 1) & (grouping.count > 1)[index]
    subset = grouping[usable]
    for _ in range(3):
        unmixed = mixing.invert_mixing(readings)
        moments = subset.compute_moments(unmixed[usable]), grouping.compute_moments(unmixed)
        outputs, variance = np.where(subset.count > 1, *moments)
        mixing = fit_mixing(outputs[index], readings, mixing.propagate_variance(variance[index]), usable)
        if not mixing.is_present:
            break
    return mixing


def fit_mixing(outputs: Array, readings: Array, variance: Array, is_valid: Array) -> Mixing:
    """Return the simplest filter from `outputs` to `readings` with this `variance`, up to gain and offset."""
    if not (variance > 0).all() or not np.ptp(outputs):
        return Mixing()
    weights = (is_valid / np.sqrt(variance))[:, MAX_LAG:]
    windows = sliding_window_view(outputs - outputs.mean(), MAX_LAG + 1, axis=1)[..., ::-1]
    design = np.concatenate([windows, np.ones((*weights.shape, 1))], axis=-1)
    design = (design * weights[..., None]).reshape(-1, MAX_LAG + 2)
    target = ((readings[:, MAX_LAG:] - outputs.mean()) * weights).ravel()
    gram, moments = design.T @ design, design.T @ target

    def fit_taps(basis: Array) -> tuple[float, Array]:
        """Return the explained sum of squares and the best taps in the column space of `basis`."""
        padded = np.zeros((MAX_LAG + 2, basis.shape[1] + 1))
        padded[:-1, :-1], padded[-1, -1] = basis, 1
        coefficients = np.linalg.lstsq(padded.T @ gram @ padded, padded.T @ moments, rcond=1e-11)[0]
        return float(coefficients @ padded.T @ moments), (padded @ coefficients)[:-1]

    identity = np.eye(MAX_LAG + 1)
    explained = fit_taps(identity)[0]
    residuals = target - design @ np.linalg.lstsq(gram, moments, rcond=1e-11)[0]
    # Slow noise makes any slow regressor appear significant, so the test uses the low-frequency variance.
    blocks = residuals[: len(residuals) // 16 * 16].reshape(-1, 16).sum(axis=1)
    dispersion = max(1.0, residuals @ residuals / len(residuals), blocks @ blocks / blocks.size / 16)

    def is_sufficient(basis: Array, sigmas: float = 4.5) -> bool:
        dof = MAX_LAG + 1 - basis.shape[1]
        return bool(explained - fit_taps(basis)[0] <= dispersion * (dof + sigmas * math.sqrt(2 * dof)))

    if is_sufficient(identity[:, :1], sigmas=8):
        return Mixing()
    lags = np.arange(MAX_LAG + 1.0)[:, None]
    pole = minimize_scalar(lambda pole: -fit_taps(pole**lags)[0], bounds=(0, 0.98), options={"xatol": 1e-8}).x
    if is_sufficient(pole**lags):
        return Mixing(pole=float(pole))
    length = next((n for n in range(2, MAX_LAG + 1) if is_sufficient(identity[:, :n])), MAX_LAG + 1)
    taps = fit_taps(identity[:, :length])[1][:length]
    return Mixing(tuple((taps / taps.sum()).tolist()))

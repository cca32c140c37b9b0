"""Detection and fit of a response that depends on past drives, as a volatile memristor's does."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_banded
from scipy.optimize import least_squares
from scipy.special import chdtrc

from hwnoise.core.types import Array
from hwnoise.physics.memristor import compute_state_factor, compute_steady_state

_TEST_TIME_CONSTANTS = (1.0, 3.0, 10.0, 30.0)
"""In readings: the low-pass filters of the drive that the test for memory uses as regressors."""
_MIN_READINGS = 2000


def _apply_lowpass(inputs: Array, ticks: float) -> Array:
    """Filter inputs[series, time] with the time constant `ticks`, starting at each series' first input."""
    pole = math.exp(-1 / ticks)
    bands = np.array([[1.0], [-pole]]).repeat(inputs.shape[1], axis=1)
    return np.asarray(solve_banded((1, 0), bands, (1 - pole) * (inputs - inputs[:, :1]).T).T + inputs[:, :1])


@dataclass(frozen=True)
class Memristor:
    """response = offset + gain (1 - fraction + fraction w) sinh v, where v = alpha (drive + bias).

    The state w relaxes towards sigmoid(2 v) with a time constant of `ticks` readings.
    """

    alpha: float
    bias: float
    fraction: float
    ticks: float
    gain: float = 1.0
    offset: float = 0.0

    def __call__(self, drive: Array) -> Array:
        v = np.clip(self.alpha * (drive + self.bias), -30, 30)
        state = _apply_lowpass(compute_steady_state(v), self.ticks)
        return np.asarray(self.offset + self.gain * compute_state_factor(state, self.fraction) * np.sinh(v))


def estimate_memory_fraction(drive: Array, outputs: Array, scores: Array) -> float:
    """Return the fraction of the variance of `scores` that the product of output and past drives explains.

    It is zero unless significant. All arrays are [series, time].
    """
    if (count := np.count_nonzero(scores)) < _MIN_READINGS:
        return 0.0
    delayed = np.pad((drive - drive.mean())[:, :-1], ((0, 0), (1, 0)))
    centred = (outputs - outputs.mean()) * (scores != 0)
    regressors = [(_apply_lowpass(delayed, ticks) * centred).ravel() for ticks in _TEST_TIME_CONSTANTS]
    design = np.column_stack(regressors)
    explained = float(np.sum((design @ np.linalg.lstsq(design, scores.ravel())[0]) ** 2))
    return explained / count if chdtrc(len(regressors), explained) < 1e-6 else 0.0


def fit_memristor(drive: Array, values: Array, weights: Array, initial: Memristor | None) -> Memristor:
    """Fit by weighted least squares; gain and offset are solved linearly for each trial shape."""
    peak, target = float(np.abs(drive).max()), (values * weights).ravel()

    def fit_gain_and_offset(trial: Array) -> tuple[Memristor, Array]:
        shape = math.exp(trial[0]) / peak, trial[1] * peak, float(trial[2]), math.exp(trial[3])
        design = np.column_stack([(Memristor(*shape)(drive) * weights).ravel(), weights.ravel()])
        gain, offset = np.linalg.lstsq(design.T @ design, design.T @ target)[0]
        return Memristor(*shape, float(gain), float(offset)), target - design @ (gain, offset)

    initial = initial or Memristor(1.5 / peak, 0.0, 0.5, 3.0)
    start = math.log(initial.alpha * peak), initial.bias / peak, initial.fraction, math.log(initial.ticks)
    bounds = (-4, -2, 0, -3), (3, 2, 1, 10)
    fit = least_squares(lambda x: fit_gain_and_offset(x)[1], start, bounds=bounds, max_nfev=30, ftol=1e-7)
    return fit_gain_and_offset(fit.x)[0]

"""Detection and smoothing of a continuously swept drive, such as a recorded sine or triangle wave."""

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_SAMPLE_SIZE = 1_000_000
_MIN_SETPOINT_READINGS = 10
_MAX_SWEEP_INCREMENT, _MAX_WINDOW_INCREMENT, _MIN_JUMP = 0.05, 0.08, 0.02
"""Fractions of the drive's range."""
_WINDOW_SIZES = (3, 5, 9, 17, 33, 65, 129, 257)


def _estimate_increment(drive: Array, lag: int) -> float:
    """Return the 80th percentile of the drive's absolute change over `lag` readings."""
    return float(np.quantile(np.abs(drive[lag:_SAMPLE_SIZE] - drive[:_SAMPLE_SIZE][:-lag]), 0.8))


def is_swept(drive: Array, exact: Grouping | None) -> bool:
    """Return whether drive[1, time] is a sweep. Setpoints come in blocks or occur equally often."""
    if drive.size <= _WINDOW_SIZES[-1] or (exact and exact.is_blocked):
        return False
    # The two branches of a sweep also share their drives, but too rarely to give each level's variance.
    if exact and len(np.unique(exact.count)) <= 3 and exact.count.mean() >= _MIN_SETPOINT_READINGS:
        return False
    return 0 < _estimate_increment(drive[0], 1) < _MAX_SWEEP_INCREMENT * np.ptp(drive)


def smooth_drive(drive: Array) -> tuple[Array, Array, Array]:
    """Return the denoised drive, its rate of change, and a mask that is false near a jump (as in a sawtooth).

    Multiplied by the transfer slope, the drive's measurement noise would be attributed to the neuron.
    """
    series, span = drive[0], np.ptp(drive)
    window = 1
    # The search ascends, because an average over one whole period also changes little.
    for size in _WINDOW_SIZES:
        if (
            _estimate_increment(uniform_filter1d(series[:_SAMPLE_SIZE], size), size)
            >= _MAX_WINDOW_INCREMENT * span
        ):
            break
        window = size
    smoothed = uniform_filter1d(series, window)
    rate = np.gradient(uniform_filter1d(smoothed, 2 * window + 1))
    # Adding the moving average of the residual removes the bias due to the drive's curvature.
    smoothed += uniform_filter1d(series - smoothed, window)
    threshold = max(_MIN_JUMP * span, 6 * _estimate_increment(series, 1))
    is_jump = np.abs(np.diff(series, prepend=series[0])) > threshold
    is_jump[[0, -1]] = True
    return smoothed[None], rate[None], ~maximum_filter1d(is_jump, 3 * window + 2)[None]

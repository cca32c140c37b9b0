"""Detection of a shift along the step axis between two repeats of one sequence."""

import numpy as np

from hwnoise.core.formatting import format_count
from hwnoise.core.types import Array

_MIN_STEPS, _MAX_STEPS, _MAX_COLUMNS = 64, 4096, 16
_MIN_CORRELATION, _MIN_SIGMAS = 0.5, 5
_MAX_MISMATCH_RATIO = 0.5
"""A shift must reduce 1 - correlation to this fraction of its value without a shift."""
_MIN_MISMATCH = 1e-9
"""A smaller 1 - correlation is a rounding error."""


def find_shift(reference: Array, repeat: Array) -> int:
    """Return the steps by which repeat[step, column] lags `reference`, or 0 if no shift is significant."""
    if (step_count := min(len(reference), len(repeat), _MAX_STEPS)) < _MIN_STEPS:
        return 0
    stride = -(-reference.shape[1] // _MAX_COLUMNS)
    # Differences remove offsets and drift, which correlate at every lag.
    pair = np.diff([reference[:step_count, ::stride], repeat[:step_count, ::stride]], axis=1).astype(float)
    scale = pair.std(axis=(0, 1))
    first, second = pair / np.where(scale > 0, scale, np.inf)
    max_lag, size = len(first) // 4, 1 << len(first).bit_length()
    window, lag_count = first[max_lag:-max_lag], 2 * max_lag + 1
    spectrum = np.fft.rfft(second, size, axis=0) * np.fft.rfft(window, size, axis=0).conj()
    products = np.fft.irfft(spectrum.sum(axis=1))[:lag_count]
    energies = np.r_[0, np.cumsum(np.sum(second**2, axis=1))]
    norms = np.sqrt((energies[len(window) :] - energies[:lag_count]) * np.sum(window**2))
    mismatch = np.maximum(1 - products / np.where(norms > 0, norms, np.inf), _MIN_MISMATCH)
    is_minimum = (mismatch <= np.r_[np.inf, mismatch[:-1]]) & (mismatch <= np.r_[mismatch[1:], np.inf])
    is_minimum &= mismatch < 1 - max(_MIN_CORRELATION, _MIN_SIGMAS / np.sqrt(len(window)))
    if is_minimum[max_lag]:
        return 0
    # A periodic sequence has a minimum in each period, so the smallest of the equivalent lags is reported.
    is_minimum &= mismatch <= min(2 * mismatch.min(), _MAX_MISMATCH_RATIO * mismatch[max_lag])
    return min((np.flatnonzero(is_minimum) - max_lag).tolist(), key=abs, default=0)


def describe_shift(shift: int) -> str:
    return f"{format_count(abs(shift), 'step')} {'later' if shift > 0 else 'earlier'}"

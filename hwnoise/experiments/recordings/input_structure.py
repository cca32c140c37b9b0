"""Tests of whether a recording's inputs are periodic, and of whether they are independent."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.experiments.recordings.bootstrap import compute_autocovariance
from hwnoise.experiments.recordings.polynomials import InputPolynomials
from hwnoise.experiments.recordings.recording import Recording, compute_aperiodic_fraction

_MAX_MISMATCH = 1e-3
"""The fraction of the input's variance that may differ between the cycles of a detected period."""
_MAX_CANDIDATES = 8
_MAX_TESTED_LAG, _MAX_TESTED_STEPS = 20, 50_000
_FALSE_POSITIVE_RATE = 1e-3


def find_period(recording: Recording) -> int | None:
    """Return the stated period, or else the shortest with which the inputs repeat after the washout."""
    inputs = recording.inputs[recording.resolve_washout(None) :]
    if recording.period or len(inputs) < 8:
        return recording.period
    if not (varying := np.flatnonzero(np.ptp(inputs, axis=0))).size:
        return None
    series = (inputs[:, varying[0]] - inputs[:, varying[0]].mean()) / inputs[:, varying[0]].std()
    lags, energy = np.arange(len(series) // 2 + 1), np.r_[0, np.cumsum(series**2)]
    squares = energy[len(series) - lags] + energy[-1] - energy[lags]
    mismatch = (squares / 2 - compute_autocovariance(series, len(lags))) / (len(series) - lags)
    # A slow input also resembles itself at the shortest lags, before it has decorrelated once.
    is_candidate = (mismatch < _MAX_MISMATCH) & np.logical_or.accumulate(mismatch > 0.5)
    is_candidate &= (mismatch <= np.roll(mismatch, 1)) & (mismatch <= np.r_[mismatch[1:], np.inf])
    is_candidate &= mismatch <= 3 * max(mismatch[is_candidate].min(initial=np.inf), 1e-12)
    periods = lags[is_candidate][:_MAX_CANDIDATES].tolist()
    return next((p for p in periods if compute_aperiodic_fraction(inputs, p) < _MAX_MISMATCH), None)


def find_dependence(inputs: Array) -> float | None:
    """Return the strongest correlation between inputs or their squares, or None if it is not significant."""
    from scipy.special import ndtri

    table = InputPolynomials(inputs[:_MAX_TESTED_STEPS], 2).table
    series = table.reshape(-1, table.shape[2])
    simultaneous = series @ series.T - np.diag(np.sum(series**2, axis=1))
    lags = range(1, min(_MAX_TESTED_LAG, series.shape[1] // 4) + 1)
    products = np.array([simultaneous, *(series[:, lag:] @ series[:, :-lag].T for lag in lags)])
    correlation = float(np.abs(products).max() / series.shape[1])
    threshold = -ndtri(_FALSE_POSITIVE_RATE / (2 * products.size)) / np.sqrt(series.shape[1])
    return correlation if correlation > threshold else None

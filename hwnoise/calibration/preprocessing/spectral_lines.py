"""Detection and removal of a spectral line, such as mains hum or one of its harmonics."""

import math

import numpy as np
from scipy.fft import next_fast_len, rfft
from scipy.ndimage import median_filter
from scipy.special import fdtrc

from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.core.types import Array

_MIN_LENGTH = 100
_MIN_CYCLES = 7
"""Anything slower is drift."""
_MAIN_LOBE, _MAX_BAND = 3, 64
"""In frequency bins."""
_CANDIDATE_COUNT = 8
_SIGNIFICANCE = 1e-3
_MIN_FRACTION = 0.004
_MIN_SEGMENT_LENGTH, _MIN_SEGMENT_CYCLES = 1024, 8
_SEGMENT_PARAMETERS = 4
_COUNT_PER_PRECISION = 0.45
"""Half of count * median(|step of the log power|)^2 for independent series; the estimate is uncertain."""


def find_line(clean: CleanReadings) -> tuple[float, float] | None:
    """Return the frequency, in cycles per reading, and the fraction of the variance of the strongest line."""
    scores = clean.head_scores
    series_count, length = scores.shape
    if length < _MIN_LENGTH or not scores.any():
        return None
    size = 2 * next_fast_len(length, real=True)
    centred = scores - scores.mean(axis=1, keepdims=True)
    padded = np.sum(abs(rfft(centred * np.hanning(length), size)) ** 2, axis=0)
    power = padded[::2]
    # Neurons that share noise are not independent series, which shows in the scatter of their spectrum.
    log_steps = np.abs(np.diff(np.log(power[::2] + 1e-300)))
    series_count = np.clip(_COUNT_PER_PRECISION / (np.median(log_steps) ** 2 + 1e-300), 1, series_count)
    peaks = np.flatnonzero((padded >= np.roll(padded, 1)) & (padded >= np.roll(padded, -1)))
    peaks = peaks[peaks >= _MIN_CYCLES * size / length]
    baseline = median_filter(power, 2 * _MAX_BAND + 1, mode="mirror")[peaks // 2] + 1e-300
    candidates = peaks[np.argsort(padded[peaks] / baseline)[-_CANDIDATE_COUNT:]]
    for peak in sorted(candidates, key=lambda peak: -padded[peak]):
        centre, width = peak // 2, min(_MAX_BAND, max(4, peak // 4))
        below = power[max(1, centre - _MAIN_LOBE - width) : centre - _MAIN_LOBE + 1]
        above = power[centre + _MAIN_LOBE + 1 :][:_MAX_BAND]
        # The higher side is the reference, so that the slope of 1/f noise is not a line.
        reference = max(np.median(band) for band in (below, above) if len(band)) / (1 - 0.3 / series_count)
        p_value = fdtrc(2 * series_count, len(below) * 2 * series_count, padded[peak] / (reference + 1e-300))
        fraction = 3 * (padded[peak] - reference) / padded.sum()
        if p_value * length < _SIGNIFICANCE and fraction > _MIN_FRACTION:
            left, middle, right = np.log(np.pad(padded, 1, "reflect")[peak : peak + 3] + 1e-300)
            return float(peak + (left - right) / (left - 2 * middle + right or -1.0) / 2) / size, fraction
    return None


def fit_line(clean: CleanReadings, frequency: float) -> tuple[Array, float]:
    """Return the line as [series, time], and the fraction of the noise's degrees of freedom that it absorbs.

    Amplitude and phase vary linearly within each segment, because the mains frequency is not constant.
    """
    series_count, length = clean.values.shape
    segment_count = max(1, int(length / max(_MIN_SEGMENT_LENGTH, _MIN_SEGMENT_CYCLES / frequency)))
    segment_length = math.ceil(length / segment_count)
    phase, ramp = 2 * np.pi * frequency * np.arange(segment_length), np.linspace(-1, 1, segment_length)
    basis = np.array([wave * factor for wave in (np.cos(phase), np.sin(phase)) for factor in (1, ramp)])

    def split_segments(values: Array) -> Array:
        padded = np.pad(values, ((0, 0), (0, segment_count * segment_length - length)))
        return padded.reshape(-1, segment_length)

    weights = clean.inverse_deviation[clean.grouping.index] * clean.is_valid
    products = (basis[:, None] * basis).reshape(-1, segment_length)
    gram = (split_segments(weights**2) @ products.T).reshape(-1, len(basis), len(basis))
    moments = split_segments(weights * clean.compute_scores()) @ basis.T
    coefficients = (np.linalg.pinv(gram, 1e-6, hermitian=True) @ moments[..., None])[..., 0]
    return (coefficients @ basis).reshape(series_count, -1)[:, :length], _SEGMENT_PARAMETERS / segment_length

"""Detection of spikes: short excursions that are distinct from a Gaussian core."""

import math

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import ndtr, ndtri

from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_SHOULDER, _LIMIT, _TAIL = 2.5, 4.0, 6.0
"""In standard deviations of the core."""
_MIN_SPIKES, _MIN_LEVEL_READINGS, _SMALL_LEVEL_READINGS = 5, 15, 200
_MIN_KURTOSIS = 0.3
_MAD_INFLATION = 25
"""The error of a median absolute deviation of n readings raises the shoulder's count by this over n."""
_MAX_CORE_CORRELATION = 0.5
_MAX_CONTINUATION, _MAX_SERIES_CONTINUATION = 0.85, 0.3
"""The probability that an outlier follows another. Among several series, runs indicate a faulty neuron."""
_MAX_HIDDEN_FRACTION = 0.12


def find_spikes(clean: CleanReadings) -> tuple[Array, list[Nuisance]] | None:
    """Return the mask of the spikes and their description. Heavy tails and telegraph noise are retained."""
    sample = clean.sample
    if (
        not len(sample.rows)
        or np.mean(sample.scores**4) < (3 + _MIN_KURTOSIS) * np.mean(sample.scores**2) ** 2
    ):
        return None
    centre, scale = _estimate_core(clean)
    index = clean.grouping.index
    scores = (clean.values - centre[index]) / scale[index] * clean.is_valid
    magnitude = abs(scores)
    is_spike, count = magnitude > _LIMIT, np.count_nonzero(scores)
    if (spike_count := int(np.count_nonzero(is_spike))) < _MIN_SPIKES:
        return None
    expected_spikes, expected_shoulder = 2 * count * ndtr([-_LIMIT, -_SHOULDER])
    shoulder_excess = np.count_nonzero(magnitude > _SHOULDER) - spike_count - expected_shoulder
    # Student's and Laplace's distributions have a greater excess inside the limit than outside it.
    shoulder_excess -= (
        2 * math.sqrt(expected_shoulder) + expected_shoulder * _MAD_INFLATION * len(scale) / count
    )
    if np.count_nonzero(magnitude > 2 * _LIMIT) > 2 + spike_count / 3:
        shoulder_excess = 0.0
    if spike_count < max(_MIN_SPIKES + 3 * expected_spikes, shoulder_excess):
        return None
    core = scores.clip(-_SHOULDER, _SHOULDER) * ~is_spike
    continuation = np.count_nonzero(is_spike[:, 1:] & is_spike[:, :-1]) / spike_count
    if continuation > (_MAX_CONTINUATION if len(scores) == 1 else _MAX_SERIES_CONTINUATION):
        return None
    if np.sum(core[:, 1:] * core[:, :-1]) > _MAX_CORE_CORRELATION * np.sum(core**2):
        return None
    description = f"{spike_count:,} spikes ({spike_count / count:.2%} of the readings) are excluded."
    nuisances = [Nuisance("spikes", description, spike_count)]
    # Inside the limit, spikes are at least as dense as they are just outside it.
    density = np.count_nonzero(is_spike & (magnitude < _TAIL)) / count / (_TAIL - _LIMIT)
    if (hidden := density * _LIMIT**3 / 3) > _MAX_HIDDEN_FRACTION:
        description = f"Spikes that are too small to separate add over {hidden:.0%} to the variance."
        nuisances.append(Nuisance("spikes", description, hidden, is_removed=False))
    return is_spike, nuisances


def _estimate_core(clean: CleanReadings) -> tuple[Array, Array]:
    """Return each level's median and robust standard deviation, which is infinite if it is unknown."""
    sample, level_count = clean.sample, len(clean.levels)
    centre, scale = np.zeros((2, level_count))
    grouping = Grouping(clean.grouping.drive, sample.index)
    for level, values in enumerate(grouping.split_by_level(clean.values.ravel()[sample.rows])):
        if len(values) >= _MIN_LEVEL_READINGS:
            centre[level] = np.median(values)
            scale[level] = np.median(abs(values - centre[level])) / ndtri(0.75)
    is_known = scale > 0
    # A median of few readings may be far too small, which would turn ordinary readings into spikes.
    smoothed = median_filter(scale, 5, mode="nearest") * (grouping.count < _SMALL_LEVEL_READINGS)
    scale = np.maximum(np.maximum(scale, smoothed), clean.converter.step or 0.0)
    if math.isinf(clean.converter.minimum):
        # Photon counts have no converter, and are skewed at low rates.
        scale = np.maximum(scale, np.sqrt(1 + clean.levels.mean.clip(0)))
    return centre, np.where(is_known, scale, np.inf)

"""Patterns that recur in every visit of a level: a settling transient, or differences between channels."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
from scipy.special import chdtri, stdtrit

from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.preprocessing.visits import find_visits
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array

_SIGNIFICANCE = 1e-6
_MIN_VISITS, _MIN_SETTLING_VISITS, _MIN_DWELL = 3, 8, 9
_EXACT_POSITIONS, _MAX_BINS = 16, 256
_MIN_FRACTION, _MAX_TAIL_FRACTION = 0.01, 0.3
_MAX_CHANNEL_CORRELATION = 0.1
_MIN_SMOOTH_DWELL = 16
_ITERATIONS = 3
_MAX_CHANNELS, _MIN_AMPLITUDE_RATIO = 8, 1.5
_MAX_TRANSIENT = 0.025
"""Of the response range."""


def fit_settling(clean: CleanReadings, dwell: int) -> tuple[Array, Array, list[Nuisance]] | None:
    """Return the transient after the steps, the mask of the readings to keep, and the report.

    The transient is the step in output times a function of the time since that step.
    """
    index, sample = clean.grouping.index[0], clean.sample
    starts = find_visits(index)[0]
    if dwell < _MIN_DWELL or len(starts) < _MIN_SETTLING_VISITS or not len(sample.rows):
        return None
    means, width = clean.levels.mean[index[starts]], math.ceil(dwell / _MAX_BINS)
    steps = np.diff(means, prepend=means[0])

    def locate_rows(rows: Array) -> tuple[Array, Array]:
        """Return the bin of the time since the latest step, and the size of that step."""
        visit = np.searchsorted(starts, rows, "right") - 1
        position = np.minimum(rows - starts[visit], dwell - 1)
        return np.minimum(position, _EXACT_POSITIONS + (position - _EXACT_POSITIONS).clip(0) // width), steps[
            visit
        ]

    bins, step = locate_rows(sample.rows)
    bin_count, is_later = _EXACT_POSITIONS + _MAX_BINS + 1, sample.rows >= starts[1]
    grouping, bins, step = (
        Grouping(clean.levels.drive, sample.index[is_later]),
        bins[is_later],
        step[is_later],
    )
    values, weights = clean.values[0, sample.rows[is_later]], clean.inverse_deviation
    values -= grouping.compute_mean(values)[grouping.index]
    # The transient inflates the variances, most of all after a large step, so the weights are iterated.
    for _ in range(_ITERATIONS):
        regressor, scores = step * weights[grouping.index], values * weights[grouping.index]
        information = np.bincount(bins, regressor**2, bin_count)
        if (dof := int(np.count_nonzero(is_known := information > 0))) < _MIN_DWELL:
            return None
        information[~is_known] = 1e-12 * information.max()
        profile = np.bincount(bins, regressor * scores, bin_count) / information
        inflated = (values - step * profile[bins]) / np.sqrt((1 - regressor**2 / information[bins]).clip(0.1))
        fitted_weights, variance = weights, grouping.compute_moments(inflated)[1]
        weights = np.divide(
            1, np.sqrt(variance), out=weights.copy(), where=(variance > 0) & (grouping.count > 20)
        )
    residuals, explained = scores - regressor * profile[bins], float(information @ profile**2)
    noise = float(residuals @ residuals) / max(len(residuals) - dof, 1)
    lag_one = np.clip(residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1.0), 0, 0.999)
    # Correlated noise makes the bins dependent, and a bin's mean less precise.
    inflation = (1 + lag_one) / (1 - lag_one)
    threshold = inflation * chdtri(max(1.0, dof * min(1.0, width / inflation)), _SIGNIFICANCE)
    if explained < noise * max(threshold, dof + _MIN_FRACTION * len(residuals)):
        return None
    # Unlike synchronous hum or a pattern of channels, a transient has decayed by the end of a visit.
    tail = np.flatnonzero(is_known)[-(dof // 3) :]
    final = np.average(profile[tail], weights=information[tail])
    tail_variance = (information[tail] @ (profile[tail] - final) ** 2 - len(tail) * noise) / information[
        tail
    ].sum()
    if tail_variance > _MAX_TAIL_FRACTION * (explained - dof * noise) / information.sum():
        return None
    bins, step = locate_rows(np.arange(len(index)))
    transient = (step * (profile[bins] - final))[None]
    # The fit absorbs part of each reading's noise, according to its leverage.
    leverage = ((step * fitted_weights[index]) ** 2 / information[bins] * is_known[bins]).clip(max=0.9)
    remainder = clean.values - transient
    remainder -= replace(clean, values=remainder).levels.mean[index]
    component = transient - remainder * (1 / np.sqrt(1 - leverage) - 1)
    fraction = (explained - dof * noise) / float(scores @ scores)
    description = (
        f"A transient after each step of the drive (settling, a delay or an echo) had {fraction:.0%} of the "
        "variance, and was removed."
    )
    # A large transient changes the output, and with it the noise. The step before the first visit is unknown.
    is_settled = abs(transient) <= _MAX_TRANSIENT * np.ptp(means)
    is_settled[0, : starts[1]] = starts[1] == clean.grouping.count[index[0]]
    return component, is_settled, [Nuisance("settling", description, float(transient.std()))]


def check_interleaving(clean: CleanReadings, frequency: float) -> None:
    """Raise if the spectral line at `frequency` is a difference in gain between interleaved channels.

    Its period is then a whole number of readings, and unlike hum its amplitude depends on the output.
    """
    scores = clean.head_scores[0]
    ratio = Fraction(frequency).limit_denominator(_MAX_CHANNELS)
    if not ratio or abs(frequency - ratio) * len(scores) > 1:
        return
    index = clean.grouping.index[0, : len(scores)]
    weights, means = clean.inverse_deviation[index] * (scores != 0), clean.levels.mean[index]
    thirds = np.digitize(means, np.linspace(means.min(), means.max(), 4)[1:-1])
    information = np.bincount(thirds, weights**2)
    if np.count_nonzero(is_known := information > 0) < 2:
        return
    products = weights * scores * np.exp(2j * np.pi * float(ratio) * np.arange(len(scores)))
    sums = np.hypot(np.bincount(thirds, products.real), np.bincount(thirds, products.imag))[is_known]
    amplitudes, errors = sums / information[is_known], 3 / np.sqrt(information[is_known])
    if (amplitudes - errors).max() > _MIN_AMPLITUDE_RATIO * (amplitudes + errors).min():
        if not clean.is_binned:
            # Its error states the channel count, of which this line's period may be a divisor.
            check_repeats(clean)
        raise InputError(
            f"The gain has a pattern that repeats every {ratio.denominator} readings, so the readings are "
            "different channels (or a synchronous waveform), not repeats; keep the readings of one channel."
        )


def check_repeats(clean: CleanReadings) -> None:
    """Raise if the readings of a visit are different channels: their pattern recurs at similar drives."""
    scores = clean.head_scores[0]
    index = clean.grouping.index[0, : len(scores)]
    starts, lengths = find_visits(index)
    dwell = int(np.median(lengths))
    starts = starts[lengths % dwell == 0]
    if dwell < 2 or len(starts) < _MIN_VISITS:
        return
    # The second half of a visit is free of most transients.
    visits = scores[
        starts[np.argsort(index[starts], kind="stable"), None] + np.arange((dwell - 1) // 2, dwell)
    ]
    # First differences suppress slow noise, and their signs suppress a single jump.
    signs = np.sign(np.diff(visits))
    products = signs[1:] * signs[:-1]
    correlation = math.sin(math.pi / 2 * products.mean()) * (products.mean() > 6 / math.sqrt(products.size))
    if dwell >= _MIN_SMOOTH_DWELL and visits.any():
        # A smooth pattern is tested against its scatter between visits, without the trend due to drift.
        basis = np.linalg.qr(np.vander(np.linspace(-1, 1, visits.shape[1]), 3))[0]
        rows = visits - visits @ basis @ basis.T
        products = np.mean(rows[1:] * rows[:-1], axis=1) / (np.mean(rows**2) or 1.0)
        error = products.std(ddof=1) / math.sqrt(len(products))
        if products.mean() > stdtrit(len(products) - 1, 1 - _SIGNIFICANCE) * error:
            correlation = max(correlation, products.mean() - _MAX_CHANNEL_CORRELATION)
    if correlation > _MAX_CHANNEL_CORRELATION:
        raise InputError(
            f"The {dwell} readings at each drive have the same pattern at the next drive, so they are "
            "different channels (or a synchronous waveform), not repeats; keep the readings of one channel."
        )

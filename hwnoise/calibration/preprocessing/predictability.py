"""The test that what remains after preprocessing is noise: nothing else in the record predicts it."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri

from hwnoise.calibration.preprocessing.nuisance import MAX_UNEXPLAINED_FRACTION, Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.preprocessing.visits import find_visits, is_ordered
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_MIN_READINGS, _MIN_VISITS = 200, 2
_SIGNIFICANCE = 1e-6
_BIN_COUNT = 8
_MIN_RELATIVE_DEVIATION = 3e-4
"""Of the response range. A smaller predictable part is the error of the fitted dynamics."""
_MAX_VARIANCE_MODULATION = 0.15
_MIN_NOISE_GAIN, _MIN_ECHO_SIGMAS = 1.1, 3.0
_MIN_DELAYED_CORRELATION, _MIN_INTERPOLATED_CORRELATION = 0.1, 0.35


def find_predictable_parts(clean: CleanReadings) -> Iterator[Nuisance]:
    """Yield each significant part of the residuals that other drives or the time since a step predict."""
    scores, levels = clean.head_scores, clean.levels
    if np.count_nonzero(scores) < _MIN_READINGS or np.count_nonzero(levels.used) < 3:
        return
    used, index = levels[levels.used], clean.grouping.index[: len(scores), : scores.shape[1]]
    if len(clean.values) == 1 and clean.grouping.is_blocked and not clean.is_binned:
        yield from _detect_step_dependence(clean, index[0], scores[0])
    spread = float(
        np.average((used.mean - np.average(used.mean, weights=used.count)) ** 2, weights=used.count)
    )
    noise = float(np.average(used.variance, weights=used.count))
    if spread * used.count.sum() < noise * chdtri(len(used) - 1, 1e-4) and len(clean.values) == 1:
        description = (
            "The response does not depend on the drive; check the columns, and that any delay between them "
            "is below a quarter of the record."
        )
        yield Nuisance("response independent of drive", description, 1.0, is_removed=False)
        return
    if is_ordered(index[0]):
        yield from _detect_interpolation(clean)
        return
    quantisation = clean.converter.variance * clean.mixing.floor_autocovariance[0]
    min_variance = max((_MIN_RELATIVE_DEVIATION * np.ptp(used.mean)) ** 2, quantisation)
    bins = index.astype(int) * _BIN_COUNT // len(levels)
    pairs, is_valid = (bins * _BIN_COUNT + np.roll(bins, 1, axis=1))[:, 1:], scores[:, 1:] != 0
    lag, fraction = _find_predictive_lags(np.where(levels.used, levels.mean, used.mean.mean())[index], scores)
    fraction = max(fraction, _compute_cell_fraction(pairs[is_valid], scores[:, 1:][is_valid]))
    fraction = max(fraction, clean.unexplained_memory)
    if fraction > MAX_UNEXPLAINED_FRACTION and fraction * noise > min_variance:
        cause = "delay" if lag < 0 else "memory" if lag <= 2 else "echo"
        description = (
            f"{fraction:.0%} of the variance is predictable from other drives, mostly at a lag of {lag} "
            "readings (a delay, memory or feedback); lengthen the slots, or dwell on each level."
        )
        yield Nuisance(cause, description, fraction, is_removed=False)
    elif clean.mixing.is_present and not clean.memristor and noise > 4 * min_variance:
        lag = 1 + int(np.argmax(abs(clean.mixing.compute_impulse_response()[1:])))
        pairs = (bins * _BIN_COUNT + np.roll(bins, lag, axis=1))[:, 1:]
        squares = scores[:, 1:][is_valid] ** 2
        modulation = (
            math.sqrt(_compute_cell_fraction(pairs[is_valid], squares) * squares.var()) / squares.mean()
        )
        if len(clean.values) == 1:
            # The effect is largest where the output of the reading itself is small.
            is_low_variance = (levels.variance <= np.quantile(used.variance, 0.1))[index][:, 1:][is_valid]
            fraction = _compute_cell_fraction(
                (pairs[is_valid] % _BIN_COUNT // 3)[is_low_variance], squares[is_low_variance]
            )
            modulation = max(modulation, math.sqrt(fraction * squares.var()) / squares.mean())
        if len(clean.values) == 1 and _is_noise_after_mixing(clean, lag):
            description = (
                f"The signal is mixed with that of {lag} readings earlier, but its noise is not, so an echo "
                "or a filter precedes the noise; lengthen the slots, or dwell on each level."
            )
            fraction = max(modulation / 2, 1 - 1 / float(clean.mixing.floor_autocovariance[0]))
            yield Nuisance("delay" if lag == 1 else "echo", description, fraction, is_removed=False)
        elif modulation > _MAX_VARIANCE_MODULATION:
            description = (
                f"The variance changes by {modulation:.0%} with an earlier drive, so a delay or a filter "
                "precedes the noise; lengthen the slots, or dwell on each level."
            )
            yield Nuisance("delay", description, modulation / 2, is_removed=False)


def _is_noise_after_mixing(clean: CleanReadings, lag: int) -> bool:
    """Return whether deconvolution has correlated the noise at `lag`, beyond a meter's constant floor."""
    autocovariance, scores = clean.mixing.floor_autocovariance, clean.head_scores[0]
    if lag >= len(autocovariance) or autocovariance[0] < _MIN_NOISE_GAIN:
        return False
    weights = clean.inverse_deviation[clean.grouping.index[0, : len(scores)]]
    products = scores[lag:] * scores[:-lag]
    is_valid = products != 0
    later, earlier, products = weights[lag:][is_valid], weights[:-lag][is_valid], products[is_valid]
    # The expected products if all the noise follows the mixing, without the part that a floor would give.
    expected, floor = autocovariance[lag] / autocovariance[0] * later / earlier, later * earlier
    expected -= floor * (floor @ expected) / (floor @ floor or 1.0)
    error = math.sqrt(expected**2 @ products**2)
    return bool(expected @ products > max(_MIN_ECHO_SIGMAS * error, expected @ expected / 3))


def _detect_interpolation(clean: CleanReadings) -> Iterator[Nuisance]:
    """Test for a fractional delay of the noisy response, which correlates adjacent readings and no others."""
    scores = clean.head_scores[0]
    first, *later = (float(scores[lag:] @ scores[:-lag] / (scores @ scores)) for lag in (1, 2, 3, 4))
    has_delay = any(x.cause in ("delay", "settling", "hysteresis") for x in clean.nuisances)
    error = math.sqrt(1.5 / len(scores))
    minimum = max(_MIN_DELAYED_CORRELATION if has_delay else _MIN_INTERPOLATED_CORRELATION, 6 * error)
    # The subtraction of each level's trend biases the correlation at every lag.
    tolerance = 3.5 * error + 10 * len(clean.levels) / clean.values.size
    if (
        minimum < first < 0.5 + 3 * error
        and later[0] < first**2 / 2 + error
        and max(map(abs, later)) < tolerance
    ):
        description = (
            f"Only adjacent readings are correlated ({first:.2f}), as after interpolation for a "
            f"fractional delay, which hides {1 - 1 / (1 + 2 * first):.0%} of the variance; "
            "use the readings as they were sampled."
        )
        yield Nuisance("interpolation", description, 0.0, is_removed=False)


def _compute_cell_fraction(cells: Array, values: Array) -> float:
    """Return the fraction of the variance of `values` that `cells` explain; 0 unless significant."""
    if len(values) < _MIN_READINGS or not (total := float(values.var()) * len(values)):
        return 0.0
    grouping = Grouping(np.zeros(cells.max() + 1), cells)
    explained = float(grouping.count @ (grouping.compute_mean(values) - values.mean()) ** 2)
    dof = int(np.count_nonzero(grouping.count)) - 1
    # Each cell's mean is compared with its own scatter, because the variance may differ between cells.
    variance = grouping.compute_moments(values)[1]
    noise = max((total - explained) / max(len(values) - dof - 1, 1), variance[grouping.count > 0].mean())
    threshold = chdtri(max(dof, 1), _SIGNIFICANCE) + 2 * dof**2 / len(values)
    return (explained - dof * noise) / total if explained > threshold * noise else 0.0


def _find_predictive_lags(outputs: Array, scores: Array) -> tuple[int, float]:
    """Return the most predictive lag of `outputs`, and the fraction that all significant lags explain."""
    size, outputs = next_fast_len(2 * scores.shape[1], real=True), outputs - outputs.mean()
    spectra = rfft(scores, size), rfft(outputs, size)
    covariance = irfft((spectra[0] * spectra[1].conj()).sum(axis=0), size)
    explained = covariance**2 / (np.sum(scores**2) * np.sum(outputs**2) or 1.0)
    explained[0] = 0
    # A sequence that is repeated multiplies the chance correlations, and shows one lag at every period.
    repetition = max(1.0, float(np.mean(abs(spectra[1]) ** 4) / np.mean(abs(spectra[1]) ** 2) ** 2) / 2)
    is_significant = explained * scores.size > chdtri(1, _SIGNIFICANCE / size)
    lag = int(np.argmax(explained))
    fraction = max(explained[is_significant].sum() / repetition, explained[lag] * is_significant[lag])
    return (lag - size * (lag > size // 2) if fraction else 1), min(float(fraction), 1.0)


def _detect_step_dependence(clean: CleanReadings, index: Array, scores: Array) -> Iterator[Nuisance]:
    """Test whether the time since a step predicts the scores of the visits that have the same step."""
    starts, lengths = find_visits(index)
    levels, dwell = index[starts].astype(int), int(np.median(lengths))
    steps = np.unique(levels * len(clean.levels) + np.roll(levels, 1), return_inverse=True)[1]
    # Slow noise explains up to 1 / visit_count of the variance by chance.
    if dwell < 2 or (visit_count := len(starts) / (steps.max() + 1)) < _MIN_VISITS:
        return
    position = (np.arange(len(index)) - starts.repeat(lengths)).clip(max=dwell - 1)
    cells = steps.repeat(lengths) * _BIN_COUNT + position * _BIN_COUNT // dwell
    fraction = _compute_cell_fraction(cells[scores != 0], scores[scores != 0])
    lag_one = float(np.clip(scores[1:] @ scores[:-1] / (scores @ scores), 0, 1))
    if fraction > 2 * MAX_UNEXPLAINED_FRACTION + 2 * lag_one / visit_count:
        description = (
            f"{fraction:.0%} of the variance is predictable from the drive's last step and the time since it "
            "(settling, memory or a delay); dwell longer on each level."
        )
        yield Nuisance("settling", description, fraction, is_removed=False)

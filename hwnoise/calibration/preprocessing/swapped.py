"""Detection of a drive and a response whose columns are exchanged."""

import numpy as np
from scipy.special import chdtri

from hwnoise.calibration.preprocessing.grouping import group_by_cluster, group_by_value
from hwnoise.calibration.preprocessing.visits import is_ordered
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD

_MIN_READINGS, _WINDOW_SIZE, _WINDOW_COUNT = 200, 2**11, 16
_QUANTILE_COUNT = 4
_MIN_RATIO, _MIN_RATIO_IF_UNIFORM = 1.5, 4.0
_MIN_UNIFORM_NOISE = 0.008
"""Of the drive's range: two codes of an 8-bit oscilloscope."""
_EDGE_RANKS = 20, 100
_MAX_SHARP_RATIO, _MIN_SOFT_RATIO = 0.5, 0.6
_MAX_KURTOSIS = 2.75
_MIN_MEAN_COUNT = 40
_ADVICE = "the columns appear to be swapped; exchange drive and response, or use the setpoints as the drive."


def check_column_order(drive: Array, response: Array) -> None:
    """Raise if `drive` has the noise of a response, and `response` the precision of a setpoint."""
    if len(drive) < _MIN_READINGS:
        return
    if len(drive) > _WINDOW_SIZE * _WINDOW_COUNT:
        starts = np.linspace(0, len(drive) - _WINDOW_SIZE, _WINDOW_COUNT).astype(int)
        rows = (starts[:, None] + np.arange(_WINDOW_SIZE)).ravel()
        drive, response = drive[rows], response[rows]
    response = response.clip(-OVERLOAD_THRESHOLD, OVERLOAD_THRESHOLD)
    spans = [float(np.ptp(np.quantile(series, [0.01, 0.99]))) for series in (drive, response)]
    if all(spans) and _has_exchanged_edges(drive, response):
        raise InputError(
            "The response is uniformly distributed between sharp limits, and the drive has the tails of "
            f"noise, so {_ADVICE}"
        )
    if not all(spans) or (scatter := _extract_scatter(drive, response)) is None:
        return
    parts = np.array_split(np.argsort(response[1:-1]), _QUANTILE_COUNT)
    drive_noise, response_noise = (
        np.array([np.quantile(abs(series[part]), 0.68) / span for part in parts])
        for series, span in zip(scatter, spans, strict=True)
    )
    # A meter's own noise is the same at every level, and a neuron's grows with its output.
    grows = drive_noise.max() > (1.4 + 6 / np.sqrt(len(parts[0]))) * drive_noise.min() > 0
    is_large = drive_noise.min() > _MIN_UNIFORM_NOISE or not response_noise.any()
    min_ratio = _MIN_RATIO if grows else _MIN_RATIO_IF_UNIFORM
    if (grows or is_large) and drive_noise.max() > min_ratio * response_noise.max():
        raise InputError(
            f"The drive is noisier than the response ({drive_noise.mean():.2%} and "
            f"{response_noise.mean():.2%} of their ranges), so {_ADVICE}"
        )


def _compute_edge_ratios(ordered: Array) -> Array:
    """Return the softness of both ends of sorted values: 0.25 for a sharp limit, and over 1 for a tail."""
    inner, outer = _EDGE_RANKS
    tails = np.array([ordered[[0, inner, outer]], ordered[[-1, -1 - inner, -1 - outer]]])
    gaps = abs(np.diff(tails))
    return np.asarray(gaps[:, 0] / gaps[:, 1].clip(1e-12 * np.ptp(ordered)))


def _has_exchanged_edges(drive: Array, response: Array) -> bool:
    """Return whether `response` is distributed like a random drive, and `drive` like a noisy response."""
    if len(drive) < 10 * _EDGE_RANKS[1] or is_ordered(response):
        return False
    ordered = np.sort(response)
    position = (ordered - ordered[0]) / np.ptp(ordered)
    # Kolmogorov's statistic exceeds 2.2 with p = 1e-4.
    is_uniform = abs(position - np.linspace(0, 1, len(position))).max() * np.sqrt(len(position)) < 2.2
    if not is_uniform or np.mean(np.diff(ordered) == 0) > 0.5:
        return False
    # A Gaussian drive has tails too, and a saturating neuron can make its response uniform.
    is_bounded = np.mean((drive - drive.mean()) ** 4) < _MAX_KURTOSIS * drive.var() ** 2
    is_sharp = _compute_edge_ratios(ordered).max() < _MAX_SHARP_RATIO
    return bool(is_bounded and is_sharp and _compute_edge_ratios(np.sort(drive)).max() > _MIN_SOFT_RATIO)


def _group_setpoints(values: Array, is_exact: bool) -> Grouping | None:
    """Return the levels of `values` if they are equally frequent, as setpoints are and ADC codes are not."""
    grouping = group_by_value(values) if is_exact else group_by_cluster(values)
    if grouping is None or len(count := grouping.count) < 3:
        return None
    if count.std() <= 0.02 * (mean := count.mean()):
        return grouping
    # Setpoints may be drawn at random. The extreme codes of a noisy response are rare.
    is_multinomial = np.sum((count - mean) ** 2) / mean < chdtri(len(count) - 1, 1e-4)
    has_uniform_edge_counts = count[[0, -1]].mean() > mean - 3 * np.sqrt(mean / 2)
    return (
        grouping
        if is_exact and mean >= _MIN_MEAN_COUNT and is_multinomial and has_uniform_edge_counts
        else None
    )


def _extract_scatter(drive: Array, response: Array) -> list[Array] | None:
    """Return the noise of both channels without their end points, or None if the drive has none."""
    grouping = None if (is_exact := group_by_value(drive)) else _group_setpoints(response, is_exact=True)
    if grouping is None and is_ordered(response):
        differences = [np.diff(series, 2) / np.sqrt(6) for series in (drive, response)]
        # The second differences of noise alternate in sign in 73% of the cases, unlike a waveform's.
        alternates = np.mean(differences[0][1:] * differences[0][:-1] < 0) > 0.55
        return differences if alternates and is_ordered(drive) else None
    if grouping is None and not (is_exact or group_by_cluster(drive)):
        grouping = _group_setpoints(response, is_exact=False)
    if grouping is None:
        return None
    return [(series - grouping.compute_mean(series)[grouping.index])[1:-1] for series in (drive, response)]

"""Plateaus and settling times of a drive that dwells on each level, as in an oscilloscope capture."""

import numpy as np

from hwnoise.calibration.preprocessing.converter import find_step
from hwnoise.calibration.statistics.levels import Grouping, subsample_values
from hwnoise.core.types import Array

_SAMPLE_SIZE, _TAIL_SAMPLE_SIZE = 200_000, 4096
_MAX_BINS = 2**20
_MAX_PLATEAU_WIDTH = 12
"""In standard deviations of the measured drive."""
_MIN_STEPS, _MAX_STEPS = 3, 500
_BLOCK_SIZE = 16
_MIN_BLOCKS = 100


def find_plateaus(drive: Array) -> tuple[Grouping, Array] | None:
    """Return the levels of a noisy measured drive[1, time] and the mask of the readings on them, if any."""
    # Setpoints are constant for several readings, whereas a measured drive flickers between two codes.
    if np.count_nonzero(is_change := drive[0, 1:] != drive[0, :-1]) < drive.size / _BLOCK_SIZE and (
        np.diff(np.flatnonzero(is_change)).min(initial=_BLOCK_SIZE) >= _BLOCK_SIZE
    ):
        return None
    block_count, remainder = divmod(drive.size, _BLOCK_SIZE)
    if (plateaus := _find_histogram_modes(drive)) or block_count < _MIN_BLOCKS:
        return plateaus
    # The averages of noise-free setpoints would differ at every step, as if they were measured.
    head = drive[0, :_SAMPLE_SIZE]
    if np.count_nonzero(head[1:] != head[:-1]) < len(head) / _BLOCK_SIZE * 2:
        return None
    # Block averages separate levels that overlap in the drive's noise.
    averages = drive[0, : block_count * _BLOCK_SIZE].reshape(1, block_count, _BLOCK_SIZE).mean(axis=2)
    if (plateaus := _find_histogram_modes(averages)) is None:
        return None
    grouping, on_plateau = plateaus
    # A block adjacent to a step may contain a few readings of the other level.
    index = np.pad(grouping.index[0], 1, "edge")
    on_plateau = on_plateau[0] & (index[:-2] == index[1:-1]) & (index[2:] == index[1:-1])
    index = np.pad(grouping.index[0].repeat(_BLOCK_SIZE), (0, remainder), "edge")
    return Grouping(grouping.drive, index[None]), np.pad(on_plateau.repeat(_BLOCK_SIZE), (0, remainder))[None]


def _find_histogram_modes(drive: Array) -> tuple[Grouping, Array] | None:
    increments = np.sort(np.abs(np.diff(drive[0, :_SAMPLE_SIZE])))
    if len(increments) < 100:
        return None
    width = max(1.4 * float(increments[: len(increments) * 8 // 10].mean()), find_step(drive) or 0.0)
    if not 2 * _MAX_PLATEAU_WIDTH < np.ptp(drive) / (width or np.inf) < _MAX_BINS:
        return None
    bins = np.rint((drive - drive.min()) / width).astype(np.int32)
    counts = np.bincount(bins[0])
    starts, stops = np.flatnonzero(np.diff(np.pad(counts > 0.05 * counts.max(), 1))).reshape(-1, 2).T
    if not 2 <= len(starts) < 2**15 or (stops - starts).max() > _MAX_PLATEAU_WIDTH:
        return None
    bin_indices = np.arange(len(counts))
    nearest = np.searchsorted((stops[:-1] + starts[1:] - 1) / 2, bin_indices)
    in_mode = (bin_indices >= starts[nearest] - 2) & (bin_indices < stops[nearest] + 2)
    index, on_plateau = nearest.astype(np.int16)[bins], in_mode[bins]
    # A measured drive fluctuates within a plateau; setpoints do not, however closely they are spaced.
    is_measured = np.count_nonzero(np.diff(drive)) > 2 * np.count_nonzero(np.diff(index))
    if not is_measured or on_plateau.mean() < 0.7:
        return None
    centres = Grouping(starts, index[on_plateau]).compute_mean(drive[on_plateau])
    # A drive within half an oscilloscope code of zero is indistinguishable from zero.
    grouping = Grouping(np.where(np.abs(centres) < width / 2, 0.0, centres), index)
    return (grouping, on_plateau) if grouping.is_blocked else None


def find_settled_readings(grouping: Grouping, values: Array) -> Array:
    """Return a mask that is false for the values[1, time] that are biased towards the level across a step.

    A response lags its drive, or appears to lead it if the drive's channel is the slower one.
    """
    index, series = grouping.index[0], values[0]
    starts = np.flatnonzero(index[1:] != index[:-1]) + 1
    forward, backward = (
        _mask_transients(starts, series),
        _mask_transients(len(index) - starts[::-1], series[::-1]),
    )
    return np.asarray(forward & backward[::-1])[None]


def _mask_transients(starts: Array, series: Array) -> Array:
    stops = np.append(starts[1:], len(series))
    half_dwell = int(np.median(stops - starts)) // 2 if len(starts) else 0
    is_settled, transients = np.ones(len(series), bool), []
    for start, stop in zip(starts[:_MAX_STEPS], stops, strict=False):
        tail = subsample_values(series[start + half_dwell : stop], _TAIL_SAMPLE_SIZE)
        if stop - start - half_dwell >= max(half_dwell, 4) and (deviation := tail.std()):
            previous = subsample_values(series[max(0, start - half_dwell) : start], _TAIL_SAMPLE_SIZE)
            transients.append((start, mean := tail.mean(), np.sign(previous.mean() - mean) / deviation))
    if len(transients) < _MIN_STEPS or not half_dwell:
        return is_settled

    def compute_transient(length: int) -> Array:
        scores = [scale * (series[start : start + length] - mean) for start, mean, scale in transients]
        # The slow noise of a single level could dominate a mean, hence the median.
        return np.asarray(np.quantile(scores, 0.5, axis=0, method="lower"))

    if compute_transient(1)[0] < 2 + 4 / np.sqrt(len(transients)):
        return is_settled
    # A decay vanishes after about twice the time that it takes to fall to one standard deviation.
    small = np.flatnonzero(compute_transient(half_dwell) < 1)
    settling_ticks = min(2 * small[0] + 1, half_dwell) if len(small) else half_dwell
    for start in starts:
        is_settled[start : start + settling_ticks] = False
    return is_settled

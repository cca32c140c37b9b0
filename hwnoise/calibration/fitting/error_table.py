"""A synapse cell's error, stored level minus target level, by level and time since programming."""

import math
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from hwnoise.calibration.fitting.stuck_cells import StuckCells, find_stuck_cells
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, compute_normal_interval
from hwnoise.core.types import Array
from hwnoise.device.neurons import Scale

_MAX_BINS = 32
_MAX_TARGETS = 256
_MAX_TIMES = 32
_MIN_READINGS_PER_BIN = 30
_OUTLIER_FRACTION = 0.005
"""The fraction of the highest targets that may be excluded, so that outliers do not set the full scale."""
_RATIO_RANGE, _INDEX_RATIO_RANGE = (0.55, 1.5), (0.85, 1.15)
"""Of stored value to target. The second applies to consecutive integers, which may be level indices."""
_MIN_RETENTION = 0.4


@dataclass(frozen=True)
class ErrorTable:
    """`levels` range from 0 to 1. `mean`, `variance`, `variance_error` and `count` are [time, level]."""

    levels: Array
    times: Array
    mean: Array
    variance: Array
    variance_error: Array
    count: Array
    read_variance: Array | None = None
    """[level], if the device reports it separately."""
    scale: Scale = Scale()  # noqa: RUF009
    excluded_count: int = 0
    stuck: dict[str, StuckCells] = field(default_factory=dict)
    """By the name of the twin's setting. The moments exclude these cells."""
    all_cells: ErrorTable | None = None
    """The table that includes the stuck cells, if there are any."""

    def compute_rms_error(self, time_index: int = 0) -> Interval:
        """Return the rms error with equal weights for all levels, including that of stuck cells."""
        if self.all_cells is not None:
            return self.all_cells.compute_rms_error(time_index)
        mean, variance = self.mean[time_index], self.variance[time_index]
        from_mean = 4 * mean**2 * variance / self.count[time_index].clip(1)
        error = math.sqrt(np.sum(self.variance_error[time_index] ** 2 + from_mean)) / len(self.levels)
        mean_square = compute_normal_interval(float(np.mean(mean**2 + variance)), error, 0.0)
        return Interval(*map(math.sqrt, astuple(mean_square)))


def tabulate_errors(
    levels: Array, times: Array, level_index: Array, time_index: Array, errors: Array, stored: Array
) -> ErrorTable:
    """Return the stuck cells among the `stored` levels, and the moments of the other cells' `errors`."""
    table = _compute_moments(levels, times, level_index, time_index, errors)
    stuck, is_stuck = find_stuck_cells(levels, level_index, time_index, stored)
    if not stuck:
        return table
    healthy = _compute_moments(levels, times, *(x[~is_stuck] for x in (level_index, time_index, errors)))
    return replace(healthy, stuck=stuck, all_cells=table)


def _compute_moments(
    levels: Array, times: Array, level_index: Array, time_index: Array, errors: Array
) -> ErrorTable:
    """Return the moments of `errors`. An entry with under two readings is interpolated between levels."""
    shape, flat_index = (len(times), len(levels)), time_index * len(levels) + level_index

    def sum_by_entry(values: Array | None) -> Array:
        return np.bincount(flat_index, values, math.prod(shape)).reshape(shape)

    def interpolate_gaps(array: Array) -> Array:
        rows = zip(array, count > 1, strict=True)
        return np.array([np.interp(levels, levels[is_known], row[is_known]) for row, is_known in rows])

    count = sum_by_entry(None)
    if len(empty_times := times[count.max(axis=1) < 2]):
        raise InputError(f"No target has two readings at {empty_times[0]:g} s, and a variance needs them.")
    mean = sum_by_entry(errors) / count.clip(1)
    squares = (errors - mean.ravel()[flat_index]) ** 2
    variance = sum_by_entry(squares) / (count - 1).clip(1)
    # Programming errors have heavy tails, so the fourth moment determines the error of their variance.
    square_variance = np.maximum(sum_by_entry(squares * squares) / count.clip(1) - variance**2, 0)
    mean, variance, error = map(interpolate_gaps, (mean, variance, np.sqrt(square_variance / count.clip(1))))
    return ErrorTable(levels, times, mean, variance, error, count)


def tabulate_readings(target: Array, time: Array, stored: Array, unit: str) -> ErrorTable:
    """Return the table of a file's rows, whose targets and times may each be discrete or continuous."""
    if time.min() < 0:
        raise InputError(f"The time since programming cannot be negative, but is {time.min():g}.")
    if target.max() <= 0 or target.min() < -0.01 * target.max():
        raise InputError(
            "A target is a cell's conductance or transmission and cannot be negative, "
            f"but the minimum is {target.min():g}; write each cell of a pair in a separate row."
        )
    times, time_index = _group_times(time)
    _check_target_scale(target[time_index == 0], stored[time_index == 0], float(times[0]))
    targets, level_index = np.unique(target, return_inverse=True)
    maximum, row_count = float(targets[-1]), len(target)
    if len(targets) > _MAX_TARGETS or row_count < 4 * len(targets) * len(times):
        maximum = float(f"{np.quantile(target, 1 - _OUTLIER_FRACTION):.2g}")
        bins = int(np.clip(row_count // (len(times) * _MIN_READINGS_PER_BIN), 1, _MAX_BINS))
        target, time_index, stored = (column[target <= maximum] for column in (target, time_index, stored))
        _, level_index = np.unique(
            (target / maximum * bins).astype(int).clip(0, bins - 1), return_inverse=True
        )
        targets = np.bincount(level_index, target) / np.bincount(level_index)
    full_scale = 1.0 if unit == "1" and 0.25 <= maximum <= 1 else maximum
    levels = (targets / full_scale).clip(np.arange(len(targets)) * 1e-9, 1)
    errors = (stored - target) / full_scale
    table = tabulate_errors(levels, times, level_index, time_index, errors, stored / full_scale)
    return replace(table, scale=Scale(unit, full_scale), excluded_count=row_count - len(target))


def _check_target_scale(target: Array, stored: Array, time: float) -> None:
    """Raise unless the earliest `stored` values, read `time` seconds after programming, match `target`."""
    is_high, targets = target >= max(np.median(target), target.max() / 100), np.unique(target)
    if target.max() <= 0:
        return
    ratio = float(np.median(stored[is_high] / target[is_high]))
    is_index = len(targets) > 2 and targets[0] in (0, 1) and (np.diff(targets) == 1).all()
    minimum, maximum = _INDEX_RATIO_RANGE if is_index else _RATIO_RANGE
    is_reversed = len(targets) > 1 and np.ptp(stored) > 0 and np.corrcoef(target, stored)[0, 1] < -0.5
    # Cells lose conductance after programming.
    if is_reversed or not minimum * (_MIN_RETENTION if time else 1) <= ratio <= maximum:
        raise InputError(
            f"The target ranges from {target.min():.4g} to {target.max():.4g} and the stored value from "
            f"{stored.min():.4g} to {stored.max():.4g}, so they are on different scales; state the target "
            "in the unit of the stored value, not as a level index or a fraction."
        )


def _group_times(time: Array) -> tuple[Array, Array]:
    """Return the distinct times, or if there are many the medians of log bins, and each row's index."""
    times, index = np.unique(time, return_inverse=True)
    if len(times) <= _MAX_TIMES:
        return times, index
    logs = np.log10(np.maximum(time, times[times > 0][0] / 10))
    bins_per_decade = min(3.0, (_MAX_TIMES - 1) / np.ptp(logs))
    _, index = np.unique(np.round(logs * bins_per_decade), return_inverse=True)
    return np.array([np.median(time[index == group]) for group in range(index.max() + 1)]), index

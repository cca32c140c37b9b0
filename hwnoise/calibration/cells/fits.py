"""The fits of I-V loops, retention, endurance and programming errors."""

import numpy as np

from hwnoise.calibration.fitting.error_table import tabulate_readings
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.array_model import Endurance, IvCurve, ProgrammingErrors, Retention, compute_input_terms

_MIN_SWITCHING_RATIO = 1.3
_MAX_TABLE_ROWS = 32


def _split_runs(labels: Array) -> list[Array]:
    """Return the indices of each run of equal nonzero `labels`."""
    runs = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
    return [run for run in runs if len(run) and labels[run[0]]]


def _find_switching(volts: Array, currents: Array, read_voltage: float) -> tuple[int, float]:
    """Return 1 for a set, -1 for a reset or 0, and its voltage, for one excursion from 0 V and back."""
    is_usable = (np.abs(volts) >= abs(read_voltage) / 2) & (np.abs(currents) > 0)
    volts, logs = volts[is_usable], np.log(np.abs(currents[is_usable] / volts[is_usable]))
    if len(volts) < 4 or not 0 < (peak := int(np.abs(volts).argmax())) < len(volts) - 1:
        return 0, 0.0
    if abs(change := logs[-1] - logs[0]) < np.log(_MIN_SWITCHING_RATIO):
        return 0, 0.0
    return int(np.sign(change)), float(volts[1 + (np.sign(change) * np.diff(logs[: peak + 1])).argmax()])


def fit_iv_curve(volts: Array, currents: Array, read_voltage: float) -> IvCurve:
    """Fit currents[loop, point] at volts[point]. The currents may be magnitudes."""
    passes, events = [], {1: list[float](), -1: list[float](), 0: list[float]()}
    for loop in currents:
        is_read = np.isfinite(loop) & np.isfinite(volts)
        voltages, amperes = volts[is_read], loop[is_read]
        if amperes.min(initial=0) >= 0:
            amperes = amperes * np.sign(voltages)
        for run in _split_runs(np.sign(voltages)):
            kind, voltage = _find_switching(voltages[run], amperes[run], read_voltage)
            events[kind].append(voltage)
        # Between two switching events, a cell has one conductance.
        runs = _split_runs(1 * (np.abs(voltages) <= abs(read_voltage) * (1 + 1e-6)))
        passes += [(voltages[run] / read_voltage, amperes[run]) for run in runs if voltages[run].any()]
    if not passes:
        raise InputError(f"iv has no nonzero voltage within read_voltage={read_voltage:g}.")
    curvature = np.zeros(2)
    for _ in range(20):
        shapes = [inputs + curvature @ compute_input_terms(inputs) for inputs, _ in passes]
        gains = np.array(
            [shape @ values / (shape @ shape) for shape, (_, values) in zip(shapes, passes, strict=True)]
        )
        designs, residuals = [], []
        for gain, shape, (inputs, values) in zip(gains, shapes, passes, strict=True):
            terms = gain * compute_input_terms(inputs).T
            designs.append(terms - np.outer(shape, shape @ terms) / (shape @ shape))
            residuals.append(values - gain * shape)
        design = np.concatenate(designs)
        # Directions that the voltages do not resolve stay at zero.
        ridge = 1e-6 * np.sum(gains**2) * np.eye(2) + 1e-300 * np.eye(2)
        curvature += np.linalg.solve(design.T @ design + ridge, design.T @ np.concatenate(residuals))
    if not len(gains := np.abs(gains[gains != 0])):
        raise InputError(f"iv has no current within read_voltage={read_voltage:g}.")
    set_voltage, reset_voltage = (
        float(np.median(events[kind])) if events[kind] else None for kind in (1, -1)
    )
    ratio = float(np.quantile(gains, 0.9, method="higher") / np.quantile(gains, 0.1, method="lower"))
    return IvCurve(
        read_voltage=read_voltage,
        curvature=(curvature[0], curvature[1]),
        on_off_ratio=ratio,
        set_voltage=set_voltage,
        reset_voltage=reset_voltage,
    )


def _group_logarithmically(arguments: Array) -> list[Array]:
    """Return the indices of each distinct argument, or if there are many, of each logarithmic bin."""
    labels = np.unique(arguments, return_inverse=True)[1]
    if labels.max() >= _MAX_TABLE_ROWS:
        logs = np.log1p(arguments / arguments[arguments > 0].min())
        labels = np.floor(logs / logs.max() * (_MAX_TABLE_ROWS - 1))
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def fit_retention(times: Array, levels: Array, read_variance: float) -> Retention:
    """Fit levels[cell, step] at times[step]. The first step is the reference."""
    initial, changes = levels[:, :1], levels - levels[:, :1]
    rows = [(0.0, 0.0, 0.0, 0.0)]
    for steps in _group_logarithmically(times[1:]) if len(times) > 1 else []:
        values = changes[:, 1:][:, steps]
        starts, is_read = np.broadcast_to(initial, values.shape), np.isfinite(values)
        if not is_read.any() or (time := float(times[1:][steps].mean())) <= 0:
            continue
        starts, values = starts[is_read], values[is_read]
        # The slope is resolved only by cells at clearly different levels.
        has_slope = np.ptp(starts) > 0.2
        slope = np.cov(starts, values)[0, 1] / np.var(starts, ddof=1) if has_slope else 0.0
        errors = values - slope * starts
        variance = np.sum((errors - errors.mean()) ** 2) / max(1, len(errors) - 1 - has_slope)
        rows.append((time, float(errors.mean()), float(slope), max(0.0, variance - 2 * read_variance)))
    if len(rows) < 2:
        raise InputError("retention needs readings of a cell at its first time and at a later time.")
    return Retention.parse(dict(zip(Retention.model_fields, zip(*rows, strict=True), strict=True)))


def fit_endurance(cycles: Array, low: Array, high: Array) -> Endurance:
    """Return the median levels, from low[cell, step] and high[cell, step] after cycles[step]."""
    rows = [
        (
            float(np.median(cycles[steps])),
            float(np.nanmedian(low[:, steps])),
            float(np.nanmedian(high[:, steps])),
        )
        for steps in _group_logarithmically(cycles)
        if np.isfinite(low[:, steps] + high[:, steps]).any()
    ]
    if len(rows) < 2:
        raise InputError("endurance needs both states at two or more cycle counts.")
    return Endurance.parse(dict(zip(Endurance.model_fields, zip(*rows, strict=True), strict=True)))


def find_failure_cycle(endurance: Endurance) -> float:
    """Return the first cycle count from which the window stays below half of its maximum, or NaN."""
    windows = np.subtract(endurance.high, endurance.low)
    last_index = np.flatnonzero(windows >= windows.max() / 2)[-1:].max(initial=0)
    return endurance.cycles[last_index + 1] if last_index + 1 < len(windows) else np.nan


def fit_programming(
    targets: Array, stored: Array, conductance: tuple[float, float], unit: str
) -> ProgrammingErrors:
    """Return the errors of `stored` as levels of `conductance`."""
    table = tabulate_readings(targets, np.zeros(len(targets)), stored, unit)
    gain, (low, high) = table.scale.gain, conductance
    factor, table = gain / (high - low), table.all_cells or table
    levels = (table.levels * gain - low) / (high - low)
    return ProgrammingErrors(
        levels=tuple(levels),
        mean=tuple(table.mean[0] * factor),
        variance=tuple(table.variance[0] * factor**2),
    )

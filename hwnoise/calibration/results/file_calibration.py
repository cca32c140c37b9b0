"""The calibration of readings that were acquired without hwnoise."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from hwnoise.calibration.fitting.dark import Dark
from hwnoise.calibration.fitting.error_table import ErrorTable, tabulate_readings
from hwnoise.calibration.fitting.neuron_fit import NeuronFit, analyse_levels, analyse_readings
from hwnoise.calibration.fitting.variation import Variation
from hwnoise.calibration.preprocessing.cleaning import clean_recorded_readings
from hwnoise.calibration.preprocessing.converter import ConverterEstimate
from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.results.base import Calibration
from hwnoise.calibration.results.quantities import Units
from hwnoise.calibration.statistics.levels import Levels
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.neurons import OVERLOAD_THRESHOLD, Layout, Scale
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import OutPath, RunLog, build_empty_record
from hwnoise.runfile.record import Input, Plan

_MIN_NORMALISED_PEAK, _MAX_NORMALISED_PEAK = 0.25, 4.0
"""Dimensionless values whose peak magnitude is in this range are treated as normalised."""
_OUTPUT_SHIFTS = ("drift", "hysteresis", "settling")
_MAX_RELATIVE_SHIFT = 0.05
_SORT_TEST_ROWS, _MIN_MONOTONIC_STEPS = 1_000_000, 20


class FileCalibration(Calibration):
    """The result of `calibrate_file` or `fit_noise`. Its estimates are in the units of the readings.

    Its arrays are `drive` and `response` per reading; or `drive`, `mean`, `variance` and `count` per level;
    or a synapse's `target`, `time` and `response`.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> hw.fit_noise(drive, response, dark=0).save("twin.toml").name
    'twin.toml'
    """

    kind = "calibration_file"

    @classmethod
    def from_columns(
        cls,
        name: str,
        columns: dict[str, Input],
        *,
        dark: float | None = None,
        interval: float | None = None,
        layout: str | None = None,
        remarks: list[str] | None = None,
        out: OutPath = None,
    ) -> Self:
        """Fit the `columns` of the source `name`. `remarks` are the reader's notes, stored with the run."""
        if layout not in (None, "parallel", "multiplexed"):
            raise build_unknown_name_error("layout", layout, ("parallel", "multiplexed"))
        if interval is not None and validate_real("interval", interval) <= 0:
            raise InputError(f"interval must be positive, not {interval}.")
        dark = None if dark is None else validate_real("dark", dark)
        settings = {"dark": dark, "interval": interval, "layout": layout, "remarks": remarks or []}
        plan, key = Plan(settings, columns, {}, blocks=1), KeySource().fresh()
        device = {"name": name, "origin": "file"}
        result = cls(build_empty_record(cls.kind, plan, key, device))
        # Readings that cannot be fitted raise here, before a run file is created.
        if result.neurons or result.synapses:
            result.record.done[:] = True
        if out is not None:
            with RunLog.create(cls.kind, plan, key, device, out) as log:
                log.finish(0)
            result.record = log.record
        return result

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        log.finish(0)

    def _convert_dark(self, dark: float) -> float:
        # The record holds linear readings, and only the reader's note states the file's unit.
        is_in_decibels = any("converted from dB" in remark for remark in self.settings["remarks"])
        return float(convert_decibels(np.array(dark))) if is_in_decibels else dark

    def _read_column(self, name: str) -> Array:
        return np.asarray(self.record.arrays[name][...])

    @cached_property
    def neurons(self) -> NeuronFit | None:
        with serial_blas:
            return self._fit_neurons() if "drive" in self.record.arrays else None

    @cached_property
    def _is_sorted(self) -> bool:
        """Whether the rows are sorted by response, which would be mistaken for very slow noise."""
        if not {"drive", "response"} <= self.record.arrays.keys():
            return False
        drive, response = (self.record.arrays[name][:_SORT_TEST_ROWS] for name in ("drive", "response"))
        signs = np.sign(np.diff(response)[np.diff(drive) == 0])
        return bool(abs(signs.sum()) == np.count_nonzero(signs) >= _MIN_MONOTONIC_STEPS)

    def _fit_neurons(self) -> NeuronFit:
        dark = None if self.settings["dark"] is None else Dark(self.settings["dark"])
        if "mean" in self.record.arrays:
            levels = _pool_rows(*map(self._read_column, ("drive", "mean", "variance", "count")))
            return analyse_levels(levels, dark, ConverterEstimate())
        drive, response = map(self._read_column, ("drive", "response"))
        if self._is_sorted:
            order = generator(0).permutation(len(drive))
            drive, response = drive[order], response[order]
        clean = clean_recorded_readings(drive, response, self.settings["dark"], self.settings["interval"])
        if self._is_sorted:
            clean = replace(clean, glitch_indices=tuple(order[list(clean.glitch_indices)].tolist()))
        fit = analyse_readings(clean, dark, self.settings["interval"] or 1.0, None, Variation())
        # A removed component is part of x only if it precedes the noise, which the readings do not show.
        removed = [x for x in fit.nuisances if x.is_removed and x.cause in _OUTPUT_SHIFTS]
        shift = min(sum(x.size for x in removed) / 2, _MAX_RELATIVE_SHIFT * float(fit.law.x.max()))
        fit = replace(fit, law=replace(fit.law, x_shift=shift))
        if removed and fit.is_resolved and fit.law.is_testable and fit.law.verdict == "no-fit":
            cause = max(removed, key=lambda x: x.size).cause
            description = (
                f"The law is rejected after the removal of {cause}, which may have changed x or left a "
                "remainder; repeat the levels in random order, and dwell on each."
            )
            nuisances = (*fit.nuisances, Nuisance(cause, description, 0.0, is_removed=False))
            return replace(fit, law=replace(fit.law, cause=cause), nuisances=nuisances)
        return fit

    @cached_property
    def synapses(self) -> ErrorTable | None:
        if "target" not in self.record.arrays:
            return None
        target, time, stored = map(self._read_column, ("target", "time", "response"))
        return tabulate_readings(target, time, stored, self.record.labels["response"].unit)

    @property
    def time_unit(self) -> str:
        return "readings" if self.settings["interval"] is None else "s"

    @property
    def layout(self) -> Layout:
        interval, kind = self.settings["interval"] or 1.0, self.settings["layout"]
        if kind == "multiplexed" or (kind is None and self.neurons and self.neurons.mixing.is_present):
            return Layout("multiplexed", interval, interval)
        return Layout("parallel", interval)

    @cached_property
    def units(self) -> Units:
        if (fit := self.neurons) is None:
            return Units(Scale(), Scale(), are_readings_physical=True)
        labels, levels, dark = self.record.labels, fit.transfer.levels, fit.dark.value
        drive, low, high = Scale(labels["drive"].unit), float(levels.drive[0]), float(levels.drive[-1])
        if not _is_normalised(drive, max(-low, high)):
            drive = Scale(drive.unit, (high - low) / 2 or 1.0, (low + high) / 2)
        response = Scale(labels["mean" if "mean" in labels else "response"].unit)
        peak = max(float(np.abs(levels.mean - dark).max()), math.sqrt(levels.variance.max()))
        if not (_is_normalised(response, peak) and abs(dark) <= _MAX_NORMALISED_PEAK):
            response = Scale(response.unit, peak, dark)
        return Units(drive, response, are_readings_physical=True)

    @property
    def notes(self) -> list[str]:
        notes = [*self.settings["remarks"], *super().notes]
        if self._is_sorted:
            notes.append(
                "The rows are sorted by response and have no time order, so the twin's noise is white."
            )
        elif self.neurons and self.neurons.spectrum and self.settings["interval"] is None:
            notes.append("The interval between readings is unknown, so one second represents one reading.")
        for name, scale in (("drive", self.units.drive), ("response", self.units.response)):
            if (scale.gain, scale.offset) != (1, 0):
                formula = f"{scale.offset:.6g} + {scale.gain:.6g} * {name}"
                notes.append(f"The twin's {name} is normalised; the file's value is {formula}.")
        return notes


def convert_decibels(values: Array) -> Array:
    return np.asarray(10 ** (np.minimum(values, 400) / 10))


def _is_normalised(scale: Scale, peak: float) -> bool:
    return scale.unit == "1" and (peak == 0 or _MIN_NORMALISED_PEAK <= peak <= _MAX_NORMALISED_PEAK)


def _pool_rows(drive: Array, mean: Array, variance: Array, count: Array) -> Levels:
    """Merge rows with the same drive into one level. The scatter of their means is drift, not noise."""
    drives, index = np.unique(drive, return_inverse=True)
    total, dof = np.bincount(index, count), np.bincount(index, count - 1)
    means = np.bincount(index, mean * count) / total
    variances = np.bincount(index, variance * (count - 1)) / dof.clip(1)
    levels = replace(Levels.from_moments(drives, means, variances, total), dof=dof)
    levels = levels.exclude_levels(dof < 1, "fewer than two readings")
    return levels.exclude_levels(np.abs(means) >= OVERLOAD_THRESHOLD / total, "its mean includes an overload")

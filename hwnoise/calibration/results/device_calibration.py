"""The calibration of a device, with the analyses that need dark readings, sweeps, steps or passes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hwnoise.calibration.acquisition import acquire
from hwnoise.calibration.acquisition.acquire import FIRST_PASS_BLOCK, REFERENCE_READINGS, STEP_CYCLES
from hwnoise.calibration.acquisition.plan import CalibrationPlan, load_plan
from hwnoise.calibration.fitting.dac import Dac
from hwnoise.calibration.fitting.dark import Dark
from hwnoise.calibration.fitting.error_table import ErrorTable, tabulate_errors
from hwnoise.calibration.fitting.neuron_fit import NeuronFit, analyse_readings
from hwnoise.calibration.fitting.replay import find_repeatable_part
from hwnoise.calibration.fitting.spectrum import analyse_trace
from hwnoise.calibration.fitting.variation import split_variation
from hwnoise.calibration.preprocessing.cleaning import MAX_FLAGGED_FRACTION, clean_readings
from hwnoise.calibration.preprocessing.converter import ConverterEstimate
from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.results import diagnostics
from hwnoise.calibration.results.base import Calibration
from hwnoise.calibration.results.quantities import Units
from hwnoise.calibration.statistics.correlation import fit_correlation
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, compute_normal_interval
from hwnoise.core.paths import resolve_path
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_real
from hwnoise.device.device import Device
from hwnoise.device.neurons import Layout, Scale
from hwnoise.experiments.base import Experiment
from hwnoise.kernels.pool import serial_blas
from hwnoise.physics.white_noise import LAW_TERMS
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Plan

_MAX_NORMALISED_DARK = 10


def _normalise_dark(dark: float, scale: Scale) -> float:
    """Convert `dark` from physical units. Raise if it is neither near the response range nor nearer to 0."""
    normalised = (dark - scale.offset) / scale.gain
    if scale != Scale() and abs(normalised) > _MAX_NORMALISED_DARK and abs(dark) > abs(scale.offset):
        raise InputError(
            f"dark={dark:g} is far outside the response range, {scale.offset:g} to "
            f"{scale.offset + scale.gain:g} {scale.unit}; it is in the meter's unit, not normalised."
        )
    return normalised


class _CalibrationSettings(CalibrationPlan):
    plan: Any = None
    """A `CalibrationPlan` or its path, which the other settings override."""
    dark: float | None = None


class DeviceCalibration(Calibration, Experiment):
    """The result of `calibrate` for neurons and synapses. Its estimates are in normalised units.

    Examples
    --------
    >>> import hwnoise as hw
    >>> fit = hw.calibrate(hw.open_device("tanh", d_a=1e-4, seed=1), levels=9, passes=4)
    >>> fit.passes, round(fit.d_a.value, 4)
    (4, 0.0001)
    """

    kind = "calibration"
    settings_type = _CalibrationSettings
    headline_metrics = LAW_TERMS
    metric_units: ClassVar[Mapping[str, str]] = {"rise_time": "s"}

    @classmethod
    def load_setting(cls, name: str, value: Any, base_directory: Path) -> Any:
        return load_plan(resolve_path(base_directory, value), {}).to_dict() if name == "plan" else value

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        overrides = dict(settings)
        plan, dark = overrides.pop("plan", None), overrides.pop("dark", None)
        # A sweep stores the plan as a dict.
        plan = load_plan(None, plan | overrides) if isinstance(plan, dict) else load_plan(plan, overrides)
        return {"plan": plan, "dark": None if dark is None else validate_real("dark", dark)}

    @classmethod
    def build_plan(cls, device: Device, settings: dict[str, Any]) -> Plan:
        if settings["plan"].neurons and device.has_neurons and device.neurons.channel_count:
            raise InputError(
                f"{device.name} has parallel channels, whose spread this would count as noise; "
                "use the experiment channel_calibration."
            )
        if (dark := settings["dark"]) is not None and device.has_neurons:
            dark = _normalise_dark(dark, device.neurons.response_scale)
        return acquire.build_run_plan(device, settings["plan"], dark)

    def _convert_dark(self, dark: float) -> float:
        return _normalise_dark(dark, self.units.response)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        plan = CalibrationPlan.parse(log.settings["plan"])
        acquire.log_time_estimate(device, log, plan)

        def should_stop() -> bool:
            try:
                return cls(log.record).is_precise
            except InputError:
                # More passes do not resolve an unknown dark level. The finished run reports the error.
                return True

        acquire.acquire_blocks(device, log, plan, should_stop)

    @property
    def plan(self) -> CalibrationPlan:
        """The settings with which the device was measured."""
        return CalibrationPlan.parse(self.settings["plan"])

    @property
    def _pass_indices(self) -> Array:
        """The indices of the passes that were acquired."""
        if "level" not in self.record.arrays:
            return np.zeros(0, int)
        return np.flatnonzero(self.record.arrays["pass_taken"][...] & self.record.done[FIRST_PASS_BLOCK:])

    @property
    def passes(self) -> int:
        """The number of passes that were measured."""
        return len(self._pass_indices)

    def _read_passes(self, name: str) -> Array:
        return np.asarray(self.record.arrays[name][self._pass_indices])

    @property
    def is_precise(self) -> bool:
        """Whether the plan's precision is reached.

        A term that is only an upper bound has no relative precision, so its bound is compared with the
        largest variance.
        """
        fit, precision = self.neurons, self.plan.precision
        if fit is None or precision is None:
            return True
        if not fit.law.fits:
            return bool(2 * np.sqrt(2 / fit.levels.select_for_fit().dof).max() <= precision)
        for term, weight in ((fit.terms["d_a"], 1.0), (fit.terms["d_m"], fit.law.x.max() ** 2)):
            width = max(term.high - term.value, term.value - term.low)
            error, scale = (width, term.value) if term.low else (width * weight, fit.law.fitted.max())
            if error > precision * scale:
                return False
        return True

    @property
    def layout(self) -> Layout:
        return Layout(**self.record.device.get("layout", {}))

    @property
    def units(self) -> Units:
        drive, response = (
            Scale(**self.record.device.get(f"{name}_scale", {})) for name in ("drive", "response")
        )
        return Units(drive, response, are_readings_physical=False)

    @cached_property
    def neurons(self) -> NeuronFit | None:
        with serial_blas:
            return self._fit_neurons() if self.passes else None

    def _fit_neurons(self) -> NeuronFit:
        arrays = self.record.arrays
        passes = [self._read_passes(f"pass_{name}") for name in ("level", "response", "flags")]
        dead_mask = diagnostics.find_dead_mask(arrays, *passes[:2])
        neuron_count = passes[0].shape[1]
        is_alive = np.ones(neuron_count, bool) if dead_mask is None else ~dead_mask[:neuron_count]
        index, values, flags = (array[:, is_alive].reshape(-1, array.shape[2]) for array in passes)
        dac = diagnostics.find_ramp_dac(
            arrays, self.record.device.get("drive_range"), index, values, is_alive
        )
        drives = dac.quantise_drive(arrays["level"][...]) if dac else arrays["level"][...]
        clean = clean_readings(drives[index], values, flags != 0, REFERENCE_READINGS)
        dark, floor = self._estimate_dark_and_floor(clean.converter)
        if self.settings["dark"] is not None:
            dark = Dark(self.settings["dark"])
        origin = dark.value if dark else 0.0
        common = diagnostics.find_common_noise(arrays, clean.mixing, origin)
        clean, variation = split_variation(clean, self.passes, origin, common)
        if dac or variation.is_common_removed:
            # A DAC amplifies the curve's error in a reservoir, and common noise biases the passes' means.
            clean = diagnostics.correct_curve(arrays, clean, dac, is_alive)
        if echo := self._analyse_replays(dac, has_memristor=clean.memristor is not None):
            clean = replace(clean, nuisances=(*clean.nuisances, echo))
        fit = replace(
            analyse_readings(clean, dark, self.tick, floor, variation), dac=dac, dead_mask=dead_mask
        )
        if dead_mask is not None and dead_mask[0]:
            return fit  # The trace, the sweeps and the step are those of neuron 0.
        trace, is_valid = self._deconvolve_series("trace", fit)
        if is_valid.all():
            spectrum = analyse_trace(trace[REFERENCE_READINGS:], float(arrays["trace_drive"][0]), self.tick)
            fit = replace(fit, spectrum=spectrum or fit.spectrum)
        return replace(fit, hysteresis=self._estimate_hysteresis(fit), rise_ticks=self._estimate_rise_ticks())

    def _analyse_replays(self, dac: Dac | None, has_memristor: bool) -> Nuisance | None:
        if "replay_drive" not in self.record.arrays:
            return None
        drive, values, flags = (
            self.record.arrays[f"replay_{x}"][...] for x in ("drive", "response", "flags")
        )
        drive = dac.quantise_drive(drive) if dac else drive
        try:
            replay = clean_readings(np.tile(drive, (len(values), 1)), values, flags != 0, REFERENCE_READINGS)
        except InputError:
            return None  # The replays are too short to determine a model that the passes determine.
        return None if has_memristor and not replay.memristor else find_repeatable_part(replay)

    def _estimate_dark_and_floor(self, converter: ConverterEstimate) -> tuple[Dark | None, Interval | None]:
        has_dark = "dark_response" in self.record.arrays
        if not has_dark or np.isnan(readings := self._read_passes("dark_response")).any():
            return None, None
        mean, length = float(readings.mean()), readings.shape[1]
        source = "the level measured with the source off"
        if np.mean(self._read_passes("dark_flags") != 0) > MAX_FLAGGED_FRACTION:
            return Dark(mean, float(readings.std()), f"{source}, although the meter clips there"), None
        variance = float(readings.var(axis=1, ddof=1).mean() if length > 1 else readings.var())
        if variance < converter.min_resolved_variance:
            # A floor that the ADC cannot resolve remains part of D_A.
            return Dark(mean, math.sqrt(converter.variance), source), None
        error = math.sqrt(max(variance / readings.size, readings.mean(axis=1).var() / len(readings)))
        dof = readings.size / fit_correlation([readings]).compute_variance_inflation(length)
        floor = compute_normal_interval(variance - converter.variance, variance * math.sqrt(2 / dof), 0.0)
        return Dark(mean, error, source), floor

    def _deconvolve_series(self, name: str, fit: NeuronFit) -> tuple[Array, Array]:
        """Return the readings of the block `name` before mixing, and the mask of the valid ones."""
        values, flags = (self.record.arrays[f"{name}_{part}"][...][None] for part in ("response", "flags"))
        return fit.mixing.invert_mixing(values)[0], ~fit.mixing.propagate_flags(flags != 0)[0]

    def _estimate_hysteresis(self, fit: NeuronFit) -> Interval | None:
        """Return the settled response of the down sweep minus that of the up sweep, averaged over levels."""
        dwell, count = self.plan.dwell, self.plan.levels
        values, is_valid = (
            a.reshape(-1, dwell)[1:, dwell // 2 :] for a in self._deconvolve_series("sweep", fit)
        )
        settled, usable = values.mean(axis=1), np.asarray(is_valid.all(axis=1))
        gaps = (settled[: count - 1 : -1] - settled[:count])[usable[:count] & usable[: count - 1 : -1]]
        if len(gaps) < 3:
            return None
        # Slow noise also separates the two sweeps, each of which is one contiguous series.
        length = len(gaps) * dwell // 2
        variance = (
            fit.levels.select_for_fit().variance.mean() * fit.correlation.compute_mean_inflation(length)[0]
        )
        return compute_normal_interval(float(gaps.mean()), math.sqrt(2 * (variance / length)))

    def _estimate_rise_ticks(self) -> float:
        """Return the 10% to 90% time of the mean rising step; NaN if under one reading or below the noise."""
        dwell = self.plan.dwell
        cycles = self.record.arrays["step_response"][...].reshape(STEP_CYCLES, 2 * dwell)
        average = cycles.mean(axis=0)
        before, after = average[dwell // 2 : dwell].mean(), average[-dwell // 2 :].mean()
        if abs(after - before) <= 20 * cycles.std(axis=0).mean() / math.sqrt(STEP_CYCLES):
            return math.nan
        edge = np.maximum.accumulate(np.append(0, (average[dwell:] - before) / (after - before)))
        start, stop = np.interp([0.1, 0.9], edge, np.arange(len(edge)))
        return math.nan if edge[1] > 0.9 else float(stop - start)

    @cached_property
    def synapses(self) -> ErrorTable | None:
        arrays = self.record.arrays
        if "stored" not in arrays or not self.record.done[acquire.SYNAPSE_BLOCK]:
            return None
        levels, times, index = arrays["synapse_level"], arrays["synapse_time"], arrays["write_level"][...]
        stored, level_index = arrays["stored"][...].ravel(), np.tile(index, len(times))
        time_index = np.arange(len(times)).repeat(len(index))
        table = tabulate_errors(levels, times, level_index, time_index, stored - levels[level_index], stored)
        if np.isnan(read_variance := arrays["read_variance"][...]).any():
            return table
        # A stuck cell has no read noise.
        counts = np.bincount(index, read_variance > 0 if table.stuck else None).clip(1)
        return replace(table, read_variance=np.bincount(index, read_variance) / counts)

    @property
    def reference_drift(self) -> Interval | None:
        """The mean reference reading in the second half of the passes minus that in the first half."""
        if self.passes < 4:
            return None
        readings = self._read_passes("pass_response")[..., REFERENCE_READINGS // 2 : REFERENCE_READINGS]
        early, late = np.array_split(readings.mean(axis=(1, 2)), 2)
        error = math.sqrt(early.var(ddof=1) / len(early) + late.var(ddof=1) / len(late))
        return compute_normal_interval(float(late.mean() - early.mean()), error)

    @property
    def estimates(self) -> dict[str, Interval]:
        return super().estimates | ({"reference_drift": drift} if (drift := self.reference_drift) else {})

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if (precision := self.plan.precision) and self.complete and self.passes:
            outcome = "reached" if self.is_precise else "not reached"
            notes.append(f"The precision of {precision:.2%} was {outcome} after {self.passes} passes.")
        return notes

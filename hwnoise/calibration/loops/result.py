"""The calibration of a delay loop as an experiment: its runs, its estimates and its twin."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from hwnoise.calibration.loops.plan import LoopPlan, build_loop_plan, merge_loop_settings
from hwnoise.calibration.plan_file import merge_plan_file
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, describe_variance, scale_interval
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.esn.diagnostics import format_limit_notes, log_time_estimate
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from hwnoise.calibration.loops.fit import LoopFit

_UNITS = {
    "delay": "s",
    "delay_nodes": "slots",
    "loop_gain": "1",
    "feedback_gain": "1",
    "input_gain": "1",
    "phase": "rad",
    "bandwidth": "Hz",
    "highpass_frequency": "Hz",
    "loop_noise": "normalised²",
    "d_a": "normalised²",
    "d_m": "1",
    "d_floor": "normalised²",
}
_VARIANCES = ("loop_noise", "d_a", "d_m", "d_floor")
_UNKNOWN = Interval(math.nan, math.nan, math.nan)
_TARGET_PHASE_WIDTH, _MAX_PHASE_WIDTH = 0.02, 1.0
_MAX_DELAY_ERROR = 0.5
"""In slots, from a delay of one step or of one step and one slot, which are the usual designs."""
_WIDE_RUN = 3
_PLOTTED_SLOTS = 120


def _define_estimate(name: str, description: str) -> Any:
    return property(lambda self: self.estimates[name], doc=description)


class LoopCalibration(Experiment, TwinResult):
    """The result of `calibrate` for a delay loop: its parameters, each with a 95% interval.

    The nonlinear element is gain sin²((phase + pi drive / 2) / 2), in the equation of the `delay_loop`
    preset.

    Examples
    --------
    >>> import hwnoise as hw
    >>> loop = hw.open_device("delay_loop", node_count=10, d_a=1e-6, seed=1)
    >>> round(hw.calibrate(loop, steps=200).delay_nodes.value)
    11
    """

    kind = "loop_calibration"
    settings_type = LoopPlan
    headline_metrics = ("loop_gain", "loop_noise", "d_floor")
    loader_settings = ("plan", "dark")
    metric_units: ClassVar[Mapping[str, str]] = _UNITS
    internal_settings = ("loop", "timing", "slot_count", "read_offset", "is_read_time_exact", "valid_range")

    delay = _define_estimate("delay", "The round-trip time in seconds.")
    delay_nodes = _define_estimate("delay_nodes", "The round-trip time in slots.")
    loop_gain = _define_estimate("loop_gain", "The small-signal gain of one round trip at the mean state.")
    feedback_gain = _define_estimate("feedback_gain", "The drive per unit of delayed output.")
    input_gain = _define_estimate("input_gain", "The drive per unit of masked input.")
    phase = _define_estimate("phase", "The modulator's phase without drive, in radians from 0 to 2 pi.")
    bandwidth = _define_estimate("bandwidth", "The low-pass corner in hertz; `high` is inf if unresolved.")
    highpass_frequency = _define_estimate(
        "highpass_frequency", "The high-pass corner in hertz; 0 if there is none."
    )
    loop_noise = _define_estimate("loop_noise", "d_a + d_m x² at the mean state, per sample of the model.")
    d_a = _define_estimate("d_a", "The additive variance inside the loop.")
    d_m = _define_estimate("d_m", "The multiplicative variance inside the loop.")
    d_floor = _define_estimate("d_floor", "The meter's variance, which does not circulate.")

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        return merge_plan_file(merge_loop_settings, fixed, axes, base_directory)

    @classmethod
    def build_plan(cls, device: Device, settings: Any) -> Plan:
        return build_loop_plan(device, settings)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        source, runs = device.state_source, list(log.pending())
        log_time_estimate(len(runs) * source.estimate_duration(log["inputs"].shape[1], 1))
        for run in runs:
            readings = source.start_sequence(derive_key(log.key, run), 1).acquire_states(log["inputs"][run])
            log.write("states", run, readings.values[0])
            log.write("limit_counts", run, [readings.saturated_count, readings.flagged_counts.sum()])
            log.finish(run)

    @cached_property
    def _fit(self) -> LoopFit | None:
        """None for a partial run, and for states that do not vary."""
        settings, states = self.settings, np.asarray(self.record.arrays["states"])
        if not self.complete or not np.ptp(states[0, settings["washout"] :], axis=0).any():
            return None
        # Deferred, so that loading a run does not load Numba and SciPy.
        from hwnoise.calibration.loops.fit import fit_loop
        from hwnoise.calibration.loops.simulation import Layout
        from hwnoise.kernels.pool import serial_blas

        mask, guard_slots = (
            LoopModel.parse(settings["loop"]).build_mask(),
            settings["timing"].get("guard_slots", 0),
        )
        layouts = [
            Layout(
                mask,
                oversampling,
                settings["read_offset"],
                guard_slots,
                settings["slot_count"],
                settings["is_read_time_exact"],
            )
            for oversampling in (
                [settings["samples_per_node"]] if settings["samples_per_node"] else (1, 2, 4, 8)
            )
        ]
        arguments = layouts, np.asarray(self.record.arrays["inputs"]), states, settings["washout"]
        with serial_blas:
            fit = fit_loop(*arguments, run=0)
            is_wide_run_valid = len(states) > _WIDE_RUN and not self.record.arrays["limit_counts"][-1].any()
            if fit.passes_checks and fit.phase_width > _TARGET_PHASE_WIDTH and is_wide_run_valid:
                wide_fit = fit_loop(*arguments, run=_WIDE_RUN)
                if wide_fit.passes_checks:
                    # These two describe the mean state of the user's drive, and not that of the wide one.
                    at_drive = {name: fit.intervals[name] for name in ("loop_gain", "loop_noise")}
                    return replace(wide_fit, intervals=wide_fit.intervals | at_drive)
            return fit

    @cached_property
    def estimates(self) -> dict[str, Interval]:
        """Every parameter by name; NaN if nothing was fitted."""
        if self._fit is None:
            return dict.fromkeys(_UNITS, _UNKNOWN)
        intervals, slot_time = self._fit.intervals, self.settings["timing"]["slot_time"]
        intervals = intervals | {
            "delay": scale_interval(intervals["delay"], slot_time),
            "delay_nodes": intervals["delay"],
            "bandwidth": scale_interval(intervals["bandwidth"], 1 / slot_time),
            "highpass_frequency": scale_interval(intervals["highpass_frequency"], 1 / slot_time),
        }
        return {name: intervals[name] for name in _UNITS}

    @property
    def verdict(self) -> str | None:
        if not self.complete:
            return None
        return "fits" if self._fit and self._fit.passes_checks else "no-fit"

    def build_twin(self) -> Twin:
        from hwnoise.calibration.loops.fit import V_PI

        if (fit := self._fit) is None:
            reason = "its states are constant" if self.complete else "it is partial; resume it first"
            raise InputError(f"This calibration has no twin, because {reason}.")
        settings, values, oversampling = self.settings, fit.values, fit.dynamics.layout.samples_per_node
        frequencies = {
            name: values[name] / settings["timing"]["slot_time"] if 0 < values[name] < math.inf else None
            for name in ("bandwidth", "highpass_frequency")
        }
        neuron = {name: values[name] for name in ("gain", "dark", "d_a", "d_m", "d_floor")} | {
            "transfer": "mach_zehnder",
            "bias": values["phase"] % (2 * math.pi) * V_PI / math.pi,
            "bandwidth": frequencies["bandwidth"],
        }
        delay_nodes, delay_offset = divmod(round(values["delay"] * oversampling), oversampling)
        loop = {name: values[name] for name in ("feedback_gain", "input_gain")} | {
            "delay_nodes": delay_nodes,
            "delay_offset": delay_offset,
            "samples_per_node": oversampling,
            "read_offset": settings["read_offset"],
            "highpass_frequency": frequencies["highpass_frequency"],
            # Without a range, tasks use -1 to 1 as well, and a twin with more inputs is not restricted.
            "input_range": None if settings["valid_range"] == [-1, 1] else settings["valid_range"],
        }
        figures = {
            name: asdict(item)
            for name, item in self.estimates.items()
            if math.isfinite(item.high) and name != "delay_nodes"
        }
        return Twin(
            format=FORMAT,
            version=FORMAT_VERSION,
            source=self.describe_provenance() | {"figures": figures},
            neurons=NeuronModel.parse(settings["timing"] | neuron),
            loop=LoopModel.parse(settings["loop"] | loop),
        )

    def reanalyse(self, *, dark: float) -> NoReturn:
        """Reject a dark level, which the fit of a loop determines itself.

        :meta private:
        """
        raise InputError(f"dark={dark:g} does not apply to a delay loop, whose dark level is fitted.")

    @property
    def notes(self) -> list[str]:
        if self._fit is None:
            return (
                ["No fit: the states are constant; check the cables and the light."] if self.complete else []
            )
        notes = [f"No fit: {check.failure}." for check in self._fit.checks if check.failure]
        if math.isinf(self.delay.high):
            notes.append(
                "No feedback was found, so the delay is undetermined; check that the loop is closed."
            )
        elif self._fit.passes_checks and self.origin != "emulator":
            notes += self._describe_delay_mismatch()
        if self._fit.passes_checks and self._fit.phase_width > _MAX_PHASE_WIDTH:
            notes.append(
                "The inputs cover too little of the curve to separate phase and feedback_gain, so "
                "the twin holds for this input range only. A wider input_range or drive determines them."
            )
        saturated, flagged = self.record.arrays["limit_counts"][:_WIDE_RUN].sum(axis=0).tolist()
        return notes + format_limit_notes(saturated, flagged, self.record.arrays["states"][:_WIDE_RUN].size)

    def _describe_delay_mismatch(self) -> list[str]:
        delay_nodes, slot_count = self.delay_nodes.value, self.settings["slot_count"]
        if slot_count - _MAX_DELAY_ERROR <= delay_nodes <= slot_count + 1 + _MAX_DELAY_ERROR:
            return []
        slot_time = self.settings["timing"]["slot_time"]
        return [
            f"The delay is {delay_nodes:.2f} slots, but a step of {slot_count:,} slots needs "
            f"{slot_count + 1:,} to couple each node to its neighbour. Unless that is intended, change "
            f"slot_time from {slot_time:g} to {self.delay.value / (slot_count + 1):.5g}, and calibrate again."
        ]

    def summary(self) -> dict[str, Any]:
        return {"verdict": self.verdict or "partial", **self.estimates}

    def data_table(self) -> Table:
        rows = [
            (name, item.value, item.low, item.high, _UNITS[name]) for name, item in self.estimates.items()
        ]
        return Table("Delay loop", ("parameter", "value", "low", "high", "unit"), rows)

    def tables(self) -> list[Table]:
        if self._fit is None:
            return []
        rows = [
            (name, describe_variance(item) if name in _VARIANCES else item, _UNITS[name])
            for name, item in self.estimates.items()
            if item.value or name != "highpass_frequency"
        ]
        checks = [(*check[:4], "fails" if check.failure else "passes") for check in self._fit.checks]
        title = f"Held-out inputs, as fractions of the states' variance: {self.verdict}"
        return [
            Table("Delay loop", ("parameter", "estimate [95%]", "unit"), rows),
            Table(title, ("quantity", "measured", "predicted", "accepted", "check"), checks),
        ]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw held-out states together with the noise-free twin's.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.plotting.style import COLOURS, styled_axes

        ax = styled_axes(ax)
        ax.set(xlabel="held-out reading index", ylabel="state (normalised units)")
        if self._fit is not None:
            measured = self.record.arrays["states"][1, self.settings["washout"] :]
            ax.plot(
                self._fit.prediction.ravel()[:_PLOTTED_SLOTS], color=COLOURS[1], label="twin, without noise"
            )
            ax.plot(measured.ravel()[:_PLOTTED_SLOTS], ".", color=COLOURS[0], label=self.origin)
            ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
        return ax

    def draw(self, figure: Figure) -> None:
        from hwnoise.plotting.layout import add_panels
        from hwnoise.plotting.style import COLOURS, styled_axes

        trace_axes, residual_axes = add_panels(figure, 2, 2, (5.0, 3.7))
        self.plot(trace_axes)
        styled_axes(residual_axes).set(
            xlabel="predicted state (normalised units)", ylabel="residual (normalised units)"
        )
        if self._fit is not None:
            predicted = self._fit.prediction.ravel()
            residuals = self.record.arrays["states"][1, self.settings["washout"] :].ravel() - predicted
            residual_axes.plot(predicted[:4000], residuals[:4000], ".", color=COLOURS[0], markersize=2)

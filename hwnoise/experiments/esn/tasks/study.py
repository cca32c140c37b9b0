"""The base class of experiments that score one task on several variants of a device."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.device.neurons import Neurons
from hwnoise.device.reservoir import Reservoir, UniformCoupling
from hwnoise.device.state_source import NeuronRecurrence
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.esn.diagnostics import format_limit_notes, log_time_estimate
from hwnoise.experiments.esn.tasks.curve import (
    average_readings,
    estimate_working_point,
    read_curve,
    select_curve_drives,
)
from hwnoise.experiments.esn.tasks.options import TaskSettings
from hwnoise.experiments.esn.tasks.plan import get_reservoir_type
from hwnoise.experiments.esn.tasks.readout import compute_median_interval
from hwnoise.experiments.esn.tasks.regression import RegressionScorer
from hwnoise.experiments.esn.tasks.series import stack_delays
from hwnoise.experiments.esn.tasks.task_file import LOADER_SETTINGS, resolve_task_file
from hwnoise.experiments.esn.tasks.trials import Scorer, TrialRunner, get_trial_done_mask, select_input_scale
from hwnoise.experiments.esn.tasks.variants import ReservoirFactory, Variant, resolve_working_point
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METRIC_LABELS = {"nmse": "NMSE", "ser": "symbol error rate", "capacity": "memory capacity"}
_MIN_SEEDS = 6
"""The smallest sample whose range covers the median with 95% probability."""


class TaskStudy(Experiment):
    """A subclass names its variants in `build_plan`, with `build_study_plan`, and builds each on request."""

    settings_type: ClassVar[type] = TaskSettings
    headline_metrics: ClassVar[tuple[str, ...]] = ("seed_scores",)
    loader_settings: ClassVar[tuple[str, ...]] = LOADER_SETTINGS
    scorer_type: ClassVar[type[Scorer]] = RegressionScorer
    allows_divergence: ClassVar[bool] = False
    """Whether a reservoir that diverges gets the worst score, instead of raising `DivergenceError`."""

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        return resolve_task_file(fixed, axes, base_directory)

    @classmethod
    def measure_shared_settings(
        cls,
        open_nominal_device: Callable[[], AbstractContextManager[Device]],
        names: Collection[str],
        device_axes: Collection[str],
    ) -> dict[str, Any]:
        """Fix the working point. Measured at each point, it would cancel a swept gain or offset."""
        # A ghost neuron subtracts the output at rest by design, so each point needs its own value.
        missing = {"slope", *(() if "ghost" in device_axes else ("rest_output",))} - set(names)
        if not missing or "reservoir" in names:
            return {}
        with open_nominal_device() as device, device.guard():
            if device.has_state_source:
                return {}
            device.prepare()
            drives = select_curve_drives(device.neurons)
            readings = read_curve(device.neurons, drives, derive_key(device.keys.seed, "curve"))
        rest_output, slope = estimate_working_point(drives, average_readings(readings.astype(np.float32)))
        return {
            name: value
            for name, value in {"rest_output": rest_output, "slope": slope}.items()
            if name in missing
        }

    @classmethod
    @abstractmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        """Return variant `index`. On an emulator, all earlier variants are finished."""

    @classmethod
    def is_first_variant_repeated(cls, index: int, device: Device, log: RunLog) -> bool:
        """Return whether variant `index` would repeat the first one bit for bit, so that it can be copied."""
        return False

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        pending_counts, scorer = (~get_trial_done_mask(log.record)).sum(axis=1), cls.scorer_type(log.record)
        seconds = 0.0
        for index in range(len(log.record.arrays.get("states", ()))):
            source, size, _ = cls.build_variant(index, device, log)
            if isinstance(source, Neurons):  # The duration depends on the size, and not on the weights.
                source = NeuronRecurrence(
                    source, Reservoir(w_in=np.zeros(size), w_res=UniformCoupling(size, 0.0))
                )
            seconds += pending_counts[index] * scorer.estimate_duration(source)
        log_time_estimate(seconds)
        if not log.is_done(0):
            if "curve_drive" in log.record.arrays:
                readings = read_curve(device.neurons, log["curve_drive"], derive_key(log.key, "curve"))
                log.write("curve_readings", slice(None), readings)
            log.finish(0)
        factory = ReservoirFactory(log.record)
        runner = TrialRunner(log, scorer, allows_divergence=cls.allows_divergence)
        with serial_blas:
            for index in np.flatnonzero(pending_counts).tolist():
                if cls.is_first_variant_repeated(index, device, log):
                    runner.copy_first_variant(index)
                    continue
                variant = cls.build_variant(index, device, log)
                runner.run_variant(index, functools.partial(factory.build_source, variant))
            runner.run_linear_filter()

    @property
    def metric(self) -> str:
        """The name of the score: "nmse", "ser", "capacity", "valid_time" or "accuracy"."""
        return str(self.settings["metric"])

    @property
    def metric_label(self) -> str:
        """The name of the score in tables and figures."""
        return _METRIC_LABELS.get(self.metric, self.metric)

    @property
    def _loss_sign(self) -> int:
        """The factor that turns a score into a loss, for which lower is better."""
        return 1 if self.metric in ("nmse", "ser") else -1

    @property
    def variants(self) -> list[str]:
        """The names of the versions of the device that were scored."""
        return [str(name) for name in self.record.arrays["variant"]]

    def _get_seed_values(self, name: str, fill_value: float = np.nan) -> Array:
        """Return the output `name` as [variant, seed], with `fill_value` for unfinished trials."""
        values = np.where(get_trial_done_mask(self.record), self.record.arrays[name], fill_value)
        return values[:, -self.settings["seeds"] :]

    @property
    def seed_scores(self) -> Array:
        """The test score as [variant, seed]."""
        return self._get_seed_values("test_score")

    def _compute_interval(self, scores: Array) -> Interval:
        value, low, high = compute_median_interval(scores)
        return Interval(value, low, 3 / self.settings["test"] if self.metric == "ser" and high == 0 else high)

    @property
    def scores(self) -> dict[str, Interval]:
        """The median score of each variant over the seeds, with its interval, by name."""
        return dict(zip(self.variants, map(self._compute_interval, self.seed_scores), strict=True))

    @property
    def linear_filter(self) -> Interval:
        """The score of a linear filter of the input, which a useful reservoir must beat."""
        is_done = self.record.done[-self.settings["seeds"] :]
        return self._compute_interval(np.where(is_done, self.record.arrays["filter_score"], np.nan))

    @property
    def input_scales(self) -> list[float]:
        """The scale that validation selected for each variant."""
        rows = enumerate(self.seed_scores)
        return [np.nan if np.isnan(row).all() else select_input_scale(self.record, i) for i, row in rows]

    @property
    def working_point(self) -> dict[str, float]:
        """The options with which another run builds identical reservoirs; none unless they are generated."""
        if get_reservoir_type(self.settings) != "generated":
            return {}
        rest_output, slope = resolve_working_point(self.record) if self.record.done[0] else (np.nan, np.nan)
        return {"rest_output": rest_output, "slope": slope}

    @property
    def title(self) -> str:
        """The task and its size, as the heading of tables and figures."""
        unit = "nodes" if get_reservoir_type(self.settings) == "device" else "neurons"
        return "{task}, {neurons} {unit}, {seeds} seeds".format_map(self.settings | {"unit": unit})

    def get_trial_array(self, name: str, variant: str | None = None) -> Array:
        """Return the output `name` of one variant, by default the first, with NaN for unfinished seeds.

        Parameters
        ----------
        name : str
            One of "test_predictions", "readout_weights" and "readout_intercept".
        variant : str, optional
            One of `variants`.

        Returns
        -------
        numpy.ndarray
            The values, with the seeds along the first axis.

        Raises
        ------
        InputError
            If the run has no such array or variant.
        """
        if name not in self.record.arrays:
            raise InputError(f"This run does not contain {name}; run the experiment again to record it.")
        if variant is not None and variant not in self.variants:
            raise build_unknown_name_error("variant", variant, self.variants)
        index = 0 if variant is None else self.variants.index(variant)
        values = np.array(self.record.arrays[name][index])
        values[np.isnan(self.seed_scores[index, : len(values)])] = np.nan
        return values

    @property
    def predictions(self) -> Array:
        """The first variant's readout output on the test data, as [seed, step, target]."""
        return self.get_trial_array("test_predictions")

    @property
    def targets(self) -> Array:
        """The expected value of each entry of `predictions`."""
        seed_count, step_count, target_count = self.predictions.shape
        series = self.record.arrays["targets"][:seed_count]
        if self.metric == "capacity":
            series = np.array([stack_delays(values, 1, target_count) for values in series])
        return np.broadcast_to(series[:, -step_count:], (seed_count, step_count, target_count))

    @property
    def weights(self) -> Array:
        """The first variant's readout as [seed, node, target]: predictions = states @ weights + intercept."""
        return self.get_trial_array("readout_weights")

    @property
    def intercept(self) -> Array:
        """The constant term of the first variant's readout, as [seed, target]."""
        return self.get_trial_array("readout_intercept")

    def _list_limit_notes(self) -> list[str]:
        """Count the clipped drives and readings of every variant."""
        saturated, flagged = (self._get_seed_values(name, 0).sum(axis=1) for name in ("saturated", "flagged"))
        if "reading_count" in self.record.arrays:
            totals = self._get_seed_values("reading_count", 0).sum(axis=1)
        else:
            step_count = self.settings["seeds"] * self.record.arrays["inputs"].shape[1]
            totals = np.full(len(saturated), step_count * self.settings["neurons"])
        notes = []
        for counts, texts in (
            (saturated, format_limit_notes(saturated.sum(), 0, totals[saturated > 0].sum())),
            (flagged, format_limit_notes(0, flagged.sum(), totals[flagged > 0].sum())),
        ):
            names = ", ".join(repr(name) for name, count in zip(self.variants, counts, strict=True) if count)
            notes += [f"{text} Affected variants: {names}." if len(counts) > 1 else text for text in texts]
        return notes

    @property
    def notes(self) -> list[str]:
        notes, seed_count = super().notes + self._list_limit_notes(), self.settings["seeds"]
        if seed_count < _MIN_SEEDS:
            notes.append(f"With under {_MIN_SEEDS} seeds an interval is their range (coverage below 95%).")
        if self.metric == "ser" and (self.seed_scores == 0).any():
            test_steps = self.settings["test"]
            notes.append(f"A rate of 0 is no error in {test_steps:,} symbols: below {3 / test_steps:.2g}.")
        return notes

    def compute_derived_arrays(self) -> dict[str, Input]:
        return {"seed_scores": Input(self.seed_scores, ("variant", "seed"), description=self.metric)}

    def summary(self) -> dict[str, Any]:
        names = ("metric", "scores", "linear_filter", "input_scales", "working_point", "seed_scores")
        return {"task": self.settings["task"]} | {name: getattr(self, name) for name in names}

    def tables(self) -> list[Table]:
        rows = [(*entry, scale) for entry, scale in zip(self.scores.items(), self.input_scales, strict=True)]
        columns = ("variant", f"{self.metric_label}, median [interval]", "input scale")
        return [Table(self.title, columns, [*rows, ("linear filter", self.linear_filter, None)])]

    def data_table(self) -> Table:
        scores, ridges, scales = self.seed_scores, self._get_seed_values("trial_ridge"), self.input_scales
        rows = [
            (name, int(seed), float(scores[row, column]), scales[row], float(ridges[row, column]))
            for row, name in enumerate(self.variants)
            for column, seed in enumerate(self.record.arrays["seed"])
        ]
        return Table(self.title, ("variant", "seed", self.metric, "input_scale", "ridge"), rows)

    @property
    def _task_label(self) -> str:
        from hwnoise.plotting.labels import format_name

        return format_name(self.settings["task"])

    @property
    def _figure_title(self) -> str:
        return f"{self.title.replace(self.settings['task'], self._task_label, 1)} ({self.origin})"

    def plot(self, ax: Axes | None = None) -> Axes:
        return self.plot_scores(ax)

    def plot_scores(self, ax: Axes | None = None) -> Axes:
        """Draw each variant's score with its interval.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.plotting.labels import format_variant
        from hwnoise.plotting.style import COLOURS, escape_label, styled_axes

        ax = styled_axes(ax)
        scores = self.scores | {"linear filter": self.linear_filter}
        value, low, high = np.array([(score.value, score.low, score.high) for score in scores.values()]).T
        positions = range(len(scores))
        ax.errorbar(value, positions, xerr=(value - low, high - value), fmt="o", color=COLOURS[0], capsize=3)
        ax.set_yticks(positions, [format_variant(name) for name in scores])
        ax.set(ylim=(len(scores) - 0.5, -0.5), xlabel=f"{self.metric_label} (median over seeds)")
        if (low > 0).all() and high.max() > 10 * low.min():
            # Whole decades give at least two labels; those of the minor ticks would overlap.
            decades = np.floor(np.log10(0.9 * low.min())), np.ceil(np.log10(1.1 * high.max()))
            ax.set(xscale="log", xlim=10 ** np.array(decades) if np.isfinite(decades).all() else None)
            ax.tick_params(axis="x", which="minor", labelbottom=False)
        ax.set_title(escape_label(self._figure_title), fontsize="medium")
        return ax

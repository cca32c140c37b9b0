"""Closed-loop generation: the readout's forecast is the next input, until it departs from the series."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array
from hwnoise.device.device import Device
from hwnoise.experiments.esn.tasks.closed_loop import GenerationScorer
from hwnoise.experiments.esn.tasks.noise_settings import parse_terms, replace_settings
from hwnoise.experiments.esn.tasks.options import (
    GenerationOptions,
)
from hwnoise.experiments.esn.tasks.plan import StudyShape, build_study_plan
from hwnoise.experiments.esn.tasks.reference import ReferencedStudy
from hwnoise.experiments.esn.tasks.regression import DEFAULT_HORIZONS, prepare_series
from hwnoise.experiments.esn.tasks.series import (
    LORENZ_LYAPUNOV_EXPONENT,
    LORENZ_SAMPLE_TIME,
    Series,
    build_forecast_task,
)
from hwnoise.experiments.esn.tasks.task_file import resolve_task_file
from hwnoise.experiments.esn.tasks.variants import Variant
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Output, Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_STEPS, _MAX_LEVELS = 1000, 64
_MIN_PLOTTED_STEPS = 100


class _GenerationSettings(GenerationOptions, total=False):
    series: Annotated[Any, Field("lorenz")]


def _prepare_generation(options: _GenerationSettings, shape: StudyShape) -> Plan:
    task = options["series"]
    if isinstance(task, str) and task.lower() not in DEFAULT_HORIZONS:
        raise build_unknown_name_error(
            "series", task, [*DEFAULT_HORIZONS, "an array, or a Series from load_task"]
        )
    if not isinstance(task, str):
        if not isinstance(task, Series):
            task = Series(values := validate_array("series", task), values)
        task = build_forecast_task(task.inputs, task.inputs, 1, task.name)
    is_generated = isinstance(task, str) and task.lower() != "santafe"
    sizes = {"test": 2 * max(options["steps"] or 0, _DEFAULT_STEPS)} if is_generated else {}
    sizes |= {"test": options["test"]} if options["test"] else {}
    horizon = 1 if isinstance(task, str) else None
    plan = prepare_series({**options, **sizes, "task": task, "horizon": horizon, "snr": None}, shape)

    test_steps, start_count = plan.settings["test"], options["starts"] or (1 if shape.is_hardware else 4)
    steps = options["steps"] or min(_DEFAULT_STEPS, test_steps // 2)
    if steps + start_count - 1 > test_steps:
        raise InputError(
            f"steps={steps:,} and starts={start_count} need more than test={test_steps:,} steps."
        )
    is_lorenz = isinstance(task, str) and task.lower() == "lorenz"
    plan.settings.update(
        metric="valid_time",
        steps=steps,
        starts=start_count,
        threshold=options["threshold"],
        time_unit="Lyapunov times" if is_lorenz else "steps",
        time_per_step=LORENZ_SAMPLE_TIME * LORENZ_LYAPUNOV_EXPONENT if is_lorenz else 1.0,
        replays_history=shape.source is not None and not shape.source.can_continue,
    )
    if plan.settings["replays_history"] and not plan.settings["washout"]:
        raise InputError(
            "washout must be at least 1: this device cannot pause, so each step replays the washout."
        )
    plan.outputs.update(shape.build_readout_outputs(steps, plan.inputs["inputs"].values.shape[2]))
    plan.outputs["forecast_steps"] = Output(
        (shape.variant_count, len(shape.seeds), start_count),
        ("variant", "seed", "start"),
        description="the valid steps of each forecast",
    )
    return plan


class SeriesGeneration(ReferencedStudy):
    """How long a reservoir continues a series on its own, from `generate_series`.

    A seed's score is the mean valid time of its forecasts. `predictions` holds its first forecast.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.generate_series(hw.open_device("tanh"), neurons=30, seeds=1, input_scale=0.1, steps=20).time_unit
    'Lyapunov times'
    """

    kind = "esn_generate"
    settings_type = _GenerationSettings
    headline_metrics = ("valid_time",)
    scorer_type = GenerationScorer
    loader_settings = ("inputs", "decimal", "sheet")

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        if (levels := settings.get("levels")) is not None:
            settings = {**settings, "levels": validate_array("levels", levels).ravel().tolist()}
        return super().parse_settings(settings)

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        if "horizon" in fixed or not isinstance(fixed.get("series"), str | PathLike):
            return resolve_task_file(fixed, axes, base_directory, "series")
        # With a horizon, a file needs no target column.
        resolved = resolve_task_file(fixed | {"horizon": 1}, axes, base_directory, "series")
        return {name: value for name, value in resolved.items() if name != "horizon"}

    @classmethod
    def build_plan(cls, device: Device, settings: _GenerationSettings) -> Plan:
        variants, levels = (
            cls.list_variants(device, settings["noise_free"]),
            sorted(set(settings["levels"] or ())),
        )
        if len(levels) > _MAX_LEVELS:
            raise InputError(f"levels must have at most {_MAX_LEVELS} values, not {len(levels):,}.")
        terms = parse_terms(device, settings["term"])[0] if levels else []
        for level in levels:
            replace_settings(device, **dict.fromkeys(terms, level))  # raises if the level is invalid
            variants.append(" = ".join([*terms, f"{level:.12g}"]))
        return build_study_plan(
            device,
            settings,
            variants,
            _prepare_generation,
            hardware_variant_count=1,
            terms=terms,
            levels=levels,
        )

    @classmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        levels = log.settings["levels"]
        if (level_index := index - len(log["variant"]) + len(levels)) < 0:
            return super().build_variant(index, device, log)
        changes = dict.fromkeys(log.settings["terms"], levels[level_index])
        return Variant(replace_settings(device, **changes), log.settings["neurons"])

    @property
    def metric_label(self) -> str:
        return f"valid time ({self.time_unit})"

    @property
    def time_unit(self) -> str:
        """Lyapunov times for the Lorenz system, and otherwise steps."""
        return str(self.settings["time_unit"])

    @property
    def valid_time(self) -> Interval:
        """The time, in `time_unit`, until the error first exceeds the threshold: the median over seeds."""
        return self.score

    @property
    def valid_steps(self) -> Interval:
        """The valid time as a number of steps."""
        return self._compute_interval(self.seed_scores[0] / self.settings["time_per_step"])

    @property
    def level_times(self) -> dict[float, Interval]:
        """The valid time at each of `levels`."""
        levels, scores = self.settings["levels"], list(self.scores.values())
        return dict(zip(levels, scores[len(scores) - len(levels) :], strict=True))

    @property
    def targets(self) -> Array:
        shape = self.predictions.shape
        return np.broadcast_to(
            self.record.arrays["targets"][: shape[0], -self.settings["test"] :][:, : shape[1]], shape
        )

    @property
    def notes(self) -> list[str]:
        notes, steps = super().notes, self.settings["steps"]
        if count := sum(
            (self.get_trial_array("forecast_steps", name) == steps).sum() for name in self.variants
        ):
            notes.append(
                f"{count} forecasts stayed valid for all steps={steps:,}; their time is a lower bound."
            )
        if self.settings["replays_history"]:
            washout = self.settings["washout"]
            notes.append(
                f"The device cannot pause, so each generated step replayed the preceding {washout:,} inputs."
            )
        return notes

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"valid_steps": self.valid_steps, "time_unit": self.time_unit}

    def list_panels(self) -> list[Callable[[Axes], Axes]]:
        return [
            self.plot_predictions,
            self.plot_states,
            self.plot_levels if self.level_times else self.plot_scores,
        ]

    def plot_predictions(self, ax: Axes | None = None) -> Axes:
        """Draw the first channel of a typical forecast, and mark its valid time and the run's `valid_time`.

        Single forecasts vary severalfold, so the one shown is the stored one closest to `valid_time`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import add_legend_above, plot_predictions

        time_per_step, median_count = self.settings["time_per_step"], self.valid_steps.value
        valid_counts = self.get_trial_array("forecast_steps")[: len(self.predictions), 0]
        index = int(np.nan_to_num(np.abs(valid_counts - median_count), nan=np.inf).argmin())
        step_count = max(
            _MIN_PLOTTED_STEPS, 2 * int(np.nan_to_num([valid_counts[index], median_count]).max())
        )
        predictions, targets = (values[index, :step_count, 0] for values in (self.predictions, self.targets))
        times = np.arange(1, len(targets) + 1) * time_per_step
        labels = f"time in closed loop ({self.time_unit})", f"{self._task_label}, first channel"
        ax = plot_predictions(ax, times, predictions, targets, *labels)
        for count, name, style in (
            (valid_counts[index], "this forecast", ":"),
            (median_count, "median", "--"),
        ):
            time = count * time_per_step
            ax.axvline(time, color="grey", linestyle=style, label=f"valid time, {name}: {time:.3g}")
        add_legend_above(ax, column_count=2)
        return ax

    def plot_levels(self, ax: Axes | None = None) -> Axes:
        """Draw the valid time against the noise level.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.plotting.labels import format_terms
        from hwnoise.plotting.style import plot_line_with_band, set_integer_ticks, styled_axes

        ax, terms = styled_axes(ax), self.settings["terms"]
        points = np.reshape(
            [(level, time.value, time.low, time.high) for level, time in self.level_times.items()], (-1, 4)
        )
        plot_line_with_band(ax, *points.T, label="median over seeds")
        ax.lines[-1].set_marker("o")
        ax.axhline(self.score.value, color="black", linestyle="--", linewidth=1, label="device as it is")
        ax.set(xlabel=format_terms(terms), ylabel=self.metric_label)
        if terms[-1].endswith("_bits"):
            set_integer_ticks(ax.xaxis)
        elif len(points) and points[0, 0] > 0:
            ax.set_xscale("log")
        ax.legend(frameon=False)
        return ax


@expand_keywords()
def generate_series(
    device: Device,
    series: str | Series | ArrayLike = "lorenz",
    *,
    out: OutPath = None,
    **options: Unpack[GenerationOptions],
) -> SeriesGeneration:
    """Train a one-step forecast, feed it back as the input, and measure how long it follows the series.

    Parameters
    ----------
    device : Device
        A device with neurons, or one that is a reservoir itself. If it cannot pause, each generated step is a
        new sequence that replays the preceding `washout` inputs.
    series : str, Series or array_like, default "lorenz"
        One of "lorenz", "mackey-glass" and "santafe"; an array as [step] or [step, channel]; or a `Series`,
        of which the inputs are used.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `train`, `validation`, `test`, `noise_free`, `steps`, `starts`, `threshold`, `term` and
        `levels`. `help(generate_series)` describes each.

    Returns
    -------
    SeriesGeneration
        The `valid_time` in `time_unit`, that without noise, and that at each of `levels`.

    Raises
    ------
    InputError
        If an option is invalid, or the series is too short.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", seed=1)
    >>> run = hw.generate_series(device, "lorenz", levels=[1e-2], seeds=1, input_scale=0.1, steps=100)
    >>> run.level_times[1e-2].value < run.valid_time.value
    True
    """
    return SeriesGeneration.start(device, {"series": series, **options}, out)

"""`analyze_recording`: every measurement of a recording, as one result."""

import copy
import functools
from collections.abc import Callable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hwnoise.calibration.recordings.node_noise import NodeNoise, measure_noise
from hwnoise.core.errors import InputError
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.experiments.recordings.capacity import MAX_DEGREE, MIN_PERIOD, Capacity, measure_capacity
from hwnoise.experiments.recordings.consistency import Consistency, measure_consistency
from hwnoise.experiments.recordings.input_structure import find_dependence, find_period
from hwnoise.experiments.recordings.rank import Rank, measure_rank
from hwnoise.experiments.recordings.readouts import READOUTS
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.result import RecordingResult
from hwnoise.experiments.recordings.score import StateScore, score_states
from hwnoise.experiments.recordings.targets import WAVEFORM_TASKS
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Cell, Table, select_even_indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PART_TYPES = {part.kind: part for part in (StateScore, Capacity, Rank, Consistency, NodeNoise)}
_MAX_CONSTRAINED_NODES = 500
_SAMPLE_STEPS, _SAMPLE_NODES, _MAX_PLOTTED_TASKS = 200, 6, 3


class RecordingAnalysis(RecordingResult):
    """All measurements of a recording, from `analyze_recording`. Print it to see them.

    A measurement that does not apply to the recording is None, and a note gives the reason. In the run file,
    the name of each array begins with that of its measurement.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> hw.analyze_recording(recording, tasks="narma2", max_degree=1).consistency.repeat_count
    4
    """

    kind = "recording_analysis"
    internal_settings = ("notes", "parts", "part_settings")

    @functools.cached_property
    def _parts(self) -> dict[str, RecordingResult]:
        parts: dict[str, RecordingResult] = {}
        for name, kind in self.settings["parts"].items():
            prefix, record = f"{name}_", self.record
            keys = {key.removeprefix(prefix): key for key in record.arrays if key.startswith(prefix)}
            labels = {
                short: copy.replace(
                    record.labels[key], dims=tuple(d.removeprefix(prefix) for d in record.labels[key].dims)
                )
                for short, key in keys.items()
            }
            arrays, settings = (
                {short: record.arrays[key] for short, key in keys.items()},
                self.settings["part_settings"][name],
            )
            parts[name] = _PART_TYPES[kind](
                copy.replace(record, kind=kind, settings=settings, arrays=arrays, labels=labels)
            )
        return parts

    @property
    def scores(self) -> dict[str, StateScore]:
        """The score of each task, by name."""
        return {part.settings["task"]: part for part in self._parts.values() if isinstance(part, StateScore)}

    @property
    def capacity(self) -> Capacity | None:
        """The result of `measure_capacity`."""
        return cast(Capacity | None, self._parts.get("capacity"))

    @property
    def rank(self) -> Rank | None:
        """The result of `measure_rank`."""
        return cast(Rank | None, self._parts.get("rank"))

    @property
    def consistency(self) -> Consistency | None:
        """The result of `measure_consistency`."""
        return cast(Consistency | None, self._parts.get("consistency"))

    @property
    def noise(self) -> NodeNoise | None:
        """The result of `measure_noise`."""
        return cast(NodeNoise | None, self._parts.get("noise"))

    def summary(self) -> dict[str, Any]:
        parts = {name: self._parts.get(name) for name in ("capacity", "rank", "consistency", "noise")}
        scores = {task: score.summary() for task, score in self.scores.items()}
        return {"scores": scores} | {name: part and part.summary() for name, part in parts.items()}

    def tables(self) -> list[Table]:
        shape = [self.settings[name] for name in ("repeats", "steps", "inputs", "nodes", "period", "washout")]
        tables = [Table("Recording", ("repeats", "steps", "inputs", "nodes", "period", "washout"), [shape])]
        if scores := {
            f"{task} ({s.metric_label})": s.get_scores(s.metric) for task, s in self.scores.items()
        }:
            rows: list[list[Cell]] = [[task, *entry.values()] for task, entry in scores.items()]
            tables.append(
                Table("Test scores, with 95% intervals", ("task", *next(iter(scores.values()))), rows)
            )
        others = (part for part in self._parts.values() if not isinstance(part, StateScore))
        return [*tables, *(table for part in others for table in part.tables())]

    def data_table(self) -> Table:
        rows: list[tuple[Cell, ...]] = []
        for task, score in self.scores.items():
            rows += [(task, name, score.metric_label, value) for name, value in score.data_table().rows]
        for name, part in self._parts.items():
            if not isinstance(part, StateScore):
                table = part.tables()[0] if isinstance(part, Capacity) else part.data_table()
                rows += [
                    (name, row[0], *cell)
                    for row in table.rows
                    for cell in zip(table.columns[1:], row[1:], strict=True)
                ]
        if self.capacity:
            curve = enumerate(self.capacity.memory_curve.tolist())
            rows += [("memory curve", f"delay {delay}", "capacity", value) for delay, value in curve]
        return Table("Analysis of a recording", ("section", "item", "quantity", "value"), rows)

    def _plot_states(self, ax: Axes | None) -> Axes:
        from hwnoise.experiments.recordings.figures import plot_states

        first_step, names = int(self.get_array("step")[0]), self.get_array("node").tolist()
        return plot_states(self.get_array("states"), first_step, names, self.settings["unit"], ax)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each task's NMSE for every readout and baseline, or the states if no task has one.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import plot_scores

        scores = {
            task: score.get_scores("nmse") for task, score in self.scores.items() if score.metric == "nmse"
        }
        return plot_scores(scores, ax) if scores else self._plot_states(ax)

    def draw(self, figure: Figure) -> None:
        from hwnoise.experiments.recordings.figures import plot_degrees
        from hwnoise.plotting.layout import add_panels

        tasks = [score for score in self.scores.values() if score.metric == "nmse"][:_MAX_PLOTTED_TASKS]
        panels: list[Callable[[Axes], object]] = [self._plot_states, *([self.plot] if tasks else [])]
        panels += [score.plot for score in tasks]
        if capacity := self.capacity:
            panels += [capacity.plot, functools.partial(plot_degrees, capacity.by_degree, capacity.rank)]
        panels += [part.plot for part in (self.rank, self.consistency) if part]
        panels += self.noise.list_panels() if self.noise else []
        axes = add_panels(figure, len(panels), 2, (5.0, 3.0), widen_first=True)
        for panel, ax in zip(panels, axes, strict=True):
            panel(ax)


def analyze_recording(
    recording: Recording | str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    tasks: str | Sequence[str] | None = None,
    washout: int | None = None,
    train: int | None = None,
    test: int | None = None,
    ridge: float | None = None,
    max_degree: int = 3,
    dark: float = 0.0,
    out: OutPath = None,
) -> RecordingAnalysis:
    """Score a recording's tasks, and measure its capacity, rank, consistency and noise.

    Parameters
    ----------
    recording : Recording, str, path-like or a sequence of paths
        The recording, or a path or one path per repeat, which `load_recording` reads with its defaults.
    tasks : str or sequence of str, optional
        The names of the tasks, as `score_states` accepts them. The default is the recording's targets, or
        else the built-in tasks that suit its inputs.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    train, test : int, optional
        The numbers of training and test steps. The defaults are 60% and 40% of the remaining steps.
    ridge : float, optional
        The readout's penalty per training row. By default it is selected by cross-validation.
    max_degree : int, default 3
        The highest polynomial degree of the capacity, up to 15.
    dark : float, default 0.0
        The reading without a signal, in the unit of the states. The noise law measures x from it.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    RecordingAnalysis
        The `scores` by task, and the `capacity`, `rank`, `consistency` and `noise`.

    Raises
    ------
    InputError
        If a requested task cannot be scored, or if no measurement applies.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> list(hw.analyze_recording(recording, tasks=["narma2", "memory5"], max_degree=2).scores)
    ['narma2', 'memory5']
    """
    max_degree, dark = validate_integer("max_degree", max_degree, 1, MAX_DEGREE), validate_real("dark", dark)
    check_storage_capacity(0, out)
    if isinstance(recording, PathLike | Sequence):
        from hwnoise.experiments.recordings.loading import load_recording

        recording = load_recording(recording)
    period = find_period(validate_recording(recording))
    start = recording.resolve_washout(washout)
    readouts = READOUTS if recording.node_count <= _MAX_CONSTRAINED_NODES else READOUTS[:1]
    score = functools.partial(
        score_states,
        recording.assign_period(period) if period else recording,
        washout=washout,
        train=train,
        test=test,
        ridge=ridge,
        readout=readouts,
    )
    names = [tasks] if isinstance(tasks, str) else list(recording.targets if tasks is None else tasks)
    parts: dict[str, RecordingResult] = {
        f"task{i}": score(name) for i, name in enumerate(dict.fromkeys(names))
    }
    optional: dict[str, tuple[str, Callable[[], RecordingResult]]] = {}
    if tasks is None and not names:
        names = _select_tasks(recording, period)
        optional = {f"task{i}": (name, functools.partial(score, name)) for i, name in enumerate(names)}
    for name, measure in {
        "capacity": functools.partial(measure_capacity, max_degree=max_degree),
        "rank": measure_rank,
        "consistency": measure_consistency,
        "noise": functools.partial(measure_noise, dark=dark),
    }.items():
        optional[name] = name, functools.partial(cast(Any, measure), recording, washout=washout)

    errors = {}
    for name, (label, run_part) in optional.items():
        try:
            parts[name] = run_part()
        except InputError as error:
            errors[label] = error
    # A task's error is that of the caller's settings, or of the whole recording, if every task fails.
    if names and not any(isinstance(part, StateScore) for part in parts.values()):
        if (train, test, ridge) != (None, None, None) or "rank" not in parts:
            raise errors[names[0]]
    elif not parts:
        raise next(iter(errors.values()))
    notes = [note for part in parts.values() for note in part.notes]
    notes += [f"Not measured ({label}): {error}" for label, error in errors.items()]
    if names and period and period < MIN_PERIOD:
        notes.append("The test steps repeat the training inputs, so the scores do not show generalisation.")
    if names and readouts != READOUTS:
        notes.append(f"Above {_MAX_CONSTRAINED_NODES} nodes, only score_states fits constrained readouts.")
    counts = recording.repeat_count, recording.step_count, recording.input_count, recording.node_count
    settings = dict(zip(("repeats", "steps", "inputs", "nodes"), counts, strict=True)) | {
        "period": period,
        "washout": start,
        "unit": recording.state_unit,
        "parts": {name: part.kind for name, part in parts.items()},
        "part_settings": {name: part.settings for name, part in parts.items()},
    }
    return RecordingAnalysis.from_arrays(recording, settings, _collect_arrays(recording, parts), notes, out)


def _select_tasks(recording: Recording, period: int | None) -> list[str]:
    if period and period < MIN_PERIOD:
        return list(WAVEFORM_TASKS)
    tasks, inputs = ["memory10"], recording.inputs
    if recording.input_count == 1:
        is_binary = np.isin(inputs, (inputs.min(), inputs.max())).all()
        tasks += ["parity2", "parity3"] if is_binary else ["narma2", "narma10"]
    return tasks + ["forecast5", "forecast10"] * (find_dependence(inputs) is not None)


def _collect_arrays(recording: Recording, parts: dict[str, RecordingResult]) -> dict[str, Input]:
    steps = np.arange(recording.step_count)[-_SAMPLE_STEPS:]
    nodes = select_even_indices(recording.node_count, _SAMPLE_NODES)
    arrays = {
        "step": Input(steps, ("step",)),
        "node": Input(np.array(recording.node_names)[nodes], ("node",)),
        "states": Input(recording.states[0, steps][:, nodes], ("step", "node"), description="A sample"),
    }
    for prefix, part in parts.items():
        for name, entry in part.collect_arrays().items():
            arrays[f"{prefix}_{name}"] = copy.replace(entry, dims=tuple(f"{prefix}_{d}" for d in entry.dims))
    return arrays

"""`score_states`: train a readout on a recording, and score it on later steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array, validate_integer, validate_real
from hwnoise.experiments.recordings.bootstrap import METRICS, compute_bootstrap_scores
from hwnoise.experiments.recordings.readouts import READOUTS, LinearReadout, ReadoutProblem
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.result import RecordingResult, describe_constant_nodes
from hwnoise.experiments.recordings.targets import build_targets
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BASELINES = ("input alone", "linear filter")
_MIN_STEPS = 10
_TRAIN_FRACTION = 0.6
_MAX_FILTER_TAPS, _MAX_FILTER_WEIGHTS = 40, 400
_STATISTICS = ("value", "low", "high", "standard error")


class StateScore(RecordingResult):
    """The test scores of readouts and baselines, from `score_states`.

    The attributes with a single value describe the first readout.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> list(hw.score_states(recording, "narma2", baselines=False).get_scores("nmse"))
    ['ridge']
    """

    kind = "recording_score"

    def get_scores(self, metric: str) -> dict[str, Interval]:
        """Return the test score of each readout and baseline.

        Parameters
        ----------
        metric : {"nmse", "capacity"}
            The score to return.

        Returns
        -------
        dict of str to Interval
            The scores with their 95% intervals, by name.
        """
        rows = zip(self.get_array("model").tolist(), self.get_array(metric).tolist(), strict=True)
        return {name: Interval(*statistics[:3]) for name, statistics in rows}

    @property
    def metric(self) -> str:
        """The metric that tables show: "capacity" for a memory task, and otherwise "nmse"."""
        return str(self.settings["metric"])

    @property
    def nmse(self) -> Interval:
        """The mean squared error divided by the target's variance, averaged over the outputs."""
        return next(iter(self.get_scores("nmse").values()))

    @property
    def capacity(self) -> Interval:
        """The squared correlation of prediction and target, summed over the outputs."""
        return next(iter(self.get_scores("capacity").values()))

    @property
    def standard_error(self) -> float:
        """The bootstrap standard deviation of `metric`."""
        return float(self.get_array(self.metric)[0, -1])

    @property
    def input_nmse(self) -> Interval | None:
        """The NMSE of a readout of the current input."""
        return self.get_scores("nmse").get(BASELINES[0])

    @property
    def filter_nmse(self) -> Interval | None:
        """The NMSE of a readout of the current and the earlier inputs."""
        return self.get_scores("nmse").get(BASELINES[1])

    @property
    def predictions(self) -> Array:
        """The test predictions, shaped as `targets`, after a repeat axis if there are several repeats."""
        predictions = self._select_outputs(self.get_array("predictions"))
        return predictions[0] if len(predictions) == 1 else predictions

    @property
    def targets(self) -> Array:
        """The test targets, as [step] or [step, output]."""
        return self._select_outputs(self.get_array("targets"))

    @property
    def weights(self) -> Array:
        """The readout as [node] or [node, output]: predictions = states @ weights + intercept."""
        return self._select_outputs(self.get_array("weights")[0])

    @property
    def intercept(self) -> Any:
        """The readout's constant term: a number, or one for each output."""
        return self._select_outputs(self.get_array("intercept")[0])[()]

    @property
    def ridge(self) -> Any:
        """The penalty per training row: a number, or one for each output."""
        return self._select_outputs(self.get_array("ridge"))[()]

    def _select_outputs(self, values: Array) -> Array:
        return values if self.settings["has_output_axis"] else values[..., 0]

    def predict_targets(self, states: ArrayLike) -> Array:
        """Apply the trained readout to other states, such as those of a later run.

        Parameters
        ----------
        states : array_like
            States in the units of the recording, with the nodes along the last axis.

        Returns
        -------
        numpy.ndarray
            The predicted targets.
        """
        array, node_count = validate_array("states", states), len(self.weights)
        if array.shape[-1:] != (node_count,):
            raise InputError(f"states must have {node_count:,} nodes on its last axis, not {array.shape}.")
        return np.asarray(array @ self.weights + self.intercept)

    def summary(self) -> dict[str, Any]:
        metrics = {"nmse": self.nmse, "capacity": self.capacity, "ridge": self.ridge}
        baselines = {"input_nmse": self.input_nmse, "filter_nmse": self.filter_nmse}
        return (
            {"task": self.settings["task"]} | metrics | baselines | {"scores": self.get_scores(self.metric)}
        )

    @property
    def metric_label(self) -> str:
        """The name of `metric` in tables and figures."""
        return "NMSE" if self.metric == "nmse" else "capacity"

    def data_table(self) -> Table:
        title = f"Test score on {self.settings['task']}, with its 95% interval"
        return Table(title, ("readout", self.metric_label), list(self.get_scores(self.metric).items()))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the prediction of the first output against its target.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import plot_predictions
        from hwnoise.plotting.labels import format_name

        curves = self.get_array("predictions")[0, :, 0], self.get_array("targets")[:, 0]
        title = f"{format_name(self.settings['task'])}: {self.metric_label} {getattr(self, self.metric)}"
        return plot_predictions(*curves, self.settings["washout"] + self.settings["train"], title, ax)


def score_states(
    recording: Recording,
    targets: ArrayLike | str,
    *,
    washout: int | None = None,
    train: int | None = None,
    test: int | None = None,
    ridge: float | None = None,
    readout: str | Sequence[str] = "ridge",
    baselines: bool = True,
    out: OutPath = None,
) -> StateScore:
    """Train a linear readout of the states, and score it on the steps that follow the training steps.

    Parameters
    ----------
    recording : Recording
        The inputs and the states. Each repeat contributes separate rows, so the score is that of a single
        run.
    targets : array_like or str
        The expected outputs as [step] or [step, output], with a row for every step of the recording; unused
        rows may be NaN. It may also name one of `recording.targets`, or a task: "narma10", "forecast5",
        "memory10" (delays 1 to 10) or "parity2", each with any number; or "square", "sawtooth" or "harmonic2"
        for a periodic input.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    train, test : int, optional
        The numbers of training and test steps. The defaults are 60% and 40% of the remaining steps that have
        a target.
    ridge : float, optional
        The penalty per training row on the standardised states. By default it is selected for each output by
        5-fold cross-validation within the training steps.
    readout : str or sequence of str, default "ridge"
        The readouts to fit: "ridge", "nonnegative", or "boolean", whose weights are 0 or one common gain. All
        have an intercept.
    baselines : bool, default True
        Whether to score the input alone and a linear filter of the input too.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    StateScore
        The `nmse` and the `capacity` with block-bootstrap intervals, those of the baselines, the
        `predictions` and the readout's `weights`.

    Raises
    ------
    InputError
        If the steps are too few, a target in use is missing or constant, or all nodes are constant.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> score = hw.score_states(recording, "narma2", washout=100)
    >>> score.nmse.value < score.input_nmse.value
    True
    """
    recording = validate_recording(recording)
    readouts = list(dict.fromkeys([readout] if isinstance(readout, str) else readout))
    for name in readouts or [""]:
        if name not in READOUTS:
            raise build_unknown_name_error("readout", name, READOUTS)
    if ridge is not None and (ridge := validate_real("ridge", ridge)) < 0:
        raise InputError(f"ridge must be at least 0, not {ridge:g}.")
    check_storage_capacity(0, out)
    task = targets if isinstance(targets, str) else "targets"
    notes: list[str] = []
    values = (
        build_targets(recording, task, notes)
        if isinstance(targets, str)
        else recording.validate_targets(targets)
    )
    columns = values.reshape(len(values), -1)
    train_steps, test_steps = _split_steps(recording, columns, washout, train, test)

    with serial_blas:
        problem = ReadoutProblem(recording.states[:, train_steps], columns[train_steps])
        if not problem.is_varying.any():
            raise InputError(f"All {recording.node_count:,} nodes are constant over the training steps.")
        fits = [problem.fit_readout(name, ridge) for name in readouts]
        models: list[tuple[LinearReadout, Array]] = [(fit, recording.states) for fit in fits]
        for taps in _build_baseline_taps(recording.inputs, train_steps) if baselines else ():
            # A filter trains only on the steps whose taps all lie within the recording.
            steps = slice(
                max(train_steps.start, taps.shape[2] // recording.input_count - 1), train_steps.stop
            )
            models.append((ReadoutProblem(taps[:, steps], columns[steps]).fit_readout(), taps))
        scores: list[Array] = []
        for fit, features in reversed(models):  # leaves the first readout's predictions
            predictions = fit.predict_targets(features[:, test_steps])
            scores.insert(0, compute_bootstrap_scores(predictions, columns[test_steps]))

    arrays = {
        "model": Input(np.array([*readouts, *BASELINES][: len(models)]), ("model",)),
        "statistic": Input(np.array(_STATISTICS), ("statistic",)),
        "predictions": Input(predictions, ("repeat", "test_step", "output")),
        "targets": Input(columns[test_steps].copy(), ("test_step", "output")),
        "weights": Input(np.array([fit.weights for fit in fits]), ("readout", "node", "output")),
        "intercept": Input(np.array([fit.intercept for fit in fits]), ("readout", "output")),
        "ridge": Input(fits[0].ridge, ("output",), description="Penalty per training row"),
    }
    for index, metric in enumerate(METRICS):
        arrays[metric] = Input(np.array(scores)[:, index], ("model", "statistic"))
    is_memory_task = task.lower().startswith("memory") and task not in recording.targets
    settings = {
        "task": task,
        "metric": "capacity" if is_memory_task else "nmse",
        "washout": train_steps.start,
        "train": train_steps.stop - train_steps.start,
        "test": test_steps.stop - test_steps.start,
        "ridge": ridge,
        "has_output_axis": values.ndim == 2,
    }
    notes += describe_constant_nodes(recording, problem.is_varying)
    return StateScore.from_arrays(recording, settings, arrays, notes, out)


def _split_steps(
    recording: Recording, targets: Array, washout: int | None, train: int | None, test: int | None
) -> tuple[slice, slice]:
    """Return the training and the test steps, after checking that their targets are usable."""
    has_target = np.isfinite(targets).all(axis=1)
    start, stop = recording.resolve_washout(washout), len(targets) - int(has_target[::-1].argmax())
    if washout is None:
        start = max(start, int(has_target.argmax()))
    train = None if train is None else validate_integer("train", train, _MIN_STEPS)
    test = None if test is None else validate_integer("test", test, _MIN_STEPS)
    train = train or (stop - start - test if test else int(_TRAIN_FRACTION * (stop - start)))
    train, test = max(train, _MIN_STEPS), test or max(stop - start - train, _MIN_STEPS)
    if (end := start + train + test) > stop:
        raise InputError(
            f"washout={start:,}, train={train:,} and test={test:,} require {end:,} steps, but only "
            f"{stop:,} steps have a target; train and test must each be at least {_MIN_STEPS}."
        )
    if not has_target[start:end].all():
        step = start + int(has_target[start:end].argmin())
        raise InputError(f"targets is NaN or infinite at step {step:,}, which is after washout={start:,}.")
    partitions = {"training": slice(start, start + train), "test": slice(start + train, end)}
    for name, steps in partitions.items():
        if not (ranges := np.ptp(targets[steps], axis=0)).all():
            raise InputError(f"targets (output {ranges.argmin()}) is constant over the {name} steps.")
    return partitions["training"], partitions["test"]


def build_input_taps(inputs: Array, tap_count: int) -> Array:
    """Return a view [step, tap and input] of the last `tap_count` inputs, which are 0 before step 0."""
    padded, input_count = np.pad(inputs, ((tap_count - 1, 0), (0, 0))).ravel(), inputs.shape[1]
    return np.lib.stride_tricks.sliding_window_view(padded, tap_count * input_count)[::input_count]


def _build_baseline_taps(inputs: Array, train_steps: slice) -> list[Array]:
    """Return the features [1, step, feature] of each of `BASELINES`."""
    max_weight_count = min(_MAX_FILTER_WEIGHTS, len(inputs[train_steps]) // 4)
    tap_count = int(np.clip(max_weight_count // inputs.shape[1], 1, _MAX_FILTER_TAPS))
    return [inputs[None], build_input_taps(inputs - inputs[train_steps].mean(axis=0), tap_count)[None]]

"""Classification of whole sequences, which may differ in length, from a reservoir's states."""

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
from hwnoise.core.paths import resolve_path
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key, generator
from hwnoise.device.state_source import StateSource
from hwnoise.experiments.base import check_not_axes
from hwnoise.experiments.esn.tasks.options import (
    MAX_STEPS,
    ClassificationOptions,
)
from hwnoise.experiments.esn.tasks.plan import StudyShape, build_study_plan
from hwnoise.experiments.esn.tasks.readout import Readout
from hwnoise.experiments.esn.tasks.reference import ReferencedStudy
from hwnoise.experiments.esn.tasks.trials import Outcome, Scorer, Trial
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.storage import check_memory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEATURES = ("mean", "last", "both")
_RIDGE_CANDIDATES = 10.0 ** np.arange(-10, 2.1, 0.5)
_WASHOUT, _BENCH_WASHOUT = 100, 20
_MAX_TAPS, _MAX_TAP_FEATURES = 40, 400
_MAX_CLASSES, _MIN_TRAINING_SEQUENCES = 1000, 4


class _ClassificationSettings(ClassificationOptions, total=False):
    sequences: Any
    labels: Annotated[Any, Field(None)]


def _validate_sequences(sequences: Any) -> list[Array]:
    if isinstance(sequences, str | bytes | Mapping) or not np.iterable(sequences):
        raise InputError(f"sequences must be a list of arrays, not {type(sequences).__name__}.")
    rows = sequences.to_numpy() if hasattr(sequences, "to_numpy") else sequences
    arrays = [validate_array(f"sequences[{index}]", values) for index, values in enumerate(rows)]
    for index, array in enumerate(arrays):
        if array.ndim not in (1, 2):
            raise InputError(
                f"sequences[{index}] must have shape (steps,) or (steps, channels), not {array.shape}."
            )
        arrays[index] = array = array.reshape(len(array), -1)
        if array.shape[1] != arrays[0].shape[1]:
            raise InputError(
                f"sequences[{index}] has {array.shape[1]} channels, but the first has {arrays[0].shape[1]}."
            )
    if (step_count := sum(map(len, arrays))) > MAX_STEPS:
        raise InputError(f"sequences must have at most {MAX_STEPS:,} steps in total, not {step_count:,}.")
    return arrays


def _encode_labels(labels: Any, sequence_count: int) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each sequence's index into them."""
    items = np.asarray(labels, object)
    if items.shape != (sequence_count,):
        raise InputError(f"labels must have shape ({sequence_count},), one per sequence, not {items.shape}.")
    for index, label in enumerate(items):
        if not isinstance(label, str | int | float | np.generic) or (
            isinstance(label, float | np.floating) and np.isnan(label)
        ):
            raise InputError(f"labels[{index}] must be a string or a number, not {label!r}.")
    classes, class_indices = np.unique(np.array(items.tolist()), return_inverse=True)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise InputError(
            f"labels must have from 2 to {_MAX_CLASSES:,} distinct values, not {len(classes):,}."
        )
    return classes, class_indices


def _select_test_sequences(options: _ClassificationSettings, classes: Array, class_indices: Array) -> Array:
    """Return the mask of the held-out sequences. It is the same for every seed, so no search reads them."""
    is_test = np.zeros(len(class_indices), bool)
    if options["test_indices"] is not None:
        try:
            is_test[np.asarray(options["test_indices"])] = True
        except (IndexError, ValueError) as error:
            raise InputError(f"test_indices must index the {len(is_test):,} sequences: {error}.") from None
    else:
        rng = generator(derive_key(options["first_seed"], "test sequences"))
        for index in range(len(classes)):
            members = rng.permutation(np.flatnonzero(class_indices == index))
            is_test[
                members[: max(1, min(round(options["test_fraction"] * len(members)), len(members) - 1))]
            ] = True
    if len(untrained := np.setdiff1d(class_indices, class_indices[~is_test])):
        raise InputError(
            f"The label {classes[untrained[0]].item()!r} has no sequence left for training; add sequences."
        )
    if not is_test.any() or np.count_nonzero(~is_test) < _MIN_TRAINING_SEQUENCES:
        raise InputError(
            f"At least {_MIN_TRAINING_SEQUENCES} training sequences and 1 test sequence are needed, "
            f"not {np.count_nonzero(~is_test)} and {np.count_nonzero(is_test)}."
        )
    return is_test


def _prepare_classification(options: _ClassificationSettings, shape: StudyShape) -> Plan:
    if options["features"] not in (None, *_FEATURES):
        raise build_unknown_name_error("features", options["features"], _FEATURES)
    sequences = _validate_sequences(options["sequences"])
    classes, class_indices = _encode_labels(options["labels"], len(sequences))
    is_test = _select_test_sequences(options, classes, class_indices)
    lengths = np.array([len(sequence) for sequence in sequences])
    check_memory(shape.max_nodes * (16 * int(lengths.sum()) + 80 * len(lengths)), "This classification")
    default_washout = _BENCH_WASHOUT if shape.is_hardware and shape.source is None else _WASHOUT
    settings: dict[str, Any] = {
        "task": "classification",
        "metric": "accuracy",
        "features": options["features"],
    }
    settings |= {"washout": default_washout if options["washout"] is None else options["washout"]}
    inputs = {
        "inputs": Input(
            np.concatenate(sequences)[None], ("series", "step", "input"), description="all sequences in order"
        ),
        "length": Input(lengths, ("sequence",), description="in steps"),
        "label": Input(
            classes.astype(int) if classes.dtype == bool else classes, ("readout",), description="the classes"
        ),
        "class_index": Input(class_indices, ("sequence",), description="index into label"),
        "is_test": Input(is_test.astype(np.uint8), ("sequence",), description="1 if held out"),
    }
    outputs = shape.build_readout_outputs(
        int(is_test.sum()), len(classes), 2 * shape.max_nodes, "test_sequence"
    )
    return Plan(settings, inputs, outputs, 0)


def fit_leave_one_out_readout(features: Array, targets: Array, ridge: float | None) -> Readout:
    """Fit a ridge readout of standardised features, and select the ridge by its exact leave-one-out error."""
    mean, target_mean = features.mean(axis=0), targets.mean(axis=0)
    spread = np.where(np.ptp(features, axis=0), features.std(axis=0), np.inf)
    left, singular_values, right = np.linalg.svd((features - mean) / spread, full_matrices=False)
    centred, count = targets - target_mean, len(features)
    projections = left.T @ centred
    # The residuals and the leverages are sums of small terms, which avoids cancellation for a small ridge.
    unexplained, free_leverage = centred - left @ projections, 1 - 1 / count - np.sum(left**2, axis=1)

    def compute_loss(candidate: float) -> float:
        retained = candidate * count / (singular_values**2 + candidate * count)
        residuals = (unexplained + left @ (retained[:, None] * projections)) / (
            free_leverage + left**2 @ retained
        )[:, None]
        return float(np.sum(residuals**2) / np.sum(centred**2))

    loss, ridge = min(
        (compute_loss(value), float(value)) for value in (_RIDGE_CANDIDATES if ridge is None else [ridge])
    )
    factors = singular_values / (singular_values**2 + ridge * count)
    weights = right.T @ (factors[:, None] * projections) / spread[:, None]
    return Readout(weights, target_mean - mean @ weights, ridge, loss)


class _ClassificationScorer(Scorer):
    def get_training_inputs(self, seed_index: int) -> Array:
        return np.asarray(
            self.arrays["inputs"][0][np.repeat(self.arrays["is_test"] == 0, self.arrays["length"])]
        )

    def get_filter_delays(self) -> tuple[int, int]:
        return 0, max(1, min(_MAX_TAPS, _MAX_TAP_FEATURES // self.arrays["inputs"].shape[2]))

    def get_first_sample_step(self) -> int:
        return 0

    def estimate_duration(self, source: StateSource) -> float:
        return sum(
            source.estimate_duration(self.settings["washout"] + int(length), 1)
            for length in self.arrays["length"]
        )

    def score_trial(self, trial: Trial) -> Outcome:
        inputs, is_test, node_count = (
            self.arrays["inputs"][0],
            self.arrays["is_test"] == 1,
            trial.source.node_count,
        )
        # The start-up transient would otherwise enter the mean with a weight that depends on the length.
        idle_inputs = np.tile(self.get_training_inputs(0).mean(axis=0), (self.settings["washout"], 1))
        states = np.full((len(inputs), node_count), np.nan, np.float32)
        features = np.zeros((len(is_test), 2 * node_count))
        stops = np.cumsum(self.arrays["length"])
        for index in np.flatnonzero(~is_test | (not trial.is_search)).tolist():
            steps = slice(stops[index] - self.arrays["length"][index], stops[index])
            values = trial.acquire_states(
                np.concatenate([idle_inputs, inputs[steps]]), derive_key(trial.key, index)
            )
            states[steps] = values = values[len(idle_inputs) :]
            features[index] = np.concatenate([values.mean(axis=0, dtype=np.float64), values[-1]])
        class_indices = self.arrays["class_index"]
        targets = np.eye(len(self.arrays["label"]))[class_indices[~is_test]]
        columns = {"mean": slice(node_count), "last": slice(node_count, None), "both": slice(None)}
        readouts = {
            name: fit_leave_one_out_readout(features[~is_test, columns[name]], targets, trial.ridge)
            for name in ([self.settings["features"]] if self.settings["features"] else _FEATURES)
        }
        name, readout = min(readouts.items(), key=lambda item: item[1].validation_nmse)
        if trial.is_search:
            return Outcome(readout.validation_nmse, np.nan, readout.ridge, states)
        weights = np.zeros((2 * node_count, targets.shape[1]))
        weights[columns[name]] = readout.weights
        outputs = features[is_test] @ weights + readout.intercept
        arrays = {
            "test_predictions": outputs,
            "readout_weights": weights,
            "readout_intercept": readout.intercept,
        }
        accuracy = float(np.mean(outputs.argmax(axis=1) == class_indices[is_test]))
        return Outcome(readout.validation_nmse, accuracy, readout.ridge, states, arrays)


class SequenceClassification(ReferencedStudy):
    """The accuracy of a reservoir in classifying sequences, from `classify_sequences`.

    The rows of `weights` are the nodes' means over a sequence, followed by their last states.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> sequences, labels = [np.ones(9), -np.ones(9)] * 5, ["high", "low"] * 5
    >>> hw.classify_sequences(hw.open_device("tanh"), sequences, labels, neurons=10, seeds=1).classes.tolist()
    ['high', 'low']
    """

    kind = "esn_classify"
    settings_type = _ClassificationSettings
    headline_metrics = ("accuracy",)
    scorer_type = _ClassificationScorer
    loader_settings = ("inputs", "sequence_column", "label_column", "decimal", "sheet")

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        """Load `sequences` and `labels` if `sequences` names a file."""
        check_not_axes(cls.loader_settings, axes)
        if not isinstance(path := fixed.get("sequences"), str | PathLike):
            return fixed
        from hwnoise.experiments.esn.tasks.sequence_file import load_sequences

        settings = dict(fixed)
        options = {
            name: value for name in cls.loader_settings if (value := settings.pop(name, None)) is not None
        }
        sequences, labels = load_sequences(resolve_path(base_directory, path), **options)
        return {"labels": labels} | settings | {"sequences": sequences}

    @classmethod
    def build_plan(cls, device: Device, settings: _ClassificationSettings) -> Plan:
        variants = cls.list_variants(device, settings["noise_free"])
        return build_study_plan(device, settings, variants, _prepare_classification, hardware_variant_count=1)

    def _compute_interval(self, scores: Array) -> Interval:
        """Widen the interval over seeds to the Clopper-Pearson interval: all seeds use one test set."""
        from scipy.special import betaincinv

        interval, count = super()._compute_interval(scores), len(self.test_indices)
        correct_count = interval.value * count
        low = betaincinv(correct_count, count - correct_count + 1, 0.025) if correct_count else 0.0
        high = betaincinv(correct_count + 1, count - correct_count, 0.975) if correct_count != count else 1.0
        return Interval(interval.value, float(min(interval.low, low)), float(max(interval.high, high)))

    @property
    def accuracy(self) -> Interval:
        """The fraction of the test sequences that are classified correctly: the median over seeds."""
        return self.score

    @property
    def classes(self) -> Array:
        """The distinct labels in ascending order, which is the order of `confusion_matrix`."""
        return np.asarray(self.record.arrays["label"])

    @property
    def test_indices(self) -> Array:
        """The indices of the sequences that were held out."""
        return np.flatnonzero(self.record.arrays["is_test"])

    def _predict_class_indices(self) -> Array:
        outputs = self.get_trial_array("test_predictions")
        return np.asarray(outputs[np.isfinite(outputs).all(axis=(1, 2))].argmax(axis=2))

    @property
    def predictions(self) -> Array:
        """The predicted label of each test sequence, as [finished seed, test sequence]."""
        return np.asarray(self.classes[self._predict_class_indices()])

    @property
    def targets(self) -> Array:
        """The true label of each test sequence."""
        return np.asarray(self.classes[self.record.arrays["class_index"][self.test_indices]])

    @property
    def confusion_matrix(self) -> Array:
        """The number of test sequences as [true, predicted], summed over the finished seeds."""
        size, true_indices = len(self.classes), self.record.arrays["class_index"][self.test_indices]
        cells = true_indices * size + self._predict_class_indices()
        return np.bincount(cells.ravel(), minlength=size**2).reshape(size, size)

    @property
    def title(self) -> str:
        sequence_count = len(self.record.arrays["length"])
        return f"{super().title}, {len(self.test_indices):,} of {sequence_count:,} sequences held out"

    def list_panels(self) -> list[Callable[[Axes], Axes]]:
        return [self.plot_confusion_matrix, self.plot_scores, self.plot_states]

    def plot_confusion_matrix(self, ax: Axes | None = None) -> Axes:
        """Draw `confusion_matrix` as an image.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import plot_confusion_matrix

        return plot_confusion_matrix(
            ax, self.confusion_matrix, [str(label) for label in self.classes], "label"
        )


@expand_keywords()
def classify_sequences(
    device: Device,
    sequences: Sequence[ArrayLike] | Array,
    labels: ArrayLike,
    *,
    out: OutPath = None,
    **options: Unpack[ClassificationOptions],
) -> SequenceClassification:
    """Apply each sequence to a reservoir at rest, and classify it with a linear readout of the states.

    Parameters
    ----------
    device : Device
        A device with neurons, or one that is a reservoir itself, such as a delay loop.
    sequences : sequence of array_like
        The sequences, each as [step] or [step, channel]. Their lengths may differ, and none is padded.
    labels : array_like
        The class of each sequence, as a string or a number.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `noise_free`, `features`, `test_fraction` and `test_indices`. `help(classify_sequences)`
        describes each.

    Returns
    -------
    SequenceClassification
        The `accuracy` on the held-out sequences, those of two references, and the `confusion_matrix`.

    Raises
    ------
    InputError
        If a sequence is empty or has a missing value, or a label has too few sequences.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> ramps = [np.linspace(-1, 1, length) for length in range(10, 20)]
    >>> sequences, labels = ramps + [-ramp for ramp in ramps], ["up"] * 10 + ["down"] * 10
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> hw.classify_sequences(device, sequences, labels, neurons=10, seeds=1).accuracy.value
    1.0
    """
    return SequenceClassification.start(device, {"sequences": sequences, "labels": labels, **options}, out)

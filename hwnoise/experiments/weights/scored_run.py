"""The base of the weight experiments: the clean score, the metric's direction, coverage and notes."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, format_to_precision
from hwnoise.core.paths import resolve_path
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_real
from hwnoise.device.synapses import StoredValues
from hwnoise.experiments.base import Experiment, check_not_axes
from hwnoise.experiments.weights.run_inputs import (
    get_array_names,
    is_accuracy,
    list_unstored_arguments,
    restore_evaluator,
)
from hwnoise.experiments.weights.trials import UNBOUNDED, ConfidenceBand, compute_trial_interval
from hwnoise.inference.array_files import load_model_arrays
from hwnoise.inference.coverage import NOT_SELECTED, WeightCoverage
from hwnoise.inference.datasets import bundled_lenet
from hwnoise.inference.evaluator import Evaluator
from hwnoise.inference.graph import load_model
from hwnoise.inference.images import load_prepared_images
from hwnoise.inference.metrics import resolve_metric
from hwnoise.inference.model import is_torch_module, open_model
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Record
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CLEAN_BLOCK = 0
_DEFAULT_LOSS = 0.05
_SCORE_LIMITS = {"accuracy": (0, 1), "mse": (0, math.inf), "perplexity": (1, math.inf)}
_MIN_LOG_SCALE_RATIO = 30


def validate_loss(loss: float | None, settings: Mapping[str, Any]) -> float | None:
    """Return `loss` for the metric in `settings`. A result of None means 5% of the clean score."""
    if loss is None:
        return _DEFAULT_LOSS if is_accuracy(settings) else None
    if is_accuracy(settings) and not 0 < validate_real("loss", loss) < 1:
        raise InputError(f"loss is a drop in accuracy, above 0 and below 1, not {loss}.")
    if validate_real("loss", loss) <= 0:
        raise InputError(f"loss is a change in {settings['metric']}, and must be above 0, not {loss}.")
    return float(loss)


def log_clean_score(log: RunLog, evaluator: Evaluator, score: float | None = None) -> None:
    """Log the score with exact weights, or check it against the logged one. With None it is computed."""
    name, is_function = get_array_names(log.settings)[1], log.settings.get("is_metric_function")
    if score is None and (is_function or not log.is_done(CLEAN_BLOCK)):
        score = evaluator.score_perturbations()[0]
    if not log.is_done(CLEAN_BLOCK):
        assert score is not None
        log.write(name, (), score)
        log.write("classes", (), evaluator.class_count)
        if is_function:
            log.write("metric_groups", (), evaluator.metric_group_count)
        log.finish(CLEAN_BLOCK)
        if warning := _build_clean_score_warning(log.record):
            logging.getLogger("hwnoise").warning(warning)
    elif is_function and score is not None and not math.isclose(score, log[name], rel_tol=1e-3, abs_tol=1e-9):
        # A function has no stable fingerprint, so it is identified by its result.
        raise InputError(f"metric gives the clean score {score:.6g}, but the run has {float(log[name]):.6g}.")


def describe_time_dependence(stored: StoredValues, max_time: float) -> str:
    is_constant = max_time > 0 and np.array_equal(stored.values(0), stored.values(max_time))
    return "The stored weights do not change with time." * is_constant


def log_layer_note(
    log: RunLog, layer: int, stored: StoredValues, max_time: float, extra_note: str = ""
) -> None:
    """Log the caveats of a layer's first programming, which is read at times up to `max_time`."""
    parts = stored.note, describe_time_dependence(stored, max_time), extra_note
    log.write("layer_note", layer, " ".join(filter(None, parts)).encode()[: log["layer_note"].itemsize])


def _build_clean_score_warning(record: Record) -> str:
    """Return a warning if the clean score is low or is a mean over groups, or else nothing."""
    arrays, settings = record.arrays, record.settings
    if arrays.get("metric_groups", 1) > 1:
        return (
            f"The outputs differ in shape or are too large to join, so each score is the mean of "
            f"{int(arrays['metric_groups']):,} calls of the metric function, weighted by their sample counts."
        )
    if not (class_count := int(arrays["classes"])):
        return ""
    score, chance = float(arrays[get_array_names(settings)[1]]), 1 / class_count
    if not is_accuracy(settings):
        if score <= class_count:
            return ""
        return (
            f"The clean perplexity, {score:,.5g}, exceeds the class count of {class_count:,}; check that the "
            "model is trained, and that the targets are its next tokens or its input tokens."
        )
    if score >= chance + min(0.3 * (1 - chance), max(3 * chance, 0.05)):
        return ""
    return (
        f"The clean accuracy, {score:.1%}, is low (chance is {chance:.1%}); check that the inputs are "
        "scaled as in training (divide, invert, mean, std) and that the labels index the model's classes."
    )


class ScoredRun(Experiment):
    """A run that scores a model on a device, with any metric."""

    headline_metrics = ("mean_accuracy", "mean_score")
    internal_settings = ("coverage", "fingerprints", "input_arrays", "is_metric_function", "sample_noun")
    loader_settings = ("data", "limit", "divide", "invert", "mean", "std")

    @classmethod
    def restore_attachments(cls, record: Record, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"evaluator": restore_evaluator(record, arguments)}

    @classmethod
    def load_setting(cls, name: str, value: Any, base_directory: Path) -> Any:
        if is_torch_module(value) or (name == "metric" and callable(value)):
            raise InputError(
                f"A sweep stores its settings without code, so it cannot take this {name}; "
                f"call {cls.kind} in a loop, or use an ONNX model and a named metric."
            )
        return load_model(resolve_path(base_directory, value)) if name == "model" else value

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        """Default and load the model and the images, for a sweep or for the command line."""
        check_not_axes(cls.loader_settings, axes)
        settings, model = dict(fixed), None
        loader_options = {name: settings.pop(name) for name in cls.loader_settings if name in fixed}
        if "model" in axes:
            model = cls.load_setting("model", axes["model"][0], base_directory)
        elif "model" in fixed:
            model = settings["model"] = cls.load_setting("model", fixed["model"], base_directory)
        else:
            settings["model"] = bundled_lenet()
        if {"images", "inputs"} & {*fixed, *axes}:
            if unused := list(loader_options):
                raise InputError(f"{unused[0]} applies to an image file, so it does not go with images.")
            return settings
        if (data := loader_options.pop("data", None)) != "mnist":
            data = resolve_path(base_directory, data)
        label_path = resolve_path(base_directory, settings.pop("labels", None))
        if model and (
            arrays := load_model_arrays(model, data, label_path, fixed.get("metric"), loader_options)
        ):
            return settings | {"inputs": arrays[0], "targets": arrays[1]}
        images, labels = load_prepared_images(model, data, label_path, **loader_options)
        images.flags.writeable = False  # The log copies only writeable arrays.
        return settings | {"images": images, "labels": labels}

    @property
    def metric(self) -> str:
        """The name of the metric, or of its function."""
        return str(self.settings.get("metric", "accuracy"))

    @property
    def higher_is_better(self) -> bool | None:
        """The direction of the metric. With None, any change of the score counts as a loss."""
        direction: bool | None = self.settings.get("higher_is_better", True)
        return direction

    @property
    def layers(self) -> list[str]:
        """The names of the layers that the run used."""
        return [str(name) for name in self.record.arrays["layer"]]

    @property
    def clean_score(self) -> float:
        """The score with exact weights and no noise."""
        name = get_array_names(self.settings)[1]
        return float(self.record.arrays[name]) if self.record.done[CLEAN_BLOCK] else np.nan

    @property
    def scores(self) -> Array:
        """The metric's values, with the trials along the last axis; NaN where a partial run has none."""
        return self._mask_pending(self._score_name)

    def _mask_pending(self, name: str) -> Array:
        """Return an output whose last axes are those of the scores, with NaN for the pending blocks."""
        scores = self.record.arrays[self._score_name]
        is_done = self.record.done[1 : 1 + scores.size].reshape(scores.shape)
        return np.where(is_done, self.record.arrays[name], np.nan)

    @property
    def _score_name(self) -> str:
        return get_array_names(self.settings)[0]

    def _require_accuracy(self, name: str, replacement: str) -> None:
        if not is_accuracy(self.settings):
            raise AttributeError(f"This run's metric is {self.metric}, so it has {replacement}, not {name}.")

    @property
    def accuracy(self) -> Array:
        """`scores`, if the metric is accuracy."""
        self._require_accuracy("accuracy", "scores")
        return self.scores

    @property
    def clean_accuracy(self) -> float:
        """`clean_score`, if the metric is accuracy."""
        self._require_accuracy("clean_accuracy", "clean_score")
        return self.clean_score

    def compute_losses(self, scores: Array) -> Array:
        """Return by how much scores are worse than the clean score.

        Parameters
        ----------
        scores : numpy.ndarray
            Values of the run's metric.

        Returns
        -------
        numpy.ndarray
            The losses, in the metric's units.
        """
        change = scores - self.clean_score
        return (
            np.abs(change) if self.higher_is_better is None else -change if self.higher_is_better else change
        )

    def _resolve_loss(self, loss: float | None = None) -> float:
        loss = self.settings["loss"] if loss is None else validate_loss(loss, self.settings)
        return _DEFAULT_LOSS * abs(self.clean_score) if loss is None else loss

    @property
    def _score_limits(self) -> tuple[float, float]:
        return UNBOUNDED if self.settings.get("is_metric_function") else _SCORE_LIMITS[self.metric]

    def interval(self) -> ConfidenceBand:
        """Return the mean of `scores` over trials, and the limits of its 95% interval."""
        return compute_trial_interval(self.scores, self._score_limits)

    def _summarize_scores(self) -> dict[str, Any]:
        summary = {"metric": self.metric, "clean_score": self.clean_score, "scores": self.scores}
        if is_accuracy(self.settings):
            summary |= {"clean_accuracy": self.clean_score, "accuracy": self.scores}
        return summary

    def compute_derived_arrays(self) -> dict[str, Input]:
        dims = self.record.labels[self._score_name].dims
        stem = "mean_accuracy" if is_accuracy(self.settings) else "mean_score"
        means = zip((stem, f"{stem}_low", f"{stem}_high"), self.interval(), strict=True)
        return {
            self._score_name: Input(self.scores, dims),
            **{name: Input(values, dims[:-1], description="Over trials") for name, values in means},
        }

    def _format_score(self, score: float) -> str:
        return f"{score:.4f}" if is_accuracy(self.settings) else f"{score:.5g}"

    def _format_score_cells(self, trials: Array, mean: float, low: float, high: float) -> list[str | None]:
        if np.isnan(low):
            return [None if np.isnan(mean) else self._format_score(mean), None, None]
        numbers = mean, low, high, np.nanmin(trials), np.nanmax(trials)
        texts = format_to_precision(Interval(mean, low, high), *numbers)
        interval = "needs more trials" if (low, high) == self._score_limits else f"[{texts[1]}, {texts[2]}]"
        return [texts[0], interval, " to ".join(texts[3:])]

    @property
    def _metric_title(self) -> str:
        return "MSE" if self.metric == "mse" else self.metric.capitalize()

    def _build_score_table(self, headings: list[str], points: list[list[Any]], scores: Array) -> Table:
        """Tabulate scores[point, trial], one row per point. `headings` name a point's coordinates."""
        trial_count, noun = self.settings["trials"], self.settings.get("sample_noun", "images")
        title = f"{self._metric_title} on {self.settings['images']:,} {noun} "
        title += f"(clean {self._format_score(self.clean_score)}): "
        title += f"mean of {trial_count:,} trials" if trial_count > 1 else "one trial"
        title += "" if self.coverage.exact else ", weight coverage 100%"
        columns = [*headings, self.metric, *["95% interval", "range of trials"] * (trial_count > 1)]
        band = compute_trial_interval(scores, self._score_limits)
        rows = [
            [*point, *self._format_score_cells(*statistics)][: len(columns)]
            for point, *statistics in zip(points, scores, *band, strict=True)
        ]
        return Table(title, columns, rows)

    def _format_score_axis(self, ax: Axes) -> None:
        """Draw the clean score, and label the y axis and the title."""
        from hwnoise.plotting.labels import format_quantity
        from hwnoise.plotting.style import escape_label

        ax.axhline(self.clean_score, color="0.5", linestyle=":", linewidth=1, label="clean")
        ax.set_ylabel(format_quantity(self.metric))
        ax.set_title(escape_label(self.source), fontsize="medium")
        scores = np.append(self.scores, self.clean_score)
        positive = scores[np.isfinite(scores) & (scores > 0)]
        is_wide = positive.size and positive.max() > _MIN_LOG_SCALE_RATIO * positive.min()
        if is_wide and self._score_limits[1] > 1 and not (scores < 0).any():
            floor = max(positive.min(), 1e-3 * np.nanmin(self.scores, where=self.scores > 0, initial=np.inf))
            ax.set(yscale="log", ylim=(floor / 1.5, positive.max() * 1.5))
        elif (top := ax.get_ylim()[1]) > (maximum := self._score_limits[1]):
            ax.set_ylim(top=min(top, maximum + 0.03 * (maximum - ax.get_ylim()[0])))

    @property
    def model(self) -> onnx.ModelProto:
        """The ONNX model. A run does not hold a PyTorch module."""
        if "model" not in self.record.arrays:
            raise AttributeError("This run's model is a PyTorch module, which a run does not hold.")
        return onnx.load_model_from_string(self.record.arrays["model"].tobytes())

    @cached_property
    def coverage(self) -> WeightCoverage:
        """The perturbed weight count, and the name, size and reason of each matrix left exact."""
        if "coverage" in self.settings:
            return WeightCoverage.from_json(self.settings["coverage"])
        model, arrays = open_model(self.model, resolve_metric("accuracy")), self.record.arrays
        names = np.array(self.layers)[arrays["is_analog"] if "is_analog" in arrays else slice(None)]
        return model.compute_coverage(
            [index for index, layer in enumerate(model.layers) if layer.name in names]
        )

    @property
    def weight_coverage(self) -> float:
        """The fraction of the model's weights, biases excluded, that this run perturbs."""
        return self.coverage.fraction

    @property
    def exact_weights(self) -> list[str]:
        """The name of each weight matrix that this run leaves exact."""
        return [matrix.name for matrix in self.coverage.exact]

    @property
    def caveats(self) -> list[str]:
        caveats, note = super().caveats, self.coverage.format_note()
        if not self.complete and (names := list_unstored_arguments(self.record)):
            caveats = [*caveats, f"To finish it, pass {', '.join(names)} to hwnoise.resume again."]
        return [*caveats, note] if self.coverage.exact and note not in caveats else caveats

    @property
    def notes(self) -> list[str]:
        arrays, notes = self.record.arrays, super().notes
        if self.record.done[CLEAN_BLOCK]:
            notes.append(_build_clean_score_warning(self.record))
        if any(matrix.reason != NOT_SELECTED for matrix in self.coverage.exact):
            notes.append(self.coverage.format_note())
        layers_by_note: dict[str, list[str]] = {}
        for layer, note in zip(self.layers, arrays["layer_note"], strict=True):
            layers_by_note.setdefault(note.decode(errors="ignore"), []).append(layer)
        notes += [f"{', '.join(layers)}: {note}" for note, layers in layers_by_note.items() if note]
        return [note for note in notes if note]

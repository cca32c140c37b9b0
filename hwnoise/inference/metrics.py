"""The metrics that score a model's outputs, accumulated over batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error

type MetricFunction = Callable[[Any, Any], Any]

IGNORED_CLASS = -100
"""The class index of a target that is not scored, as in PyTorch."""
MAX_GROUP_ELEMENTS = 2**24
"""A metric function is called once with all outputs, unless they have more elements than this."""
_SOFTMAX_BLOCK_ELEMENTS = 2**20


def predict_classes(scores: Array) -> Array:
    """Return the highest-scoring class along the last axis, or -1 where any score is not finite."""
    return np.where(np.isfinite(scores).all(axis=-1), scores.argmax(axis=-1), -1)


class Accumulator(ABC):
    """The score of one variant of a model, from the measurements of its batches in order."""

    group_count = 1
    """The number of groups of batches whose scores were averaged."""

    @abstractmethod
    def add_measurement(self, measurement: Any) -> None: ...

    @abstractmethod
    def compute_score(self) -> float: ...


class Metric(ABC):
    name: str
    higher_is_better: bool | None = None
    """None if the direction is unknown."""
    uses_classes: ClassVar[bool] = False
    """Whether targets are class indices, and outputs are taken before any final softmax."""

    @abstractmethod
    def measure_batch(self, outputs: Array, targets: Any) -> Any:
        """Return a batch's measurement, which does not refer to `outputs`. This is thread-safe."""

    @abstractmethod
    def create_accumulator(self) -> Accumulator: ...


class _MeanAccumulator(Accumulator):
    def __init__(self, transform: Callable[[float], float]) -> None:
        self._transform, self._sum, self._count = transform, 0.0, 0

    def add_measurement(self, measurement: tuple[float, int]) -> None:
        self._sum += measurement[0]
        self._count += measurement[1]

    def compute_score(self) -> float:
        if not self._count:
            raise InputError("No target is scored: each is padding, NaN or equal to ignore_index.")
        # Outputs that overflowed have the worst score, because NaN marks a pending block.
        return math.inf if math.isnan(self._sum) else self._transform(self._sum / self._count)


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:1] + tuple(size for size in shape[1:] if size != 1)


def align_class_scores(outputs: Array, targets: Array) -> Array:
    """Return `outputs` as [*targets.shape, class]. The class axis is the last, or else the second."""
    if outputs.shape == targets.shape and outputs.ndim == 1:
        outputs = outputs[:, None]
    candidates = [outputs, np.moveaxis(outputs, 1, -1)] if outputs.ndim > 1 else []
    for scores in candidates:
        if _squeeze_shape(scores.shape[:-1]) == _squeeze_shape(targets.shape):
            scores = scores.reshape(*targets.shape, -1)
            # A single score is the logit of class 1.
            return np.concatenate([np.zeros_like(scores), scores], -1) if scores.shape[-1] == 1 else scores
    raise InputError(
        f"The targets must hold one class index for each vector of class scores, but a batch has outputs of "
        f"shape {outputs.shape} and targets of shape {targets.shape}."
    )


class Accuracy(Metric):
    name, higher_is_better, uses_classes = "accuracy", True, True

    def measure_batch(self, outputs: Array, targets: Array) -> tuple[float, int]:
        predictions = predict_classes(align_class_scores(outputs, targets))
        return int((predictions == targets).sum()), int((targets != IGNORED_CLASS).sum())

    def create_accumulator(self) -> Accumulator:
        return _MeanAccumulator(float)


class Perplexity(Metric):
    """The exponential of the mean cross-entropy over all scored tokens."""

    name, higher_is_better, uses_classes = "perplexity", False, True

    def measure_batch(self, outputs: Array, targets: Array) -> tuple[float, int]:
        scores, classes = align_class_scores(outputs, targets), targets.ravel()
        scores, rows = scores.reshape(len(classes), -1), np.flatnonzero(classes != IGNORED_CLASS)
        total, block_size = 0.0, max(1, _SOFTMAX_BLOCK_ELEMENTS // scores.shape[1])
        for start in range(0, len(rows), block_size):
            block = rows[start : start + block_size]
            logits = scores[block].astype(np.result_type(scores, np.float32), copy=False)
            with np.errstate(invalid="ignore", over="ignore"):
                logits -= logits.max(axis=1, keepdims=True)
                total -= logits[np.arange(len(block)), classes[block]].sum(dtype=np.float64)
                total += np.log(np.exp(logits, out=logits).sum(axis=1), dtype=np.float64).sum()
        return total, len(rows)

    def create_accumulator(self) -> Accumulator:
        return _MeanAccumulator(lambda entropy: math.exp(entropy) if entropy < 700 else math.inf)


class MeanSquaredError(Metric):
    """The mean over all elements whose target is not NaN."""

    name, higher_is_better = "mse", False

    def measure_batch(self, outputs: Array, targets: Array) -> tuple[float, int]:
        if _squeeze_shape(outputs.shape) != _squeeze_shape(targets.shape):
            raise InputError(
                f'metric="mse" requires targets in the shape of the outputs, but a batch has outputs of '
                f"shape {outputs.shape} and targets of shape {targets.shape}."
            )
        is_scored = ~np.isnan(targets)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.subtract(outputs.reshape(targets.shape), targets, dtype=np.float64)
            return float(np.square(errors, out=errors).sum(where=is_scored)), int(is_scored.sum())

    def create_accumulator(self) -> Accumulator:
        return _MeanAccumulator(float)


class FunctionMetric(Metric):
    """A user's `function(outputs, targets)`, whose arguments are first passed to `convert_argument`."""

    def __init__(self, function: MetricFunction, higher_is_better: bool | None) -> None:
        self._function, self.higher_is_better = function, higher_is_better
        name = str(getattr(function, "__name__", type(function).__name__))
        self.name = name if name.isidentifier() else "score"
        self.convert_argument: Callable[[Array], Any] = np.asarray

    def measure_batch(self, outputs: Array, targets: Array | None) -> tuple[Array, Array | None]:
        return outputs.copy(), targets

    def create_accumulator(self) -> Accumulator:
        return _FunctionAccumulator(self)

    def call_function(self, outputs: Array, targets: Array | None) -> float:
        result = self._function(
            self.convert_argument(outputs), None if targets is None else self.convert_argument(targets)
        )
        try:
            score = float(result.item() if hasattr(result, "item") else result)
        except TypeError, ValueError, RuntimeError:
            shape = getattr(result, "shape", None)
            description = f"{result!r:.60}" if shape is None else f"an array of shape {tuple(shape)}"
            raise InputError(f"The metric function must return one number, not {description}.") from None
        if math.isnan(score):
            cause = "finite" if np.isfinite(outputs).all() else "non-finite"
            raise InputError(
                f"The metric function returned NaN for {cause} outputs of shape {outputs.shape}; "
                "it must return a number."
            )
        return score


class _FunctionAccumulator(Accumulator):
    """Joins batches, because a metric such as F1 or a correlation is not the mean over batches."""

    def __init__(self, metric: FunctionMetric) -> None:
        self._metric, self._element_count, self.group_count = metric, 0, 0
        self._pending: list[tuple[Array, Any]] = []
        self._sum, self._sample_count = 0.0, 0

    def add_measurement(self, measurement: tuple[Array, Any]) -> None:
        if self._pending and (
            self._element_count + measurement[0].size > MAX_GROUP_ELEMENTS
            or [np.shape(part)[1:] for part in measurement]
            != [np.shape(part)[1:] for part in self._pending[0]]
        ):
            self._score_group()
        self._pending.append(measurement)
        self._element_count += measurement[0].size

    def _score_group(self) -> None:
        outputs, targets = zip(*self._pending, strict=True)
        self._pending, self._element_count = [], 0
        joined = np.concatenate(outputs)
        score = self._metric.call_function(joined, None if targets[0] is None else np.concatenate(targets))
        self._last_score, self.group_count = score, self.group_count + 1
        self._sum += score * len(joined)
        self._sample_count += len(joined)

    def compute_score(self) -> float:
        if self._pending:
            self._score_group()
        return self._last_score if self.group_count == 1 else self._sum / self._sample_count


_METRIC_TYPES = {metric.name: metric for metric in (Accuracy, MeanSquaredError, Perplexity)}


def resolve_metric(metric: object, higher_is_better: bool | None = None) -> Metric:
    """Return the metric for a name or a function."""
    if callable(metric) and not isinstance(metric, type):
        return FunctionMetric(metric, higher_is_better)
    if not isinstance(metric, str) or metric not in _METRIC_TYPES:
        raise build_unknown_name_error("metric", metric, [*_METRIC_TYPES, "or a function (outputs, targets)"])
    if higher_is_better not in (None, (resolved := _METRIC_TYPES[metric]()).higher_is_better):
        raise InputError(f"higher_is_better={higher_is_better} contradicts metric={metric!r}.")
    return resolved

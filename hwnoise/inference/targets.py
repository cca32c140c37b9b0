"""Validation of targets, and the conventions for ignored targets, padding and next-token labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.inference.batches import Batch, Inputs, name_inputs
from hwnoise.inference.metrics import IGNORED_CLASS, FunctionMetric, Metric, Perplexity


class TargetConverter:
    """Converts a batch's targets to those that `metric` scores, after `inspect_batch` has seen them all."""

    def __init__(self, metric: Metric, ignore_index: int, input_names: Sequence[str]) -> None:
        self._metric, self._ignore_index, self._input_names = metric, ignore_index, input_names
        self.is_shifted = metric.uses_classes
        """Whether the targets are the input tokens, so that each position is scored on the next token."""
        self.max_class = -1

    def _find_tokens(self, inputs: Inputs) -> Array | None:
        tokens = inputs.get("input_ids")
        if tokens is None and isinstance(self._metric, Perplexity):
            tokens = next(iter(inputs.values()))
        is_sequence = isinstance(tokens, np.ndarray) and tokens.ndim == 2 and tokens.dtype.kind in "iu"
        return tokens if is_sequence and "decoder_input_ids" not in inputs else None

    def _find_padding(self, inputs: Inputs, targets: Array) -> Array:
        """Return where the attention mask is 0, if the targets are per token."""
        mask: Any = inputs.get(
            "decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask"
        )
        is_per_token = targets.ndim == 2 if self._metric.uses_classes else targets.ndim > 2
        if is_per_token and np.shape(mask) == targets.shape[:2]:
            return np.asarray(mask == 0).reshape(mask.shape + (1,) * (targets.ndim - 2))
        return np.zeros((1,) * targets.ndim, bool)

    def _read_targets(self, batch: Batch, inputs: Inputs) -> Array:
        targets = self._find_tokens(inputs) if batch.targets is None else batch.targets
        if targets is None:
            tokens = ", or token ids as inputs" if isinstance(self._metric, Perplexity) else ""
            raise InputError(f"metric={self._metric.name!r} requires targets{tokens}.")
        is_column = self._metric.uses_classes and targets.shape[1:] == (1,)
        return targets[:, 0] if is_column else targets

    def inspect_batch(self, batch: Batch) -> None:
        if isinstance(self._metric, FunctionMetric):
            return
        targets = self._read_targets(batch, inputs := name_inputs(batch.inputs, self._input_names))
        if not self._metric.uses_classes:
            is_float = targets.dtype.kind == "f"
            validate_array("targets", np.where(np.isnan(targets), 0, targets) if is_float else targets)
            return
        classes = validate_array("labels", targets)
        is_scored = (classes != self._ignore_index) & ~self._find_padding(inputs, targets)
        if (is_invalid := is_scored & ((classes % 1 != 0) | (classes < 0) | (classes >= 2**31))).any():
            raise InputError(
                f"labels must be integers from 0, or ignore_index={self._ignore_index}, "
                f"but label {is_invalid.argmax()} is {classes.flat[is_invalid.argmax()]:g}."
            )
        self.max_class = max(self.max_class, int(classes.max(where=is_scored, initial=-1)))
        tokens = self._find_tokens(inputs)
        if tokens is None or tokens.shape != classes.shape or (is_scored & (tokens != classes)).any():
            self.is_shifted = False

    def convert_targets(self, batch: Batch) -> Any:
        if isinstance(self._metric, FunctionMetric):
            return batch.targets
        targets = self._read_targets(batch, inputs := name_inputs(batch.inputs, self._input_names))
        is_padding = self._find_padding(inputs, targets)
        if not self._metric.uses_classes:
            return np.where(is_padding, np.nan, targets) if is_padding.any() else targets
        classes = targets.astype(np.int64)
        classes[is_padding | (classes == self._ignore_index)] = IGNORED_CLASS
        if self.is_shifted:
            classes = np.roll(classes, -1, axis=1)
            classes[:, -1] = IGNORED_CLASS
            # With left padding, the first token has no context.
            classes[np.broadcast_to(is_padding, classes.shape)] = IGNORED_CLASS
        return classes

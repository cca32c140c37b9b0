"""Scores a model on its data, batch by batch: with clean weights, perturbed weights or analog layers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key
from hwnoise.inference.batches import Batch, BatchSource, Inputs, count_samples, get_sample_noun
from hwnoise.inference.engines.base import AnalogLayers, Perturbation, split_range
from hwnoise.inference.engines.layer_by_layer import run_layer_by_layer, sample_layer_inputs
from hwnoise.inference.metrics import (
    MAX_GROUP_ELEMENTS,
    FunctionMetric,
    Metric,
    align_class_scores,
)
from hwnoise.inference.model import Model, ModelProfile
from hwnoise.inference.targets import TargetConverter

_CALIBRATION_SAMPLE_COUNT = 256
_MAX_RETAINED_OUTPUTS = 2**26
"""The output elements that all variants of one pass may retain for a metric function."""
_MAX_CACHED_OUTPUTS = 2**22


class AnalogEvaluation(NamedTuple):
    score: float
    clipped_fractions: dict[int, float]
    output_error: float
    """The rms change of the outputs over the clean outputs' standard deviation; NaN unless requested."""


class Evaluator:
    """A model, its data and a metric. The constructor reads the data once, but does not run the model."""

    def __init__(
        self,
        model: Model,
        inputs: Any,
        targets: Any,
        metric: Metric,
        ignore_index: int,
        batch_size: int | None,
    ) -> None:
        self.model, self.metric, self._batch_size = model, metric, batch_size
        self.settings = {"ignore_index": ignore_index, "batch_size": batch_size}
        self.source = BatchSource(inputs, targets, model.validate_inputs, model.required_input_count)
        self.targets = TargetConverter(metric, ignore_index, model.input_names)
        self.sample_count, self.metric_group_count = 0, 1
        self._clean_outputs: list[Array] = []
        self.source.visit_batches(self._inspect_batch)
        if isinstance(metric, FunctionMetric) and self.source.has_tensors:
            metric.convert_argument = model.convert_array

    def _inspect_batch(self, batch: Batch) -> None:
        if not self.sample_count:
            self.first_batch, self.sample_noun = batch, get_sample_noun(batch.inputs)
        self.sample_count += count_samples(batch.inputs)
        self.targets.inspect_batch(batch)

    def _convert_batch(self, batch: Batch) -> Batch:
        return Batch(batch.inputs, self.targets.convert_targets(batch))

    @cached_property
    def profile(self) -> ModelProfile:
        """The result of running the first samples, which also validates the targets against the outputs."""
        profile = self.model.profile_model(batch := self._convert_batch(self.first_batch))
        if self.metric.uses_classes:
            count = align_class_scores(profile.outputs, batch.targets[:1]).shape[-1]
            if self.targets.max_class >= count:
                raise InputError(
                    f"The model has {count} classes, so labels are 0 to {count - 1}, "
                    f"but one label is {self.targets.max_class}."
                )
        return profile

    @property
    def class_count(self) -> int:
        """The number of classes; 0 if the metric has none."""
        if not self.metric.uses_classes:
            return 0
        targets = self.targets.convert_targets(self.first_batch.select_samples(slice(1)))
        return int(align_class_scores(self.profile.outputs, targets).shape[-1])

    @property
    def batch_size(self) -> int | None:
        """The maximum sample count of a pass; None for the batches of a loader, as they are."""
        max_size = self.profile.max_batch_size
        return self._batch_size or (None if self.source.arrays is None else max_size)

    def _split_perturbations(self, perturbations: Sequence[Perturbation]) -> Iterator[list[Perturbation]]:
        """Yield the perturbations of each pass. Only a metric function needs several passes."""
        retained_count = min(MAX_GROUP_ELEMENTS, self.profile.outputs.size * self.sample_count)
        limit = _MAX_RETAINED_OUTPUTS // retained_count if isinstance(self.metric, FunctionMetric) else 2**62
        group: list[Perturbation] = []
        count = 0
        for item in perturbations:
            for block in split_range(len(item.factors), limit):
                if count + len(factors := item.factors[block]) > limit:
                    yield group
                    group, count = [], 0
                group.append(replace(item, factors=factors))
                count += len(factors)
        yield group

    def _score_variants(self, perturbations: Sequence[Perturbation]) -> list[float]:
        variant_count = 1 + sum(len(item.factors) for item in perturbations)
        accumulators = [self.metric.create_accumulator() for _ in range(variant_count)]

        def measure_batch(batch: Batch) -> None:
            for block in self.model.measure_perturbations(self._convert_batch(batch), perturbations):
                for accumulator, measurement in zip(accumulators, block, strict=True):
                    accumulator.add_measurement(measurement)

        self.source.visit_batches(measure_batch, self.batch_size)
        scores = [accumulator.compute_score() for accumulator in accumulators]
        self.metric_group_count = accumulators[0].group_count
        if not math.isfinite(scores[0]):
            raise InputError(
                f"The {self.metric.name} with exact weights is {scores[0]}; check the model's outputs."
            )
        return scores

    def score_perturbations(self, perturbations: Sequence[Perturbation] = ()) -> tuple[float, list[Array]]:
        """Return the clean score, and each perturbation's score at each of its factors."""
        passes = [self._score_variants(group) for group in self._split_perturbations(perturbations)]
        scores = np.concatenate([variants[1:] for variants in passes])
        bounds = np.cumsum([len(item.factors) for item in perturbations], dtype=int)
        return passes[0][0], np.split(scores, bounds)[:-1]

    def _get_clean_outputs(self, index: int, inputs: Inputs) -> Array:
        if index < len(self._clean_outputs):
            return self._clean_outputs[index]
        outputs = self.model.compute_outputs(inputs)
        if index == len(self._clean_outputs) and outputs.size * (index + 1) <= _MAX_CACHED_OUTPUTS:
            self._clean_outputs.append(outputs)
        return outputs

    def _run_analog_pass(self, layers: AnalogLayers, measures_error: bool) -> AnalogEvaluation:
        accumulator, clipped = self.metric.create_accumulator(), dict.fromkeys(layers, 0.0)
        sums, index = np.zeros(4), 0

        def run_batch(batch: Batch) -> None:
            nonlocal index
            outputs, fractions = self.model.compute_analog_outputs(
                batch.inputs, _address_batch(layers, index)
            )
            accumulator.add_measurement(
                self.metric.measure_batch(outputs, self.targets.convert_targets(batch))
            )
            for position, fraction in fractions.items():
                clipped[position] += fraction * (count_samples(batch.inputs) / self.sample_count)
            if measures_error:
                np.add(
                    sums, _sum_error_moments(outputs, self._get_clean_outputs(index, batch.inputs)), out=sums
                )
            index += 1

        self.source.visit_batches(run_batch, self.batch_size)
        error = math.nan
        if measures_error:
            mean_square_error, mean, mean_square = sums[1:] / sums[0]
            error = math.sqrt(mean_square_error / (max(0, mean_square - mean**2) or 1))
        return AnalogEvaluation(accumulator.compute_score(), clipped, error)

    def score_analog(
        self, layers: AnalogLayers, reused: Mapping[int, int], *, measures_error: bool = False
    ) -> AnalogEvaluation:
        """Return the score with `layers` in hardware. `reused` is as for `run_layer_by_layer`."""
        self.model.select_layers(list(layers))
        if reused:
            layers = run_layer_by_layer(self._run_layers, layers, reused)
        return self._run_analog_pass(layers, measures_error)

    def _run_layers(self, layers: AnalogLayers) -> None:
        """Repeat the products of `_run_analog_pass`, without scoring the outputs."""
        indices = iter(range(self.sample_count))
        self.source.visit_batches(
            lambda batch: self.model.compute_analog_outputs(
                batch.inputs, _address_batch(layers, next(indices))
            ),
            self.batch_size,
        )

    def sample_layer_inputs(
        self, positions: Sequence[int], inputs: Array | None, key: Key
    ) -> dict[int, Array]:
        """Return input vectors of each layer, from `inputs` or else from up to 256 samples of the data."""
        batches, count = [], 0

        def collect_batch(batch: Batch) -> None:
            nonlocal count
            if count < _CALIBRATION_SAMPLE_COUNT:
                step = -(-count_samples(batch.inputs) // _CALIBRATION_SAMPLE_COUNT)
                batches.append(batch.select_samples(slice(None, None, step)))
                count += count_samples(batches[-1].inputs)

        if inputs is None:
            self.source.visit_batches(collect_batch)
        else:
            batches.append(Batch(self.model.validate_inputs({0: inputs}), None))

        def run_samples(layers: AnalogLayers) -> None:
            for batch in batches:
                for rows in split_range(count_samples(batch.inputs), self.profile.max_batch_size):
                    self.model.compute_analog_outputs(batch.select_samples(rows).inputs, layers)

        self.model.select_layers(positions)
        return sample_layer_inputs(
            run_samples, {index: self.model.layers[index].matrix for index in positions}, key
        )


def _address_batch(layers: AnalogLayers, index: int) -> AnalogLayers:
    """Return `layers` with the read noise of the batch `index`."""
    return {
        position: replace(layer, key=derive_key(layer.key, "batch", index)) if index else layer
        for position, layer in layers.items()
    }


def _sum_error_moments(outputs: Array, clean_outputs: Array) -> list[float]:
    """Return the element count, the squared error, and the clean sum and sum of squares."""
    is_valid = np.isfinite(clean_outputs)  # a masked logit is -inf
    clean = clean_outputs[is_valid].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        squared_error = float(np.square(outputs[is_valid] - clean).sum())
    return [
        clean.size,
        math.inf if math.isnan(squared_error) else squared_error,
        clean.sum(),
        float(clean @ clean),
    ]

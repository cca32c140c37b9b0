"""Runs a chain of layers in the compiled kernels.

A sweep computes the layers before the perturbed one once. That layer is linear in its weights, so its output
for every factor is clean + factor * delta, and only the remaining layers run once per factor. With many
factors, the first of those is updated at the breakpoints of its inputs instead.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.analog_products import build_analog_product, run_analog_blocks
from hwnoise.inference.engines.base import (
    AnalogLayers,
    AnalogScores,
    Measurements,
    Perturbation,
    choose_batch_size,
    split_range,
)
from hwnoise.inference.engines.chain_breakpoints import MAX_FACTOR_COUNT, BreakpointStage, is_worthwhile
from hwnoise.inference.engines.chain_plan import ChainPlan
from hwnoise.inference.engines.chain_stage import ChainStage
from hwnoise.inference.engines.products import DirectProduct, Scratch, from_panels
from hwnoise.inference.metrics import IGNORED_CLASS, Accuracy, Metric
from hwnoise.kernels.layers.panels import compute_argmax
from hwnoise.kernels.layers.rows import PANEL
from hwnoise.kernels.pool import map_blocks
from hwnoise.kernels.tensors.panels import gather_vectors

MAX_FEATURE_COUNT = 2**18
"""Per image and layer. A wider panel does not fit in the cache, and ONNX Runtime is then faster."""
_BLOCK_ROWS = 3 * 2**20 // (4 * PANEL)
"""The target output rows per kernel call: enough to amortize the call, and few enough to stay cached."""
_MIN_BLOCK_COUNT = 32


class ChainEngine:
    def __init__(self, plan: ChainPlan) -> None:
        self._scratch, self._class_rows, entry = Scratch(), plan.class_rows, plan.entry
        self._stages = [ChainStage(*stage, self._scratch) for stage in plan.stages]
        self._breakpoint_stages: dict[int, BreakpointStage] = {}
        self._feature_count = entry.stride
        is_rescaled = (entry.scale != 1).any() or entry.shift.any()
        self._input_affine = np.array([entry.scale, entry.shift], np.float32) if is_rescaled else None

    def _split_images(self, images: Array) -> list[slice]:
        max_rows = max(self._feature_count, *(stage.product.row_count for stage in self._stages))
        panel_count = min(2 * _BLOCK_ROWS // max_rows, len(images) // (PANEL * _MIN_BLOCK_COUNT))
        return split_range(len(images), PANEL * max(1, panel_count))

    def _load_panels(self, images: Array) -> Array:
        items = images.reshape(len(images), -1)
        if self._input_affine is not None:
            items = items * self._input_affine[0] + self._input_affine[1]
        return self._gather_panels(np.require(items, np.float32, ["C", "W"]), "source")

    def _gather_panels(self, vectors: Array, buffer_name: str) -> Array:
        panels = self._scratch.get_rows(buffer_name, -(-len(vectors) // PANEL), vectors.shape[1])
        gather_vectors(vectors, panels)
        return panels

    def _predict_classes(self, source: Array, first_stage: int) -> Array:
        """Return the class of each lane, or NaN, from the input panels of the stage `first_stage`."""
        for stage in self._stages[first_stage:]:
            source = stage.run_panels(source)
        predictions = np.empty((len(source), PANEL), np.float32)
        compute_argmax(source, self._class_rows, predictions)
        return predictions.ravel()

    def _count_cached_panels(self, stage_index: int) -> int:
        """Return the number of output panels of a stage that the later stages should process at once."""
        stage, *later_stages = self._stages[stage_index:]
        return max(
            1, _BLOCK_ROWS // max([stage.row_count, *(item.product.row_count for item in later_stages)])
        )

    def compute_scores(self, images: Array) -> Array:
        return self.compute_analog_scores(images, {})[0]

    def compute_analog_scores(self, images: Array, layers: AnalogLayers) -> AnalogScores:
        products = {}
        for index, layer in layers.items():
            layout, output_stage = self._stages[index].layout, self._stages[index].output_stage
            direct = DirectProduct(layout, len(output_stage.bias))
            products[index] = build_analog_product(layer, direct, output_stage)

        def run_block(block: slice) -> AnalogScores:
            source, image_count, clipped = self._load_panels(images[block]), len(images[block]), {}
            for index, stage in enumerate(self._stages):
                if product := products.get(index):
                    out, clips = product.read_panels(source, block.start // PANEL, image_count, self._scratch)
                    clipped[index] = float(clips.sum(dtype=float)) / product.reading_count
                    source = stage.activate_panels(out, product=product.direct)
                else:
                    source = stage.run_panels(source)
            return from_panels(source[:, self._class_rows], image_count), clipped

        return run_analog_blocks(run_block, self._split_images(images), layers)

    def measure_perturbations(
        self, images: Array, labels: Array, perturbations: Sequence[Perturbation], metric: Metric
    ) -> Measurements:
        assert isinstance(metric, Accuracy)
        errors = map_blocks(lambda item: self._stages[item.layer].pack_weights(item.error), perturbations)
        updaters = [self._select_breakpoint_stage(item) for item in perturbations]
        # Images of one class have similar zero patterns, and the kernels skip rows that are entirely zero.
        order = np.argsort(labels, kind="stable")

        def run_block(block: slice) -> Array:
            source, block_labels, counts = self._load_panels(images[order[block]]), labels[order[block]], {}
            for layer_index, stage in enumerate(self._stages):
                clean = stage.multiply_panels(source, "clean")
                for index, perturbation in enumerate(perturbations):
                    if perturbation.layer == layer_index:
                        delta = stage.multiply_panels(source, "delta", errors[index])
                        if updater := updaters[index]:
                            classes = self._sweep_breakpoints(clean, delta, perturbation, updater)
                        else:
                            classes = self._sweep_factors(clean, delta, layer_index, perturbation.factors)
                        counts[index] = (classes[:, : len(block_labels)] == block_labels).sum(axis=1)
                source = stage.activate_panels(clean, "source")
            classes = self._predict_classes(source, len(self._stages))[: len(block_labels)]
            clean_count = [np.count_nonzero(classes == block_labels)]
            return np.concatenate([clean_count, *(counts[key] for key in sorted(counts))])

        totals = np.sum(map_blocks(run_block, self._split_images(images)), axis=0)
        label_count = int((labels != IGNORED_CLASS).sum())
        return [[(total, label_count) for total in totals.tolist()]]

    def _select_breakpoint_stage(self, perturbation: Perturbation) -> BreakpointStage | None:
        index = perturbation.layer
        stage, *later_stages = self._stages[index:]
        if not (later_stages and is_worthwhile(stage, later_stages[0], perturbation.factors)):
            return None
        if index not in self._breakpoint_stages:
            self._breakpoint_stages[index] = BreakpointStage(stage, later_stages[0], self._scratch)
        return self._breakpoint_stages[index]

    def _sweep_factors(self, clean: Array, delta: Array, stage_index: int, factors: Array) -> Array:
        """Return the classes[factor, lane] for the output clean + factor * delta of a stage."""
        stage, classes = self._stages[stage_index], []
        for batch in split_range(len(factors), max(1, self._count_cached_panels(stage_index) // len(clean))):
            source = stage.activate_panels(clean, delta=delta, factors=factors[batch].astype(np.float32))
            classes.append(self._predict_classes(source, stage_index + 1))
        return np.concatenate(classes).reshape(len(factors), -1)

    def _sweep_breakpoints(
        self, clean: Array, delta: Array, perturbation: Perturbation, updater: BreakpointStage
    ) -> Array:
        """Return the result of `_sweep_factors`."""
        index, factors = perturbation.layer, perturbation.factors.astype(np.float32)
        classes, order = np.empty((len(factors), len(clean), PANEL), np.float32), np.argsort(-factors)
        groups = [
            order[part]
            for part in split_range(len(order), choose_batch_size(len(order), MAX_FACTOR_COUNT, 1))
        ]
        for panel, group in itertools.product(range(len(clean)), groups):
            chunks = updater.compute_features(clean[panel], delta[panel], factors[group])
            if chunks is None:
                panels = clean[panel : panel + 1], delta[panel : panel + 1]
                classes[group, panel] = self._sweep_factors(*panels, index, factors[group])
            else:
                by_lane = [part for chunk in chunks for part in self._predict_from_features(chunk, index + 1)]
                classes[group, panel] = np.concatenate(by_lane).reshape(PANEL, -1).T
        return classes.reshape(len(factors), -1)

    def _predict_from_features(self, features: Array, stage_index: int) -> Iterator[Array]:
        """Yield the classes for features[lane, row], which are the activated outputs of a stage."""
        for lanes in split_range(len(features), PANEL * self._count_cached_panels(stage_index)):
            source = self._gather_panels(features[lanes], "activation")
            yield self._predict_classes(source, stage_index + 1)[: len(features[lanes])]

"""Runs any model in ONNX Runtime, split into segments at the layers that an experiment modifies.

As in a chain, a sweep runs the segments before the perturbed layer once and forms that layer's output as
clean + factor * delta. A tied or recurrent layer is not linear in its weights, so the model is rerun from its
first use, with the weights as inputs. With `MapKernels`, the convolutions of a segment run in those.
"""

import functools
import itertools
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import onnx

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.engines.analog_products import run_analog_blocks
from hwnoise.inference.engines.base import (
    AnalogLayers,
    AnalogScores,
    Measurements,
    Perturbation,
    choose_batch_size,
    split_range,
)
from hwnoise.inference.engines.map_kernels import MapKernels
from hwnoise.inference.engines.map_steps import Subgraph
from hwnoise.inference.engines.node_products import build_node_product
from hwnoise.inference.engines.probe import Probe, build_feed
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.engines.tensor_product import bind_use
from hwnoise.inference.graph import Graph, Session, Tensors, list_inputs
from hwnoise.inference.layers import Layer
from hwnoise.inference.metrics import Metric
from hwnoise.inference.tied_weights import TiedUse
from hwnoise.inference.weight_uses import get_first_output
from hwnoise.kernels.pool import get_thread_count, map_blocks

_BATCH_FEATURE_COUNT = 2**19
"""The target element count of a batch's largest tensor."""
_MAX_RESIDENT_WEIGHTS = 2**25
_MIN_BLOCK_COUNT = 8
_PERTURBED_SUFFIX = "/perturbed_weights"
_MAX_BATCH_SIZE = 256

type _Rerun = Callable[[Tensors], Iterator[Tensors]]
"""Maps the tensors of a clean pass to those of each factor."""


class SplitEngine:
    def __init__(
        self,
        graph: Graph,
        layers: list[Layer],
        cuts: Sequence[int],
        probe: Probe,
        images: Array,
        kernels: MapKernels | None = None,
    ) -> None:
        self._kernels, self._build_runtime_engine = (
            kernels,
            functools.partial(SplitEngine, graph, layers, cuts, probe, images),
        )
        self._graph, self._layers, self._probe, self._scratch = graph, layers, probe, Scratch()
        node_indices = {name: index for index, node in enumerate(graph.nodes) for name in node.output}
        self._node_indices = node_indices
        self._uses: dict[str, list[tuple[int, TiedUse]]] = {}
        """The (layer index, use) of each weight input of a cut node, by the node's output."""
        for index in cuts:
            for tied in layers[index].uses:
                self._uses.setdefault(tied.use.output, []).append((index, tied))
        self._cuts = sorted(self._uses, key=node_indices.__getitem__)
        self._bounds = [0, *(node_indices[cut] + 1 for cut in self._cuts), len(graph.nodes)]
        self._segment_count = len(self._cuts) + 1
        self._cut_nodes = [self._uses[cut][0][1].use.node for cut in self._cuts]
        self._weight_sessions: dict[int, Subgraph] = {}
        self._segments: dict[tuple[int, int | None, bool], Subgraph] = {}
        self._sessions: dict[tuple[object, ...], Session] = {}
        max_size = min(_BATCH_FEATURE_COUNT // probe.max_feature_count, _MAX_BATCH_SIZE)
        self._batch_size = (
            kernels.batch_size if kernels else choose_batch_size(len(images), max_size, _MIN_BLOCK_COUNT)
        )
        if not self._accepts_batch(images[: self._batch_size]):
            self._segments, self._sessions, self._kernels = {}, {}, None
            self._batch_size = probe.batch_size

    def _accepts_batch(self, images: Array) -> bool:
        """Return whether the model computes correct scores with its batch size set to len(images)."""
        if not self._probe.has_static_batch or len(images) == self._probe.batch_size:
            return True
        with suppress(InputError):
            return self._probe.matches_scores(images, self._score_batch(images))
        return False

    def _get_segment(self, start: int, stop: int | None = None, with_layers: bool = True) -> Subgraph:
        """Return segment `start`, which ends with that cut layer (if `with_layers`), or with the scores.

        With `stop`, segments start to stop - 1 are joined, and output only what later segments read.
        """
        if (key := (start, stop, with_layers)) not in self._segments:
            graph = self._graph
            first, end = self._bounds[start], self._bounds[stop or start + 1]
            cut_names = {*self._cuts, *map(get_first_output, self._cut_nodes)}
            nodes = [
                node
                for node in graph.nodes[first:end]
                if with_layers or get_first_output(node) not in cut_names
            ]
            required = {graph.score_name, *(name for node in graph.nodes[end:] for name in list_inputs(node))}
            if stop is None:
                required |= {*self._cuts, *(name for node in self._cut_nodes for name in list_inputs(node))}
            outputs = [name for node in nodes for name in node.output if name in required]
            self._segments.setdefault(key, self._build_subgraph(nodes, outputs))
        return self._segments[key]

    def _build_subgraph(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Subgraph:
        if self._kernels:
            return self._kernels.plan.split_nodes(nodes, outputs, self._get_session)
        return self._get_session(nodes, outputs)

    def _get_session(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Session:
        """Return one session for all segments with these nodes, since it holds a copy of the weights."""
        if (key := (*((*node.input, *node.output) for node in nodes), *outputs)) not in self._sessions:
            session = Session(self._graph, nodes, outputs)
            if self._probe.has_static_batch:
                session.replace_batch_size(self._probe.batch_size, self._batch_size)
            self._sessions.setdefault(key, session)
        return self._sessions[key]

    def _get_weight_session(self, layer_index: int) -> Subgraph:
        """Return the model from the segment of the layer's first use, with the layer's weights as inputs."""
        if layer_index not in self._weight_sessions:
            nodes, uses = list(self._graph.nodes), [tied.use for tied in self._layers[layer_index].uses]
            indices = [self._node_indices[use.reader_id[0]] for use in uses]
            for index, use in zip(indices, uses, strict=True):
                nodes[index] = deepcopy(nodes[index])
                nodes[index].input[use.reader[1]] = use.tensor + _PERTURBED_SUFFIX
            start = self._bounds[bisect_right(self._bounds, min(indices)) - 1]
            self._weight_sessions[layer_index] = self._build_subgraph(nodes[start:], [self._graph.score_name])
        return self._weight_sessions[layer_index]

    def _build_weight_rerun(self, perturbation: Perturbation) -> _Rerun:
        session, cast = self._get_weight_session(perturbation.layer), self._graph.cast_precision
        uses = {tied.use.tensor + _PERTURBED_SUFFIX: tied for tied in self._layers[perturbation.layer].uses}
        errors = {name: tied.build_tensor(perturbation.error) for name, tied in uses.items()}

        def rerun_model(clean: Tensors) -> Iterator[Tensors]:
            for factor in perturbation.factors.tolist():
                with np.errstate(over="ignore", invalid="ignore"):
                    weights = {name: cast(uses[name].use.weights + factor * errors[name]) for name in uses}
                yield session.run(ChainMap(weights, clean))

        return rerun_model

    def _build_linear_rerun(self, perturbation: Perturbation) -> _Rerun:
        layer = self._layers[perturbation.layer]
        product: Subgraph
        if self._kernels and layer in self._kernels.convolutions:
            product = self._kernels.build_error_step(layer, perturbation.error)
        else:
            product = _build_error_session(self._graph, layer, perturbation.error)
        tail = self._get_segments_after(perturbation.layer)

        def rerun_tail(clean: Tensors) -> Iterator[Tensors]:
            ((name, delta),) = product.run(clean).items()
            output = np.empty_like(clean[name])
            for factor in perturbation.factors.tolist():
                with np.errstate(over="ignore", invalid="ignore"):
                    np.add(np.multiply(delta, factor, out=output), clean[name], out=output)
                yield _rerun_segments(tail, clean, {name: output})

        return rerun_tail

    def _get_segments_after(self, layer_index: int) -> list[Subgraph]:
        """Return the rest of the model in few sessions, because ONNX Runtime cannot fuse across a cut.

        A small model gets one session per layer. A large one gets spans of 1, 2, 4... segments, which are
        reused between layers, so that memory holds only a few copies of the weights.
        """
        start, count, spans = self._cuts.index(self._layers[layer_index].output) + 1, self._segment_count, []
        shared = self._kernels.convolutions if self._kernels else {}
        weight_count = sum(layer.weights.size for layer in self._layers if layer not in shared)
        is_small = weight_count * count <= _MAX_RESIDENT_WEIGHTS
        while start < count:
            stop = count if is_small else min(count, start + (start & -start))
            spans.append(self._get_segment(start, stop if stop > start + 1 else None))
            start = stop
        return spans

    def _extract_scores(self, tensors: Tensors, image_count: int) -> Array:
        return self._probe.extract_scores(tensors, self._batch_size)[:image_count]

    def _run_clean_pass(self, images: Array) -> Tensors:
        tensors = build_feed(self._graph, images, self._batch_size)
        for index in range(self._segment_count):
            tensors |= self._get_segment(index).run(tensors)
        return tensors

    def _score_batch(self, images: Array) -> Array:
        return self._extract_scores(self._run_clean_pass(images), len(images))

    def compute_scores(self, images: Array) -> Array:
        batches = [images[block] for block in split_range(len(images), self._batch_size)]
        return np.concatenate(map_blocks(self._score_batch, batches))

    def measure_perturbations(
        self, images: Array, targets: Any, perturbations: Sequence[Perturbation], metric: Metric
    ) -> Measurements:
        def build_rerun(item: Perturbation) -> _Rerun:
            is_linear = self._layers[item.layer].is_single_product
            return self._build_linear_rerun(item) if is_linear else self._build_weight_rerun(item)

        def measure_variants(job: tuple[tuple[slice, Tensors], _Rerun]) -> list[Any]:
            (block, clean), rerun = job
            batch_targets = None if targets is None else targets[block]
            scores = (self._extract_scores(tensors, len(images[block])) for tensors in rerun(clean))
            return [metric.measure_batch(variant, batch_targets) for variant in scores]

        def measure_blocks(blocks: Sequence[slice]) -> Measurements:
            passes = map_blocks(lambda block: (block, self._run_clean_pass(images[block])), blocks)
            results = map_blocks(measure_variants, [(item, rerun) for rerun in reruns for item in passes])
            return [list(itertools.chain(*results[index :: len(blocks)])) for index in range(len(blocks))]

        reruns: list[_Rerun] = [lambda clean: iter([clean]), *map_blocks(build_rerun, perturbations)]
        blocks, thread_count = split_range(len(images), self._batch_size), get_thread_count()
        # Each thread takes whole blocks. The remaining blocks are shared out by perturbation.
        whole_count = len(blocks) - len(blocks) % thread_count
        groups = map_blocks(measure_blocks, [[block] for block in blocks[:whole_count]])
        return list(itertools.chain(*groups, measure_blocks(blocks[whole_count:])))

    @functools.cached_property
    def _runtime_engine(self) -> SplitEngine:
        return self._build_runtime_engine()

    def compute_analog_scores(self, images: Array, layers: AnalogLayers) -> AnalogScores:
        if self._kernels:  # the read noise is addressed by batch, so it must not depend on their batch size
            return self._runtime_engine.compute_analog_scores(images, layers)
        products = []
        for cut in self._cuts:
            bound = [bind_use(self._layers[index], tied, layers[index]) for index, tied in self._uses[cut]]
            products.append(build_node_product(bound, self._probe.shapes, self._scratch))
        *segments, last = (self._get_segment(index, with_layers=False) for index in range(len(products) + 1))

        def run_block(block: slice) -> AnalogScores:
            tensors, clipped = (
                build_feed(self._graph, images[block], self._batch_size),
                dict.fromkeys(layers, 0.0),
            )
            image_count, block_index = len(images[block]), block.start // self._batch_size
            for segment, product, cut in zip(segments, products, self._cuts, strict=True):
                tensors |= segment.run(tensors)
                outputs, fractions = product.run_node(ChainMap(tensors, self._graph.constants), block_index)
                tensors |= outputs
                for index, tied in self._uses[cut]:
                    fraction = fractions[tied.use.weight_index]
                    clipped[index] += fraction * image_count / len(self._layers[index].uses)
            return self._extract_scores(tensors | last.run(tensors), image_count), clipped

        return run_analog_blocks(run_block, split_range(len(images), self._batch_size), layers)


def _rerun_segments(segments: list[Subgraph], clean: Tensors, modified: Tensors) -> Tensors:
    """Return all tensors after propagating `modified`. Segments that do not depend on it are skipped."""
    for segment in segments:
        if not modified.keys().isdisjoint(segment.inputs):
            modified |= segment.run(ChainMap(modified, clean))
    return clean | modified


def _build_error_session(graph: Graph, layer: Layer, error: Array) -> Session:
    """Return `layer` with constant weights `error` and no bias. ONNX Runtime prepacks only constants."""
    node = onnx.NodeProto(op_type=layer.op_type, attribute=layer.node.attribute, output=[layer.output])
    constants = {layer.tensor: layer.from_matrix(error)}
    node.input.extend(layer.node.input[:2])
    if layer.op_type == "Gemm":  # early opsets require a bias
        node.input.append(f"{layer.output}/no_bias")
        constants[node.input[2]] = np.zeros(1, layer.weights.dtype)
    return Session(graph, [node], [layer.output], constants=constants)

"""Splits a subgraph into steps for the feature map kernels, and runs of nodes for ONNX Runtime.

A step returns tensors of ONNX's shape [image, channel, y, x], as views of memory with the channel last.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import onnx

from hwnoise.core.types import Array
from hwnoise.inference.engines.chain_plan import Shapes
from hwnoise.inference.engines.pointwise import NO_ACTIVATION, Activation, read_activation, read_affine
from hwnoise.inference.engines.windows import PADDING, Windows, replace_padding
from hwnoise.inference.graph import ONNX_DOMAINS, Graph, Tensors, get_attributes, list_inputs
from hwnoise.kernels.buffers import allocate_aligned
from hwnoise.kernels.feature_maps.pointwise import activate_maps, apply_max_pool

type MapFunction = Callable[[Array], Array]
"""Maps [image, y, x, channel] to a new array with these axes."""


class Subgraph(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...

    def run(self, tensors: Mapping[str, Array]) -> Tensors: ...


def _move_channels_last(tensor: Array) -> Array:
    return np.require(tensor.transpose(0, 2, 3, 1), np.float32, ["C", "W"])


@dataclass(frozen=True)
class MapStep:
    """output = activation(function(source) * affine[0] + affine[1] + addend), where each part is optional."""

    source: str
    output: str
    function: MapFunction | None = None
    affine: Array | None = None
    addend: str | None = None
    activation: Activation = NO_ACTIVATION

    @property
    def inputs(self) -> list[str]:
        return [self.source, *filter(None, [self.addend])]

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        maps = _move_channels_last(tensors[self.source])
        if self.function:
            maps = out = self.function(maps)
        else:
            out = allocate_aligned(*maps.shape)
        if maps is not out or self.affine is not None or self.addend or self.activation != NO_ACTIVATION:
            shape = -1, maps.shape[-1]
            identity = np.repeat(np.array([[1], [0]], np.float32), shape[1], axis=1)
            addends = (
                _move_channels_last(tensors[self.addend]).reshape(shape) if self.addend else identity[1:]
            )
            affine = identity if self.affine is None else self.affine.astype(np.float32)
            activate_maps(maps.reshape(shape), affine, addends, self.activation, out.reshape(shape))
        return {self.output: out.transpose(0, 3, 1, 2)}

    def merge_step(self, later: MapStep) -> MapStep | None:
        """Return one step for this one and `later`, which reads its output, or None if there is none."""
        if later.addend == self.output and later.affine is None:
            later = replace(later, source=later.addend, addend=later.source)
        if later.function or later.source != self.output or self.activation != NO_ACTIVATION:
            return None
        if self.addend and (later.addend or later.affine is not None):
            return None
        affine = later.affine if self.affine is None else self.affine
        if self.affine is not None and later.affine is not None:
            affine = self.affine * later.affine[0] + later.affine * [[0], [1]]
        addend = self.addend or later.addend
        return replace(self, output=later.output, affine=affine, addend=addend, activation=later.activation)


def _build_max_pool(node: onnx.NodeProto, size: Sequence[int], counts: Sequence[int]) -> MapFunction | None:
    attributes = get_attributes(node)
    pixels = Windows.from_node(attributes, size, attributes["kernel_shape"], counts).compute_pixel_indices()
    windows = replace_padding(pixels)

    def compute_max_pool(maps: Array) -> Array:
        out, shape = allocate_aligned(len(maps), *counts, maps.shape[-1]), (len(maps), -1, maps.shape[-1])
        apply_max_pool(maps.reshape(shape), windows, out.reshape(shape))
        return out

    return None if (windows == PADDING).any() else compute_max_pool


class MapPlan:
    """The step of each node that the kernels support: `convolutions`, and what follows them."""

    def __init__(self, graph: Graph, shapes: Shapes, convolutions: Sequence[MapStep]) -> None:
        self._graph, self._probed_shapes = graph, shapes
        self.steps = {step.output: step for step in convolutions}
        self.shapes = {name: shapes[name] for name in self.steps}
        """The shape of each step's output."""
        for node in graph.nodes:
            sources = [name for name in node.input if name in self.shapes]
            is_candidate = sources and node.domain in ONNX_DOMAINS and len(node.output) == 1
            if (
                is_candidate
                and node.output[0] not in self.steps
                and (step := self._build_step(node, sources))
            ):
                self.steps[step.output] = step
                self.shapes[step.output] = shapes[step.output] if step.function else self.shapes[step.source]

    def _build_step(self, node: onnx.NodeProto, sources: list[str]) -> MapStep | None:
        step, shape, constants = (
            MapStep(sources[0], node.output[0]),
            self.shapes[sources[0]],
            self._graph.constants,
        )
        if node.op_type == "Add" and len(sources) == 2:
            return replace(step, addend=sources[1]) if self.shapes[sources[1]] == shape else None
        if node.op_type == "MaxPool":
            pool = _build_max_pool(node, shape[2:], self._probed_shapes[step.output][2:])
            return replace(step, function=pool) if pool else None
        if activation := read_activation(node, step.source, constants):
            return replace(step, activation=activation)
        affine, channel_shape = read_affine(node, step.source, len(shape), constants), (1, shape[1], 1, 1)
        if affine and np.broadcast_shapes(channel_shape, *(item.shape for item in affine)) == channel_shape:
            return replace(step, affine=np.array([np.broadcast_to(x, channel_shape).ravel() for x in affine]))
        return None

    def split_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        build_session: Callable[[Sequence[onnx.NodeProto], Sequence[str]], Subgraph],
    ) -> StepSequence:
        """Return the subgraph of `nodes`. Those without a step run in sessions from `build_session`."""
        read_counts = Counter([*outputs, *(name for node in nodes for name in list_inputs(node))])
        items: dict[object, MapStep | onnx.NodeProto] = {}
        for index, node in enumerate(nodes):
            if (step := self.steps.get(node.output[0])) is None:
                items[index] = node
                continue
            for name in step.inputs:
                earlier = items.get(name) if read_counts[name] == 1 else None
                if isinstance(earlier, MapStep) and (fused := earlier.merge_step(step)):
                    del items[name]
                    step = fused
                    break
            items[step.output] = step
        parts: list[Subgraph] = []
        for is_step, group in itertools.groupby(items.values(), lambda item: isinstance(item, MapStep)):
            if is_step:
                parts += group
                continue
            members = [node for node in group if isinstance(node, onnx.NodeProto)]
            external_reads = read_counts - Counter(name for node in members for name in list_inputs(node))
            names = [name for node in members for name in node.output if external_reads[name]]
            parts.append(build_session(members, names))
        produced = {name for node in nodes for name in node.output}
        inputs = dict.fromkeys(name for part in parts for name in part.inputs if name not in produced)
        return StepSequence(parts, list(inputs), outputs)


@dataclass(frozen=True)
class StepSequence:
    parts: Sequence[Subgraph]
    inputs: Sequence[str]
    outputs: Sequence[str]

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        computed: Tensors = {}
        pending_reads = Counter([*self.outputs, *(name for part in self.parts for name in part.inputs)])
        for part in self.parts:
            computed |= part.run(ChainMap(computed, tensors))  # type: ignore[arg-type]
            pending_reads.subtract(part.inputs)
            # Memory that is released early is still in cache when it is reused.
            computed = {name: tensor for name, tensor in computed.items() if pending_reads[name] > 0}
        return computed

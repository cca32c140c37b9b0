"""Detects a chain: layers separated only by an affine scaling, an activation and a pooling.

Reshapes and transposes have no run-time cost. They are applied to an array of row indices instead of the
data, so the next layer's `InputLayout` describes the layout that the exporter used.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from hwnoise.core.types import Array
from hwnoise.inference.engines.pointwise import NO_ACTIVATION, Activation, read_activation, read_affine
from hwnoise.inference.engines.products import InputLayout
from hwnoise.inference.engines.windows import PADDING, Windows, build_pointwise_windows, replace_padding
from hwnoise.inference.graph import ONNX_DOMAINS, Graph, get_attributes
from hwnoise.inference.layers import Layer
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.layers.rows import TILE

Shapes = Mapping[str, tuple[int, ...]]

RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
POOL_OPS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


class _NotAChainError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotAChainError


@dataclass
class Epilogue:
    """The operations after one layer or the model's input. The output row is pixel * stride + channel."""

    stride: int
    scale: Array
    shift: Array
    activation: Activation = NO_ACTIVATION
    pool: Array | None = None
    """The pixel indices of each pooling window, as [window, tap]."""
    tap_weights: Array = field(default_factory=lambda: np.empty((0, 0)))
    """The weight of each tap in an average pool; empty for a max pool."""


@dataclass(frozen=True)
class ChainPlan:
    entry: Epilogue
    stages: list[tuple[Layer, InputLayout, Epilogue]]
    class_rows: Array


def plan_chain(graph: Graph, layers: list[Layer], shapes: Shapes) -> ChainPlan | None:
    """Return the model's chain, or None if it is not one. `shapes` are the tensor shapes of one batch."""
    try:
        return _ChainPlanner(graph, layers, shapes).build_plan()
    except _NotAChainError:
        return None


class _ChainPlanner:
    def __init__(self, graph: Graph, layers: list[Layer], shapes: Shapes) -> None:
        self._graph, self._shapes = graph, shapes
        self._layers = {layer.node.output[0]: layer for layer in layers}
        shape = self._get_image_shape(graph.input_name)
        features = math.prod(shape)
        self._rows = np.arange(features).reshape(shape)
        """The row index of each element of the current tensor, for one image."""
        self._epilogue = self._entry = Epilogue(features, np.ones(features), np.zeros(features))
        self._stages: list[tuple[Layer, InputLayout, Epilogue]] = []

    def build_plan(self) -> ChainPlan:
        tensor = self._graph.input_name
        _require(self._layers and all(layer.is_single_product for layer in self._layers.values()))
        while tensor != self._graph.score_name:
            consumers = [node for node in self._graph.consumers[tensor] if node.op_type != "Shape"]
            _require(len(consumers) == 1 and consumers[0].domain in ONNX_DOMAINS)
            tensor = self._visit_node(consumers[0], tensor)
        _require(len(self._stages) == len(self._layers))
        return ChainPlan(self._entry, self._stages, self._rows.ravel())

    def _get_image_shape(self, tensor: str) -> tuple[int, ...]:
        shape = self._shapes[tensor]
        _require(shape[:1] == self._shapes[self._graph.input_name][:1])
        return 1, *shape[1:]

    def _visit_node(self, node: onnx.NodeProto, tensor: str) -> str:
        op_type, attributes = node.op_type, get_attributes(node)
        if layer := self._layers.get(node.output[0]):
            self._begin_stage(layer)
            return layer.output
        _require(node.input[0] == tensor or op_type in ("Add", "Mul"))
        if op_type in RESHAPE_OPS:
            self._rows = self._rows.reshape(self._get_image_shape(node.output[0]))
        elif op_type == "Transpose":
            _require(attributes.get("perm", [None])[0] == 0)
            self._rows = self._rows.transpose(attributes["perm"])
        elif op_type in POOL_OPS:
            self._set_pool(node)
        elif affine := read_affine(node, tensor, self._rows.ndim, self._graph.constants):
            self._fold_affine(*affine)
        elif activation := read_activation(node, tensor, self._graph.constants):
            self._set_activation(activation)
        elif op_type == "Cast":
            _require(attributes["to"] in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE))
        else:
            _require(op_type in ("Identity", "Dropout"))
        return str(node.output[0])

    def _begin_stage(self, layer: Layer) -> None:
        attributes, shape = get_attributes(layer.node), self._get_image_shape(layer.node.output[0])
        _require(layer.weight_index == 1 and layer.bias is not None and layer.weights.itemsize >= 4)
        _require(attributes.get("group", 1) == 1 and not attributes.get("transA"))
        outputs, inputs = layer.shape
        stride = round_up(outputs, TILE)
        if layer.op_type == "Conv":
            by_channel = self._rows.reshape(self._rows.shape[1], -1)
            windows = Windows.from_node(attributes, self._rows.shape[2:], layer.weights.shape[2:], shape[2:])
            self._rows = (np.arange(outputs)[:, None] + np.arange(windows.count) * stride).reshape(shape)
        else:
            _require(layer.weights.ndim == 2 and self._rows.ndim > 1)
            by_channel = self._rows.reshape(-1, inputs).T
            windows = build_pointwise_windows(by_channel.shape[1])
            self._rows = (np.arange(outputs) + np.arange(windows.count)[:, None] * stride).reshape(shape)
        channels, pixel_rows = by_channel.min(axis=1) - by_channel.min(), by_channel.min(axis=0)
        _require(np.array_equal(by_channel, channels[:, None] + pixel_rows))
        self._epilogue = Epilogue(stride, np.ones(outputs), np.zeros(outputs))
        self._stages.append((layer, InputLayout(channels, pixel_rows, windows), self._epilogue))

    def _fold_affine(self, scale: Array, shift: Array) -> None:
        epilogue = self._epilogue
        _require(epilogue.activation == NO_ACTIVATION and epilogue.pool is None)
        _require(np.broadcast_shapes(scale.shape, shift.shape, self._rows.shape) == self._rows.shape)
        channel = self._rows % epilogue.stride
        scales, shifts = np.empty((2, len(epilogue.scale)))
        scales[channel], shifts[channel] = scale, shift
        _require((scales[channel] == scale).all() and (shifts[channel] == shift).all())
        epilogue.scale, epilogue.shift = epilogue.scale * scales, epilogue.shift * scales + shifts

    def _set_activation(self, activation: Activation) -> None:
        # A monotonic function commutes with a max pool, but not with an average pool.
        _require(self._stages and self._epilogue.activation == NO_ACTIVATION)
        _require(not self._epilogue.tap_weights.size)
        self._epilogue.activation = activation

    def _set_pool(self, node: onnx.NodeProto) -> None:
        epilogue, attributes = self._epilogue, get_attributes(node)
        shape = self._get_image_shape(node.output[0])
        _require(self._stages and epilogue.pool is None)
        _require(len(node.output) == 1 and shape[1] == len(epilogue.scale))
        by_channel, channels = self._rows.reshape(shape[1], -1), np.arange(shape[1])[:, None]
        _require(np.array_equal(by_channel, by_channel[0] // epilogue.stride * epilogue.stride + channels))
        size = self._rows.shape[2:]
        windows = Windows.from_node(attributes, size, attributes.get("kernel_shape", size), shape[2:])
        pixels = windows.compute_pixel_indices(by_channel[0] // epilogue.stride)
        inside = pixels != PADDING
        _require(inside.any(axis=1).all())
        epilogue.pool = replace_padding(pixels)  # in an average, those taps have zero weight
        if "Average" in node.op_type:
            counts_padding = attributes.get("count_include_pad")
            _require(not (counts_padding and attributes.get("ceil_mode")))
            tap_counts = inside.shape[1] if counts_padding else inside.sum(axis=1, keepdims=True)
            epilogue.tap_weights = inside / tap_counts
        self._rows = (channels + np.arange(windows.count) * epilogue.stride).reshape(shape)

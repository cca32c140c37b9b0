"""Moves the convolutions of a graph of any topology to the feature map kernels, if that lowers its cost."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.base import choose_batch_size
from hwnoise.inference.engines.map_convolutions import MapConvolution, select_convolution
from hwnoise.inference.engines.map_steps import MapPlan, MapStep
from hwnoise.inference.engines.probe import Probe
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.graph import Graph, list_inputs
from hwnoise.inference.layers import Layer
from hwnoise.kernels.pool import map_blocks

_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 32, 2**26
"""A batch amortises the reading of the weights. A sweep retains all its layers' inputs and outputs."""
_MIN_BATCH_COUNT = 2
_LAYOUT_COST = 100
"""The cost, in multiplications, of converting one element to the layout of ONNX Runtime and back."""
_PACKING_COST = 150
"""The cost, in multiplications, of computing one packed weight."""
_MAX_COST_RATIO = 0.85
_MIN_MULTIPLICATIONS = 2 * 10**9
"""Of one pass over all images. Less work does not repay loading the kernels and packing the filters."""


class MapKernels:
    """The `plan` of a graph whose layers in `convolutions` run in the kernels."""

    def __init__(
        self, graph: Graph, probe: Probe, convolutions: Mapping[Layer, MapConvolution], batch_size: int
    ) -> None:
        self.convolutions, self.batch_size, self._scratch = convolutions, batch_size, Scratch()
        self._weights: dict[Layer, Array] = {}
        self.plan = MapPlan(graph, probe.shapes, [self._build_step(layer) for layer in convolutions])

    def _build_step(self, layer: Layer) -> MapStep:
        def convolve_maps(maps: Array) -> Array:
            return self.convolutions[layer].convolve_maps(maps, self._weights[layer], self._scratch)

        # A bias in a separate node has its own step.
        node, ones = layer.node, np.ones(layer.shape[0])
        affine = np.array([ones, layer.bias]) if any(node.input[2:]) else None
        return MapStep(layer.input_name, node.output[0], convolve_maps, affine)

    def pack_filters(self) -> None:
        packed = map_blocks(
            lambda layer: self.convolutions[layer].pack_filters(layer.weights), self.convolutions
        )
        self._weights = dict(zip(self.convolutions, packed, strict=True))

    def build_error_step(self, layer: Layer, error: Array) -> MapStep:
        """Return `layer` with the weights error[output, input] and no bias."""
        convolution = self.convolutions[layer]
        weights = convolution.pack_filters(error.reshape(layer.weights.shape))
        convolve_maps = functools.partial(convolution.convolve_maps, weights=weights, scratch=self._scratch)
        return MapStep(layer.input_name, layer.output, convolve_maps)


def select_map_kernels(
    graph: Graph, layers: list[Layer], probe: Probe, image_count: int, pass_count: int
) -> MapKernels | None:
    """Return the kernels for `graph`, or None if ONNX Runtime is about as fast over `pass_count` passes."""
    multiplication_counts = dict(zip(layers, probe.count_multiplications(layers), strict=True))
    if sum(multiplication_counts.values()) * image_count < _MIN_MULTIPLICATIONS:
        return None
    element_count = sum(map(math.prod, probe.shapes.values())) // probe.batch_size
    max_size = min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // element_count)
    batch_size = choose_batch_size(image_count, max_size, _MIN_BATCH_COUNT)
    candidates = {layer: select_convolution(layer, probe.shapes, batch_size) for layer in layers}
    convolutions = {layer: convolution for layer, convolution in candidates.items() if convolution}
    kernels = MapKernels(graph, probe, convolutions, batch_size)
    other_nodes = (node for node in graph.nodes if node.output[0] not in kernels.plan.steps)
    converted = {name for node in other_nodes for name in list_inputs(node)} & kernels.plan.shapes.keys()
    cost = _LAYOUT_COST * sum(math.prod(kernels.plan.shapes[name]) for name in converted) / probe.batch_size
    for layer, count in multiplication_counts.items():
        cost += convolutions[layer].cost / batch_size if layer in convolutions else count
    packed_weight_count = sum(convolution.packed_weight_count for convolution in convolutions.values())
    cost += _PACKING_COST * packed_weight_count / (image_count * pass_count)
    if cost > _MAX_COST_RATIO * sum(multiplication_counts.values()):
        return None
    kernels.pack_filters()
    return kernels

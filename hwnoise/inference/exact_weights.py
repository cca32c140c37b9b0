"""The weight matrices of an ONNX model that belong to no layer."""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import numpy_helper

from hwnoise.core.types import Array
from hwnoise.inference.coverage import ExactWeights, WeightCoverage
from hwnoise.inference.graph import Graph, list_inputs, list_subgraphs
from hwnoise.inference.optimized_ops import IDENTITY_SUFFIX
from hwnoise.inference.tied_weights import trace_constant
from hwnoise.inference.weight_uses import RECURRENT_OPS, WeightUse, get_first_output

# A constant that these operators read is a bias, a mask, an index or a normalisation.
_UNWEIGHTED_OPS = {
    *("Add", "Sub", "Sum", "Div", "Where", "Min", "Max", "Pad", "Shape", "Size", "Equal", "Less", "Greater"),
    *("BatchNormalization", "LayerNormalization", "SkipLayerNormalization", "PRelu", "GridSample"),
}
_RECURRENT_WEIGHT_INDICES = (1, 2, 7)
"""W, R and the peepholes P of an LSTM."""
_WEIGHT_ATTRIBUTES = ("coefficients", "support_vectors")
_PRODUCT_WORDS = ("MatMul", "Gemm", "Conv")
_FOLDED_PRODUCT_OPS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_FOLDED_REASON = "in its product with a constant, such as an initial state"


def compute_coverage(graph: Graph, layers: Sequence[Sequence[WeightUse]]) -> WeightCoverage:
    """Return the coverage of `layers`, each of which is the list of its uses, the defining one first."""
    covered = {use.reader_id for uses in layers for use in uses}
    exact: dict[str, ExactWeights] = {}
    for name, weight_count, reason in _find_matrices(graph, graph.nodes, graph.constants, covered, ""):
        name = trace_constant(graph, name)[0]
        exact.setdefault(name, ExactWeights(name, weight_count, reason))
    programmed = {trace_constant(graph, use.tensor)[0] for uses in layers for use in uses}
    for tensor in _find_folded_matrices(graph, covered):
        name = trace_constant(graph, tensor)[0]
        # A layer's weights count once, although this one of their products is exact.
        weight_count = 0 if name in programmed else graph.get_constant(tensor).size
        exact.setdefault(name, ExactWeights(name, weight_count, _FOLDED_REASON))
    return WeightCoverage(sum(uses[0].weight_count for uses in layers), tuple(exact.values()))


def _find_folded_matrices(graph: Graph, covered: set[tuple[str, int]]) -> Iterator[str]:
    """Yield the weights whose product with a non-zero constant, such as an initial state, is folded."""
    pending = [
        name
        for node in graph.nodes
        for index, name in enumerate(node.input)
        # The factors of a layer's weights are perturbed as their product.
        if name in graph.folded_producers and (get_first_output(node), index) not in covered
    ]
    visited = set(pending)
    while pending:
        node = graph.folded_producers[pending.pop()]
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _FOLDED_PRODUCT_OPS and len(node.input) > 1:
            first, second = map(graph.get_constant, node.input[:2])
            # The weights are the second operand, unless that is one vector or its copies.
            is_first = _count_varying_axes(first) > 1 >= _count_varying_axes(second)
            if first.any() and second.any() and (first if is_first else second).ndim > 1:
                yield node.input[0 if is_first else 1]
        pending += [name for name in node.input if name in graph.folded_producers and name not in visited]
        visited.update(node.input)


def _count_varying_axes(values: Array) -> int:
    return sum(bool((values != values.take([0], axis)).any()) for axis in range(values.ndim) if values.size)


def _is_weight_matrix(node: onnx.NodeProto, index: int, values: Array) -> bool:
    op_type, shape = node.op_type, getattr(values, "shape", ())
    if op_type in _UNWEIGHTED_OPS or node.input[index].endswith(IDENTITY_SUFFIX) or math.prod(shape) < 2:
        return False
    if op_type in RECURRENT_OPS:
        return index in _RECURRENT_WEIGHT_INDICES
    if op_type == "MatMulNBits":
        return index == 1
    if op_type.startswith(("Gather", "Scatter")) and index == 1:
        return False
    if op_type == "Gemm" and index == 2:
        return False
    if len(shape) > 1 and any(word in op_type for word in _PRODUCT_WORDS):
        return True
    # A constant that varies along fewer than two axes is a scale, or a broadcast initial state.
    is_numeric = values.dtype.kind not in "bOSU" and values.dtype.name != "int64"
    return is_numeric and _count_varying_axes(values) > 1


def _find_matrices(
    graph: Graph,
    nodes: Sequence[onnx.NodeProto],
    constants: Mapping[str, Array],
    covered: set[tuple[str, int]],
    scope: str,
) -> Iterator[tuple[str, int, str]]:
    """Yield (name, weight count, reason) for `nodes`, which are inside the operator `scope`, if any."""
    for node in nodes:
        reason = f"inside {scope}" if scope else f"{node.op_type} is not supported"
        output = next(filter(None, node.output), "")
        attributes = {attribute.name: attribute for attribute in node.attribute}
        for index, name in enumerate(node.input):
            is_candidate = name in constants and (output, index) not in covered
            if is_candidate and _is_weight_matrix(node, index, constants[name]):
                is_packed = node.op_type == "MatMulNBits"
                count = attributes["K"].i * attributes["N"].i if is_packed else constants[name].size
                yield name, count, reason
        for key in _WEIGHT_ATTRIBUTES:
            if key in attributes and attributes[key].floats:
                yield f"{node.name or output}.{key}", len(attributes[key].floats), reason
        bodies = [(body.node, body.initializer) for body in list_subgraphs(node)]
        bodies += [(f.node, []) for f in graph.functions if (f.domain, f.name) == (node.domain, node.op_type)]
        for body_nodes, initializers in bodies:
            tensors = {tensor.name: tensor for tensor in initializers}
            for inner in body_nodes:
                if inner.op_type == "Constant" and inner.attribute[0].HasField("t"):
                    tensors[inner.output[0]] = inner.attribute[0].t
            visible = {name: constants[name] for name in list_inputs(node) if name in constants}
            visible |= {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
            yield from _find_matrices(graph, body_nodes, visible, set(), scope or node.op_type)

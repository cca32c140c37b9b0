"""The nodes that multiply by constant weights, and the layout of those weights as a matrix."""

import math
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from hwnoise.core.types import Array
from hwnoise.inference.graph import ONNX_DOMAINS, PRODUCT_OPS, Graph, get_attributes
from hwnoise.inference.optimized_ops import IDENTITY_SUFFIX

RECURRENT_OPS = ("LSTM", "GRU", "RNN")
_FUSED_MATMUL_OPS = ("FusedMatMul", "TransposeMatMul")
_BROADCAST_OPS = ("Expand", "Tile", "Reshape", "Unsqueeze", "Identity", "Transpose")
_BATCH_LABELS = "".join(map(chr, range(0x3B1, 0x3C9)))
"""Labels for the axes of an ellipsis, which no ONNX equation can contain."""


class MatrixLayout(NamedTuple):
    """The matrix is weights.reshape(shape).transpose(axes), with its last `input_rank` axes as inputs."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    input_rank: int = 1
    repeated_axes: tuple[int, ...] = ()
    """Batch axes along which the weights are copies of one matrix."""

    def compute_matrix_shape(self) -> tuple[int, int]:
        sizes = self._compute_ordered_shape()
        return math.prod(sizes[: -self.input_rank]), math.prod(sizes[-self.input_rank :])

    def _compute_ordered_shape(self) -> list[int]:
        return [1 if axis in self.repeated_axes else self.shape[axis] for axis in self.axes]

    def to_matrix(self, weights: Array) -> Array:
        index = tuple(slice(1 if axis in self.repeated_axes else None) for axis in range(len(self.shape)))
        return weights.reshape(self.shape)[index].transpose(self.axes).reshape(self.compute_matrix_shape())

    def from_matrix(self, matrix: Array) -> Array:
        ordered = matrix.reshape(self._compute_ordered_shape()).transpose(np.argsort(self.axes))
        return np.broadcast_to(ordered, self.shape)


class Contraction(NamedTuple):
    """A product as an Einsum equation. `labels` names each axis of the stored weights."""

    terms: tuple[str, ...]
    result: str
    labels: str
    group_labels: str
    output_labels: str
    input_labels: str


@dataclass(frozen=True, eq=False)
class WeightUse:
    """One input of one node that holds weights."""

    node: onnx.NodeProto
    weight_index: int
    """The index of the weights among the node's inputs."""
    weights: Array
    """In the layout of `tensor`."""
    bias: Array | None
    """[output]. None if the node's addend is not a constant per output."""
    output: str
    """The name of the tensor product + bias, which may be the output of a subsequent Add."""
    layout: MatrixLayout
    reader: tuple[onnx.NodeProto, int]
    """The node and input index that read the constant: `node`, or the Expand that broadcasts it."""
    contraction: Contraction | None = None
    """None for a convolution, a recurrence, a lookup, or a Gemm or MatMul by one constant matrix."""

    @property
    def op_type(self) -> str:
        """The ONNX operator that reads the weights, such as "Conv"."""
        return self.node.op_type

    @property
    def tensor(self) -> str:
        """The name of the weight tensor."""
        return str(self.reader[0].input[self.reader[1]])

    @property
    def reader_id(self) -> tuple[str, int]:
        """The output name of the node that reads the constant, and the index of that input.

        :meta private:
        """
        return get_first_output(self.reader[0]), self.reader[1]

    @property
    def input_name(self) -> str:
        """The name of the tensor that is multiplied by the weights."""
        return str(self.node.input[0 if self.weight_index else 1])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of outputs, and the number of inputs per output."""
        return self.layout.compute_matrix_shape()

    @property
    def weight_count(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def matrix(self) -> Array:
        """The weights as [output, input]."""
        return self.layout.to_matrix(self.weights)

    def from_matrix(self, matrix: Array) -> Array:
        """Return matrix[output, input] in the layout and dtype of `weights`.

        :meta private:
        """
        return np.array(self.layout.from_matrix(matrix), self.weights.dtype, order="C").reshape(
            self.weights.shape
        )

    @property
    def gain(self) -> float:
        """The factor alpha of a Gemm's product."""
        return float(get_attributes(self.node).get("alpha", 1.0))

    @property
    def is_standard_product(self) -> bool:
        """Whether the node is a Conv, Gemm or MatMul by one constant matrix."""
        return self.op_type in PRODUCT_OPS and self.contraction is None


def get_first_output(node: onnx.NodeProto) -> str:
    """Return the name that identifies `node`, whose optional outputs may be omitted."""
    return next(filter(None, node.output), "")


def find_weight_uses(graph: Graph) -> Iterator[WeightUse]:
    """Yield every supported use of constant float weights, in execution order."""
    producers = {name: node for node in graph.nodes for name in node.output}
    for node in graph.nodes:
        is_standard = node.domain in ONNX_DOMAINS
        if node.op_type in (("MatMul", "Einsum") if is_standard else _FUSED_MATMUL_OPS):
            yield from _find_contraction(graph, node, producers)
        elif is_standard:
            for index, name in enumerate(node.input):
                weights = graph.constants.get(name)
                if _is_float(weights) and (
                    layout := _build_layout(graph, node, index, graph.constants[name])
                ):
                    yield _build_use(graph, node, index, layout)


def _is_float(values: Array | None) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size > 0


def _build_layout(graph: Graph, node: onnx.NodeProto, index: int, weights: Array) -> MatrixLayout | None:
    op_type, attributes, shape = node.op_type, get_attributes(node), weights.shape
    if op_type == "Conv" and index == 1 and len(shape) > 2:
        return MatrixLayout(shape, tuple(range(len(shape))), len(shape) - 1)
    if op_type == "ConvTranspose" and index == 1 and len(shape) > 2:
        groups = max(1, attributes.get("group", 1))
        grouped_shape = groups, shape[0] // groups, shape[1], math.prod(shape[2:])
        return None if shape[0] % groups else MatrixLayout(grouped_shape, (0, 2, 1, 3), 2)
    if op_type in ("Gemm", "MatMul") and index < 2 and len(shape) == 2:
        is_transposed = bool(attributes.get("transB" if index else "transA", 0))
        return MatrixLayout(shape, (0, 1) if is_transposed == bool(index) else (1, 0))
    if op_type in RECURRENT_OPS and index in (1, 2) and len(shape) == 3:
        return MatrixLayout(shape, (0, 1, 2))
    if op_type == "Gather" and index == 0 and sum(size > 1 for size in shape) > 1 and np.ptp(weights):
        axis = attributes.get("axis", 0) % len(shape)
        return MatrixLayout(shape, (*(other for other in range(len(shape)) if other != axis), axis))
    return None


def _build_use(graph: Graph, node: onnx.NodeProto, index: int, layout: MatrixLayout) -> WeightUse:
    weights, output_count = graph.constants[node.input[index]], layout.compute_matrix_shape()[0]
    bias, output = np.zeros(output_count), get_first_output(node)
    if node.op_type in (*PRODUCT_OPS, "ConvTranspose"):
        return WeightUse(
            node, index, weights, *_find_bias(graph, node, index, output_count), layout, (node, index)
        )
    return WeightUse(node, index, weights, bias, output, layout, (node, index))


def _find_bias(graph: Graph, node: onnx.NodeProto, index: int, output_count: int) -> tuple[Array | None, str]:
    """Return the bias of a product, and the name of the tensor that includes it."""
    is_conv, rank = node.op_type.startswith("Conv"), graph.constants[node.input[index]].ndim
    trailing = (1,) * (rank - 2 if is_conv else 1 - index)

    def get_bias_vector(name: str) -> Array | None:
        values = graph.constants.get(name)
        if values is None or values.ndim > rank:
            return None
        is_per_output = values.shape[-1 - len(trailing) :] == (values.size, *trailing)
        is_bias = values.size == 1 or (values.size == output_count and is_per_output)
        return np.broadcast_to(values.ravel(), output_count) if is_bias else None

    if len(node.input) > 2 and node.input[2]:
        bias = graph.constants.get(node.input[2]) if is_conv else get_bias_vector(node.input[2])
        return None if bias is None else bias * get_attributes(node).get("beta", 1.0), node.output[0]
    consumers = graph.consumers[node.output[0]]
    if len(consumers) == 1 and consumers[0].op_type == "Add":
        for name in consumers[0].input:
            if (bias := get_bias_vector(name)) is not None:
                return bias, consumers[0].output[0]
    return np.zeros(output_count), node.output[0]


def expand_ellipsis(term: str, rank: int) -> str:
    """Return one label per axis. The axes of an ellipsis are aligned at the right, as they broadcast."""
    count = max(0, rank - len(term.replace("...", "")))
    return term.replace("...", _BATCH_LABELS[len(_BATCH_LABELS) - count :])


def _parse_equation(node: onnx.NodeProto, weight_index: int, weight_rank: int) -> tuple[list[str], str]:
    attributes = get_attributes(node)
    if node.op_type == "Einsum":
        operands, arrow, result = attributes.get("equation", b"").decode().replace(" ", "").partition("->")
        if not arrow:
            unique_labels = (label for label in sorted(string.ascii_letters) if operands.count(label) == 1)
            result = "..." * ("..." in operands) + "".join(unique_labels)
        return operands.split(","), result
    if weight_rank == 1:
        return (["...j", "j"], "...") if weight_index else (["j", "...jk"], "...k")
    terms = []
    for side, labels in (("A", ("i", "j")), ("B", ("j", "k"))):
        row, column = labels[::-1] if attributes.get(f"trans{side}") else labels
        terms.append(f"{row}...{column}" if attributes.get(f"transBatch{side}") else f"...{row}{column}")
    return terms, "...ik"


def _find_contraction(
    graph: Graph, node: onnx.NodeProto, producers: dict[str, onnx.NodeProto]
) -> Iterator[WeightUse]:
    """Yield the use of a MatMul or Einsum with one operand that is a constant or a broadcast of one."""
    sources = []
    for index in range(len(node.input)):
        chain, name = [(node, index)], node.input[index]
        while (parent := producers.get(name)) and parent.op_type in _BROADCAST_OPS:
            chain.append((parent, 0))
            name = parent.input[0]
        if _is_float(graph.constants.get(name)):
            sources.append((index, name, chain))
    if len(sources) != 1 or len(node.input) < 2 or sources[0][1].endswith(IDENTITY_SUFFIX):
        return
    ((index, name, chain),) = sources
    weights = graph.constants[name]
    if (
        node.op_type == "MatMul"
        and len(chain) == 1
        and (layout := _build_layout(graph, node, index, weights))
    ):
        yield _build_use(graph, node, index, layout)
        return
    permutations = [get_attributes(link).get("perm", []) for link, _ in chain if link.op_type == "Transpose"]
    terms, result = _parse_equation(node, index, weights.ndim if len(chain) == 1 else max(2, weights.ndim))
    if not all(permutations) or len(terms) != len(node.input):
        return
    labels = expand_ellipsis(terms[index], max([weights.ndim, *map(len, permutations)]))
    for permutation in permutations:
        labels = "".join(labels[axis - len(permutation)] for axis in np.argsort(permutation))
    labels, other_labels = labels[len(labels) - weights.ndim :], "".join(terms[:index] + terms[index + 1 :])
    groups = "".join(x for x in labels if x in _BATCH_LABELS or (x in other_labels and x in result))
    outputs = "".join(x for x in labels if x in result and x not in other_labels)
    inputs = "".join(x for x in labels if x in other_labels and x not in result)
    ordered_labels = groups + outputs + inputs
    if not inputs or not len(set(labels)) == len(ordered_labels) == weights.ndim:
        return
    repeated = tuple(axis for axis in map(labels.index, groups) if (weights == weights.take([0], axis)).all())
    layout = MatrixLayout(weights.shape, tuple(map(labels.index, ordered_labels)), len(inputs), repeated)
    contraction = Contraction(tuple(terms), result, labels, groups, outputs, inputs)
    bias = np.zeros(layout.compute_matrix_shape()[0])
    yield WeightUse(node, index, weights, bias, node.output[0], layout, chain[-1], contraction)

"""Detection of the uses that read one physical array: one tensor, or an exporter's copies of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from hwnoise.core.types import Array
from hwnoise.inference.graph import Graph, Session, list_inputs
from hwnoise.inference.weight_uses import WeightUse

_REARRANGING_OPS = {
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
    *("Slice", "Split", "Gather", "Expand", "Tile"),
}
_SCALING_OPS = ("Mul", "Div", "Neg", "Cast")


class TiedUse(NamedTuple):
    """A use whose matrix is scale * matrix.flat[indices], where `matrix` is that of its layer."""

    use: WeightUse
    indices: Array | None = None
    """None if the use reads the matrix as it is."""
    scale: float = 1.0

    def select_values(self, matrix: Array) -> Array:
        """Return the elements of the layer's `matrix` that this use reads, without `scale`."""
        return matrix if self.indices is None else matrix.ravel()[self.indices]

    def build_tensor(self, matrix: Array) -> Array:
        """Return the use's weight tensor if its layer holds `matrix`."""
        return self.use.from_matrix(self.scale * self.select_values(matrix))


def trace_constant(graph: Graph, name: str) -> tuple[str, list[tuple[onnx.NodeProto, str, str]]]:
    """Return the constant of which `name` is a rearrangement or a multiple.

    Also return the (node, input, output) of each step from that constant to `name`.
    """
    steps: list[tuple[onnx.NodeProto, str, str]] = []
    while (node := graph.folded_producers.get(name)) is not None:
        operands = list(node.input[:1])
        if node.op_type in ("Mul", "Div"):
            operands = [operand for operand in node.input if graph.get_constant(operand).size > 1]
            if len(operands) != 1 or (node.op_type == "Div" and operands[0] != node.input[0]):
                break
        elif node.op_type not in _REARRANGING_OPS and node.op_type not in _SCALING_OPS:
            break
        steps.insert(0, (node, operands[0], name))
        name = operands[0]
    return name, steps


def _compute_source_indices(graph: Graph, use: WeightUse) -> Array:
    """Return the flat index in the traced constant of each element of the use's matrix."""
    root, steps = trace_constant(graph, use.tensor)
    source = graph.get_constant(root)
    indices = np.arange(source.size).reshape(source.shape)
    for node, operand, output in steps:
        if node.op_type in _REARRANGING_OPS:
            constants = {name: graph.get_constant(name) for name in list_inputs(node) if name != operand}
            session = Session(graph, [node], [output], optimize=False, constants=constants)
            indices = session.run({operand: indices})[output]
    return use.layout.to_matrix(indices.reshape(use.weights.shape))


def _match_values(first: WeightUse, use: WeightUse) -> TiedUse | None:
    """Return `use` tied to `first` if it is a copy: equal as a matrix, its transpose, or a flat tensor."""
    if np.array_equal(first.matrix, use.matrix):
        return TiedUse(use)
    indices = np.arange(first.weight_count).reshape(first.shape)
    if np.array_equal(first.matrix.T, use.matrix):
        return TiedUse(use, indices.T)
    if np.array_equal(first.weights.ravel(), use.weights.ravel()):
        return TiedUse(use, use.layout.to_matrix(first.layout.from_matrix(indices).ravel()))
    return None


def _match_source(graph: Graph, first: WeightUse, use: WeightUse, source_size: int) -> TiedUse | None:
    """Return `use` tied to `first` if it reads only elements of their common source that `first` reads."""
    matrix_indices = np.full(source_size, -1)
    matrix_indices[_compute_source_indices(graph, first).ravel()] = np.arange(first.weight_count)
    if (indices := matrix_indices[_compute_source_indices(graph, use)]).min() < 0:
        return None
    values = first.matrix.ravel()[indices]
    peak = np.abs(values).argmax()
    scale = float(use.matrix.flat[peak]) / float(values.flat[peak]) if values.flat[peak] else 1.0
    return TiedUse(use, indices, scale)


def group_tied_uses(graph: Graph, uses: Sequence[WeightUse]) -> list[list[TiedUse]]:
    """Return the uses of each array, in order of execution. The first of a group defines its matrix."""
    groups: list[list[TiedUse]] = []
    groups_by_key: defaultdict[object, list[list[TiedUse]]] = defaultdict(list)
    # The largest use contains the others. A tied embedding is programmed as the product that also reads it.
    for use in sorted(uses, key=lambda use: (-use.weight_count, use.op_type == "Gather")):
        root = trace_constant(graph, use.tensor)[0]
        value_key = use.weight_count, float(use.weights.min()), float(use.weights.max())
        # A uniform matrix is an average or a sum, whose copies are not tied.
        is_uniform = value_key[1] == value_key[2]
        for group in [*groups_by_key[value_key] * (not is_uniform), *groups_by_key[root]]:
            first = group[0].use
            tied = _match_values(first, use)
            if tied is None and trace_constant(graph, first.tensor)[0] == root:
                tied = _match_source(graph, first, use, graph.get_constant(root).size)
            if tied is not None:
                group.append(tied)
                break
        else:
            groups.append([TiedUse(use)])
            groups_by_key[value_key].append(groups[-1])
            groups_by_key[root].append(groups[-1])
    order = {use: index for index, use in enumerate(uses)}
    return sorted(groups, key=lambda group: min(order[tied.use] for tied in group))

"""Analog products of the nodes that are not one convolution or matrix product: Einsum, stacks and lookups."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.engines.chain_plan import Shapes
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.engines.recurrence import RecurrentProduct
from hwnoise.inference.engines.tensor_product import (
    BoundUse,
    NodeOutputs,
    TensorProduct,
    build_group_products,
)
from hwnoise.inference.weight_uses import RECURRENT_OPS, expand_ellipsis

_MAX_ONE_HOT_ELEMENTS = 2**22


class NodeProduct(Protocol):
    def run_node(self, tensors: Mapping[str, Array], block_index: int) -> NodeOutputs:
        """Compute the node's outputs from `tensors`, with the read noise of the batch `block_index`."""


def build_node_product(uses: Sequence[BoundUse], shapes: Shapes, scratch: Scratch) -> NodeProduct:
    """Return the analog equivalent of one node, of which `uses` are the analog weight inputs."""
    use = uses[0].use
    if use.op_type in RECURRENT_OPS:
        return RecurrentProduct(uses, scratch)
    if use.op_type == "Gather":
        return _LookupProduct(uses[0], scratch)
    return (
        _ContractionProduct(uses[0], scratch) if use.contraction else TensorProduct(uses[0], shapes, scratch)
    )


class _LookupProduct:
    """A Gather from a table, as the product of the table and one-hot vectors."""

    def __init__(self, bound: BoundUse, scratch: Scratch) -> None:
        self._use, (self._product,) = bound.use, build_group_products(bound, 1, scratch)

    def run_node(self, tensors: Mapping[str, Array], block_index: int) -> NodeOutputs:
        use, indices = self._use, np.asarray(tensors[self._use.input_name])
        entry_count, (*other_axes, axis) = use.shape[1], use.layout.axes
        chunk_count = min(indices.size, math.ceil(indices.size * entry_count / _MAX_ONE_HOT_ELEMENTS))
        chunks = np.resize(indices, (chunk_count, math.ceil(indices.size / chunk_count)))
        results = []
        for call_index, chunk in enumerate(chunks, block_index * chunk_count):
            one_hot = np.zeros((len(chunk), entry_count), np.float32)
            one_hot[np.arange(len(chunk)), chunk] = 1
            results.append(self._product.multiply_vectors(one_hot, call_index))
        rows = np.concatenate([values for values, _ in results])[: indices.size]
        rows = rows.reshape(*indices.shape, *(use.weights.shape[other] for other in other_axes))
        output = np.moveaxis(rows, range(indices.ndim), range(axis, axis + indices.ndim))
        clipped = sum(fraction for _, fraction in results) / chunk_count
        return {use.output: np.ascontiguousarray(output, use.weights.dtype)}, {0: clipped}


def _compute_einsum(operands: Sequence[Array], terms: Sequence[str], labels: str) -> Array:
    """Return an Einsum of `operands` with one axis per label, of size 1 if no term has that label."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys("".join(terms)))}
    arguments: list[object] = []
    for operand, term in zip(operands, terms, strict=True):
        arguments += [operand, [numbers[label] for label in term]]
    result = np.einsum(*arguments, [numbers[x] for x in labels if x in numbers])  # type: ignore[call-overload]
    index = tuple(slice(None) if label in numbers else None for label in labels)
    return np.asarray(np.asarray(result)[index])


class _ContractionProduct:
    """An Einsum or a batched MatMul. Each matrix of a stack is one range of the layer's rows."""

    def __init__(self, bound: BoundUse, scratch: Scratch) -> None:
        use = self._use = bound.use
        assert use.contraction is not None
        self._contraction, layout = use.contraction, use.layout
        group_axes = layout.axes[: len(use.contraction.group_labels)]
        shape = [1 if axis in layout.repeated_axes else layout.shape[axis] for axis in group_axes]
        self._group_indices = np.arange(math.prod(shape)).reshape(shape)
        self._products = build_group_products(bound, self._group_indices.size, scratch)

    def _check_broadcast(self, operand: Array, term: str) -> None:
        use, labels = self._use, self._contraction.labels
        expected = _compute_einsum([use.weights], [labels], term).astype(operand.dtype)
        is_compatible = all(
            size == actual
            or (size == 1 and label not in self._contraction.input_labels + self._contraction.output_labels)
            for label, size, actual in zip(term, expected.shape, operand.shape, strict=True)
        )
        if not (is_compatible and (operand == expected).all()):
            raise InputError(
                f"{use.node.name or use.output} rearranges {use.tensor} at run time, beyond a broadcast over "
                f"the batch; omit {use.tensor} from layers."
            )

    def run_node(self, tensors: Mapping[str, Array], block_index: int) -> NodeOutputs:
        use, (terms, result, _, stack_labels, outputs, inputs) = self._use, self._contraction
        operands = [tensors[name] for name in use.node.input]
        labels = [expand_ellipsis(term, operand.ndim) for term, operand in zip(terms, operands, strict=True)]
        batch_rank = max(
            len(full) - len(term.replace("...", "")) for full, term in zip(labels, terms, strict=True)
        )
        result = expand_ellipsis(result, batch_rank + len(result.replace("...", "")))
        weights, weight_labels = operands.pop(use.weight_index), labels.pop(use.weight_index)
        if use.reader[0] is not use.node:
            self._check_broadcast(weights, weight_labels)
        sizes = dict(zip(weight_labels, weights.shape, strict=True))
        batch = "".join(label for label in result if label not in outputs)
        vectors = _compute_einsum(operands, labels, batch + inputs)
        shape = np.broadcast_shapes(vectors.shape, [sizes.get(label, 1) for label in batch + inputs])
        batch_shape, output_shape = shape[: len(batch)], [sizes[label] for label in outputs]
        vectors = np.broadcast_to(vectors, shape).reshape(-1, use.shape[1])
        groups = np.broadcast_to(_compute_einsum([self._group_indices], [stack_labels], batch), batch_shape)
        lanes = np.argsort(groups, axis=None, kind="stable").reshape(len(self._products), -1)
        output, clipped = np.empty((len(vectors), math.prod(output_shape)), operands[0].dtype), 0.0
        for product, group_lanes in zip(self._products, lanes, strict=True):
            output[group_lanes], fraction = product.multiply_vectors(vectors[group_lanes], block_index)
            clipped += fraction / len(lanes)
        ordered = _compute_einsum([output.reshape(*batch_shape, *output_shape)], [batch + outputs], result)
        return {use.output: np.ascontiguousarray(ordered)}, {use.weight_index: clipped}

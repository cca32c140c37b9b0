"""ONNX's LSTM, GRU and RNN with analog matrix products. The gates and the state are digital."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.engines.tensor_product import BoundUse, NodeOutputs, RowProduct
from hwnoise.inference.graph import get_attributes

_SOURCE, _INPUT_WEIGHTS, _STATE_WEIGHTS, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(8)
"""The indices of the node's inputs."""
_DEFAULT_ACTIVATIONS = {
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "RNN": [b"Tanh"],
}
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "sigmoid": (lambda x: 0.5 + 0.5 * np.tanh(0.5 * x), ()),
    "tanh": (np.tanh, ()),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
"""Each function, and the defaults of its parameters."""

type _Multiply = Callable[[Array, int, int], Array]
"""Maps (state, first gate, stop gate) to the product by those gates' rows of R, bias included."""


class RecurrentProduct:
    """One recurrent node. Every step reads the same programming of W and R; either may be digital."""

    def __init__(self, uses: Sequence[BoundUse], scratch: Scratch) -> None:
        self._node, self._scratch = uses[0].use.node, scratch
        self._uses = {bound.use.weight_index: bound for bound in uses}
        self._attributes = attributes = get_attributes(self._node)
        self._products: dict[tuple[int, int], RowProduct] = {}
        self._direction = attributes.get("direction", b"forward")
        names = _DEFAULT_ACTIVATIONS[self._node.op_type]
        self._activation_count, self._activations = len(names), []
        parameters = [iter(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
        for name in attributes.get("activations", names * 2):
            if (key := name.decode().lower()) not in _ACTIVATIONS:
                raise InputError(f"The {self._node.op_type} activation {name.decode()} is not supported.")
            function, defaults = _ACTIVATIONS[key]
            self._activations.append(partial(function, *map(next, parameters, defaults, strict=False)))

    def run_node(self, tensors: Mapping[str, Array], block_index: int) -> NodeOutputs:
        inputs = {index: tensors[name] for index, name in enumerate(self._node.input) if name}
        is_batch_first, dtype = self._attributes.get("layout"), inputs[_SOURCE].dtype
        for index in inputs.keys() & {_SOURCE, _HIDDEN, _CELL} if is_batch_first else ():
            inputs[index] = inputs[index].swapaxes(0, 1)
        fractions: defaultdict[int, list[float]] = defaultdict(list)
        with np.errstate(over="ignore", invalid="ignore"):
            directions = [
                self._run_direction(inputs, direction, block_index, fractions)
                for direction in range(len(inputs[_STATE_WEIGHTS]))
            ]
        outputs = [np.stack(arrays, axis=-3) for arrays in zip(*directions, strict=True)]
        outputs = [np.moveaxis(array, -2, 0) for array in outputs] if is_batch_first else outputs
        named_outputs = zip(self._node.output, outputs, strict=False)
        return (
            {name: np.ascontiguousarray(array, dtype) for name, array in named_outputs if name},
            {index: float(np.mean(values)) for index, values in fractions.items()},
        )

    def _run_direction(
        self, inputs: dict[int, Array], direction: int, block_index: int, fractions: dict[int, list[float]]
    ) -> tuple[Array, Array, Array]:
        """Return the hidden state of every step, and the last hidden and cell states."""
        source, (_, row_count, size) = inputs[_SOURCE], inputs[_STATE_WEIGHTS].shape
        step_count, batch_size = source.shape[:2]
        biases = inputs[_BIAS][direction] if _BIAS in inputs else np.zeros(2 * row_count, source.dtype)

        def multiply_rows(
            index: int, call_index: int, vectors: Array, first_gate: int, stop_gate: int
        ) -> Array:
            start, stop, offset = first_gate * size, stop_gate * size, direction * row_count
            bias = biases.reshape(2, -1)[index - _INPUT_WEIGHTS, start:stop]
            if index not in self._uses:
                return np.asarray(vectors @ inputs[index][direction, start:stop].T + bias)
            if (key := (index, offset + start)) not in self._products:
                rows = slice(offset + start, offset + stop)
                self._products[key] = RowProduct(self._uses[index], rows, bias, self._scratch)
            values, fraction = self._products[key].multiply_vectors(vectors, call_index)
            fractions[index].append(fraction)
            return values

        drives = multiply_rows(
            _INPUT_WEIGHTS, block_index, source.reshape(-1, source.shape[2]), 0, row_count // size
        )
        drives = drives.reshape(step_count, batch_size, row_count)
        zeros = np.zeros((batch_size, size), np.float32)
        hidden, cell = (inputs[index][direction] if index in inputs else zeros for index in (_HIDDEN, _CELL))
        peepholes = (
            inputs[_PEEPHOLES][direction].reshape(3, size) if _PEEPHOLES in inputs else zeros[:1].repeat(3, 0)
        )
        lengths = inputs.get(_LENGTHS, np.full(batch_size, step_count))[:, None]
        activations = self._activations[direction * self._activation_count :]
        states = np.empty((step_count, batch_size, size), source.dtype)
        for step in range(step_count)[:: -1 if direction or self._direction == b"reverse" else 1]:
            multiply = partial(multiply_rows, _STATE_WEIGHTS, block_index * step_count + step)
            updated = self._compute_step(drives[step], hidden, cell, peepholes, multiply, activations)
            is_active = step < lengths
            hidden, cell = np.where(is_active, updated[0], hidden), np.where(is_active, updated[1], cell)
            states[step] = np.where(is_active, hidden, 0)
        return states, np.where(lengths > 0, hidden, 0), np.where(lengths > 0, cell, 0)

    def _compute_step(
        self,
        drive: Array,
        hidden: Array,
        cell: Array,
        peepholes: Array,
        multiply: _Multiply,
        activations: Sequence[Callable[[Array], Array]],
    ) -> tuple[Array, Array]:
        """Return the next hidden and cell states, by the equations of the ONNX operator."""
        limit, size = self._attributes.get("clip"), hidden.shape[1]

        def activate_gate(index: int, values: Array) -> Array:
            return activations[index](values if limit is None else values.clip(-limit, limit))

        if self._node.op_type == "RNN":
            return activate_gate(0, drive + multiply(hidden, 0, 1)), cell
        if self._node.op_type == "GRU":
            gates = activate_gate(0, drive[:, : 2 * size] + multiply(hidden, 0, 2))
            update, reset = gates[:, :size], gates[:, size:]
            if self._attributes.get("linear_before_reset"):
                feedback = reset * multiply(hidden, 2, 3)
            else:
                feedback = multiply(reset * hidden, 2, 3)
            return (1 - update) * activate_gate(1, drive[:, 2 * size :] + feedback) + update * hidden, cell
        input_gate, output_gate, forget_gate, candidate = np.split(drive + multiply(hidden, 0, 4), 4, axis=1)
        input_gate = activate_gate(0, input_gate + peepholes[0] * cell)
        if self._attributes.get("input_forget"):
            forget_gate = 1 - input_gate
        else:
            forget_gate = activate_gate(0, forget_gate + peepholes[2] * cell)
        cell = forget_gate * cell + input_gate * activate_gate(1, candidate)
        return activate_gate(0, output_gate + peepholes[1] * cell) * activations[2](cell), cell

"""A model's layers: every Conv, Gemm and MatMul with constant weights."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import onnx

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array
from hwnoise.inference.graph import PRODUCTS, STANDARD, Graph, ModelSource, attributes, load_model

_OTHER_WEIGHTED = {
    *("ConvTranspose", "ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul", "MatMulNBits"),
    *("FusedConv", "FusedGemm", "FusedMatMul", "Einsum", "LSTM", "GRU", "RNN", "If", "Loop", "Scan"),
}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    """The node's name, or that of its weights if the node has none or PyTorch only numbered it."""
    node: onnx.NodeProto
    slot: int
    """Which input of the node the weights are."""
    weights: Array
    """As the node takes them."""
    bias: Array | None
    """One per output. None if the node adds something else, which only ONNX Runtime can then do."""
    output: str
    """The tensor that holds the product and the bias, which may come from an Add that follows."""

    def __repr__(self) -> str:
        return f"<Layer {self.name}: {self.op_type}, {self.shape[0]:,} outputs by {self.shape[1]:,} inputs>"

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def tensor(self) -> str:
        """The name of the weights."""
        return str(self.node.input[self.slot])

    @property
    def source(self) -> str:
        return str(self.node.input[1 - self.slot])

    @property
    def shape(self) -> tuple[int, int]:
        """How many outputs there are, and how many inputs each one sums."""
        return _matrix_shape(self.node, self.slot, self.weights)

    @property
    def matrix(self) -> Array:
        """The weights as [output, input]."""
        return _inputs_last(self.node, self.slot, self.weights).reshape(self.shape)

    def from_matrix(self, matrix: Array) -> Array:
        """The inverse of `matrix`."""
        shape = _inputs_last(self.node, self.slot, self.weights).shape
        ordered = _inputs_last(self.node, self.slot, matrix.reshape(shape))
        return np.ascontiguousarray(ordered, self.weights.dtype)

    @property
    def gain(self) -> float:
        """What a Gemm multiplies its product by."""
        return float(attributes(self.node).get("alpha", 1.0))


LayerName = Layer | str | int
LayerNames = Iterable[LayerName] | LayerName | None


def _inputs_last(node: onnx.NodeProto, slot: int, weights: Array) -> Array:
    if node.op_type == "Conv" or weights.ndim == 1:
        return weights
    transposed = bool(attributes(node).get("transB" if slot else "transA", 0))
    return weights if transposed == bool(slot) else weights.swapaxes(-1, -2)


def _matrix_shape(node: onnx.NodeProto, slot: int, weights: Array) -> tuple[int, int]:
    inputs = weights[0].size if node.op_type == "Conv" else _inputs_last(node, slot, weights).shape[-1]
    return weights.size // inputs, inputs


def list_layers(model: ModelSource) -> list[Layer]:
    """The layers of an ONNX file or `ModelProto`, in the order in which they run."""
    return find_layers(Graph(load_model(model)))


def find_layers(graph: Graph) -> list[Layer]:
    layers = []
    names: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op_type not in PRODUCTS or node.domain not in STANDARD:
            continue
        constant = [name in graph.constants for name in node.input[:2]]
        if sum(constant) != 1 or (node.op_type == "Conv" and constant[0]):
            continue
        slot = constant.index(True)
        weights = graph.constants[node.input[slot]]
        if weights.dtype.kind != "f":
            continue
        name = _layer_name(node, node.input[slot])
        validate_array(f"The weights of {name}", weights, weights.dtype)
        names[name] += 1
        name += f"#{names[name]}" if names[name] > 1 else ""
        layers.append(Layer(name, node, slot, weights, *_bias_and_output(graph, node, slot, weights)))
    if not layers:
        others = f" (its {', '.join(kinds)} nodes are not layers)" if (kinds := other_weighted(graph)) else ""
        raise InputError(
            f"The model has nothing to perturb: no Conv, Gemm or MatMul with constant float weights{others}."
        )
    return layers


def _layer_name(node: onnx.NodeProto, tensor: str) -> str:
    # PyTorch's exporter writes names such as node_MatMul_93, and lists the modules around the node.
    scopes = next((one.value for one in node.metadata_props if one.key == "pkg.torch.onnx.name_scopes"), "")
    modules = [name for name in re.findall(r"'([^']*)'", scopes)[:-1] if name]
    if scopes and tensor.endswith("weight"):
        return tensor
    return f"{modules[-1]}.weight" if modules else node.name or tensor


def _bias_and_output(
    graph: Graph, node: onnx.NodeProto, slot: int, weights: Array
) -> tuple[Array | None, str]:
    is_conv = node.op_type == "Conv"
    outputs, _ = _matrix_shape(node, slot, weights)
    trailing = (1,) * (weights.ndim - 2 if is_conv else 1 - slot)

    def per_output(name: str) -> Array | None:
        values = graph.constants.get(name)
        if values is None or values.ndim > max(weights.ndim, 2):
            return None
        along_outputs = values.size == outputs and values.shape[-1 - len(trailing) :] == (outputs, *trailing)
        return np.broadcast_to(values.ravel(), outputs) if along_outputs or values.size == 1 else None

    if len(node.input) > 2 and node.input[2]:
        bias = graph.constants.get(node.input[2]) if is_conv else per_output(node.input[2])
        return None if bias is None else bias * attributes(node).get("beta", 1.0), node.output[0]
    readers = graph.readers[node.output[0]]
    if len(readers) == 1 and readers[0].op_type == "Add" and weights.ndim > 1:
        for name in readers[0].input:
            if (bias := per_output(name)) is not None:
                return bias, readers[0].output[0]
    return np.zeros(outputs), node.output[0]


def other_weighted(graph: Graph) -> list[str]:
    """The kinds of node in `graph` that may hold weights and are left as they are."""
    return sorted({node.op_type for node in graph.nodes} & _OTHER_WEIGHTED)


def choose_layers(layers: list[Layer], wanted: LayerNames) -> list[int]:
    """The positions of the layers that are named, by node, by weights or by position; None is all."""
    if wanted is None:
        return list(range(len(layers)))
    positions = {
        name: at for at, layer in enumerate(layers) for name in (layer.tensor, layer.node.name) if name
    }
    positions |= {layer.name: index for index, layer in enumerate(layers)}
    chosen = []
    for entry in wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]:
        name = entry.name if isinstance(entry, Layer) else entry
        if (
            isinstance(name, Integral)
            and not isinstance(name, bool)
            and -len(layers) <= int(name) < len(layers)
        ):
            chosen.append(int(name) % len(layers))
        elif isinstance(name, str) and name in positions:
            chosen.append(positions[name])
        else:
            raise build_unknown_name_error("layer", name, (layer.name for layer in layers))
    if not chosen:
        raise InputError(f"No layer is chosen; the model has {', '.join(layer.name for layer in layers)}.")
    return list(dict.fromkeys(chosen))


def with_weights(model: onnx.ModelProto, layer: Layer, weights: Array) -> onnx.ModelProto:
    """A copy of `model` in which this layer alone has other weights."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    graph, name = changed.graph, layer.tensor
    tensor = next((tensor for tensor in graph.initializer if tensor.name == name), None)
    if tensor is None or sum(list(node.input).count(name) for node in graph.node) > 1:
        # The weights are computed or shared, so the node gets a tensor of its own.
        node = next(node for node in graph.node if node.output == layer.node.output)
        name = node.input[layer.slot] = f"{node.output[0]}/perturbed_weights"
        tensor = graph.initializer.add()
        if changed.ir_version < 4:
            element = onnx.helper.np_dtype_to_tensor_dtype(weights.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, weights.shape))
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, name))
    return changed

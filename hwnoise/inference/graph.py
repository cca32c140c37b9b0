"""An ONNX model as nodes and constants, and any subgraph of it as an ONNX Runtime session."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper, numpy_helper

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.optimized_ops import expand_optimized_ops

ModelSource = str | os.PathLike[str] | onnx.ModelProto
Tensors = dict[str, Array]

ONNX_DOMAINS = ("", "ai.onnx")
MAX_MODEL_BYTES = 2**31 - 2**20
"""The size limit of one protobuf message, which includes the external data once that is loaded."""
# These operators preserve the order of a classifier's scores, or only select and format the highest.
_TAIL_OPS = {"Softmax", "LogSoftmax", "Identity", "ArgMax", "ZipMap", "Cast", "Reshape", "Squeeze", "Flatten"}
PRODUCT_OPS = ("Conv", "Gemm", "MatMul")
_PRODUCT_PATTERN = re.compile("Conv|Gemm|MatMul|Einsum|LSTM|GRU|RNN")
_LABEL_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.STRING)
_IR_VERSION = 10


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return the model with its external data loaded, its functions inlined and its fused nodes expanded."""
    if isinstance(source, onnx.ModelProto):
        model = source
        if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in model.graph.initializer):
            raise InputError("model has external weights that are not loaded; pass the path of its file.")
    elif isinstance(source, str | os.PathLike):
        model = _read_model(Path(source).expanduser())
    else:
        raise InputError(
            f"model must be a path or an onnx.ModelProto, not a {type(source).__name__}; export it to ONNX. "
            "The weight experiments also take a torch.nn.Module."
        )
    return expand_optimized_ops(onnx.inliner.inline_local_functions(model) if model.functions else model)


def _read_model(path: Path) -> onnx.ModelProto:
    size_error = InputError(f"{path} exceeds the size limit of 2 GB, external weights included.")
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise size_error
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is not an ONNX model, or is truncated.")
    external = (tensor.external_data for tensor in model.graph.initializer)
    lengths = (int(entry.value) for data in external for entry in data if entry.key == "length")
    if sum(lengths) > MAX_MODEL_BYTES:
        raise size_error
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read the external data of {path}: {_summarize_error(error)}.") from None
    return model


def _summarize_error(error: Exception) -> str:
    """Return a library's error message on one line, without its status code and C++ source location."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)? )?", "", text)[:400].rstrip(". ")


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def list_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that `node` reads, including those that its subgraphs capture."""
    names = [name for name in node.input if name]
    for body in list_subgraphs(node):
        local_names = {name for inner in body.node for name in inner.output}
        local_names |= {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        names += [name for inner in body.node for name in list_inputs(inner) if name not in local_names]
        names += [output.name for output in body.output if output.name not in local_names]
    return names


def _build_dense_array(tensor: onnx.SparseTensorProto) -> Array:
    values, indices = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    dense = np.zeros(tensor.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _is_random(node: onnx.NodeProto) -> bool:
    return bool(node.op_type.startswith(("Random", "Bernoulli")))


def _find_ancestor_nodes(nodes: Sequence[onnx.NodeProto], output: str) -> list[onnx.NodeProto]:
    """Return the nodes that `output` depends on, sorted topologically and otherwise in file order."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def sort_topologically(roots: Iterable[int]) -> list[int]:
        ordered, seen = [], set()
        pending = [(index, False) for index in sorted(roots, reverse=True)]
        while pending:
            index, is_expanded = pending.pop()
            if is_expanded:
                ordered.append(index)
            elif index not in seen:
                seen.add(index)
                pending.append((index, True))
                parents = map(producers.get, list_inputs(nodes[index]))
                pending += [(parent, False) for parent in parents if parent is not None]
        return ordered

    ancestors = sort_topologically([producers[output]] if output in producers else [])
    return [nodes[index] for index in sort_topologically(ancestors)]


class GraphInput(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None for a dynamic axis; empty if the model declares no shape."""


def _read_graph_input(value: onnx.ValueInfoProto) -> GraphInput:
    declared = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
    return GraphInput(np.dtype(helper.tensor_dtype_to_np_dtype(declared.elem_type)), shape)


class Graph:
    """The nodes between a model's inputs and its scores, after constant folding.

    With `keeps_tail`, the scores are the first floating-point output, including any final softmax.
    """

    def __init__(self, model: onnx.ModelProto, *, keeps_tail: bool = False) -> None:
        self._opsets, self.functions = list(model.opset_import), list(model.functions)
        texts = (text for node in model.graph.node for text in (node.name, node.op_type, *node.input))
        if not all(isinstance(text, str) for text in texts):
            raise InputError("The model is corrupt: a node or tensor name is not UTF-8 text.")
        try:
            self.constants = {entry.name: numpy_helper.to_array(entry) for entry in model.graph.initializer}
            self.constants |= {
                entry.values.name: _build_dense_array(entry) for entry in model.graph.sparse_initializer
            }
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"The model's weights are corrupt: {_summarize_error(error)}.") from None
        inputs = [value for value in model.graph.input if value.name not in self.constants]
        if not (inputs and all(value.type.tensor_type.elem_type for value in inputs) and model.graph.output):
            names = ", ".join(value.name for value in inputs) or "none"
            raise InputError(f"model must have input tensors and an output, but its inputs are {names}.")
        self.inputs = {value.name: _read_graph_input(value) for value in inputs}
        self.scalar_inputs = {
            value.name
            for value in inputs
            if value.type.tensor_type.HasField("shape") and not self.inputs[value.name].shape
        }
        self.input_name: str = inputs[0].name
        self.input_dtype, self.input_shape = self.inputs[self.input_name]
        self.score_name, self.threshold = (
            (_find_first_float_output(model.graph), 0.0) if keeps_tail else _find_score_tensor(model.graph)
        )
        """A model with one score per image predicts class 1 above `threshold`."""
        self.nodes = _find_ancestor_nodes(model.graph.node, self.score_name)
        self._uses_float32 = False
        self._fold_constants()
        self._reject_training_mode()
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in list_inputs(node):
                self.consumers[name].append(node)
        # ONNX Runtime has no convolution in float64.
        self._uses_float32 = any(
            node.op_type == "Conv" and self.constants[node.input[1]].dtype == np.float64
            for node in self.nodes
            if len(node.input) > 1 and node.input[1] in self.constants
        )

    def _fold_constants(self) -> None:
        constant_names, folded, remaining = set(self.constants), [], []
        for node in self.nodes:
            if constant_names.issuperset(list_inputs(node)) and not _is_random(node):
                constant_names.update(node.output)
                folded.append(node)
            else:
                remaining.append(node)
        self.nodes = remaining
        self.folded_producers = {name: node for node in folded for name in node.output if name}
        needed = {name for node in remaining for name in list_inputs(node)}
        if computed := sorted((needed & constant_names) - self.constants.keys()):
            self.constants |= Session(self, folded, computed, optimize=False).run({})

    def get_constant(self, name: str) -> Array:
        """Return a constant, or an intermediate result of constant folding, which is computed on demand."""
        if name not in self.constants:
            nodes, pending = {}, [name]
            while pending:
                if (tensor := pending.pop()) not in self.constants:
                    node = nodes[tensor] = self.folded_producers[tensor]
                    pending += [operand for operand in list_inputs(node) if operand not in nodes]
            ancestors = _find_ancestor_nodes(list(nodes.values()), name)
            self.constants |= Session(self, ancestors, [name], optimize=False).run({})
        return self.constants[name]

    def _reject_training_mode(self) -> None:
        """Raise if the scores are random, or depend on the other images in the batch."""
        for node in self.nodes:
            op_type = node.op_type
            if (
                _is_random(node)
                or (op_type == "Dropout" and len(node.input) > 2 and self.constants.get(node.input[2], False))
                or (op_type == "BatchNormalization" and any(node.output[1:]))
            ):
                raise InputError(
                    f"The {op_type} node is in training mode, so its scores are not deterministic; "
                    "export it in evaluation mode (in PyTorch, after network.eval())."
                )

    def cast_precision(self, array: Array) -> Array:
        """Return `array` in the precision in which the graph runs."""
        return array.astype(np.float32) if self._uses_float32 and array.dtype == np.float64 else array

    def build_model(
        self, nodes: Sequence[onnx.NodeProto], inputs: Tensors, outputs: Sequence[str], constants: Tensors
    ) -> onnx.ModelProto:
        """Return a model of `nodes` with the shapes of `inputs`. Large constants are declared as external."""
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=self._opsets, functions=self.functions)
        graph = model.graph
        graph.name = "subgraph"
        graph.node.extend(nodes)
        for name, array in inputs.items():
            graph.input.append(_describe_input(name, array))
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        for name, array in constants.items():
            if _is_large(array):
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = graph.initializer.add(name=name, data_type=element, dims=array.shape)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
            else:
                graph.initializer.append(numpy_helper.from_array(array, name))
        for node in graph.node:
            node.name = ""  # exporters write duplicate names, which ONNX Runtime rejects
            for attribute in node.attribute:
                if self._uses_float32 and attribute.name == "to" and attribute.i == onnx.TensorProto.DOUBLE:
                    attribute.i = onnx.TensorProto.FLOAT
        return model


def _describe_input(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):  # a sequence, such as the time steps of an unrolled recurrence
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _is_large(constant: Array) -> bool:
    """Return whether to pass `constant` by reference, because a session retains its serialized model."""
    return constant.size > 2**14 and constant.dtype in (np.float16, np.float32, np.float64)


def _find_first_float_output(graph: onnx.GraphProto) -> str:
    return str(min(graph.output, key=lambda output: output.type.tensor_type.elem_type in _LABEL_TYPES).name)


def _find_score_tensor(graph: onnx.GraphProto) -> tuple[str, float]:
    """Return the first output that is neither features nor a label, before any softmax, and its threshold."""
    ancestors = {output.name: _find_ancestor_nodes(graph.node, output.name) for output in graph.output}
    products = {
        output: {name for node in nodes if _PRODUCT_PATTERN.search(node.op_type) for name in node.output}
        for output, nodes in ancestors.items()
    }

    def rank_output(output: onnx.ValueInfoProto) -> tuple[bool, bool]:
        is_features = any(products[output.name] < others for others in products.values())
        return is_features, output.type.tensor_type.elem_type in _LABEL_TYPES

    name = min(graph.output, key=rank_output).name
    for node in ancestors[name]:
        if node.domain == "ai.onnx.ml" and node.op_type.endswith("Classifier"):
            # Its scores may be pairwise votes, and its classes need not be consecutive.
            labels = [output.name for output in graph.output if rank_output(output)[1]]
            name = labels[0] if labels else name
    producers = {name: node for node in graph.node for name in node.output}
    tensor = name
    while (node := producers.pop(tensor, None)) and node.op_type in _TAIL_OPS and node.input:
        tensor = node.input[0]
        if node.op_type not in ("Reshape", "Squeeze", "Flatten"):  # the scores keep their final shape
            name = tensor
    return name, 0.5 if node and node.op_type == "Sigmoid" else 0.0


class Session:
    """A subgraph in ONNX Runtime, run on the calling thread. The first run fixes the input shapes."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        *,
        optimize: bool = True,
        constants: Tensors | None = None,
    ) -> None:
        self._graph, self._nodes, self._optimize = graph, nodes, optimize
        self.outputs = list(outputs)
        produced = {name for node in nodes for name in node.output}
        consumed = dict.fromkeys(name for node in nodes for name in list_inputs(node) if name not in produced)
        known = graph.constants if constants is None else constants
        self.constants = {name: graph.cast_precision(known[name]) for name in consumed if name in known}
        self.inputs = [name for name in consumed if name not in self.constants]
        self._external = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            for name, array in self.constants.items()
            if _is_large(array)
        }
        self._session: Any = None
        self._lock = threading.Lock()

    def replace_batch_size(self, old_size: int, new_size: int) -> None:
        """Replace a leading `old_size` in every constant Reshape target. Call this before the first run."""
        shape_names = {node.input[1] for node in self._nodes if node.op_type == "Reshape"}
        for name in shape_names & self.constants.keys():
            if (shape := self.constants[name].tolist())[:1] == [old_size]:
                self.constants[name] = np.array([new_size, *shape[1:]], np.int64)

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        if not self.outputs:
            return {}
        # ONNX Runtime's exceptions have no common base class.
        try:
            feed = {name: tensors[name] for name in self.inputs}
            with self._lock:
                self._session = self._session or self._create_session(feed)
            return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {_summarize_error(error)}.") from error

    def _create_session(self, feed: Tensors) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # otherwise each of the many sessions retains an arena
        if not self._optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_external_initializers(list(self._external), list(self._external.values()))
        model = self._graph.build_model(self._nodes, feed, self.outputs, self.constants)
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)

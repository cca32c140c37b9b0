"""Rewrites the operators of ONNX Runtime's optimiser as the standard operators that they fuse."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array

IDENTITY_SUFFIX = "/identity_projection"
"""Marks an identity matrix that replaces weights which were moved out of a fused node."""
_CONTRIB_DOMAIN, _NCHWC_DOMAIN = "com.microsoft", "com.microsoft.nchwc"
_FUSED_OPS = ("FusedConv", "FusedGemm", "Attention")
_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_SCALING_SUFFIXES = ("_bn_nchwc", "_mul_nchwc")
"""The optimiser names a depthwise convolution like this if it stands for a BatchNorm or a Mul."""


def _is_optimized(node: onnx.NodeProto) -> bool:
    return node.domain == _NCHWC_DOMAIN or (node.domain == _CONTRIB_DOMAIN and node.op_type in _FUSED_OPS)


def expand_optimized_ops(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent model whose weights are in Conv, Gemm and MatMul nodes, in their usual layout."""
    if not any(map(_is_optimized, model.graph.node)):
        return model
    try:
        return _Rewriter(model).build_model()
    except (KeyError, IndexError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"The model's optimised nodes are invalid on this processor ({error}); pass the original model."
        ) from None


@functools.cache
def _query_block_size() -> int:
    """Return the channel block size of NCHWc, which depends on the processor and is not in the file."""
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=_NCHWC_DOMAIN)
    source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 4, 1, 1])
    graph = helper.make_graph([node], "block", [source], [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_NCHWC_DOMAIN, 1)]
    content = helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise ValueError("ONNX Runtime has no NCHWc kernels") from error


def _count_unpadded(is_nonzero: Array, block_size: int) -> int:
    """Return the channel count without the zero channels that fill the last block."""
    return max(len(np.trim_zeros(is_nonzero, "b")), len(is_nonzero) - block_size + 1, 1)


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._source, self._nodes = model, list[onnx.NodeProto]()
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self._opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        self._blocked_names: set[str] = set()
        self._prefix = ""

    def build_model(self) -> onnx.ModelProto:
        for node in self._source.graph.node:
            attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            is_blocked = not self._blocked_names.isdisjoint(node.input)
            if (is_blocked or node.domain == _NCHWC_DOMAIN) and node.op_type != "ReorderOutput":
                self._blocked_names.update(node.output)
            self._prefix = next(iter(node.output), "")
            if node.op_type == "Attention" and _is_optimized(node):
                self._expand_attention(node)
            elif _is_optimized(node):
                self._expand_node(node, attributes)
                self._nodes[-1].output[0] = node.output[0]
            elif is_blocked and node.op_type == "Reshape":  # exposes the block axis for a broadcast
                self._nodes.append(helper.make_node("Identity", node.input[:1], node.output))
            else:
                self._nodes.append(node)
        model, graph = onnx.ModelProto(), self._source.graph
        model.CopyFrom(self._source)
        replaced = {name for node in graph.node if _is_optimized(node) for name in node.input}
        replaced &= self._tensors.keys() - {name for node in self._nodes for name in node.input}
        tensors = [tensor for name, tensor in self._tensors.items() if name not in replaced]
        inputs = [value for value in graph.input if value.name not in self._tensors]
        model.graph.CopyFrom(helper.make_graph(self._nodes, graph.name, inputs, graph.output, tensors))
        model.ir_version = max(model.ir_version, 4)
        return model

    def _add_constant(self, values: Any, suffix: str = "") -> str:
        name = f"{self._prefix}/constant_{len(self._tensors)}{suffix}"
        self._tensors[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def _add_node(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = f"{self._prefix}/{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def _read_constant(self, name: str) -> Array:
        return numpy_helper.to_array(self._tensors[name])

    def _select_channels(self, source: str, indices: Array) -> str:
        return self._add_node("Gather", source, self._add_constant(indices.astype(np.int64)), axis=1)

    def _expand_node(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
        op_type, source = node.op_type, node.input[0]
        if op_type == "FusedGemm":
            options = {key: value for key, value in attributes.items() if not key.startswith("activation")}
            product = self._add_node("Gemm", *node.input, name=node.name, **options)
            parameters = {key[11:]: value for key, value in attributes.items() if key[:11] == "activation_"}
            self._add_node(attributes["activation"].decode(), product, **parameters)
        elif op_type in ("FusedConv", "Conv"):
            options = {key: attributes[key] for key in _CONV_ATTRIBUTES if key in attributes}
            if op_type == "Conv":
                product = self._expand_blocked_conv(node, options)
            else:
                product = self._add_node("Conv", *node.input[:3], name=node.name, **options)
            if any(node.input[3:]):
                product = self._add_node("Add", product, node.input[3])
            if activation := attributes.get("activation"):
                self._add_activation(activation.decode(), product, attributes.get("activation_params", []))
        elif op_type == "ReorderInput":
            self._add_node(
                "Transpose", source, perm=[0, 3, 1, 2] if attributes.get("channels_last") else [0, 1, 2, 3]
            )
        elif op_type == "ReorderOutput":
            unpadded = self._select_channels(source, np.arange(attributes["channels"]))
            if attributes.get("channels_last"):
                self._add_node("Transpose", unpadded, perm=[0, 2, 3, 1])
        elif op_type == "Upsample":
            scales = self._add_constant(np.array(attributes.pop("scales"), np.float32))
            if self._opset < 11:
                op_type = "Resize" if self._opset == 10 else "Upsample"
                self._add_node(op_type, source, scales, mode=attributes.get("mode", "nearest"))
            else:
                options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                roi = self._add_constant(np.zeros(0, np.float32))
                self._add_node("Resize", source, roi, scales, **options | attributes)
        else:  # a pooling, whose default attributes may be unknown to the model's opset
            self._add_node(op_type, source, **{key: value for key, value in attributes.items() if value})

    def _add_activation(self, op_type: str, source: str, parameters: Sequence[float]) -> None:
        if op_type == "Clip" and self._opset >= 11:
            self._add_node(op_type, source, *(self._add_constant(np.float32(limit)) for limit in parameters))
        elif op_type == "HardSwish":
            self._add_node("Mul", source, self._add_node("HardSigmoid", source, alpha=1 / 6, beta=0.5))
        else:
            names = ("min", "max") if op_type == "Clip" else ("alpha", "beta")
            options: dict[str, Any] = dict(zip(names, parameters, strict=False))
            self._add_node(op_type, source, **options)

    def _expand_blocked_conv(self, node: onnx.NodeProto, options: dict[str, Any]) -> str:
        """Add a Conv without the padding channels, which are not weights. Its output is padded again."""
        stored, source, size = self._read_constant(node.input[1]), node.input[0], _query_block_size()
        output_count, input_count, *taps = stored.shape
        has_bias, group_count = any(node.input[2:3]), options.get("group", 1)
        bias = self._read_constant(node.input[2]) if has_bias else np.zeros(output_count, stored.dtype)
        # The layout is OIHWBiBo, or OIHWBo if there are fewer input channels than one block.
        input_size = size if input_count >= size else 1
        blocks = stored.reshape(output_count // size, input_count // input_size, -1, input_size, size)
        weights = blocks.transpose(0, 4, 1, 3, 2).reshape(stored.shape)
        is_depthwise = group_count > 1 and input_count == 1
        if is_depthwise and taps == [1, 1] and any(suffix in node.name for suffix in _SCALING_SUFFIXES):
            scaled = self._add_node("Mul", source, self._add_constant(weights.reshape(-1, 1, 1)))
            return self._add_node("Add", scaled, self._add_constant(bias.reshape(-1, 1, 1)))
        used_outputs, used_inputs = output_count, input_count
        if group_count == 1 or is_depthwise:
            used_outputs = _count_unpadded(weights.any(axis=(1, 2, 3)) | (bias != 0), size)
        if is_depthwise:
            options["group"] = used_outputs
        elif group_count == 1:
            used_inputs = _count_unpadded(weights.any(axis=(0, 2, 3)), input_size)
        if (channel_count := used_inputs * options.get("group", 1)) < input_count * group_count:
            source = self._select_channels(source, np.arange(channel_count))
        constants = map(self._add_constant, (weights[:used_outputs, :used_inputs], bias[:used_outputs]))
        product = self._add_node("Conv", source, *constants, name=node.name, **options)
        if used_outputs == output_count:
            return product
        channels = np.arange(output_count)
        mask = self._add_constant((channels < used_outputs).astype(stored.dtype).reshape(-1, 1, 1))
        return self._add_node("Mul", self._select_channels(product, channels % used_outputs), mask)

    def _expand_attention(self, node: onnx.NodeProto) -> None:
        """Move the projection to queries, keys and values into a MatMul."""
        attention = onnx.NodeProto()
        attention.CopyFrom(node)
        if node.input[1] in self._tensors and not node.input[1].endswith(IDENTITY_SUFFIX):
            weights = self._read_constant(node.input[1])
            attention.input[0] = self._add_node("MatMul", *node.input[:2], name=node.name)
            attention.input[1] = self._add_constant(
                np.eye(weights.shape[1], dtype=weights.dtype), IDENTITY_SUFFIX
            )
            attention.name = f"{node.output[0]}/attention"
        self._nodes.append(attention)

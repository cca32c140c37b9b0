"""The nodes that kernels fuse after a layer: scaling by constants, and piecewise linear activations."""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from hwnoise.core.types import Array
from hwnoise.inference.graph import get_attributes

type Activation = tuple[float, float, float]
"""(slope for negative values, lower limit, upper limit)."""
NO_ACTIVATION = (1.0, -math.inf, math.inf)


def _get_operands(node: onnx.NodeProto, tensor: str, constants: Mapping[str, Array]) -> list[Array] | None:
    """Return the inputs other than `tensor`, or None unless they are constant and `tensor` comes first."""
    names = list(
        node.input[::-1] if node.op_type in ("Add", "Mul") and node.input[0] != tensor else node.input
    )
    if names[0] != tensor or not all(name in constants for name in names[1:] if name):
        return None
    return [constants[name] for name in names[1:] if name]


def read_affine(
    node: onnx.NodeProto, tensor: str, rank: int, constants: Mapping[str, Array]
) -> tuple[Array, Array] | None:
    """Return (scale, shift) if `node` computes tensor * scale + shift. `rank` is that of `tensor`."""
    op_type, operands = node.op_type, _get_operands(node, tensor, constants)
    if not operands or op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization"):
        return None
    value, *statistics = (operand.astype(np.float64) for operand in operands)
    if op_type == "BatchNormalization":
        if not (attributes := get_attributes(node)).get("spatial", 1):
            return None
        gain, bias, mean, variance = (item.reshape(-1, *[1] * (rank - 2)) for item in (value, *statistics))
        scale = gain / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        return scale, bias - mean * scale
    if op_type == "Div":
        return (1 / value, np.zeros(())) if value.all() and operands[0].dtype.kind == "f" else None
    return (value, np.zeros(())) if op_type == "Mul" else (np.ones(()), value if op_type == "Add" else -value)


def read_activation(node: onnx.NodeProto, tensor: str, constants: Mapping[str, Array]) -> Activation | None:
    """Return the monotonic activation that `node` applies to `tensor`, if it is one."""
    if _get_operands(node, tensor, constants) is None:
        return None
    attributes = get_attributes(node)
    if node.op_type == "Relu":
        return 1.0, 0.0, math.inf
    if node.op_type == "LeakyRelu" and 0 <= (slope := attributes.get("alpha", 0.01)) <= 1:
        return float(slope), -math.inf, math.inf
    if node.op_type == "Clip":
        limits = [attributes.get("min", -math.inf), attributes.get("max", math.inf)]
        for index, name in enumerate(node.input[1:]):
            limits[index] = constants[name].item() if name else limits[index]
        return 1.0, float(limits[0]), float(limits[1])
    return None

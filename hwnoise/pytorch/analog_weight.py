"""The tensor that replaces a weight during a forward pass, and that routes its products to the device.

Products are intercepted on the tensor and not on its module, so that a parent which reads the weight itself,
such as `MultiheadAttention`, cannot bypass the converters. PyTorch's fused transformer paths also disable
themselves for such a tensor.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hwnoise.core.errors import InputError
from hwnoise.pytorch.analog_layer import AnalogLayer
from hwnoise.pytorch.recurrent import RECURRENT_FUNCTIONS
from hwnoise.pytorch.windows import Convolution

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
_ROW_SELECTIONS = {"chunk", "split", "split_with_sizes", "narrow", "__getitem__"}
_TRANSPOSITIONS = {"t", "T", "mT", "transpose", "permute"}


class _View(NamedTuple):
    """The part of a layer that a tensor holds. Only a linear layer can be transposed or have `rows`."""

    layer: AnalogLayer
    weights: Tensor
    """The complete weights of the backward pass; [output, input] for a linear layer."""
    is_transposed: bool = False
    rows: slice | None = None


class AnalogWeight(Tensor):
    """A layer's weights. Any operation other than a product gets them as the device stores them."""

    layer_view: _View

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function is functional.multi_head_attention_forward:
            return torch.overrides.redispatch_function(function, types, arguments, keywords)
        if function in RECURRENT_FUNCTIONS:
            return RECURRENT_FUNCTIONS[function](*arguments, **keywords)
        with torch._C.DisableTorchFunctionSubclass():
            if function in _PRODUCTS and (outputs := _PRODUCTS[function](*arguments, **keywords)) is not None:
                return outputs
            return _apply_other_function(function, arguments, keywords)


def _wrap_tensor(tensor: Tensor, view: _View) -> AnalogWeight:
    weight = tensor.as_subclass(AnalogWeight)
    weight.layer_view = view
    return weight


def build_analog_weight(layer: AnalogLayer) -> AnalogWeight:
    weights, is_transposed = layer.read_gradient_weights(), layer.layer.layout.kind == "transposed_linear"
    return _wrap_tensor(weights, _View(layer, weights.T if is_transposed else weights, is_transposed))


def _read_stored_weights(weight: AnalogWeight) -> Tensor:
    layer, _, is_transposed, rows = weight.layer_view
    weights = layer.read_weights()
    if weights.ndim == 2:
        weights = layer.layer.layout.to_matrix(weights)[rows or slice(None)]
    return (weights.T if is_transposed else weights).to(weight.device, weight.dtype)


def _find_view(name: str, source: AnalogWeight, result: Tensor) -> _View | None:
    """Return the part of the layer that the operation `name` selected, or None if it is not supported."""
    view = source.layer_view
    if name in _CASTS and result.is_floating_point():
        return view
    if not source.ndim == result.ndim == 2 or not result._is_view() or not result.numel():
        return None
    if name in _TRANSPOSITIONS:
        return view._replace(is_transposed=view.is_transposed != (result.stride() != source.stride()))
    axis = int(view.is_transposed)
    has_complete_rows = (
        result.stride() == source.stride() and result.shape[1 - axis] == source.shape[1 - axis]
    )
    if name in _ROW_SELECTIONS and has_complete_rows:
        start = int(result.storage_offset() - source.storage_offset()) // source.stride(axis)
        start += view.rows.start if view.rows else 0
        return view._replace(rows=slice(start, start + result.shape[axis]))
    return None


def _apply_other_function(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Apply a function that is not a product. A cast, a transposition or a range of rows stays analog."""
    name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
    if name == "_cudnn_rnn_flatten_weight":
        return None  # it would move the weights in place, for a fused kernel that is not used
    source = arguments[0] if arguments and isinstance(arguments[0], AnalogWeight) else None
    is_in_place = name.endswith("_") and not name.endswith("__")
    if source is not None and (is_in_place or name == "data"):
        # A module that constrains its weights in `forward` means the parameter.
        return function(source.layer_view.layer.parameter, *arguments[1:], **keywords)
    is_metadata = name in ("_base", "grad") or name.startswith("new_") or name.endswith("_like")
    uses_values = not (is_metadata or name in _CASTS)
    if source is not None or not uses_values:
        result = function(*arguments, **keywords)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        result_views = [] if source is None else [_find_view(name, source, tensor) for tensor in tensors]
        if result_views and all(result_views):
            views = filter(None, result_views)
            return tree_map_only(Tensor, lambda item: _wrap_tensor(item, next(views)), result)
        if not (tensors and uses_values):
            return result
    for leaf in tree_leaves((arguments, keywords)):
        if isinstance(leaf, AnalogWeight):
            leaf.layer_view.layer.log_digital_product(name)
    arguments, keywords = tree_map_only(AnalogWeight, _read_stored_weights, (arguments, keywords))
    return function(*arguments, **keywords)


def _is_operand(*tensors: object) -> bool:
    return not any(isinstance(tensor, AnalogWeight) for tensor in tensors)


def _multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor | None:
    """Return the analog product, or None unless `inputs` drive the inputs of the layer of `weight`."""
    if not (isinstance(weight, AnalogWeight) and weight.ndim == 2 and _is_operand(inputs, bias)):
        return None
    layer, weights, is_view_transposed, rows = weight.layer_view
    if is_view_transposed != is_transposed:
        return None
    if inputs.is_nested:
        raise InputError(f"{layer.layer.name} cannot take a nested tensor; pad the sequences.")
    if inputs.shape[-1:] != weights.shape[1:]:
        expected = f"[..., {weights.shape[1]}]"
        raise InputError(
            f"The inputs of {layer.layer.name} must have shape {expected}, not {list(inputs.shape)}."
        )
    if not inputs.numel():
        return functional.linear(inputs, weights[rows or slice(None)], bias)
    is_bias_vector = bias is not None and bias.shape == weight.shape[is_transposed:][:1]
    full_bias = bias if is_bias_vector else None
    if rows and full_bias is not None:
        full_bias = functional.pad(full_bias, (rows.start, len(weights) - rows.stop))
    # All outputs of an array are read, even if only `rows` are used.
    outputs = layer.compute_product(inputs, weights, full_bias)
    outputs = outputs[..., rows].contiguous() if rows else outputs
    return outputs if is_bias_vector or bias is None else outputs + bias


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _multiply(input, weight, bias, is_transposed=False)


def _apply_matmul(input: Tensor, other: Tensor | None = None, **keywords: Any) -> Tensor | None:
    if other is None or keywords:
        return None
    if isinstance(other, AnalogWeight):
        return _multiply(input, other, None, is_transposed=True)
    outputs = _multiply(other.mT if other.ndim > 1 else other, input, None, is_transposed=False)
    return outputs.mT if outputs is not None and other.ndim > 1 else outputs


def _apply_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **keywords: Any) -> Tensor | None:
    return None if keywords else _multiply(mat1, mat2, input, is_transposed=True)


def _expand_option(value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def _apply_convolution(is_transposed: bool, *arguments: Any, **keywords: Any) -> Tensor | None:
    names = ("output_padding", "groups", "dilation") if is_transposed else ("dilation", "groups")
    options = (
        dict(zip(("input", "weight", "bias", "stride", "padding", *names), arguments, strict=False))
        | keywords
    )
    inputs, weight, bias, groups = (
        options["input"],
        options["weight"],
        options.get("bias"),
        options.get("groups", 1),
    )
    if not (isinstance(weight, AnalogWeight) and _is_operand(inputs, bias) and inputs.numel()):
        return None
    layer, rank, padding = weight.layer_view.layer, weight.ndim - 2, options.get("padding", 0)
    kind, layout = "transposed_convolution" if is_transposed else "convolution", layer.layer.layout
    if (layout.kind, layout.group_count) != (kind, groups):
        return None
    strides, pads, dilations, extra = (
        _expand_option(0 if isinstance(value := options.get(name, default), str) else value, rank)
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))
    )
    geometry = Convolution(layout.shape[2:], strides, pads, dilations, extra, groups, is_transposed)
    items = inputs if inputs.ndim > rank + 1 else inputs[None]
    channel_count = layout.shape[0] if is_transposed else layout.shape[1] * groups
    is_valid = items.ndim == rank + 2 and items.shape[1] == channel_count
    if is_valid and padding == "same":
        sizes = [
            size for extent in reversed(geometry.extents) for size in (extent // 2, extent - extent // 2)
        ]
        items = functional.pad(items, sizes)
    if not is_valid or min(geometry.compute_output_size(items.shape[2:])) < 1:
        raise InputError(
            f"The inputs of {layer.layer.name} must have {channel_count} channels and {rank} spatial axes "
            f"that fit its kernel, not the shape {list(inputs.shape)}."
        )
    outputs = layer.compute_product(items, weight.layer_view.weights, bias, geometry)
    return outputs if inputs.ndim > rank + 1 else outputs[0]


_PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _apply_linear,
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _apply_matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _apply_addmm),
    **{
        getattr(torch, f"{name}{rank}d"): functools.partial(_apply_convolution, name != "conv")
        for name in ("conv", "conv_transpose")
        for rank in (1, 2, 3)
    },
}

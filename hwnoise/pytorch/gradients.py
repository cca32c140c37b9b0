"""Straight-through gradients: the forward pass is the device's, and the backward pass an exact product's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwnoise.pytorch.windows import Convolution


class _SubstituteValues(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def substitute_values(parameter: Tensor, values: Tensor) -> Tensor:
    """Return `values` without a copy, with a gradient that passes to `parameter` unchanged."""
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return values
    result: Tensor = _SubstituteValues.apply(parameter, values)
    return result


class StraightThroughProduct(torch.autograd.Function):
    """Returns `compute_outputs()`, with the gradients of a linear layer or of the convolution `geometry`."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        geometry: Convolution | None,
        compute_outputs: Callable[[], Tensor],
    ) -> Tensor:
        context.save_for_backward(inputs, weights)
        context.geometry = geometry
        return compute_outputs().detach()  # autograd forbids in-place activations on a view

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weights = (tensor.to(gradient.dtype) for tensor in context.saved_tensors)
        is_required = context.needs_input_grad[:3]
        if (geometry := context.geometry) is not None:
            gradients = torch.ops.aten.convolution_backward(
                *(gradient, inputs, weights, [gradient.shape[1]]),
                *(geometry.strides, geometry.padding, geometry.dilations, geometry.is_transposed),
                *(geometry.output_padding, geometry.group_count, is_required),
            )
            return (
                *(value if flag else None for value, flag in zip(gradients, is_required, strict=True)),
                None,
                None,
            )
        rows = gradient.reshape(-1, len(weights))
        return (
            (rows @ weights).view(inputs.shape) if is_required[0] else None,
            rows.T @ inputs.reshape(-1, weights.shape[1]) if is_required[1] else None,
            rows.sum(0) if is_required[2] else None,
            None,
            None,
        )

"""The wrapper of `forward` that substitutes analog weights for the duration of a call.

Between calls a converted module is an ordinary one, whose parameters are exact. Every submodule that contains
a layer is wrapped, and the outermost running call does the substitution.
"""

import threading
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hwnoise.pytorch.analog_layer import AnalogLayer
from hwnoise.pytorch.analog_weight import build_analog_weight

_lock = threading.RLock()


def _build_weights(layer: AnalogLayer) -> Tensor:
    layer.start_pass()
    if any(layer.neuron_noise) or layer.gradient_matrix is not None or not layer.reading.is_standard_product:
        return build_analog_weight(layer)
    weights = layer.read_weights()
    # cuDNN moves recurrent weights into its own buffer in place, which must not reach the cached tensor.
    return weights.clone() if weights.is_cuda and isinstance(layer.owners[0], nn.RNNBase) else weights


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _activate_layers(layers: Sequence[AnalogLayer], activated: list[AnalogLayer]) -> None:
    with _lock:
        for layer in layers:
            activated.append(layer)
            layer.activation_count += 1
            if layer.activation_count == 1 and layer.is_enabled:
                weights = _build_weights(layer)
                for owner, use in zip(layer.owners, layer.layer.uses, strict=True):
                    vars(owner)[use.attribute] = weights  # takes precedence over the registered parameter


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _deactivate_layers(layers: Sequence[AnalogLayer]) -> None:
    with _lock:
        for layer in layers:
            layer.activation_count -= 1
            if not layer.activation_count:
                for owner, use in zip(layer.owners, layer.layer.uses, strict=True):
                    vars(owner).pop(use.attribute, None)


def _call_forward(forward: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Give `torch.compile` a frame after the substitution, even if `forward` is one of PyTorch's."""
    return forward(*arguments, **keywords)


class AnalogForward:
    """The `forward` of `module`, during which `layers` are analog."""

    def __init__(self, module: nn.Module, layers: Sequence[AnalogLayer]) -> None:
        self.module, self.layers = module, list(layers)
        self.instance_forward: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original method, whose signature Hugging Face's `generate` and `Trainer` inspect."""
        return self.instance_forward or MethodType(type(self.module).forward, self.module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and all(layer.activation_count for layer in self.layers):
            if self.instance_forward is None:
                return type(self.module).forward(self.module, *arguments, **keywords)
            return self.instance_forward(*arguments, **keywords)
        activated: list[AnalogLayer] = []
        try:
            _activate_layers(self.layers, activated)
            return _call_forward(self.__wrapped__, arguments, keywords)
        finally:
            _deactivate_layers(activated)

    def remove_wrapper(self) -> None:
        del vars(self.module)["forward"]
        if self.instance_forward is not None:
            vars(self.module)["forward"] = self.instance_forward

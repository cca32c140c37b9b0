"""Calls of a private copy of a user's module, from arrays to the array that a metric scores."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hwnoise.core.errors import HwnoiseError, InputError
from hwnoise.core.types import Array
from hwnoise.inference.batches import Inputs, count_samples, describe_input
from hwnoise.pytorch.conversion import copy_module

_MODULE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError)


def copy_for_inference(module: nn.Module, private_names: set[str] | None) -> nn.Module:
    """Return a copy in evaluation mode that shares all parameters but `private_names`; None shares none."""
    result = copy_module(module, shares_parameters=private_names is not None).eval()
    for name in private_names or ():
        parameter = result.get_parameter(name)
        parameter.data = parameter.data.clone()
    for submodule in result.modules():
        # A Hugging Face decoder would otherwise retain every layer's keys and values.
        if getattr(config := vars(submodule).get("config"), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]
    return result


def list_modified_parameters(module: nn.Module, called_copy: nn.Module) -> set[str]:
    """Return the parameters that `forward` writes to, as a weight constraint does."""
    originals = dict(module.named_parameters())
    names = {name for name, item in called_copy.named_parameters() if not item.equal(originals[name])}
    return names | {
        f"{path}.weight".removeprefix(".")
        for path, owner in module.named_modules()
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.max_norm is not None
    }


@contextlib.contextmanager
def _isolate_call(device: torch.device) -> Iterator[None]:
    """Disable autograd, and give a module that samples in evaluation mode the same deviates in every pass."""
    is_cuda = device.type == "cuda"
    with torch.no_grad(), torch.random.fork_rng([device] if is_cuda else []):
        (torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator).manual_seed(0)
        yield


def _select_output(output: Any) -> Tensor:
    """Return the logits of a Hugging Face model, and otherwise the first tensor that `forward` returns."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    tensors = [leaf for leaf in tree_leaves(output if logits is None else logits) if isinstance(leaf, Tensor)]
    if not tensors:
        raise InputError(f"The module must return a tensor, or a tuple or dict of them, not {output!r:.60}.")
    return tensors[0]


def convert_inputs(inputs: Inputs, like: Tensor) -> dict[Any, Tensor]:
    """Return the numeric arrays on the device of `like`, with floats in its dtype. They may share memory."""
    tensors = {}
    for key, value in inputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind not in "SU":
            tensor = torch.from_numpy(
                value if value.flags.carray and min(value.strides, default=1) > 0 else value.copy()
            )
            tensors[key] = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
    return tensors


def call_module(
    module: nn.Module, inputs: Inputs, like: Tensor, tensors: Mapping[Any, Tensor] | None = None
) -> Tensor:
    """Return the output as [sample, ...]. Several calls can share the `tensors` of `convert_inputs`."""
    converted = convert_inputs(inputs, like) if tensors is None else tensors

    def copy_input(key: Any) -> Any:
        if key in converted:
            return converted[key].clone()  # the module may write to its input
        return inputs[key].tolist() if isinstance(inputs[key], np.ndarray) else inputs[key]

    arguments = [copy_input(key) for key in inputs if isinstance(key, int)]
    keywords = {key: copy_input(key) for key in inputs if isinstance(key, str)}
    try:
        with _isolate_call(like.device):
            output = _select_output(module(*arguments, **keywords))
    except HwnoiseError:
        raise
    except _MODULE_ERRORS as error:
        shapes = ", ".join(
            f"{describe_input(key) if len(inputs) > 1 else 'inputs'} of shape {value.shape} ({value.dtype})"
            for key, value in inputs.items()
            if isinstance(value, np.ndarray)
        )
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"The module cannot run a batch with {shapes}: {cause}.") from error
    if output.shape[:1] == (count := count_samples(inputs),):
        return output
    if count == 1:  # the module has squeezed the batch axis
        return output[None]
    if output.ndim != 2 or len(output) % count:
        raise InputError(
            f"The module's output must have the samples along its first axis, but {count} samples give the "
            f"shape {tuple(output.shape)}; a recurrent layer needs batch_first=True."
        )
    return torch.unflatten(output, 0, (count, -1))  # [sample and token, class]


class ActivationObserver(TorchFunctionMode):
    """Finds out whether a tensor is the result of a softmax or a sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[str, Tensor] | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if (name := getattr(function, "__name__", "").rstrip("_")) in ("softmax", "sigmoid"):
            self._latest = name, result
        return result

    def find_activation(self, output: Tensor) -> str | None:
        if self._latest is None:
            return None
        name, result = self._latest
        return name if result.untyped_storage().data_ptr() == output.untyped_storage().data_ptr() else None


def undo_activation(output: Tensor, activation: str | None) -> Tensor:
    """Return `output` as it was before a final `activation`, in float32 or wider."""
    output = output.float() if output.is_floating_point() and output.element_size() < 4 else output
    if activation is not None:
        output = output.clamp(torch.finfo(output.dtype).tiny)
        output = output.log() if activation == "softmax" else output.double().logit(eps=1e-15)
    return output


def convert_output(output: Tensor, activation: str | None) -> Array:
    return undo_activation(output, activation).cpu().numpy()

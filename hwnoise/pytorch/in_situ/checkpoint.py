"""The state of a training run as one float64 vector, which a run file stores without pickle."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array


def list_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A complex tensor is viewed as real."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    tensors = {name: item.detach() for name, item in (*module.named_parameters(), *module.named_buffers())}
    return {name: torch.view_as_real(item) if item.is_complex() else item for name, item in tensors.items()}


def describe_tensors(module: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in list_tensors(module).items()}


def check_tensors(module: nn.Module, expected: Mapping[str, list[int]]) -> None:
    """Raise unless `describe_tensors(module)` is `expected`."""
    shapes = describe_tensors(module)
    for name in {**expected, **shapes}:
        if shapes.get(name) != expected.get(name):
            actual, logged = (item.get(name, "absent") for item in (shapes, expected))
            raise InputError(f"module is not that of the run: its {name} is {actual}, not {logged}.")
    if list(shapes) != list(expected):
        raise InputError("module is not that of the run: its parameters are in another order.")


def pack_tensors(tensors: Iterable[Tensor]) -> Array:
    return np.concatenate([tensor.detach().cpu().double().flatten().numpy() for tensor in tensors])


def unpack_tensors(vector: Array, tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with the start of `vector`."""
    start = 0
    for tensor in tensors:
        tensor.copy_(torch.tensor(vector[start : start + tensor.numel()]).view(tensor.shape))
        start += tensor.numel()

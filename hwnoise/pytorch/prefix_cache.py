"""Forward passes with one layer's weights replaced, in which everything before that layer is computed once.

A submodule call that ends before the layer's weights are first read is unaffected by them. Its output is
stored, and later passes return it without running the submodule. Only the outermost such calls are kept.
The output of the layer itself is affine in the factor on its error, so two products serve all factors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hwnoise.pytorch.layers import ModuleLayer

_AFFINE_TYPES = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class WeightChange(NamedTuple):
    layer_index: int
    weights: Tensor
    error: Tensor | None = None
    """If set, `weights` are the exact ones plus `factor` times this, and other factors follow."""
    factor: float = 0.0


class _AffineOutput(NamedTuple):
    error: Tensor
    exact_output: Tensor
    error_output: Tensor


class _StoredCall(NamedTuple):
    module: nn.Module
    depth: int
    output: Any
    layer_indices: list[int]
    """The layers whose weights the call read."""
    versions: list[int] | None
    """The versions of the tensors in `output`, which later calls receive; None if those receive copies."""


class _ObservedParameters(dict[str, Any]):
    """A module's `_parameters`, which `Module.__getattr__` indexes whichever module reads a weight."""

    def __init__(self, parameters: dict[str, Any], read_layer: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__(parameters)
        self.layer_indices: dict[str, int] = {}
        self._read_layer = read_layer

    def __getitem__(self, name: str) -> Any:
        parameter, index = super().__getitem__(name), self.layer_indices.get(name)
        return parameter if index is None else self._read_layer(index, parameter)


def _read_versions(output: Any) -> list[int] | None:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return (
        None if any(tensor.is_inference() for tensor in tensors) else [tensor._version for tensor in tensors]
    )


def _copy_output(output: Any, copies_tensors: bool) -> Any:
    return tree_map_only(Tensor, Tensor.clone if copies_tensors else lambda tensor: tensor, output)


class PrefixCache:
    """Instruments `module`, which must be a private copy."""

    def __init__(self, module: nn.Module, layers: Sequence[ModuleLayer]) -> None:
        self._calls: list[_StoredCall] = []
        self._overwritten_modules: set[nn.Module] = set()
        """Those whose output is changed in place, as by a residual sum, and so must be stored as a copy."""
        self._affine_output: _AffineOutput | None = None
        self.start_pass(None, is_cached=False)
        for index, layer in enumerate(layers):
            for use in layer.uses:
                owner = module.get_submodule(use.path)
                if not isinstance(parameters := owner._parameters, _ObservedParameters):
                    vars(owner)["_parameters"] = parameters = _ObservedParameters(
                        parameters, self._read_layer
                    )
                parameters.layer_indices[use.attribute] = index
        for submodule in module.modules():
            vars(submodule)["forward"] = self._wrap_forward(submodule, submodule.forward)

    def clear_calls(self) -> None:
        """Discard the stored outputs, before other inputs are run."""
        self._calls.clear()
        self._affine_output = None

    def start_pass(self, change: WeightChange | None, *, is_cached: bool) -> None:
        """Give the next forward pass the weights of `change`."""
        self._change, self._is_clean = change, is_cached
        self._overwritten_modules.update(
            call.module for call in self._calls if call.versions not in (None, _read_versions(call.output))
        )
        self._position = self._depth = 0
        self.read_indices: list[int] = []
        """The layers whose weights the pass has read, in order."""
        for position, call in enumerate(self._calls if is_cached else ()):
            is_stale = call.versions is not None and call.module in self._overwritten_modules
            if is_stale or (change and change.layer_index in call.layer_indices):
                del self._calls[position:]
                break

    def release_weights(self) -> None:
        self._change = None

    def _read_layer(self, index: int, parameter: Tensor) -> Tensor:
        self.read_indices.append(index)
        if self._change is None or index != self._change.layer_index:
            return parameter
        self._is_clean = False
        return self._change.weights

    def _is_affine_call(self, module: nn.Module) -> bool:
        """Return whether this call is the first use of the changed weights, and has full precision."""
        change, parameters = self._change, module._parameters
        return bool(
            self._is_clean
            and change
            and change.error is not None
            and isinstance(parameters, _ObservedParameters)
            and parameters.layer_indices.get("weight") == change.layer_index
            and change.weights.element_size() >= 4
            and not torch.is_autocast_enabled(change.weights.device.type)
        )

    def _compute_affine_output(self, module: nn.Module, call_module: Callable[[], Tensor]) -> Tensor:
        change = self._change
        assert change is not None
        assert change.error is not None
        if self._affine_output is None or self._affine_output.error is not change.error:
            self._change = self._affine_output = None
            exact_output = call_module()
            # Attributes of the instance take precedence over its parameters.
            vars(module).update(weight=change.error.to(change.weights), bias=None)
            try:
                self._affine_output = _AffineOutput(change.error, exact_output, call_module())
            finally:
                del vars(module)["weight"], vars(module)["bias"]
        self._change, self._is_clean = change, False
        return torch.add(
            self._affine_output.exact_output, self._affine_output.error_output, alpha=change.factor
        )

    def _wrap_forward(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        is_affine = type(module) in _AFFINE_TYPES and not {"forward", "weight", "bias"} & vars(module).keys()

        @functools.wraps(forward)
        def call_forward(*arguments: Any, **keywords: Any) -> Any:
            position, depth, first_read = self._position, self._depth, len(self.read_indices)
            call = self._calls[position] if self._is_clean and position < len(self._calls) else None
            if call is not None and call.module is module and call.depth == depth:
                self._position += 1
                self.read_indices += call.layer_indices
                return _copy_output(call.output, call.versions is None)
            if is_affine and self._is_affine_call(module):
                return self._compute_affine_output(module, lambda: forward(*arguments, **keywords))
            self._depth += 1
            try:
                output = forward(*arguments, **keywords)
            finally:
                self._depth = depth
            if self._is_clean and depth:
                indices = list(dict.fromkeys(self.read_indices[first_read:]))
                versions = None if module in self._overwritten_modules else _read_versions(output)
                stored = _copy_output(output, versions is None)
                self._calls[position:] = [_StoredCall(module, depth, stored, indices, versions)]
                self._position = position + 1
            return output

        return call_forward

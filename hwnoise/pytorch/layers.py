"""A module's layers: each weight matrix, with every submodule that holds it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.inference.coverage import ExactWeights, WeightCoverage

type LayoutKind = Literal["linear", "transposed_linear", "convolution", "transposed_convolution"]

_RECURRENT_WEIGHT = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_EMBEDDING_NAME = re.compile(r"emb|token|position|pos_", re.IGNORECASE)


class Layout(NamedTuple):
    """The correspondence between a parameter of `shape` and its matrix[output, input]."""

    kind: LayoutKind
    shape: tuple[int, ...]
    group_count: int = 1

    def to_matrix(self, weights: Tensor) -> Tensor:
        """Return `weights` as [output, input]. The groups of a convolution are consecutive rows."""
        if self.kind == "transposed_linear":
            return weights.T
        if self.kind == "transposed_convolution":
            weights = weights.unflatten(0, (self.group_count, -1)).transpose(1, 2).flatten(0, 1)
        return weights.flatten(1)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """Invert `to_matrix`."""
        if self.kind == "transposed_linear":
            return matrix.T
        if self.kind == "transposed_convolution":
            matrix = matrix.reshape(self.group_count, self.shape[1], -1, *self.shape[2:]).transpose(1, 2)
        return matrix.reshape(self.shape)


class WeightUse(NamedTuple):
    """The parameter `attribute` of the submodule at `path`."""

    path: str
    attribute: str
    layout: Layout

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".removeprefix(".")


@dataclass(frozen=True)
class ModuleLayer:
    """One weight matrix of a module, which is programmed once however many submodules hold it.

    Attributes
    ----------
    name : str
        The qualified parameter name of the first use, such as "blocks.0.attn.qkv.weight".
    module_type : str
        The class name of the submodule of the first use.
    shape : tuple of int
        The output count and the input count.
    uses : tuple of WeightUse
        Every use. The layout of the first defines the matrix.

    Examples
    --------
    >>> import torch
    >>> from hwnoise.pytorch import list_module_layers
    >>> list_module_layers(torch.nn.Conv2d(3, 8, kernel_size=2))[0].shape
    (8, 12)
    """

    name: str
    module_type: str
    shape: tuple[int, int]
    uses: tuple[WeightUse, ...]

    def __repr__(self) -> str:
        size = f"{self.shape[0]:,} outputs by {self.shape[1]:,} inputs"
        return f"<ModuleLayer {self.name}: {self.module_type}, {size}>"

    @property
    def layout(self) -> Layout:
        """The correspondence between the parameter and its matrix as [output, input]."""
        return self.uses[0].layout

    @property
    def weight_count(self) -> int:
        """The number of weights."""
        return self.shape[0] * self.shape[1]


type LayerName = ModuleLayer | str | int
type LayerNames = Iterable[LayerName] | LayerName | None


def _find_layout(owner: nn.Module, attribute: str, weights: Tensor) -> Layout | None:
    """Return the layout of a parameter, or None if it is not the weight of a supported product."""
    shape = tuple(weights.shape)
    if not weights.is_floating_point() or weights.layout != torch.strided or 0 in shape or len(shape) < 2:
        return None
    if attribute == "weight" and len(shape) > 2:
        if isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return Layout("convolution", shape, owner.groups)
        if isinstance(owner, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            return Layout("transposed_convolution", shape, owner.groups)
    is_linear = (
        (isinstance(owner, nn.Linear) and attribute == "weight")
        or (isinstance(owner, nn.RNNBase | nn.RNNCellBase) and _RECURRENT_WEIGHT.fullmatch(attribute))
        or (isinstance(owner, nn.MultiheadAttention) and attribute in _ATTENTION_WEIGHTS)
    )
    if is_linear and len(shape) == 2:
        return Layout("linear", shape)
    # Hugging Face's Conv1D is identified by name, which avoids importing transformers.
    is_conv1d = any(base.__name__ == "Conv1D" for base in type(owner).__mro__) and hasattr(owner, "nf")
    if is_conv1d and attribute == "weight" and len(shape) == 2:
        return Layout("transposed_linear", shape)
    return None


def _list_parameters(module: nn.Module) -> list[tuple[str, nn.Module, str, Tensor]]:
    """Return (path, owner, attribute, parameter) for every parameter, once per path that leads to it."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    entries = []
    for path, owner in module.named_modules(remove_duplicate=False):
        if isinstance(owner, torch.jit.ScriptModule):
            raise InputError(f"{path or 'module'} is a TorchScript module; pass the original nn.Module.")
        for attribute, weights in owner.named_parameters(recurse=False, remove_duplicate=False):
            if is_lazy(weights):
                raise InputError(f"{path or 'module'} has uninitialised parameters; call it once first.")
            entries.append((path, owner, attribute, weights))
    return entries


def list_module_layers(module: nn.Module) -> list[ModuleLayer]:
    """Return a module's weight matrices, in the order of `module.named_modules()`.

    Parameters
    ----------
    module : torch.nn.Module
        The model. Its linear, convolution, recurrent and attention layers are listed, and Hugging Face's
        `Conv1D`.

    Returns
    -------
    list of ModuleLayer
        The layers, in which tied weights count once.

    Raises
    ------
    InputError
        If `module` is not a module, is compiled to TorchScript, or has uninitialised parameters.

    Examples
    --------
    >>> import torch
    >>> from hwnoise.pytorch import list_module_layers
    >>> list_module_layers(torch.nn.Linear(3, 2))
    [<ModuleLayer weight: Linear, 2 outputs by 3 inputs>]
    """
    layers: dict[int, ModuleLayer] = {}
    for path, owner, attribute, weights in _list_parameters(module):
        if (layout := _find_layout(owner, attribute, weights)) is None:
            continue
        use = WeightUse(path, attribute, layout)
        if (layer := layers.get(id(weights))) is None:
            output_count, input_count = layout.to_matrix(torch.empty(layout.shape, device="meta")).shape
            layer = ModuleLayer(use.name, type(owner).__name__, (output_count, input_count), ())
        layers[id(weights)] = replace(layer, uses=(*layer.uses, use))
    return list(layers.values())


def _explain_exact_weights(path: str, owner: nn.Module, attribute: str) -> str:
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _EMBEDDING_NAME.search(attribute):
        return "embedding"
    if "parametrizations" in path.split(".") or attribute.endswith(("_orig", "_v")):
        return "computed by a parametrization"
    return "not the weight of a supported layer"


def compute_module_coverage(
    module: nn.Module, selected: Iterable[ModuleLayer] | None = None
) -> WeightCoverage:
    """Return the coverage of the `selected` layers, by default all, and name every other weight matrix."""
    layers = list_module_layers(module)
    covered_names = {use.name for layer in layers for use in layer.uses}
    counted = {id(module.get_parameter(layer.name)) for layer in layers}
    exact = []
    for path, owner, attribute, weights in _list_parameters(module):
        name = f"{path}.{attribute}".removeprefix(".")
        is_matrix = sum(size > 1 for size in weights.shape) > 1 and attribute != "bias"
        if is_matrix and name not in covered_names and not isinstance(owner, nn.LayerNorm | nn.RMSNorm):
            # A tied matrix counts once, so its further exact uses are named without weights.
            weight_count = 0 if id(weights) in counted else weights.numel()
            exact.append(ExactWeights(name, weight_count, _explain_exact_weights(path, owner, attribute)))
            counted.add(id(weights))
    coverage = WeightCoverage(sum(layer.weight_count for layer in layers), tuple(exact))
    names = {layer.name for layer in (layers if selected is None else selected)}
    return coverage.exclude_layers(
        (item.name, item.weight_count) for item in layers if item.name not in names
    )


def require_module_layers(module: nn.Module) -> list[ModuleLayer]:
    """Return the layers, or raise an `InputError` that names the unsupported weights if there is none."""
    if not (layers := list_module_layers(module)):
        coverage = compute_module_coverage(module)
        detail = f" {coverage.format_note()}" if coverage.exact else ""
        raise InputError(f"The module has no linear, convolution, recurrent or attention layer.{detail}")
    return layers


def choose_module_layers(layers: Sequence[ModuleLayer], names: LayerNames) -> list[int]:
    """Return the indices of the layers selected by parameter name, submodule name or index.

    A submodule's name selects every layer inside it. None selects all layers.
    """
    if names is None:
        return list(range(len(layers)))
    indices = []
    for entry in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        name = entry.name if isinstance(entry, ModuleLayer) else entry
        if isinstance(name, Integral) and type(name) is not bool and -len(layers) <= int(name) < len(layers):
            matches = [int(name) % len(layers)]
        else:
            matches = [
                index
                for index, layer in enumerate(layers)
                if isinstance(name, str) and any(f"{use.name}.".startswith(f"{name}.") for use in layer.uses)
            ]
        if not matches:
            raise build_unknown_name_error("layer", name, (layer.name for layer in layers))
        indices += matches
    return list(dict.fromkeys(indices))


def choose_analog_layers(
    module: nn.Module, layers: LayerNames, digital_layers: LayerNames
) -> list[ModuleLayer]:
    """Return the `layers` of `module` that are not among `digital_layers`."""
    candidates = require_module_layers(module)
    excluded = choose_module_layers(candidates, () if digital_layers is None else digital_layers)
    if not (
        indices := [index for index in choose_module_layers(candidates, layers) if index not in excluded]
    ):
        raise InputError(f"layers={layers!r} and digital_layers={digital_layers!r} leave no analog layer.")
    return [candidates[index] for index in indices]

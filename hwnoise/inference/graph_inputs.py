"""Validation of the inputs of an ONNX graph, and their layout for the engines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.inference.batches import Inputs, count_samples, name_inputs
from hwnoise.inference.graph import Graph


def is_shape_compatible(shape: Sequence[int], expected: Sequence[int | None]) -> bool:
    return len(shape) == len(expected) and all(size in (None, shape[i]) for i, size in enumerate(expected))


def build_shape_error(graph: Graph, input_name: str, shape: tuple[int, ...]) -> InputError:
    sizes = [str(size or "any") for size in graph.inputs[input_name].shape[1:]]
    if len(graph.inputs) == 1:
        expected = ", ".join(["images", *sizes])
        return InputError(f"The model takes an array of shape ({expected}), but the images have {shape}.")
    expected = ", ".join(["samples", *sizes])
    return InputError(f"The model's input {input_name} must have shape ({expected}), not {shape}.")


def validate_input(graph: Graph, input_name: str, values: ArrayLike) -> Array:
    """Return `values` in the input's dtype. Raise if the shape differs, or an integer cast would be lossy."""
    (dtype, shape), is_only_input = graph.inputs[input_name], len(graph.inputs) == 1
    name = "images" if is_only_input else input_name
    if dtype.kind not in "biuf":
        raise InputError(f"The model's input must be an array of numbers, not of {dtype.name}.")
    array = validate_array(name, values, dtype if dtype.kind == "f" else np.float64)
    min_rank = 2 if is_only_input else min(1, len(shape))
    if array.ndim < min_rank or (shape and not is_shape_compatible(array.shape[1:], shape[1:])):
        raise build_shape_error(graph, input_name, array.shape)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"The model takes {dtype} values, which cannot hold the {name}; do not scale them.")
    return converted


def validate_graph_inputs(graph: Graph, inputs: Inputs) -> Inputs:
    """Return `inputs` by name. Further names, such as a tokenizer's, are kept but not fed to the graph."""
    named = name_inputs(inputs, list(graph.inputs))
    if not named.keys() >= graph.inputs.keys() or any(isinstance(key, int) for key in named):
        is_positional = 0 in inputs
        actual = (
            f"{len(inputs)} array{'s' * (len(inputs) > 1)}" if is_positional else ", ".join(map(str, inputs))
        )
        raise InputError(
            f"The model's inputs are {', '.join(graph.inputs)}, but inputs has {actual or 'none'}."
        )
    return {name: validate_input(graph, name, named[name]) for name in graph.inputs} | {
        name: value for name, value in named.items() if name not in graph.inputs
    }


def pack_samples(graph: Graph, inputs: Inputs) -> Array:
    """Return a graph's only input, or else one record per sample with a field for each input."""
    if len(graph.inputs) == 1:
        return np.asarray(inputs[graph.input_name])
    fields = [(name, inputs[name].dtype, inputs[name].shape[1:]) for name in graph.inputs]
    samples = np.empty(count_samples(inputs), fields)
    for name in graph.inputs:
        samples[name] = inputs[name]
    return samples

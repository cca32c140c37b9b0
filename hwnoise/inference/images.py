"""Conversion of stored images to a model's input shape and scale."""

import math
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.inference.datasets import bundled_lenet, infer_white_level, load_images
from hwnoise.inference.graph import Graph, ModelSource, load_model
from hwnoise.inference.graph_inputs import build_shape_error, is_shape_compatible, validate_input

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_SCALED_VALUE = 127
"""Images with larger values are probably raw pixels."""


def _get_only_input(graph: Graph) -> str:
    if len(graph.inputs) > 1:
        raise InputError(f"Images need a model with one input, but its inputs are {', '.join(graph.inputs)}.")
    return graph.input_name


def validate_images(graph: Graph, images: ArrayLike) -> Array:
    return validate_input(graph, _get_only_input(graph), images)


def prepare_images(
    model: ModelSource,
    images: ArrayLike,
    *,
    divide: float | None = None,
    invert: bool = False,
    mean: ArrayLike = 0.0,
    std: ArrayLike = 1.0,
) -> Array:
    """Scale and reshape stored images to the input of an ONNX model.

    The pixels are divided by `divide`, then inverted if requested, and then standardised. The channel axis is
    added or moved, and images are flattened, as the model's input shape requires.

    Parameters
    ----------
    model : str, path-like or onnx.ModelProto
        A model with one input.
    images : array_like
        The images, along the first axis.
    divide : float, optional
        The divisor of the pixel values. The default is 255 for uint8 images and a floating-point model, and
        otherwise 1. Raw pixels of another type require it.
    invert : bool, default False
        Whether to replace each value x by 1 - x.
    mean : float or array_like, default 0.0
        The value to subtract next: one number, or one per channel.
    std : float or array_like, default 1.0
        The value to divide by last: one number, or one per channel.

    Returns
    -------
    numpy.ndarray
        The images in the model's input shape and type.

    Raises
    ------
    InputError
        If the images do not fit the model, or their scale is ambiguous.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.prepare_images(hw.bundled_lenet(), hw.load_images(None)[0], invert=True).shape
    (2000, 1, 28, 28)
    """
    graph = Graph(load_model(model))
    dtype = np.result_type(graph.input_dtype, np.float32)
    try:
        values = np.asarray(images)
    except ValueError:
        raise InputError("The images must all have the same shape.") from None
    validate_array("images", values, values.dtype)
    if divide is None:
        divide = _infer_divisor(values) if graph.input_dtype.kind == "f" else 1
    if not (isinstance(divide, Real) and 0 < divide < math.inf):
        raise InputError(f"divide must be a positive number, not {divide!r}.")
    mean, std = validate_array("mean", mean, dtype), validate_array("std", std, dtype)
    if (std <= 0).any():
        raise InputError(f"std must be positive, not {std.min():g}.")
    # Rearrange the axes first, so that the result is the only array allocated.
    scaled = np.divide(_reshape_for_model(graph, values), divide, dtype=dtype, order="C")
    if invert:
        np.subtract(1, scaled, out=scaled)
    scaled -= _reshape_for_model(graph, _broadcast_channels("mean", mean, values.shape))
    scaled /= _reshape_for_model(graph, _broadcast_channels("std", std, values.shape))
    return validate_images(graph, scaled)


def _infer_divisor(images: Array) -> int:
    if images.dtype == np.uint8:
        return 255
    # Accuracy can stay high with inputs 255 times too large, so no later check would detect them.
    if (max_value := images.max()) > _MAX_SCALED_VALUE:
        raise InputError(
            f"The images are {images.dtype.name} values up to {max_value:g}, so their scale is ambiguous; "
            "set divide to 255 for a model that takes pixels from 0 to 1, or to 1 to leave them unscaled."
        )
    return 1


def sample_classes(labels: Array, count: int) -> Array:
    """Return `count` ascending indices: one of each class, and the rest in proportion to the class sizes.

    Each class contributes its first images. With fewer indices than classes, the classes are evenly spaced.
    """
    _, class_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.argsort(class_indices, kind="stable")
    starts = np.cumsum(sizes) - sizes
    if count < len(sizes):
        return np.asarray(np.sort(order[starts[np.arange(count) * len(sizes) // count]]))
    ranks = np.arange(len(labels)) - np.repeat(starts, sizes)
    quantiles = np.where(ranks > 0, (ranks + 0.5) / np.repeat(sizes, sizes), 0)
    return np.sort(order[np.argsort(quantiles, kind="stable")[:count]])


def load_prepared_images(
    model: ModelSource | None,
    data: str | Path | None,
    labels: Path | None = None,
    limit: int | None = None,
    **scaling: Any,
) -> tuple[Array, Array]:
    """Load `limit` images, sampled from every class, and apply `prepare_images` with the non-None `scaling`.

    `model=None` selects the bundled LeNet, whose digits by default become black on white, from 0 to 1.
    """
    limit = None if limit is None else validate_integer("limit", limit)
    images, classes = load_images(data, labels)
    selection = slice(None) if limit is None or limit >= len(classes) else sample_classes(classes, limit)
    scaling = {name: value for name, value in scaling.items() if value is not None}
    if model is None:
        model, white_level = bundled_lenet(), infer_white_level(images)
        scaling = {"divide": white_level, "invert": images.mean() < white_level / 2} | scaling
    return prepare_images(model, images[selection], **scaling), classes[selection]


def _broadcast_channels(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast per-channel `values` over one image of a batch with `shape`."""
    axes = [axis for axis in {1, len(shape) - 1} if 0 < axis < len(shape) and shape[axis] == values.size]
    if values.size > 1 and len(axes) != 1:
        raise InputError(f"{name} has {values.size} values, which match no unique channel axis of {shape}.")
    trailing_axis_count = len(shape) - 1 - axes[0] if axes else 0
    return np.broadcast_to(values.reshape((-1,) + (1,) * trailing_axis_count), (1, *shape[1:]))


def _reshape_for_model(graph: Graph, images: Array) -> Array:
    expected, shape = graph.input_shape[1:], images.shape[1:]
    if not expected or is_shape_compatible(shape, expected):
        return images
    if not shape:
        raise build_shape_error(graph, _get_only_input(graph), images.shape)
    candidates = [images[:, None], images[..., None]]
    if len(shape) > 1:
        candidates += [np.moveaxis(images, -1, 1)] * (shape[-1] in _CHANNEL_COUNTS)
        candidates += [np.moveaxis(images, 1, -1)] * (shape[0] in _CHANNEL_COUNTS)
    for candidate in candidates:
        if is_shape_compatible(candidate.shape[1:], expected):
            return candidate
    # Otherwise the element order must be unambiguous: one shape is flat, or only axes of size 1 differ.
    sizes = [size or 0 for size in expected]
    source, target = ([size for size in axes if size != 1] for axes in (shape, sizes))
    if math.prod(source) == math.prod(target) and (source == target or 1 in (len(source), len(target))):
        return images.reshape(len(images), *sizes)
    raise build_shape_error(graph, _get_only_input(graph), images.shape)

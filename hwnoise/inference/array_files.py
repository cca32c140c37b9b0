"""Reads the inputs and targets of an ONNX model that is not an image classifier from NPZ or NPY files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.inference.graph import Graph
from hwnoise.inference.images import prepare_images

_INPUT_NAMES = ("inputs", "images", "x_test", "x")
_TARGET_NAMES = ("targets", "labels", "y_test", "y")


def _read_arrays(path: Path, default_name: str) -> dict[str, Array]:
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return {default_name: content}
        with content:
            return dict(content)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError, EOFError, zipfile.BadZipFile, zlib.error:
        raise InputError(f"{path} is not an NPZ or NPY file of numbers, or is truncated.") from None


def _find_array(arrays: Mapping[str, Array], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in arrays), None)


def load_model_arrays(
    model: onnx.ModelProto, data: Any, target_path: Path | None, metric: Any, options: Mapping[str, Any]
) -> tuple[dict[str, Array], Array | None] | None:
    """Return the inputs by name and the targets in the file `data`, or None if it is one of labelled images.

    `options` are `limit`, which selects evenly spaced samples, and the scaling of `prepare_images`.
    """
    if not isinstance(data, Path) or data.suffix.lower() not in (".npz", ".npy"):
        return None
    names = list(Graph(model).inputs)
    if len(names) == 1 and metric in (None, "accuracy") and names != ["input_ids"]:
        return None
    arrays, scaling = _read_arrays(data, "inputs"), {k: v for k, v in options.items() if v is not None}
    sources = {name: _find_array(arrays, (name, *_INPUT_NAMES * (len(names) == 1))) for name in names}
    if missing := [name for name, source in sources.items() if source is None]:
        raise InputError(f"{data} has no array for the model's input {missing[0]}, only {', '.join(arrays)}.")
    inputs = {name: arrays[str(source)] for name, source in sources.items()}
    inputs |= {name: arrays[name] for name in ["attention_mask"] if name in arrays}
    target_arrays = arrays if target_path is None else _read_arrays(target_path, "targets")
    if (target_name := _find_array(target_arrays, _TARGET_NAMES)) is None and target_path is not None:
        raise InputError(f"{target_path} has no array named {' or '.join(_TARGET_NAMES)}.")
    targets = None if target_name is None else target_arrays[target_name]
    count = len(np.atleast_1d(inputs[names[0]]))
    if (limit := validate_integer("limit", scaling.pop("limit", count))) < count:
        rows = np.arange(limit) * count // limit
        inputs = {
            name: array[rows] if array.shape[:1] == (count,) else array for name, array in inputs.items()
        }
        targets = targets[rows] if targets is not None and targets.shape[:1] == (count,) else targets
    if scaling or (len(names) == 1 and inputs[names[0]].dtype == np.uint8):
        inputs[names[0]] = prepare_images(model, inputs[names[0]], **scaling)
    return inputs, targets

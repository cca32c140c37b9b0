"""Conversion of a binary file's named arrays to a table."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.tabular.cells import parse_quantity, split_header
from hwnoise.tabular.formats.named_arrays import COMPLEX_REASON, NamedArrays
from hwnoise.tabular.layout import MAX_COLUMNS

_NUMBERED_DIMS = ("segment", "frame", "row", "column", "colour")
"""Axes that get a column of indices if they have no coordinate."""
_MAX_TRANSPOSED_COLUMNS = 4
_MIN_ZERO_FILL = 3
_MIN_REMARKED_SIZE = 16
_SAMPLE_SIZE = 4096


def is_run_file(path: Path) -> bool:
    import h5py

    from hwnoise.runfile.hdf5 import FORMAT

    try:
        with h5py.File(path, "r", locking=False) as file:
            return str(file.attrs.get("format")) == FORMAT
    except OSError:
        return False


def tabulate_arrays(arrays: NamedArrays) -> pd.DataFrame:
    """Return a table whose columns are the arrays of the largest shape, flattened, and their coordinates."""
    columns = _remove_singleton_axes(arrays)
    largest = max(columns, key=lambda name: columns[name].size)
    is_unwritten = _find_zero_fill(
        [array for array in columns.values() if array.shape == columns[largest].shape]
    )
    order: Literal["F", "C"] = "C"
    if columns[largest].ndim > 1 and largest in arrays.dims:
        columns = _broadcast_named_axes(arrays, columns, largest)
    elif columns[largest].ndim > 1:
        columns, order = _broadcast_matrix(columns, largest)
    else:
        # Captures that are named by their drive may differ in length, as in a worksheet.
        for name in filter(parse_quantity, columns):
            columns[name] = np.append(
                columns[name], np.full(columns[largest].size - columns[name].size, np.nan)
            )
    shape = max(columns.values(), key=np.size).shape
    flattened = {name: array.ravel(order) for name, array in columns.items() if array.shape == shape}
    if is_unwritten.shape != shape:
        is_unwritten = _find_zero_fill(list(flattened.values()))
    return _build_frame(arrays, flattened, columns, is_unwritten.ravel(order))


def tabulate_series(arrays: NamedArrays) -> pd.DataFrame:
    """Return a table with one row per time step, in which a matrix has one column per channel.

    `attrs["channels"]` lists the columns of each matrix. The step axis is the one common to most values.
    """
    sources, sizes = _remove_singleton_axes(arrays), Counter[int]()
    for array in sources.values():
        sizes.update(dict.fromkeys(array.shape if array.ndim <= 2 else (), array.size))
    if not sizes:
        raise InputError(
            "a series must have the shape [step] or [step, channel], but its arrays have more axes: "
            f"{[array.shape for array in sources.values()][:4]}"
        )
    step_count, columns, channels = max(sizes, key=lambda size: (sizes[size], size)), {}, {}
    for name, array in sources.items():
        if array.shape == (step_count,):
            columns[name] = array
        elif array.ndim == 2 and step_count in array.shape and array.size <= step_count * MAX_COLUMNS:
            by_channel = array.T if len(array) == step_count else array
            channels[name] = [f"{name} {number}" for number in range(1, len(by_channel) + 1)]
            columns.update(zip(channels[name], by_channel, strict=True))
    others = {name: array for name, array in sources.items() if name not in channels}
    frame = _build_frame(arrays, columns, others, _find_zero_fill(list(columns.values())))
    frame.attrs["channels"] = channels
    return frame


def _remove_singleton_axes(arrays: NamedArrays) -> dict[str, Array]:
    if not (columns := {name: np.squeeze(array) for name, array in arrays.items() if array.size > 1}):
        raise InputError(arrays.describe_unreadable() or "it contains no numeric array")
    return columns


def _broadcast_named_axes(arrays: NamedArrays, columns: dict[str, Array], largest: str) -> dict[str, Array]:
    """Broadcast every array whose axes are among those of the array `largest`."""
    import xarray as xr

    sizes = dict(zip(arrays.dims[largest], arrays[largest].shape, strict=True))
    variables: dict[str, Any] = {
        dim: xr.Variable(dim, np.arange(size))
        for dim, size in sizes.items()
        if dim in _NUMBERED_DIMS and dim not in arrays and size > 1
    }
    for name, dims in arrays.dims.items():
        if name in columns and tuple(map(sizes.get, dims)) == arrays[name].shape:
            variables[name] = xr.Variable(dims, arrays[name])
    broadcast = {name: variable.set_dims(sizes).values.squeeze() for name, variable in variables.items()}
    return broadcast | {name: array for name, array in columns.items() if name not in broadcast}


def _broadcast_matrix(columns: dict[str, Array], largest: str) -> tuple[dict[str, Array], Literal["F", "C"]]:
    """Broadcast each vector that has the length of one axis. Without any, split the matrix into columns."""
    if len(shape := (matrix := columns[largest]).shape) > 2:
        raise InputError(f"its array {largest} has {len(shape)} axes, and a table has at most two")
    coordinates = [name for name, array in columns.items() if array.ndim == 1 and len(array) in shape]
    if not coordinates and sum(array.shape == shape for array in columns.values()) == 1:
        if shape[1] > shape[0] > _MAX_TRANSPOSED_COLUMNS:
            raise InputError(f"its array {largest} has shape {shape}, and no vector labels its rows")
        by_column = matrix if shape[1] > shape[0] else matrix.T
        return {f"column {number}": column for number, column in enumerate(by_column, 1)}, "C"
    if coordinates and shape[0] == shape[1]:
        raise InputError(f"{coordinates[0]} may label either axis of square array {largest}; flatten both")
    for name in coordinates:
        vector = columns[name]
        columns[name] = np.broadcast_to(vector[:, None] if len(vector) == shape[0] else vector, shape)
    # The readings of one level stay contiguous in either orientation of the matrix.
    level_name = next((name for name in coordinates if split_header(name)[0] != "time"), None)
    return columns, "F" if level_name and columns[level_name].strides[0] == 0 else "C"


def _find_zero_fill(arrays: list[Array]) -> Array:
    """Return the mask of the preallocated zeros that an aborted scan left at the end of arrays of one shape.

    Only arrays of floats that rarely repeat are evidence, since an exact zero among those is no reading.
    """
    masks = []
    for array in arrays:
        sample = (sample := array.flat[:_SAMPLE_SIZE])[sample != 0]
        if (
            array.dtype.kind != "f"
            or 4 * len(np.unique(sample)) <= len(sample)
            or (np.diff(sample) > 0).all()
        ):
            continue
        is_zero, mask = array == 0, np.zeros(array.shape, bool)
        # The scan may have run along either axis.
        for source, destination in ((is_zero, mask), (is_zero.T, mask.T)):
            if (count := int(source.ravel()[::-1].argmin())) >= _MIN_ZERO_FILL:
                destination.flat[-count:] = True
        masks.append(mask & (100 * np.count_nonzero(is_zero & ~mask) < array.size))
    return np.all(masks, axis=0) if masks else np.zeros(arrays[0].shape, bool)


def _build_frame(
    arrays: NamedArrays, columns: dict[str, Array], sources: dict[str, Array], is_unwritten: Array
) -> pd.DataFrame:
    """Return the table of `columns`, and record why each other array of `sources` is not in it."""
    frame, remarks = pd.DataFrame(columns, dtype=float, copy=False), []
    frame.index.name = "row"
    if count := np.count_nonzero(is_unwritten):
        frame = frame[~is_unwritten]
        remarks.append(
            f"The last {count:,} values are exact zeros, as after an aborted scan, and were dropped."
        )
    excluded = {
        name: f"has a different shape, {sources[name].shape}" for name in sources if name not in columns
    }
    # Small arrays are settings, whose omission needs no remark.
    if names := [name for name in excluded if sources[name].size > max(len(frame) / 2, _MIN_REMARKED_SIZE)]:
        remarks.append(f"Arrays of another shape are not in the table: {', '.join(names)}.")
    frame.attrs = {
        "units": {name: unit for name, unit in arrays.units.items() if name in columns},
        "sample_interval": arrays.sample_interval,
        "remarks": remarks,
        "excluded": excluded | arrays.unreadable,
        "complex_arrays": [name for name, reason in arrays.unreadable.items() if reason == COMPLEX_REASON],
    }
    return frame

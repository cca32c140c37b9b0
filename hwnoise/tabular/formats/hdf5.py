"""Readers of HDF5 and netCDF, including the layouts of QCoDeS and of Keysight oscilloscopes."""

import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from hwnoise.tabular.formats.named_arrays import NamedArrays, check_value_count, decode_text

_SEGMENT_NAME = re.compile(r"(.+?) ?Seg(\d+)Data")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_DEFAULT_FILL_VALUES = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": -32767,
    "i4": -2147483647,
}
"""What netCDF stores in the elements that were never written, by data type."""


def _add_default_fill(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> Mapping[str, Any]:
    fill_value = _DEFAULT_FILL_VALUES.get(dtype.str[1:])
    # Packed data may use the whole integer range.
    if fill_value is None or "scale_factor" in attributes:
        return attributes
    return {"_FillValue": fill_value, **attributes}


def _get_dimension_names(dataset: Any) -> tuple[str, ...]:
    """Return the names of the dimension scales or labels, or () unless every axis has one."""
    if dataset.is_scale and dataset.ndim == 1:
        return (dataset.name.rpartition("/")[2],)
    names = tuple(axis[0].name.rpartition("/")[2] if len(axis) else axis.label for axis in dataset.dims)
    return names if all(names) else ()


def read_hdf5(stream: IO[bytes]) -> NamedArrays:
    """Return the numeric datasets by path. A Keysight channel's segments form a [segment, time] array."""
    import h5py

    arrays, segments = NamedArrays(), defaultdict[str, dict[int, Any]](dict)
    with h5py.File(stream, "r") as file:
        nodes: dict[str, Any] = {}
        file.visititems(nodes.__setitem__)
        datasets = {
            path: node
            for path, node in nodes.items()
            if isinstance(node, h5py.Dataset) and node.size and node.dtype.kind in "biufcV"
            if not decode_text(node.attrs.get("NAME", "")).startswith(_BARE_DIMENSION)
        }
        check_value_count(sum(dataset.size for dataset in datasets.values()))
        for path, dataset in datasets.items():
            is_keysight = "YInc" in dataset.parent.attrs
            if is_keysight and not arrays.keys() & {"time", "x"} and "XInc" in (axis := dataset.parent.attrs):
                unit = decode_text(axis.get("XUnits", "s"))
                arrays.add_axis(axis.get("XOrg", 0.0), axis["XInc"], dataset.shape[-1], unit)
            if is_keysight and (match := _SEGMENT_NAME.fullmatch(path)):
                segments[f"{match[1]}Data"][int(match[2])] = dataset
                continue
            # Attributes are read on demand, since h5py cannot convert every type.
            attributes: Mapping[str, Any] = ChainMap(
                dataset.attrs, dataset.parent.attrs if is_keysight else {}
            )
            if "_NCProperties" in file.attrs:
                attributes = _add_default_fill(attributes, dataset.dtype)
            arrays.add_array(path, np.asarray(dataset[()]), attributes, _get_dimension_names(dataset))
        for path, by_number in segments.items():
            ordered = [by_number[number] for number in sorted(by_number)]
            values = np.stack([dataset[()] for dataset in ordered])
            arrays.add_array(path, values, dict(ordered[0].parent.attrs), ("segment", "time"))
    return arrays


def read_netcdf3(stream: IO[bytes]) -> NamedArrays:
    from scipy.io import netcdf_file

    arrays = NamedArrays()
    with netcdf_file(stream, mmap=False) as file:
        for name, variable in file.variables.items():
            attributes = _add_default_fill(vars(variable), variable.data.dtype)
            arrays.add_array(name, np.array(variable.data), attributes, variable.dimensions)
    return arrays

"""Readers of MATLAB files: versions 4 to 7 through SciPy, and version 7.3 through h5py.

Both first build a tree in which a struct is a dict and a cell or struct array is a list.
"""

from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from hwnoise.tabular.formats.named_arrays import NamedArrays, check_value_count, decode_text

_OBJECT = object()
"""Marks a table, timetable or other class instance, whose storage MathWorks does not document."""


def read_matlab(stream: IO[bytes]) -> NamedArrays:
    from scipy.io import loadmat

    variables = loadmat(stream)
    tree = {name: _convert_variable(value) for name, value in variables.items() if not name.startswith("__")}
    return _add_node(NamedArrays(), "", tree, {})


def _convert_variable(value: Any) -> Any:
    if type(value).__name__ == "MatlabOpaque":
        return _OBJECT
    value = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
    if fields := value.dtype.names:
        items = [{name: _convert_variable(item[name]) for name in fields} for item in value.ravel("F")]
        return items[0] if len(items) == 1 else items
    return list(map(_convert_variable, value.ravel("F"))) if value.dtype.kind == "O" else value


def read_matlab_hdf5(stream: IO[bytes]) -> NamedArrays:
    import h5py

    value_count = 0

    def convert_node(node: Any) -> Any:
        nonlocal value_count
        if node is None or node.attrs.get("MATLAB_empty"):
            return np.empty(0)
        if "MATLAB_object_decode" in node.attrs or "MATLAB_sparse" in node.attrs:
            return _OBJECT
        if isinstance(node, h5py.Group):
            return {name: convert_node(child) for name, child in node.items() if not name.startswith("#")}
        check_value_count(value_count := value_count + node.size)
        values = np.asarray(node[()])
        if values.dtype.kind == "O":
            return [convert_node(node.file[reference]) for reference in values.flat]
        if decode_text(node.attrs.get("MATLAB_class", "")) == "char":
            return np.array("".join(map(chr, values.flat)))
        # MATLAB is column-major, so HDF5 lists the axes in reverse.
        return values.T

    with h5py.File(stream, "r") as file:
        return _add_node(NamedArrays(), "", convert_node(file), {})


def _add_node(arrays: NamedArrays, path: str, node: Any, attributes: Mapping[str, Any]) -> NamedArrays:
    """Add the arrays below `node`. The scalar fields of a struct, such as `YInc`, describe its arrays."""
    if isinstance(node, dict):
        scalars = {key: item for key, item in node.items() if isinstance(item, np.ndarray) and item.size == 1}
        for key, item in node.items():
            _add_node(arrays, f"{path}/{key}".lstrip("/"), item, {} if key in scalars else scalars)
    elif isinstance(node, list) and node:
        if all(isinstance(item, dict) and item.keys() == node[0].keys() for item in node):
            # Each element of a struct array may have its own scale factor, so those stay separate.
            if "YInc" not in node[0]:
                return _add_node(arrays, path, {key: [item[key] for item in node] for key in node[0]}, {})
        elif all(isinstance(item, np.ndarray) and item.dtype.kind in "biufc" for item in node):
            items = list(map(_remove_padding_axes, node))
            if len({item.shape for item in items}) == 1:
                return _add_node(arrays, path, np.stack(items), attributes)
        for number, item in enumerate(node, 1):
            _add_node(arrays, f"{path}{{{number}}}", item, {})
    elif node is _OBJECT:
        arrays.unreadable[path] = "is a MATLAB object, such as a table; save it as numeric arrays or a struct"
    elif isinstance(node, np.ndarray):
        arrays.add_array(path, _remove_padding_axes(node), attributes)
    return arrays


def _remove_padding_axes(values: Any) -> Any:
    """Remove the axes of length 1 with which MATLAB pads a scalar or a vector to two dimensions."""
    return values.squeeze() if values.ndim == 2 else values

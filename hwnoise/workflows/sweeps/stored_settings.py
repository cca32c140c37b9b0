"""Serialisation of a sweep's settings, so that the run file is sufficient to resume the sweep."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.reservoir import Reservoir
from hwnoise.experiments.esn.stored_reservoir import load_reservoir, store_reservoir
from hwnoise.experiments.esn.tasks.series import Series
from hwnoise.runfile.record import Input, Record

SETTING_ARRAY_PREFIX = "given_"
"""The name prefix of a run file's arrays that hold a setting."""
_REFERENCE_KEY = "stored_as"


def serialize_setting(name: str, value: Any, arrays: dict[str, Input]) -> Any:
    """Return `value` as JSON. Its arrays are added to `arrays`, and the JSON refers to them by name."""

    def store_array(values: Array, array_name: str = name) -> str:
        key = SETTING_ARRAY_PREFIX + re.sub(r"\W", "_", array_name)
        key += f"_{len(arrays)}" if key in arrays else ""
        dims = tuple(f"{key}_axis_{axis}" for axis in range(values.ndim))
        arrays[key] = Input(values, dims, description=f"the setting {array_name}")
        return key

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}.")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): serialize_setting(f"{name}.{key}", entry, arrays) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [serialize_setting(name, entry, arrays) for entry in value]
    if isinstance(value, Reservoir):
        settings, inputs = store_reservoir(value)
        references = {key: store_array(entry.values, key) for key, entry in inputs.items()}
        return {"reservoir": settings, _REFERENCE_KEY: references}
    if isinstance(value, Series):
        return {"series": value.name, _REFERENCE_KEY: [store_array(value.inputs), store_array(value.targets)]}
    if hasattr(value, "SerializeToString"):
        model_bytes = np.frombuffer(value.SerializeToString(), np.uint8)
        return {"model": "onnx", _REFERENCE_KEY: store_array(model_bytes)}
    if (array := np.asarray(value)).dtype.kind not in "biufU":
        raise InputError(f"A sweep cannot store {name}, whose type is {type(value).__name__}.")
    return {_REFERENCE_KEY: store_array(array)}


def deserialize_setting(value: Any, record: Record) -> Any:
    if isinstance(value, list):
        return [deserialize_setting(entry, record) for entry in value]
    if not isinstance(value, dict):
        return value
    if (reference := value.get(_REFERENCE_KEY)) is None:
        return {key: deserialize_setting(entry, record) for key, entry in value.items()}
    if "reservoir" in value:
        arrays = {name: record.arrays[key] for name, key in reference.items()}
        return load_reservoir(copy.replace(record, settings=value["reservoir"], arrays=arrays))
    if "series" in value:
        return Series(record.arrays[reference[0]], record.arrays[reference[1]], value["series"])
    if "model" in value:
        import onnx

        return onnx.load_model_from_string(record.arrays[reference].tobytes())
    return record.arrays[reference]


def is_numeric_axis(values: list[Any]) -> bool:
    types = set(map(type, values))
    return bool not in types and all(issubclass(cls, int | float | np.integer | np.floating) for cls in types)


def format_axis_value(value: Any, index: int) -> str:
    """Return a short label for the value at `index` of a non-numeric axis."""
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple) and len(value) <= 4:
        return " ".join(format_axis_value(entry, index) for entry in value)
    return str(value) if isinstance(value, str | int | float | np.generic) else f"#{index}"

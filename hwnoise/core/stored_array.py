"""An array as a field of `Settings`, stored in TOML and JSON as the base64 text of an NPY file."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from hwnoise.core.types import Array


def _decode_array(value: Any) -> Array:
    """Accept the stored text, an array, or nested lists as a user would type them."""
    if isinstance(value, str):
        value = np.lib.format.read_array(io.BytesIO(base64.b64decode(value, validate=True)))
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        actual = array[~np.isfinite(array)][0] if array.dtype.kind == "f" else array.dtype.name
        raise ValueError(f"must hold finite real numbers, not {actual}")
    return array if array.dtype.kind == "f" else array.astype(float)


def _encode_array(array: Array) -> str:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return base64.b64encode(buffer.getvalue()).decode()


StoredArray = Annotated[Array, PlainValidator(_decode_array), PlainSerializer(_encode_array, str, "json")]
"""Exact, and for a large matrix half the size of decimal text and a hundred times faster to parse."""

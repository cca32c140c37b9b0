"""Validation of user arguments, with messages that name the parameter and its value."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array


def validate_array(name: str, values: ArrayLike, dtype: DTypeLike = np.float64) -> Array:
    """Return `values` as a non-empty array of finite real numbers, without a copy if it already is one."""
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill them in or leave them out.")
    try:
        original = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be a regular array, but its rows differ in length.") from None
    if original.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {original.dtype.name}.")
    if original.size == 0:
        raise InputError(f"{name} is empty.")
    array = original
    if array.dtype != dtype:
        with np.errstate(over="ignore"):
            array = original.astype(dtype)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        index = tuple(int(i) for i in np.unravel_index(np.argmin(is_finite), array.shape))
        value = "NaN" if np.isnan(array[index]) else original[index]
        location = f" at index {', '.join(map(str, index))}" if index else ""
        raise InputError(f"{name} must be finite, but holds {value}{location}.")
    return array


def validate_real(name: str, value: ArrayLike) -> float:
    if type(value) is float and math.isfinite(value):  # saves 5% of a small sweep point
        return value
    array = validate_array(name, value)
    if array.ndim:
        raise InputError(f"{name} must be one number, not an array of shape {array.shape}.")
    return float(array)


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum:
        raise InputError(f"{name} must be at least {minimum:,}, not {number:,}.")
    if maximum is not None and number > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {number:,}.")
    return number


def build_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` outside `valid_names`, with the closest match as a hint."""
    names = list(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f" (did you mean {matches[0]!r}?)" if matches else ""
    return InputError(f"Unknown {category} {name!r}{hint}; choose from {', '.join(names)}.")

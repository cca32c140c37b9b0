"""`NamedArrays`, the result of every reader of a binary format."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.tabular.cells import normalise_unit, split_header

MAX_CELLS = 400_000_000
COMPLEX_REASON = "is complex; save its magnitude, or its real and imaginary parts"
ESCAPED_SLASH = "\0"
"""Replaces a slash inside one component of a path, until `shorten_names`."""
_UNIT_KEYS = ("units", "unit", "Units", "Unit", "YUnits", "unit_string", "NI_UnitDescription")
_INTERVAL_KEYS = ("XInc", "Tinterval", "wf_increment", "sample_interval")


def check_value_count(value_count: int) -> None:
    if value_count > MAX_CELLS:
        raise InputError(f"it has {value_count:,} values, above the limit of {MAX_CELLS:,}")


def decode_text(value: Any) -> str:
    """Return a text attribute, which may be stored as bytes, padded with NUL, or in an array."""
    value = value.flat[0] if isinstance(value, np.ndarray) and value.size else value
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).split("\0")[0].strip()


def _get_number(attributes: Mapping[str, Any], key: str, default: float) -> float:
    return float(np.ravel(attributes.get(key, default))[0])


class NamedArrays(dict[str, Array]):
    """The real numeric arrays of one file, as a dict by name, from `read_arrays`.

    Attributes
    ----------
    units : dict of str to str
        The unit of each array that has one.
    dims : dict of str to tuple of str
        The axis names of each array, if the format stores them.
    unreadable : dict of str to str
        For each array that is not returned, the reason, such as "is complex".

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.savez("run.npz", states=np.zeros(3), field=np.full(3, 1j))
    >>> arrays = hw.read_arrays("run.npz")
    >>> list(arrays), list(arrays.unreadable)
    (['states'], ['field'])
    """

    def __init__(self) -> None:
        super().__init__()
        self.units: dict[str, str] = {}
        self.dims: dict[str, tuple[str, ...]] = {}
        self.unreadable: dict[str, str] = {}
        self.intervals: dict[str, float] = {}

    @property
    def sample_interval(self) -> float | None:
        """The time between samples in seconds, or None unless the file states one interval."""
        intervals = set(self.intervals.values())
        return intervals.pop() if len(intervals) == 1 else None

    def __missing__(self, name: str) -> Array:
        if name in self.unreadable:
            raise InputError(f"The array {name!r} {self.unreadable[name]}.")
        raise KeyError(name)

    def describe_unreadable(self) -> str:
        """Describe the arrays that are not returned, for an error message.

        :meta private:
        """
        return "; ".join(f"its array {name!r} {reason}" for name, reason in self.unreadable.items())

    def add_axis(self, start: float, step: float, count: int, unit: str) -> None:
        """Add the horizontal axis of a waveform: "time" in seconds, or "x" in any other `unit`.

        :meta private:
        """
        values = start + step * np.arange(count)
        if normalise_unit(unit).lower() in ("s", ""):
            self.add_array("time", values, {"units": "s", "sample_interval": step}, ("time",))
        else:
            self.add_array("x", values, {"units": unit}, ("time",))

    def add_array(
        self, name: str, values: Array, attributes: Mapping[str, Any] = {}, dims: tuple[str, ...] = ()
    ) -> None:
        """Store `values` in physical units. Each field of a structured array becomes one array.

        :meta private:
        """
        fields = values.dtype.names or ()
        if fields == ("real", "imag"):
            values, fields = values["real"] + 1j * values["imag"], ()
        if values.dtype.kind == "c" and not values.imag.any():
            values = values.real
        if values.dtype.kind == "c" and values.size > 1:
            self.unreadable[name] = COMPLEX_REASON
        elif fields:
            for field in fields:
                self.add_array(f"{name}/{field.replace('/', ESCAPED_SLASH)}", values[field])
        elif values.dtype.kind in "biuf" and values.size:
            self[name] = _apply_scaling(values, attributes)
            unit = next((decode_text(attributes[key]) for key in _UNIT_KEYS if key in attributes), "")
            if (
                unit := normalise_unit(unit.partition(" since ")[0])
                or split_header(name.rpartition("/")[2].replace(ESCAPED_SLASH, "/"))[1]
            ):
                self.units[name] = unit
            if dims:
                self.dims[name] = dims
            interval = next(
                (_get_number(attributes, key, 0) for key in _INTERVAL_KEYS if key in attributes), 0
            )
            if interval > 0 and values.size > 1:
                self.intervals[name] = interval

    def shorten_names(self) -> Self:
        """Return a copy in which each path is replaced by its last component, if that is unique."""
        paths, result = [*self, *self.unreadable], type(self)()
        counts = Counter(path.rpartition("/")[2] for path in paths)
        names = {path: base if counts[base := path.rpartition("/")[2]] == 1 else path for path in paths}
        names = {path: name.replace(ESCAPED_SLASH, "/") for path, name in names.items()}
        result.update({names[path]: values for path, values in self.items()})
        for key, mapping in vars(self).items():
            setattr(result, key, {names[path]: value for path, value in mapping.items()})
        return result


def _apply_scaling(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """Apply the CF conventions of netCDF, or Keysight's `YInc` and `YOrg`. Missing values become NaN."""
    is_missing = np.zeros((), bool)
    for key in ("_FillValue", "missing_value"):
        if key in attributes and np.asarray(attributes[key]).dtype.kind in "iuf":
            is_missing = is_missing | np.isin(stored, np.asarray(attributes[key]).astype(stored.dtype))
    if decode_text(attributes.get("_Unsigned", "")).lower() == "true" and stored.dtype.kind == "i":
        stored = stored.view(stored.dtype.str.replace("i", "u"))
    scale, offset = _get_number(attributes, "scale_factor", 1), _get_number(attributes, "add_offset", 0)
    # An Infiniium also writes YInc beside floats, which are in volts already.
    if "YInc" in attributes and stored.dtype.kind in "iu":
        scale, offset = _get_number(attributes, "YInc", 1), _get_number(attributes, "YOrg", 0)
    if (scale, offset) == (1, 0) and not is_missing.any():
        return stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return np.where(is_missing, np.nan, stored.astype(float) * scale + offset)

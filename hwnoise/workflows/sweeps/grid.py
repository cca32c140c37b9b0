"""A sweep's grid: parsing of its axes from Python or TOML, and indexing of its points."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.runfile.storage import format_size

_MAX_AXES = 16
_MAX_POINTS = 1_000_000_000
_MAX_AXIS_LENGTH = 1_000_000


class Range(Settings):
    """`count` values from `start` to `stop`, both included."""

    start: int | float
    stop: int | float
    count: Annotated[int, Field(ge=1, le=_MAX_AXIS_LENGTH)]
    scale: Literal["linear", "log"] = "linear"

    @model_validator(mode="after")
    def _check_endpoints(self) -> Self:
        if self.scale == "log" and np.sign(self.start) * np.sign(self.stop) <= 0:
            raise ValueError(f"a log scale cannot include zero, but start={self.start} and stop={self.stop}")
        return self

    def list_values(self) -> list[Any]:
        array = (np.geomspace if self.scale == "log" else np.linspace)(self.start, self.stop, self.count)
        # Rounded, so that a label compares equal to the decimal literal that a user selects, such as 0.3.
        values = [float(f"{value:.14g}") for value in array.tolist()]
        is_integral = isinstance(self.start + self.stop, int) and all(value.is_integer() for value in values)
        return [int(value) for value in values] if is_integral else values


class SweepFile(Settings):
    experiment: str
    device: str | None = None
    seed: int | None = None
    keep: list[str] | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any]


def flatten_device_table(values: Mapping[str, Any]) -> dict[str, Any]:
    """Restore dotted names such as `device.d_a`, which TOML parses as a nested table."""
    flattened: dict[str, Any] = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise InputError(f"A setting's name must be a string, not {name!r}.")
        if name == "device" and isinstance(value, Mapping):
            flattened |= {f"device.{key}": entry for key, entry in value.items()}
        else:
            flattened[name] = value
    return flattened


def parse_axes(grid: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(
            f"grid must map at least one setting to its values, such as gamma: [0.1, 0.5], not {grid!r:.60}."
        )
    axes = {name: _parse_axis(name, values) for name, values in flatten_device_table(grid).items()}
    if len(axes) > _MAX_AXES:
        raise InputError(f"grid must have at most {_MAX_AXES} axes, not {len(axes)}.")
    point_count = math.prod(axis.count if isinstance(axis, Range) else len(axis) for axis in axes.values())
    if point_count > _MAX_POINTS:
        raise InputError(
            f"grid has {point_count:,} points, but the limit is {_MAX_POINTS:,}; "
            f"one float per point would need {format_size(8 * point_count)}."
        )
    return {name: axis.list_values() if isinstance(axis, Range) else [*axis] for name, axis in axes.items()}


def _parse_axis(name: str, values: Any) -> Any:
    """Return a `Range` for a mapping, and a validated sequence unchanged."""
    if isinstance(values, Mapping):
        with prefix_errors(f"The range of {name}"):
            return Range.parse(values)
    if isinstance(values, str | bytes) or not (isinstance(values, Sequence) or np.ndim(values)):
        raise InputError(
            f"The axis {name} must be a list of values, or start, stop and count, not {values!r}; "
            "a single value belongs under settings."
        )
    if not 1 <= (length := len(values)) <= _MAX_AXIS_LENGTH:
        raise InputError(f"The axis {name} must have from 1 to {_MAX_AXIS_LENGTH:,} values, not {length:,}.")
    return values


def expand_range(name: str, value: Any) -> Any:
    """Expand a list-valued fixed setting, such as `factors`, if it is written as a range."""
    is_range = isinstance(value, Mapping) and "start" in value
    return _parse_axis(name, value).list_values() if is_range else value


def iterate_slabs(points: range, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int | slice, ...], int]]:
    """Split a range of flat indices into hyperslabs, and yield each one's index and point count in order."""
    point = points.start
    while point < points.stop:
        corner = [int(index) for index in np.unravel_index(point, shape)]
        for axis in range(len(shape)):
            stride = math.prod(shape[axis + 1 :])
            row_count = min((points.stop - point) // stride, shape[axis] - corner[axis])
            if row_count and point % stride == 0:
                break
        rows = slice(corner[axis], corner[axis] + row_count)
        yield (*corner[:axis], rows, *(slice(0, size) for size in shape[axis + 1 :])), row_count * stride
        point += row_count * stride

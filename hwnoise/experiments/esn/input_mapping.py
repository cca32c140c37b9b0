"""The affine map from a task's series to a reservoir's inputs."""

from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.state_source import StateSource, get_input_bounds

INPUT_MAPPINGS = ("standardise", "range", "none")


class InputMap(NamedTuple):
    """(values - centre) / spread * gain + offset. A single channel is broadcast to every input."""

    centre: Array
    spread: Array
    gain: Array
    offset: Array

    def map_values(self, values: Array) -> Array:
        return np.asarray((values - self.centre) / self.spread * self.gain + self.offset)


def resolve_input_range(input_range: Any, source: StateSource | None, input_count: int) -> list[list[float]]:
    """Return [minima, maxima], one value per input: `input_range`, or else the source's, or else -1 to 1."""
    if input_range is None:
        input_range = (-1.0, 1.0) if source is None else get_input_bounds(source)
    minimum, maximum = (validate_array("input_range", bound) for bound in input_range)
    if not {minimum.shape, maximum.shape} <= {(), (1,), (input_count,)} or (minimum >= maximum).any():
        raise InputError(
            f"input_range must be (minimum, maximum), each a number or {input_count} values, with minimum < "
            f"maximum, not ({minimum.tolist()}, {maximum.tolist()})."
        )
    return [np.broadcast_to(bound, input_count).tolist() for bound in (minimum, maximum)]


def fit_input_map(mapping: str, values: Array, training_values: Array, bounds: Any, scale: float) -> InputMap:
    """Fit one of `INPUT_MAPPINGS` to values[step, channel]. `bounds` is from `resolve_input_range`.

    "standardise" reads only `training_values`. "range" reads the extremes of all `values`, so that no step
    leaves the valid range.
    """
    minimum, maximum = np.array(bounds)
    gain, offset = np.full(len(minimum), scale), np.zeros(len(minimum))
    if mapping == "none":
        return InputMap(np.zeros(1), np.ones(1), gain, offset)
    if mapping == "standardise":
        spread = np.where(np.ptp(training_values, axis=0), training_values.std(axis=0), 1)
        return InputMap(training_values.mean(axis=0), spread, gain, offset)
    half_range = np.ptp(values, axis=0) / 2
    centre, spread = values.min(axis=0) + half_range, np.where(half_range, half_range, 1)
    return InputMap(centre, spread, gain * (maximum - minimum) / 2, (minimum + maximum) / 2)

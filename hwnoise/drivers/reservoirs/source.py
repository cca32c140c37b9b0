"""The state source of a reservoir that cannot pause, and whose instruments limit the length of a capture."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import Key
from hwnoise.device.state_source import StateReadings, StateSequence, StateSource
from hwnoise.runfile.storage import check_memory

_MAX_OVERLAP_ERROR = 0.25
"""The mean squared difference of two captures at the end of an overlap, over the states' variance."""


class PhysicalSource(StateSource):
    """Each run starts from rest. A sequence beyond `max_steps` takes overlapping captures, or is rejected."""

    can_continue = False
    scarce_readings = True
    max_steps: int
    overlap_steps: int | None
    """The steps that each further capture replays and discards; None to reject a longer sequence."""
    limit_hint: str
    """The settings that remove the limit, for its error message."""
    on_key: Callable[[Key], None]

    @abstractmethod
    def capture_states(self, inputs: Array) -> tuple[Array, Array]:
        """Apply at most `max_steps` inputs. Return states[step, node], and the flagged count of each step."""

    def list_captures(self, step_count: int) -> list[tuple[int, int]]:
        """Return each capture's range of steps, which includes the replayed ones."""
        if step_count <= self.max_steps:
            return [(0, step_count)]
        # With fewer new steps than replayed ones, the bench time would grow without a useful bound.
        if self.overlap_steps is None or self.max_steps < 2 * self.overlap_steps:
            raise InputError(
                f"The sequence has {step_count:,} steps, but one capture holds at most {self.max_steps:,}; "
                f"{self.limit_hint}."
            )
        starts = range(0, step_count - self.overlap_steps, self.max_steps - self.overlap_steps)
        return [(start, min(start + self.max_steps, step_count)) for start in starts]

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        series = super().validate_inputs(inputs)
        self.list_captures(len(series))
        return series

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        return _PhysicalSequence(self, key, validate_integer("repeat_count", repeat_count))


@dataclass
class _PhysicalSequence(StateSequence):
    source: PhysicalSource
    key: Key
    repeat_count: int
    is_finished: bool = False

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        if self.is_finished:
            raise InputError("A physical reservoir cannot pause; pass all inputs to one acquire_states call.")
        source, series = self.source, self.source.validate_inputs(inputs)
        shape = self.repeat_count, len(series), source.node_count
        check_memory(8 * math.prod(shape), f"Recording {shape[0]:,} repeats of {shape[1]:,} steps")
        states, flagged_counts = np.empty(shape), np.empty(shape[:2], np.int32)
        self.is_finished = True
        source.on_key(self.key)
        for repeat in range(self.repeat_count):
            filled_count = 0
            for start, stop in source.list_captures(len(series)):
                values, counts = source.capture_states(series[start:stop])
                if overlap := filled_count - start:
                    _check_overlap(states[repeat, start:filled_count], values)
                states[repeat, filled_count:stop] = values[overlap:]
                flagged_counts[repeat, filled_count:stop], filled_count = counts[overlap:], stop
        return StateReadings(states, flagged_counts)


def _check_overlap(previous: Array, replayed: Array) -> None:
    """Warn if a capture has not converged to the previous one by the end of its replayed steps."""
    steps = slice(len(previous) - max(1, len(previous) // 8), len(previous))
    error, variance = np.mean((previous[steps] - replayed[steps]) ** 2), replayed.var(axis=0).mean()
    if error > _MAX_OVERLAP_ERROR * variance > 0:
        logging.getLogger("hwnoise").warning(
            "After washout=%d replayed steps, two captures still differ by %.0f%% of the states' standard "
            "deviation; increase washout, unless noise explains this.",
            len(previous),
            100 * math.sqrt(error / variance),
        )

"""The base class of the oscilloscope drivers."""

import math
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag
from hwnoise.drivers.bench_file import Span
from hwnoise.drivers.instruments.scpi import ScpiInstrument, format_value
from hwnoise.drivers.roles import ReadBack, Recorder, Samples
from hwnoise.drivers.slots import read_slots
from hwnoise.drivers.transport.visa import VisaSettings

Channel = Literal[1, 2, 3, 4]
SCOPE_TEMPLATE = "channel = 1\nrange = [-0.2, 1.4]  # volts at the bottom and the top of the screen\n"
NO_TRIGGER = "received no trigger; check the cable from the source's trigger output, and trigger_level"


class ScopeSettings(VisaSettings):
    channel: Channel = 1
    range: Span
    """The volts at the bottom and at the top of the screen."""
    probe: Annotated[float, Field(ge=0.01, le=1000)] = 1.0
    trigger: Channel | Literal["external"] = "external"
    trigger_level: float = 1.0

    @model_validator(mode="after")
    def _check_trigger(self) -> Self:
        if self.trigger == self.channel:
            raise ValueError(f"trigger and channel must be different inputs, but both are {self.channel}")
        return self


class Preamble(NamedTuple):
    format: float
    type: float
    points: float
    averages: float
    x_increment: float
    x_origin: float
    x_reference: float
    y_increment: float
    y_origin: float
    y_reference: float


class Scope(ScpiInstrument, Recorder):
    settings: ScopeSettings
    _depth = 0
    """The memory depth that is set on the instrument; 0 if unknown."""
    _duration = 0.0
    """The record duration in seconds that is set on the instrument."""

    def _apply_rounded(self, headers: tuple[str, ...], values: tuple[float, ...]) -> ReadBack:
        """Send and read back settings that the instrument rounds. Each preamble gives the actual scale."""
        self.write(*(f"{key} {format_value(value)}" for key, value in zip(headers, values, strict=True)))
        return self.apply({}, *headers)

    def _query_preamble(self) -> Preamble:
        preamble = Preamble(*self.query_numbers(":WAV:PRE?", 10).tolist())
        if not (np.abs(preamble).max() < 1e30 and min(preamble.x_increment, preamble.y_increment) > 0):
            raise self._reject_reply(":WAV:PRE?", list(preamble))
        return preamble

    def _select_points(self, preamble: Preamble, count: int, interval: float) -> tuple[Array, float]:
        """Return the indices of the points nearest to `count` samples `interval` apart, and their interval.

        A coarser record keeps its sample interval: repeated points could reach into the next slot.
        """
        max_increment = max(1.001 * interval, min(2.01 * interval, self.context.timing.slot_time / 3.99))
        if preamble.x_increment > max_increment:
            raise self.build_error(
                f"recorded a point every {preamble.x_increment:.3g} s, expected {interval:.3g} s; "
                "increase slot_time, or reduce samples_per_slot or memory"
            )
        if preamble.x_increment > 1.001 * interval:
            count, interval = math.ceil(count * interval / preamble.x_increment), preamble.x_increment
        offsets = (np.arange(count) * interval - preamble.x_origin) / preamble.x_increment
        # The bias keeps a rounding error from alternating between two equally near points.
        index = np.rint(offsets + preamble.x_reference + 1e-3).astype(np.intp)
        if index[0] < 0 or index[-1] >= preamble.points:
            raise self.build_error(f"did not record the full {count * interval:.3g} s after its trigger")
        return index, interval

    def _build_samples(self, volts: Array, is_clipped: Array, interval: float) -> Samples:
        return Samples(volts, is_clipped * np.uint8(Flag.CLIPPED), np.arange(len(volts)) * interval)

    def read_samples(self, count: int) -> Samples:
        return read_slots(self, count)

"""The settings of a parallel bench, and the interface of its instrument."""

import math
from abc import abstractmethod
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.types import Array
from hwnoise.device.channel_model import MAX_CHANNELS
from hwnoise.drivers.bench_file import NeuronSettings, Span
from hwnoise.drivers.roles import BenchContext, Source

_ELEMENT_SETTINGS = ("guard_slots", "track", "samples_per_slot", "max_delay", "marker_slots")
_Size = Annotated[int, Field(ge=1, le=MAX_CHANNELS)]


class ChannelSettings(NeuronSettings):
    """The [channels] table. A slot is one frame."""

    channel_count: _Size
    frame_shape: tuple[_Size, _Size] | None = None
    """The rows and columns of the channels, in row-major order."""
    reading_range: Span | None = None
    """Readings at or beyond these values are flagged as clipped."""
    discard_frames: Annotated[int, Field(ge=0, le=1000)] = 0
    """The number of frames that are read and discarded after each write, to empty a camera's buffer."""
    detect_stale_frames: bool = True
    """Whether an exact repetition of a noisy frame counts as a dropped frame."""
    guard_slots: int = 0

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if self.frame_shape and math.prod(self.frame_shape) != self.channel_count:
            raise ValueError(f"frame_shape={self.frame_shape} must have {self.channel_count} entries")
        for name in _ELEMENT_SETTINGS:
            if getattr(self, name) != ChannelSettings.model_fields[name].default:
                raise ValueError(f"{name} applies to one time-multiplexed element, not to parallel channels")
        return self


class FrameInstrument(Source):
    """Sets one level per channel and reads one value per channel. A ramp scales the whole frame."""

    meter_unit = "V"

    def __init__(self, name: str, settings: Any, context: BenchContext) -> None:
        super().__init__(name, settings, context)
        assert isinstance(context.timing, ChannelSettings)
        self._levels = np.zeros(context.timing.channel_count)
        self._ramp_profile = np.ones_like(self._levels)
        self._is_on = False

    @abstractmethod
    def _send_frame(self, levels: Array) -> None:
        """Send levels[channel], and block until the instrument has accepted them."""

    @abstractmethod
    def read_frame(self) -> Any:
        """Return values[channel] of a new acquisition, or None if the frame was dropped."""

    def get_reading_range(self) -> tuple[float, float] | None:
        """Return the readings at which the instrument clips, if it knows them."""
        return None

    def _send_switch(self, on: bool) -> None:
        """Switch the light or the outputs, if the instrument can."""

    def write_frame(self, levels: Array) -> None:
        self.context.check_levels(f"A level for {self.name}", levels.min(), levels.max())
        self._levels = levels
        self._send_frame(levels.copy())  # the receiver may modify or retain its argument

    def is_on(self) -> bool:
        return self._is_on

    def switch_on(self, level: float) -> None:
        self._ramp_profile = np.ones_like(self._levels)
        super().switch_on(level)

    def abort_sweep(self) -> float:
        peak = float(np.abs(self._levels).max())
        self._ramp_profile = self._levels / (peak or 1.0)
        return peak

    def _send_level(self, level: float) -> None:
        self._levels = level * self._ramp_profile + 0.0  # the sum turns -0.0 into 0.0
        self._send_frame(self._levels.copy())

    def _send_output(self, on: bool) -> None:
        self._is_on |= on
        self._send_switch(on)
        self._is_on = on

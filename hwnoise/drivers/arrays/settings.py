"""The table [array] of a bench file. `docs/reference/bench-files.md` describes every entry."""

import collections
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hwnoise.drivers.bench_file import MemristorSettings, Seconds


def _wrap_channel(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


_Channel = Annotated[int, Field(ge=0, le=10**6, strict=True)]
_Lines = Annotated[
    tuple[Annotated[tuple[_Channel, ...], BeforeValidator(_wrap_channel)], ...], Field(max_length=2048)
]
"""For each line of the array, one channel or a list of channels that close together."""
CHANNEL_TABLES = ("output_channels", "input_channels", "output_guard_channels", "input_guard_channels")


class ArraySettings(MemristorSettings):
    """An array of cells, each between an output line and an input line. Without channels, it is one cell."""

    cell: Literal["memristor"] = "memristor"
    source: str = "source"
    matrix: str = "matrix"
    output_channels: Annotated[_Lines, Field(min_length=1)] = ((),)
    """They connect an output line to the source's HI terminal."""
    input_channels: Annotated[_Lines, Field(min_length=1)] = ((),)
    """They connect an input line to the source's LO terminal."""
    output_guard_channels: _Lines = ()
    """They hold a line at the potential of HI while other lines are read, which prevents sneak currents."""
    input_guard_channels: _Lines = ()
    slot_time: Seconds
    """The duration of a pulse, and of a reading."""
    readout: Literal["cell", "line"] = "cell"
    """Whether each cell's current is read and summed digitally, or an output line sums the currents."""
    input_bits: Annotated[int, Field(ge=1, le=12)] = 6
    """With readout="line", the number of binary patterns that represent an input vector."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.output_channels), len(self.input_channels)

    def list_channels(self) -> list[int]:
        return [channel for name in CHANNEL_TABLES for line in getattr(self, name) for channel in line]

    @model_validator(mode="after")
    def _check_array(self) -> Self:
        if "capacity" in self.model_fields_set:
            raise ValueError(
                f"capacity={self.capacity} does not apply to an array, which stores every weight"
            )
        if self.conductance[0] < 0:
            raise ValueError(f"conductance={list(self.conductance)} must not be negative")
        for name, count in zip(CHANNEL_TABLES[2:], self.shape, strict=True):
            if (length := len(getattr(self, name))) not in (0, count):
                raise ValueError(f"{name} needs one entry for each of the {count} lines, not {length}")
        if not (channels := self.list_channels()) and self.shape == (1, 1):
            return self
        if not all(line for name in CHANNEL_TABLES for line in getattr(self, name)):
            raise ValueError("each line of output_channels and input_channels needs at least one channel")
        channel, count = collections.Counter(channels).most_common(1)[0]
        if count > 1:
            raise ValueError(f"channel {channel} is listed {count} times")
        return self

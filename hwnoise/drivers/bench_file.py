"""The schema of a bench file. `docs/reference/bench-files.md` describes every entry."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from hwnoise.core.errors import InputError
from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.mapping.weights import MappingSettings

FORMAT_VERSION = 2


def _validate_span(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError(f"must be ordered from low to high, not {list(bounds)}")
    return bounds


Span = Annotated[tuple[float, float], AfterValidator(_validate_span)]
Seconds = Annotated[float, Field(gt=0, le=3600)]
Terminals = Literal["front", "rear"]


class RampLimits(Settings):
    """The range of an output, and the steps in which it is ramped."""

    output: Span
    """The minimum and maximum output level, in the source's unit."""
    ramp_step: Positive | None = None
    """The maximum step of a ramp. The default is 1/20 of the span of `output`."""
    ramp_wait: Annotated[float, Field(ge=0, le=10)] = 0.01

    @model_validator(mode="after")
    def _check_ramp_step(self) -> Self:
        if self.ramp_step and self.ramp_step < (self.output[1] - self.output[0]) / 10_000:
            raise ValueError(f"ramp_step={self.ramp_step:g} must be at least 1e-4 of the span of output")
        return self

    def compute_ramp(self, start: float, end: float) -> list[float]:
        """Return the levels of a ramp from `start`, exclusive, to `end`, inclusive."""
        if start == end:
            return []
        step = self.ramp_step or (self.output[1] - self.output[0]) / 20
        step_count = min(max(math.ceil(abs(end - start) / step), 4), 10_000)
        return [float(level) for level in np.linspace(start, end, step_count + 1)[1:]]

    def check_levels(self, name: str, *levels: float) -> None:
        low, high = self.output
        for level in levels:
            if not low <= level <= high:
                raise InputError(f"{name} reaches {level:.9g}, beyond the limits of {low:g} to {high:g}.")


class Limits(RampLimits):
    """The maximum ratings of the device under test."""

    compliance: Positive | None = None
    """In amperes."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.output[0] <= 0 <= self.output[1]:
            raise ValueError(f"output={list(self.output)} must include 0, where every ramp starts and ends")
        return self


class NeuronSettings(Settings):
    """The scaling and timing of the time-multiplexed element, with one slot per neuron."""

    drive: Span
    """The source's levels for the normalised drives -1 and 1, in the source's unit."""
    response: tuple[float, float] = (0.0, 1.0)
    """The meter's readings for the normalised responses 0 and 1, in the meter's unit."""
    slot_time: Seconds
    """The time for which each neuron's drive is applied, in seconds."""
    guard_slots: Annotated[int, Field(ge=0, le=4096)] = 4
    """The number of slots at the rest level before each repeat."""
    step_time: Seconds | None = None
    """The minimum interval between the starts of two steps, in seconds. By default there is none."""
    settle: Annotated[float, Field(ge=0, le=0.8)] = 0.5
    """The fraction of each slot that elapses before it is read."""
    dark: bool = False
    """Whether no signal reaches the meter while the source is off."""
    dark_wait: Annotated[float, Field(ge=0, le=3600)] = 0.1
    """The settling time in seconds after the source is switched off or on, if `dark`."""

    track: str | None = None
    """The control that is corrected between steps to hold the element's working point."""
    track_interval: Seconds = 1.0
    """The minimum time between two corrections of the tracked control, in seconds."""
    track_dither: Positive | None = None
    """The change of the control with which its effect is measured. The default is 1/50 of its range."""
    track_reads: Annotated[int, Field(ge=2, le=10_000)] = 16
    """The number of readings at each probe level for one correction."""

    # Waveform mode only.
    samples_per_slot: Annotated[int, Field(ge=4, le=256)] = 8
    max_delay: NonNegative | None = None
    """The maximum delay of the response in seconds. The default is 8 slots."""
    marker_slots: Annotated[int, Field(ge=24, le=1024)] = 32

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.response[0] == self.response[1]:
            raise ValueError(f"response must hold two different readings, not {list(self.response)}")
        if self.max_delay and self.max_delay > 1000 * self.slot_time:
            raise ValueError(f"max_delay={self.max_delay:g} must be at most 1,000 times slot_time")
        return self

    @property
    def rest_level(self) -> float:
        """The source's level for a drive of zero."""
        return (self.drive[0] + self.drive[1]) / 2


class TransmissionSettings(MappingSettings):
    """Weights as transmissions of the neurons' element."""

    cell: Literal["transmission"]
    capacity: Annotated[int, Field(ge=8, le=10**8)] = 100_000
    curve_reads: Annotated[int, Field(ge=1, le=10_000)] = 64
    """The readings per point of the transfer curve, which is measured before the first write."""


class MemristorSettings(MappingSettings):
    """Weights as conductances of one cell, programmed by write-and-verify."""

    cell: Literal["memristor"]
    capacity: Annotated[int, Field(ge=8, le=10**8)] = 512
    terminals: Terminals | None = None
    """The cell's terminals. The default is the terminals of the neurons' element."""
    conductance: Span
    """In siemens, for the levels 0 and 1."""
    read_voltage: float
    reads: Annotated[int, Field(ge=1, le=40)] = 4
    reset_voltage: float
    set_voltage: tuple[float, float]
    """The voltages of the weakest and the strongest pulse that increases the conductance."""
    tolerance: Annotated[float, Field(gt=0, le=0.5)] = 0.04
    max_pulses: Annotated[int, Field(ge=1, le=1000)] = 30

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        weakest, strongest = self.set_voltage
        if weakest * strongest <= 0 or abs(weakest) >= abs(strongest):
            raise ValueError(f"set_voltage={[weakest, strongest]} must grow in magnitude with one sign")
        if not 0 < abs(self.read_voltage) < min(abs(weakest), abs(self.reset_voltage)):
            raise ValueError(f"read_voltage={self.read_voltage} must be nonzero and weaker than every pulse")
        return self

    @property
    def pulse_slots(self) -> int:
        """The slot count of a pulse, a pause, two sets of readings, and the return to zero."""
        return 2 * self.reads + 3


CellSettings = TransmissionSettings | MemristorSettings
_CELLS: dict[str, type[CellSettings]] = {"transmission": TransmissionSettings, "memristor": MemristorSettings}


def parse_cell_settings(table: Any) -> Any:
    """Parse a [synapses] table with the model that its `cell` selects."""
    if not isinstance(table, dict):
        return table
    if (cell := str(table.get("cell"))) not in _CELLS:
        raise build_unknown_name_error("cell", table.get("cell", ""), _CELLS)
    return _CELLS[cell].parse(table)


@dataclass(frozen=True)
class BenchFile:
    """The tables of a bench file that concern one instrument, for its `check_bench`."""

    limits: Limits
    source: dict[str, Any]
    """The driver's name and its settings."""
    meter: dict[str, Any] | None
    """None if the source also measures."""
    neurons: NeuronSettings
    synapses: CellSettings | None = None

"""The interfaces that a driver implements. Levels and readings are in the instrument's physical units."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD, Flag
from hwnoise.drivers.bench_file import BenchFile, Limits, NeuronSettings, Terminals

ModeName = Literal["waveform", "list", "point"]
ReadBack = dict[str, Any]
"""The settings that an instrument reported, by name. They are stored in the run file as JSON."""

VIRTUAL_SERIAL = "HWNOISE-VIRTUAL"
"""The serial number that identifies a virtual instrument at any address."""


class Clock:
    """The wall clock. A virtual bench substitutes a simulated clock."""

    is_virtual = False

    def get_time(self) -> float:
        return time.perf_counter()

    def wait_until(self, deadline: float, /) -> None:
        if (remaining := deadline - self.get_time()) > 0:
            time.sleep(remaining)


@dataclass(frozen=True)
class BenchContext:
    """The state that is common to the instruments of one bench."""

    limits: Limits
    timing: NeuronSettings
    clock: Clock
    adapters: dict[str, Any] = field(default_factory=dict)
    """The open Prologix adapters, by address."""
    stop_event: threading.Event = field(default_factory=threading.Event)
    """Set when the bench closes, so that a step in another thread ends at its next batch or point."""

    def check_levels(self, name: str, *levels: float) -> None:
        """Raise `InputError` if the bench is closed or one of `levels` is outside the limits."""
        if self.stop_event.is_set():
            raise InputError("This bench is closed; open it again.")
        self.limits.check_levels(name, *levels)


@dataclass(frozen=True)
class Samples:
    """One-dimensional arrays of readings, their `Flag` bits and their times in seconds."""

    values: Array
    flags: Array
    times: Array

    @classmethod
    def from_readings(cls, values: Array, times: Array, rail: float) -> Samples:
        """Flag overloads and NaNs in `values`, and replace them with `rail` of the same sign."""
        overloaded = ~(np.abs(values) < OVERLOAD_THRESHOLD)
        flags = overloaded * np.uint8(Flag.OVERLOAD)
        return cls(np.where(overloaded, np.copysign(rail, values), values), flags, times)

    @classmethod
    def concatenate_batches(cls, batches: list[Samples]) -> Samples:
        columns = zip(*((batch.values, batch.flags, batch.times) for batch in batches), strict=True)
        return cls(*map(np.concatenate, columns))

    def clip_values(self, low: float, high: float) -> Samples:
        """Return a copy in which readings at or beyond `low` and `high` are clipped and flagged."""
        clipped = ((self.values <= low) | (self.values >= high)) & (self.flags == 0)
        return Samples(self.values.clip(low, high), self.flags | clipped * np.uint8(Flag.CLIPPED), self.times)

    def shift_times(self, offset: float) -> Samples:
        return Samples(self.values, self.flags, self.times + offset)

    def __getitem__(self, index: Any) -> Samples:
        return Samples(self.values[index], self.flags[index], self.times[index])


@dataclass(frozen=True)
class BenchTemplate:
    """A driver's part of the file that `hwnoise bench init` writes."""

    table: str = ""
    """The commented TOML lines of its [source] or [meter] table, after the `driver` entry."""
    output: tuple[float, float] = (-0.5, 0.5)
    """For a source: `limits.output` and `neurons.drive`."""
    compliance: float | None = None
    """For a source that enforces one: `limits.compliance`."""
    needs_meter: bool = False
    """For a source that is also a `Meter`: whether it does not measure with the settings in `table`."""
    full_scale: float = 1.0
    """For an instrument that measures: the upper end of `neurons.response`."""
    slot_time: float = 0.02
    """With a separate source and meter, the larger of their two values becomes `neurons.slot_time`."""


class Instrument(ABC):
    """A driver. Its constructor connects to the instrument and identifies it, and changes no setting."""

    settings_type: ClassVar[type[Settings]] = Settings
    """The model that validates its table in a bench file."""
    template: ClassVar[BenchTemplate] = BenchTemplate()
    max_sweep_duration = 10.0
    """In seconds. An instrument may execute "off" only after its sweep, which therefore delays Ctrl-C."""
    identity = ""

    def __init__(self, name: str, settings: Any, context: BenchContext) -> None:
        self.name = name
        """Its label in messages, such as "the meter (rigol_ds1000z at ...)"."""
        self.settings, self.context = settings, context

    @classmethod  # noqa: B027
    def check_bench(cls, settings: Any, file: BenchFile) -> None:
        """Raise `InputError` if the other tables of `file` are incompatible with this instrument."""

    def configure(self, mode: ModeName) -> ReadBack:
        """Send every relevant setting while the output is off, and return the values read back."""
        return {}

    def query_settings(self) -> ReadBack:
        """Return the settings that can be read without changing any."""
        return {}

    @abstractmethod
    def close(self) -> None:
        """Disconnect without changing any setting."""

    def build_error(self, predicate: str) -> InstrumentError:
        """Return an error whose message is this instrument's name followed by `predicate`."""
        return InstrumentError(f"{self.name[0].upper()}{self.name[1:]} {predicate}.")


class Source(Instrument):
    """Outputs a level. The public methods enforce the limits and ramps; a driver implements the hooks."""

    source_unit = "V"
    configure_is_safe = True
    """Whether `configure` is known to leave the output off, and so may run before an experiment starts."""
    terminals: Terminals | None = None
    """The terminals to use at the next `switch_on`, if it has several; None for those in its settings."""

    @classmethod
    def has_compliance(cls, settings: Any) -> bool:
        """Return whether it enforces `Limits.compliance`."""
        return False

    @abstractmethod
    def is_on(self) -> bool: ...

    @abstractmethod
    def abort_sweep(self) -> float:
        """Abort any sweep or burst, and return the present output level."""

    @abstractmethod
    def _send_level(self, level: float) -> None:
        """Send `level`, and block until the instrument has accepted it."""

    @abstractmethod
    def _send_output(self, on: bool) -> None:
        """Switch the output, and block until the instrument has confirmed it."""

    def is_in_compliance(self) -> bool:
        return False

    def _force_off(self) -> None:
        """Send "off" as a fallback, even if the instrument does not reply."""
        self._send_output(False)

    def set_level(self, level: float) -> None:
        self.context.check_levels(f"A level for {self.name}", level)
        self._send_level(level)

    def switch_on(self, level: float) -> None:
        self.context.check_levels(f"A level for {self.name}", level)
        self._send_level(0.0)
        self._send_output(True)
        self._ramp_level(0.0, level)

    def switch_off(self) -> None:
        """Ramp down and switch off, in up to two attempts: a preceding fault may make the first fail."""
        with contextlib.suppress(InstrumentError):
            return self._ramp_off()
        try:
            return self._ramp_off()
        except InstrumentError:
            with contextlib.suppress(InstrumentError):
                self._force_off()
            raise

    def _ramp_off(self) -> None:
        level = self.abort_sweep()
        if self.is_on():
            self._ramp_level(level, 0.0)
        self._send_output(False)

    def _ramp_level(self, start: float, end: float) -> None:
        limits, clock = self.context.limits, self.context.clock
        for level in limits.compute_ramp(start, end):
            self._send_level(level)
            clock.wait_until(clock.get_time() + limits.ramp_wait)


class Meter(Instrument):
    """Measures the response."""

    meter_unit = "V"
    bias_supply: tuple[Source, float] | None = None
    """An output that must be on while this meter reads, and its level."""

    @abstractmethod
    def read_samples(self, count: int) -> Samples:
        """Return `count` readings of a constant signal, with times relative to the first."""

    def read_batches(self, count: int, batch_size: int, read_batch: Callable[[int], Samples]) -> Samples:
        """Collect `count` readings by calling `read_batch(size)` with sizes of at most `batch_size`."""
        clock, batches = self.context.clock, []
        start_time, min_offset = clock.get_time(), 0.0
        for start in range(0, count, batch_size):
            offset = max(clock.get_time() - start_time, min_offset) if start else 0.0
            batches.append(read_batch(min(batch_size, count - start)).shift_times(offset))
            min_offset = batches[-1].times[-1] + self.context.timing.slot_time
        return Samples.concatenate_batches(batches)

    def read_points(self, count: int, read_value: Callable[[], float], rail: float) -> Samples:
        """Collect `count` readings with one call of `read_value` each. An overload becomes `rail`."""
        times, values = np.array([(self.context.clock.get_time(), read_value()) for _ in range(count)]).T
        return Samples.from_readings(values, times - times[0], rail)


class WaveformSource(Source):
    """Plays one level per slot from its memory, and outputs a trigger at the start."""

    waveform_memory: int
    """In slots; 0 if this model plays no waveforms."""

    @abstractmethod
    def _send_waveform(self, levels: Array) -> None: ...

    @abstractmethod
    def start_waveform(self) -> None: ...

    def load_waveform(self, levels: Array) -> None:
        self.context.check_levels(f"A waveform for {self.name}", levels.min(), levels.max())
        self._send_waveform(levels)


class Recorder(Meter):
    """Records evenly spaced samples, starting at a trigger."""

    record_memory: int
    """In samples; 0 if it cannot record with its present wiring."""

    @abstractmethod
    def arm_trigger(self, count: int, interval: float, triggered: bool = True) -> None:
        """Block until the instrument waits for its trigger or, if not `triggered`, start recording."""

    @abstractmethod
    def fetch_record(self, count: int, interval: float) -> Samples:
        """Wait for the record armed with these arguments, and return it with times from the trigger."""


class Sweeper(Source, Meter):
    """Steps through a list of levels autonomously, and reads once at the end of each slot."""

    sweep_memory: int
    stays_on = True
    """False if every sweep switches the output on and off."""
    point_overhead = 0.0
    """The approximate seconds that the instrument adds to each slot."""
    is_source_measure_unit = False
    """Whether it sources volts and measures amperes, as programming memristor synapses requires."""

    @abstractmethod
    def _send_sweep(self, levels: Array) -> Samples: ...

    def run_sweep(self, levels: Array) -> Samples:
        self.context.check_levels(f"A sweep for {self.name}", levels.min(), levels.max())
        return self._send_sweep(levels)


class SwitchMatrix(Instrument):
    """Relays, each of which has a channel number."""

    @abstractmethod
    def set_channels(self, channels: Collection[int], is_closed: bool) -> None:
        """Close or open `channels`, and block until they have settled and their state is confirmed."""

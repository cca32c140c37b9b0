"""The base classes of Keithley's source-measure units, which source a voltage and measure the current."""

import copy
import re
from abc import abstractmethod
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Positive
from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag
from hwnoise.drivers.bench_file import BenchFile, Limits, MemristorSettings, Terminals
from hwnoise.drivers.instruments.scpi import (
    MAX_LINE_FREQUENCY,
    MIN_LINE_FREQUENCY,
    ScpiSource,
    Value,
    format_value,
    is_matching_reply,
)
from hwnoise.drivers.roles import BenchContext, BenchTemplate, Meter, ModeName, ReadBack, Samples, Sweeper
from hwnoise.drivers.transport.prologix import PrologixPort
from hwnoise.drivers.transport.visa import VisaSettings

_MAX_LIST_POINTS = 2500
_VALUES_PER_COMMAND = 100
_POINT_OVERHEAD = 2e-3
"""An upper estimate of the seconds that the instrument adds to each point."""
_BYTES_PER_POINT = 70
"""The level sent and the reading returned. On RS-232 they take longer than the measurement."""
_PROTECTION_TOLERANCE = 0.05
"""The relative tolerance of an overvoltage protection level."""
_AUTO_ZERO_CYCLES = 6
"""An upper estimate of the apertures that refreshing the zero takes."""
_COMPLIANCE_THRESHOLD = 0.98
"""The fraction of the current limit from which a reading is flagged."""


def build_template(address_lines: str, is_meter: bool = False) -> BenchTemplate:
    table = f'{address_lines}terminals = "front"  # or "rear"\nnplc = 0.01  # in power line cycles\n'
    table += "bias = 0.0  # volts across the detector\ncompliance = 1e-4  # amperes\n" if is_meter else ""
    return BenchTemplate(table, compliance=1e-4, full_scale=1e-4)


class KeithleySettings(VisaSettings):
    terminals: Terminals = "front"
    nplc: Annotated[float, Field(ge=0.01, le=10)] = 0.01
    """The integration time in power line cycles."""
    current_range: Positive | None = None
    """The default is the range that includes the compliance."""
    four_wire: bool = False

    def estimate_point_time(self, slot_time: float, line_frequency: float = MIN_LINE_FREQUENCY) -> float:
        return max(slot_time, self.nplc / line_frequency) + _POINT_OVERHEAD

    def check_aperture(self, slot_time: float, line_frequency: float) -> None:
        if (aperture := self.nplc / line_frequency) > slot_time * (1 + 1e-9):
            raise InputError(
                f"nplc={self.nplc:g} takes {aperture:.3g} s at {line_frequency:g} Hz, "
                f"longer than neurons.slot_time={slot_time:g}."
            )


class Keithley(ScpiSource, Sweeper):
    settings_type = KeithleySettings
    settings: KeithleySettings
    meter_unit = "A"
    is_source_measure_unit = True
    point_overhead = _POINT_OVERHEAD
    compliance_header: ClassVar[str]
    sensing_header: ClassVar[str]
    auto_zero_command: ClassVar[str]
    protection_levels: ClassVar[dict[str, tuple[int, ...]]]
    """For each model number, the volts that its overvoltage protection can be set to."""
    protection_arguments: ClassVar[tuple[str, str]]
    """The prefix of a protection level, and the argument for no protection."""
    defaults: ClassVar[dict[str, Value]]
    """The settings with which this model returns one unprocessed reading per point."""

    def _initialize_model(self) -> None:
        assert self.context.limits.compliance
        self._compliance = self._range = self.context.limits.compliance
        self._max_level = max(map(abs, self.context.limits.output))
        self._function = "VOLT"
        transfer_time = _BYTES_PER_POINT * self.port.byte_time
        slot_time, self._line_frequency = self.context.timing.slot_time, self.query_line_frequency()
        self._point_time = self.settings.estimate_point_time(slot_time, self._line_frequency) + transfer_time
        self.sweep_memory = max(2, self.compute_batch_size(_MAX_LIST_POINTS, self._point_time))

    @classmethod
    def has_compliance(cls, settings: KeithleySettings) -> bool:
        return True

    @classmethod
    def check_bench(cls, settings: KeithleySettings, file: BenchFile) -> None:
        if file.meter is not None:
            return
        settings.check_aperture(file.neurons.slot_time, MAX_LINE_FREQUENCY)
        slot_count = file.synapses.pulse_slots if isinstance(file.synapses, MemristorSettings) else 2
        duration = slot_count * settings.estimate_point_time(file.neurons.slot_time)
        if settings.prologix_gpib is not None and duration > PrologixPort.max_reply_delay:
            raise InputError(
                f"A sweep of {slot_count} slots takes {duration:.3g} s, and a Prologix adapter waits only "
                f"{PrologixPort.max_reply_delay:g} s; reduce neurons.slot_time."
            )

    @abstractmethod
    def _get_model_settings(self, delay: float) -> dict[str, Value]:
        """Return this model's settings for a reading `delay` seconds after each level."""

    @abstractmethod
    def read_batch(self, count: int) -> Samples:
        """Return `count` readings, at most `sweep_memory`, at the present level."""

    def configure(self, mode: ModeName) -> ReadBack:
        """Leave the terminals and the output-off state unchanged: either could connect the device."""
        settings = self.settings
        if mode == "list":
            settings.check_aperture(self.context.timing.slot_time, self._line_frequency)
        self.write("*CLS", ':SENS:FUNC "CURR"', ":SOUR:FUNC VOLT", ":SOUR:VOLT 0", ":SENS:CURR:RANG:AUTO ON")
        self._function = "VOLT"
        self.check_errors()
        replies = self.undo(self.defaults) | self.apply_option(self.sensing_header, settings.four_wire, False)
        aperture = settings.nplc / self._line_frequency
        delay = max(0.0, self.context.timing.slot_time - aperture) if mode == "list" else 0.0
        replies |= self.apply(self._get_model_settings(round(delay, 6)) | {":SENS:CURR:NPLC": settings.nplc})
        replies |= self._apply_protection()
        # The order matters: the source range can alter the compliance, which bounds the current range.
        self.set_value(":SOUR:VOLT:RANG", self._max_level)
        self.set_value(self.compliance_header, self._compliance)
        self.set_value(":SENS:CURR:RANG", settings.current_range or self._compliance)
        replies |= self.apply({":SENS:CURR:RANG:AUTO": False}, ":SOUR:VOLT:RANG", ":SENS:CURR:RANG")
        self._range = self.query_number(":SENS:CURR:RANG?")
        replies |= self.confirm_settings({":SOUR:FUNC": "VOLT", ":SENS:FUNC": '"CURR'})
        # With autozero off, each aperture keeps the references that were last measured for it.
        self.write(self.auto_zero_command)
        self.query("*OPC?", _AUTO_ZERO_CYCLES * aperture)
        return replies | self._confirm_compliance()

    def _apply_protection(self) -> ReadBack:
        """Set the lowest overvoltage protection that cannot clip a level within the limits."""
        header, (prefix, none_argument) = ":SOUR:VOLT:PROT", self.protection_arguments
        levels = self.protection_levels.get(re.findall(r"MODEL (\d+)", self.identity.upper())[0], ())
        level = next((item for item in levels if item * (1 - _PROTECTION_TOLERANCE) >= self._max_level), None)
        self.set_value(header, none_argument if level is None else f"{prefix}{level}")
        reply = self.query(f"{header}?")
        if level is not None and not is_matching_reply(level, reply.removeprefix(prefix)):
            raise self.build_error(f"has {header} at {reply[:60]}, expected {prefix}{level}")
        return {header: reply}

    def _confirm_compliance(self) -> ReadBack:
        return self.confirm_settings({self.compliance_header: self._compliance})

    def is_on(self) -> bool:
        return self.query_boolean(":OUTP?")

    def abort_sweep(self) -> float:
        self.write(":ABOR", "*CLS")
        # A previous user may have left it sourcing a current.
        self._function = "CURR" if self.query(":SOUR:FUNC?").upper().startswith("CURR") else "VOLT"
        return self.query_number(f":SOUR:{self._function}?")

    def _send_level(self, level: float) -> None:
        self.set_value(f":SOUR:{self._function}", level)

    def _send_output(self, on: bool) -> None:
        if on:
            self.apply_option(":ROUT:TERM", (self.terminals or self.settings.terminals)[:4].upper(), "FRON")
            self.confirm_settings({":SOUR:FUNC": "VOLT"})
            self._confirm_compliance()
        self.apply({":OUTP": on})

    def is_in_compliance(self) -> bool:
        return self.query_boolean(f"{self.compliance_header}:TRIP?")

    def _build_list_commands(self, levels: Array) -> list[str]:
        texts, size = [format_value(level) for level in levels.tolist()], _VALUES_PER_COMMAND
        batches = [",".join(texts[start : start + size]) for start in range(0, len(texts), size)]
        return [f":SOUR:LIST:VOLT{':APP' if index else ''} {batch}" for index, batch in enumerate(batches)]

    def _build_samples(self, currents: Array, times: Array, is_limited: Array | bool = False) -> Samples:
        if not np.abs(times).max() < 1e30:
            raise self.build_error("sent an invalid timestamp for a reading")
        samples = Samples.from_readings(currents, times - times[0], self._range)
        # A fixed range below the compliance also limits the current.
        is_at_limit = np.abs(currents) >= _COMPLIANCE_THRESHOLD * min(self._compliance, self._range)
        is_limited = is_limited | (is_at_limit & (samples.flags == 0))
        return Samples(samples.values, samples.flags | is_limited * np.uint8(Flag.COMPLIANCE), samples.times)

    def _verify_levels(self, samples: Samples, actual: Array, expected: Array | None) -> Samples:
        """Return `samples` if the `actual` source level of each unflagged reading is the `expected` one."""
        tolerance = 1e-3 * max(self._max_level, 0.2)
        if expected is not None and not (np.abs(actual - expected) < tolerance)[samples.flags == 0].all():
            raise self.build_error(f"swept levels that differ from its list by {tolerance:g} V or more")
        return samples

    def read_samples(self, count: int) -> Samples:
        return self.read_batches(count, self.sweep_memory, self.read_batch)


class AmmeterSettings(KeithleySettings):
    bias: Annotated[float, Field(ge=-210, le=210)]
    """The volts across the detector during a run."""
    compliance: Positive


class Ammeter(Meter):
    """A source-measure unit in the meter role: it holds a bias voltage, and reads the current."""

    settings_type = AmmeterSettings
    meter_unit = "A"
    model: ClassVar[type[Keithley]]

    def __init__(self, name: str, settings: AmmeterSettings, context: BenchContext) -> None:
        super().__init__(name, settings, context)
        bound = float(np.copysign(max(abs(settings.bias), 0.02), settings.bias))
        limits = Limits(output=(min(bound, 0), max(bound, 0)), compliance=settings.compliance)
        self._unit = self.model(name, settings, copy.replace(context, limits=limits))
        self.identity, self.bias_supply = self._unit.identity, (self._unit, settings.bias)

    def configure(self, mode: ModeName) -> ReadBack:
        return self._unit.configure(mode)

    def read_samples(self, count: int) -> Samples:
        return self.read_batches(count, self._unit.sweep_memory, self._unit.read_batch)

    def close(self) -> None:
        self._unit.close()

"""Any other SCPI instrument, driven by commands from the bench file. Each entry is exactly one command."""

import re
from collections.abc import Container
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, Field, field_validator, model_validator

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.core.types import Array
from hwnoise.drivers.bench_file import BenchFile, Seconds, Span
from hwnoise.drivers.instruments.scpi import ScpiInstrument, ScpiSource, format_value, is_matching_reply
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchContext, BenchTemplate, Meter, ModeName, ReadBack, Samples
from hwnoise.drivers.transport.visa import VisaSettings

_OUTPUT_ON = re.compile(r":?OUTP(UT)?\d*(:STATE?)?\s+(CH\d\s*,\s*)?(ON|1)\b", re.IGNORECASE)
_FETCH_QUERY = re.compile(r":?FETCH?\d*[:?]", re.IGNORECASE)
_COMMON_TEMPLATE = f"""{ScpiInstrument.template.table}\
model = "MODEL"  # text that the reply to *IDN? must contain
setup = []  # commands sent before a run, one in each string
read_back = []  # queries whose replies are logged
"""
_SOURCE_TEMPLATE = """\
set = "VOLT {level}"
get = "VOLT?"
on = "OUTP ON"
off = "OUTP OFF"
is_on = "OUTP?"
# set_compliance = "CURR {compliance}"  # with these two, also set limits.compliance
# get_compliance = "CURR?"
"""
_METER_TEMPLATE = 'read = "READ?"\nrange = [-1.2, 1.2]  # readings at or beyond these bounds are flagged\n'


def build_command_validator(placeholder: str = "", is_query: bool = False) -> AfterValidator:
    def validate_command(text: str) -> str:
        text = text.strip()
        # After a block header, the instrument would read the following commands as data.
        if not (text and text.isascii() and text.isprintable()) or re.search(r";|#\d", text):
            raise ValueError(f"must be one command in ASCII, with no semicolon or line break, not {text!r}")
        # A digit or a unit prefix next to the placeholder would scale the value beyond the limits.
        pattern = rf"(?<=[\s,=(]){re.escape(placeholder)}(?=[,)]|$)"
        remainder, match_count = re.subn(pattern, "", text) if placeholder else (text, 1)
        if match_count != 1 or re.search("[{}]", remainder):
            expected = f"{placeholder} once, as a complete argument" if placeholder else "no braces"
            raise ValueError(f"must contain {expected}, not {text!r}")
        if ("?" in (text.split()[0] if is_query else text)) != is_query:
            raise ValueError(f"must {'be a query' if is_query else 'not be a query'}, but is {text!r}")
        return text

    return AfterValidator(validate_command)


_Text = Annotated[str, Field(max_length=256)]
Command = Annotated[_Text, build_command_validator()]
Query = Annotated[_Text, build_command_validator(is_query=True)]
Unit = Annotated[str, Field(min_length=1, max_length=16)]


class _TemplateSettings(VisaSettings):
    model: Annotated[str, Field(min_length=2)]
    """Text that the reply to *IDN? must contain."""
    setup: Annotated[tuple[Command, ...], Field(max_length=256)] = ()
    read_back: Annotated[tuple[Query, ...], Field(max_length=256)] = ()
    has_error_queue: bool = True
    read: Query | None = None
    trigger: Command | None = None
    """Sent before each `read`. It defaults to INIT for a FETCh query without `read_interval`."""
    read_interval: Seconds | None = None
    """The seconds between the readings of a free-running meter. Each `read` waits for two of them."""
    range: Span | None = None
    """Readings at or beyond these bounds are flagged."""
    read_unit: Unit = "V"
    channel_count: Annotated[int, Field(ge=1, le=4096)] = 1
    """The comma-separated numbers in the reply to `read`, as from a scanning multimeter."""

    @field_validator("setup")
    @classmethod
    def _check_setup(cls, setup: tuple[str, ...]) -> tuple[str, ...]:
        if matches := [command for command in setup if _OUTPUT_ON.match(command)]:
            raise ValueError(f"must not switch an output on, as {matches[0]!r} does, bypassing the limits")
        return setup

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if (self.read is None) != (self.range is None):
            raise ValueError(
                f"read and range must both be set, or neither, but read={self.read!r} and range={self.range}"
            )
        return self


class TemplateMeterSettings(_TemplateSettings):
    read: Query
    range: Span


class TemplateSourceSettings(_TemplateSettings):
    set: Annotated[_Text, build_command_validator("{level}")]
    on: Command
    off: Command
    get: Query | None = None
    is_on: Query | None = None
    unit: Unit = "V"
    set_compliance: Annotated[_Text, build_command_validator("{compliance}")] | None = None
    get_compliance: Query | None = None

    @model_validator(mode="after")
    def _check_compliance(self) -> Self:
        if (self.set_compliance is None) != (self.get_compliance is None):
            raise ValueError(
                "set_compliance and get_compliance must both be set, or neither, "
                f"but they are {self.set_compliance!r} and {self.get_compliance!r}"
            )
        return self


class TemplateInstrument(ScpiInstrument):
    """Identified and set up from the file. Its commands come from a control or from a kind of bench."""

    settings_type: ClassVar[type[VisaSettings]] = _TemplateSettings
    fence_query = None

    def __init__(self, name: str, settings: _TemplateSettings, context: BenchContext) -> None:
        self.model_pattern = re.escape(settings.model.strip())
        super().__init__(name, settings, context)

    def check_errors(self, command: str = "", ignored_codes: Container[int] = ()) -> bool:
        if self.settings.has_error_queue:
            return super().check_errors(command, ignored_codes)
        if (reply := self.query("*IDN?")) != self.identity:
            raise self._reject_reply("*IDN?", reply)
        return True

    def configure(self, mode: ModeName) -> ReadBack:
        self._clear_errors()
        for command in self.settings.setup:
            self.send_commands(command)
        return {query: self.query(query) for query in self.settings.read_back}

    def _clear_errors(self) -> None:
        if self.settings.has_error_queue:
            self.write("*CLS")


class TemplateMeter(TemplateInstrument, Meter):
    settings_type: ClassVar[type[VisaSettings]] = TemplateMeterSettings
    template = BenchTemplate(_COMMON_TEMPLATE + _METER_TEMPLATE)

    def __init__(self, name: str, settings: _TemplateSettings, context: BenchContext) -> None:
        self.meter_unit, self.channel_count = settings.read_unit, settings.channel_count
        super().__init__(name, settings, context)

    def _query_new_readings(self, count: int) -> Array:
        """Return `count` numbers from a measurement that starts after this call."""
        settings, clock = self.settings, self.context.clock
        if settings.trigger:
            self.send_commands(settings.trigger)
        elif settings.read_interval is None and _FETCH_QUERY.match(settings.read):
            try:
                self.send_commands("INIT")
            except InstrumentError as error:
                raise InstrumentError(
                    f"{error} Without INIT, read={settings.read!r} returns an old reading; set trigger to "
                    "the command that starts a measurement, or read_interval for a free-running meter."
                ) from error
        if settings.read_interval:
            # The measurement in progress may have started before the level had settled.
            clock.wait_until(clock.get_time() + 2 * settings.read_interval)
        return self.query_numbers(settings.read, count)

    def read_samples(self, count: int) -> Samples:
        low, high = self.settings.range
        samples = self.read_points(count, lambda: self._query_new_readings(1)[0], max(-low, high))
        self.check_errors()
        return samples.clip_values(low, high)

    def scan_channels(self) -> Samples:
        low, high = self.settings.range
        values = self._query_new_readings(self.channel_count)
        self.check_errors()
        return Samples.from_readings(values, np.zeros(len(values)), max(-low, high)).clip_values(low, high)


class TemplateSource(TemplateMeter, ScpiSource):
    settings_type = TemplateSourceSettings
    settings: TemplateSourceSettings
    template = BenchTemplate(_COMMON_TEMPLATE + _SOURCE_TEMPLATE, needs_meter=True)
    configure_is_safe = False
    _level, _on = 0.0, False

    def _initialize_model(self) -> None:
        self.source_unit, self.off_commands = self.settings.unit, [self.settings.off]

    @classmethod
    def has_compliance(cls, settings: TemplateSourceSettings) -> bool:
        return settings.set_compliance is not None

    @classmethod
    def check_bench(cls, settings: TemplateSourceSettings, file: BenchFile) -> None:
        if file.meter is None and settings.read is None:
            raise InputError("A [meter] is needed, unless [source] sets read and range.")

    def query_settings(self) -> ReadBack:
        queries = self.settings.get, self.settings.get_compliance
        return {query: self.query_number(query) for query in queries if query}

    def is_on(self) -> bool:
        return self.query_boolean(self.settings.is_on) if self.settings.is_on else self._on

    def abort_sweep(self) -> float:
        self._clear_errors()
        return self.query_number(self.settings.get) if self.settings.get else self._level

    def _send_level(self, level: float) -> None:
        self._level = level
        self.send_commands(self.settings.set.replace("{level}", format_value(level)))

    def _send_output(self, on: bool) -> None:
        settings, compliance = self.settings, self.context.limits.compliance
        if on and compliance and settings.set_compliance and settings.get_compliance:
            self.send_commands(settings.set_compliance.replace("{compliance}", format_value(compliance)))
            if not is_matching_reply(compliance, reply := self.query(settings.get_compliance)):
                raise self.build_error(f"has its compliance at {reply[:60]}, expected {compliance:g}")
        self._on |= on
        self.send_commands(settings.on if on else settings.off)
        self._on = on
        if self.is_on() != on:
            raise self.build_error(f"did not switch {'on' if on else 'off'}")


DRIVER = Driver(source=TemplateSource, meter=TemplateMeter, instrument=TemplateInstrument)

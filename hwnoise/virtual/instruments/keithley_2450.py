"""A virtual Keithley 2450 with its native SCPI command set, which lacks the 2400's buffer commands."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.cell import PulsedCell
from hwnoise.virtual.circuit import Circuit
from hwnoise.virtual.instruments.base import INFINITY, NOT_A_NUMBER, register_command
from hwnoise.virtual.instruments.keithley import CURRENT, SENSE, SOURCE, VOLTAGE, VirtualKeithley
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, parse_number, strip_quotes

_ELEMENT = Keyword("READing SOURce RELative")
_DEFBUFFER1 = '"defbuffer1"'
_BUFFER_SIZE = Number(1, 4_500_000)
_AVERAGE_NODES = f"{CURRENT}:AVERage", f"{VOLTAGE}:AVERage"
_PROTECTION = Keyword(" ".join(f"PROT{volts}" for volts in (2, 5, 10, *range(20, 200, 20))) + " NONE")
_OFF_STATE = Keyword("NORMal HIMPedance ZERO GUARd")


@dataclass
class _Buffer:
    capacity: int
    readings: Array = field(default_factory=lambda: np.zeros((3, 0)))
    """Three rows: readings, source levels and times."""


class Virtual2450(VirtualKeithley):
    identity = f"KEITHLEY INSTRUMENTS,MODEL 2450,{VIRTUAL_SERIAL},1.7.3c"
    error_queue_size = 1000
    error_format = '{code:d},"{text};0;0 0"'
    settings: ClassVar = VirtualKeithley.settings | {
        "language": Setting("*LANG", Keyword("SCPI TSP SCPI2400"), "SCPI"),
        "compliance": Setting(f"{SOURCE}:VOLTage:ILIMit[:LEVel]", Number(1e-9, 1.05), 105e-6, 1.0),
        "delay": Setting(f"{SOURCE}:VOLTage:DELay", Number(0, 10_000), 0.0, 0.5, disables="auto_delay"),
        "auto_delay": Setting(f"{SOURCE}:VOLTage:DELay:AUTO", BOOLEAN, True),
        "protection": Setting(f"{SOURCE}:VOLTage:PROTection[:LEVel]", _PROTECTION, "NONE"),
        "read_back": Setting(f"{SOURCE}:VOLTage:READ:BACK", BOOLEAN, True),
        "count": Setting(f"{SENSE}:COUNt", Number(1, 300_000, integer=True), 1, 5),
        "filter": Setting(f"{CURRENT}:AVERage[:STATe]", BOOLEAN, False, True),
        "relative": Setting(f"{CURRENT}:RELative:STATe", BOOLEAN, False, True),
        "unit": Setting(f"{CURRENT}:UNIT", Keyword("AMP OHM WATT"), "AMP", "OHM"),
        "auto_zero": Setting(f"{CURRENT}:AZERo[:STATe]", BOOLEAN, True),
        "four_wire": Setting(f"{CURRENT}:RSENse", BOOLEAN, False, True),
        "off_state": Setting(":OUTPut#:VOLTage:SMODe", _OFF_STATE, "NORM", "ZERO"),
        "format": Setting(":FORMat[:DATA]", Keyword("ASCii REAL SREal"), "ASC"),
        "byte_order": Setting(":FORMat:BORDer", Keyword("NORMal SWAPped"), "SWAP"),
        "math": Setting(":CALCulate#:CURRent[:DC]:MATH:STATe", BOOLEAN, False),  # y = 1000 x
        **declare_inert(Number(0, 16, integer=True), 0, ":FORMat:ASCii:PRECision"),
        **declare_inert(Number(0.02, 210), 21.0, f"{SOURCE}:CURRent:VLIMit[:LEVel]"),
        **declare_inert(Number(0, 10_000), 0.0, f"{SOURCE}:CURRent:DELay"),
        **declare_inert(BOOLEAN, True, f"{SOURCE}:CURRent:DELay:AUTO", f"{SOURCE}:CURRent:READ:BACK"),
        **declare_inert(BOOLEAN, True, f"{VOLTAGE}:AZERo[:STATe]"),
        **declare_inert(BOOLEAN, False, f"{VOLTAGE}:RSENse", f"{SENSE}:RESistance:RSENse"),
        **declare_inert(BOOLEAN, False, f"{VOLTAGE}:AVERage[:STATe]"),
        **declare_inert(Number(1, 100, integer=True), 10, *(f"{node}:COUNt" for node in _AVERAGE_NODES)),
        **declare_inert(Keyword("REPeat MOVing"), "REP", *(f"{node}:TCONtrol" for node in _AVERAGE_NODES)),
        **declare_inert(_OFF_STATE, "NORM", ":OUTPut#:CURRent:SMODe"),
    }
    _sweep: tuple[Array, float, bool, _Buffer] | None = None
    """The configured sweep: its levels, its delay, whether compliance aborts it, and its buffer."""

    def __init__(self, circuit: Circuit, cell: PulsedCell | None = None, meter_only: bool = False) -> None:
        super().__init__(circuit, cell, meter_only)
        self._buffers = {"defbuffer1": _Buffer(10), "defbuffer2": _Buffer(100_000)}

    @register_command("*RST")
    def reset_instrument(self) -> None:
        self.reset_settings()
        self._buffers = {"defbuffer1": _Buffer(100_000), "defbuffer2": _Buffer(100_000)}

    def get_protection_level(self) -> float:
        return np.inf if self["protection"] == "NONE" else float(self["protection"].removeprefix("PROT"))

    @register_command(f"{SENSE}:AZERo:ONCE")
    def run_auto_zero(self) -> None:
        self.update_zero_reference()

    def set_range(self, amperes: float) -> None:
        self["range"], self["compliance"] = amperes, max(self["compliance"], 1e-3 * amperes)

    def _get_buffer(self, name: Argument) -> _Buffer:
        if strip_quotes(name) not in self._buffers or name == strip_quotes(name):
            raise ScpiError(-224, "Illegal parameter value")
        return self._buffers[strip_quotes(name)]

    @register_command(f"{SOURCE}:VOLTage:ILIMit[:LEVel]:TRIPped?")
    def query_tripped(self) -> str:
        return str(int(self.tripped))

    def _record_readings(self, buffer: _Buffer, levels: Array, delay: float, stop_at_limit: bool) -> None:
        readings, times, at_limit = self._measure_currents(levels, delay, self["compliance"])
        if self["sense"] != "CURR:DC":
            ohms = np.divide(levels, readings, np.full(len(levels), NOT_A_NUMBER), where=readings != 0)
            readings = ohms if self["sense"] == "RES" else levels
        elif not self["auto_range"]:
            readings[np.abs(readings) > self.overrange * self["range"]] = INFINITY
        end = int(at_limit.argmax()) + 1 if stop_at_limit and at_limit.any() else None
        new_readings = np.array([readings * (1000 if self["math"] else 1), levels, times])[:, :end]
        buffer.readings = np.hstack((buffer.readings, new_readings))[:, -buffer.capacity :]

    @register_command(":TRACe:TRIGger")
    def trigger_readings(self, name: Argument = _DEFBUFFER1) -> None:
        levels = np.full(self["count"], self["level"] if self["output"] else 0.0)
        self._record_readings(self._get_buffer(name), levels, self["delay"], stop_at_limit=False)

    @register_command(":FETCh?")
    def fetch_readings(self, name: Argument = _DEFBUFFER1, *elements: Argument) -> str | bytes:
        last_index = self.query_buffer_count(name)
        return self.query_buffer_data(last_index, last_index, name, *elements)

    @register_command(":READ?", ":MEASure?")
    def take_readings(self, name: Argument = _DEFBUFFER1, *elements: Argument) -> str | bytes:
        self.trigger_readings(name)
        return self.fetch_readings(name, *elements)

    @register_command(":MEASure:CURRent[:DC]?", args=("CURR:DC",))
    @register_command(":MEASure:VOLTage[:DC]?", args=("VOLT:DC",))
    def measure_function(self, function: str, *arguments: Argument) -> str | bytes:
        self["sense"] = function
        return self.take_readings(*arguments)

    @register_command(f"{SOURCE}:SWEep:VOLTage:LIST")
    def configure_list_sweep(
        self,
        start: Argument,
        delay: Argument = "0",
        count: Argument = "1",
        abort: Argument = "ON",
        name: Argument = _DEFBUFFER1,
    ) -> None:
        levels = self._source_list[int(Number(1, len(self._source_list)).parse_value(start)) - 1 :]
        levels = np.tile(levels, int(Number(1, 100).parse_value(count)))
        delay_seconds = Number(0, 10_000).parse_value(delay)
        self._sweep = levels, delay_seconds, BOOLEAN.parse_value(abort), self._get_buffer(name)

    @register_command(f"{SOURCE}:SWEep:VOLTage:LINear")
    def configure_linear_sweep(
        self, start: Argument, stop: Argument, points: Argument, delay: Argument = "0", *rest: Argument
    ) -> None:
        count, _, abort, dual, name = (*rest, *("1", "BEST", "ON", "OFF", _DEFBUFFER1)[len(rest) :])[:5]
        levels = np.linspace(parse_number(start), parse_number(stop), int(Number(2, 1e6).parse_value(points)))
        levels = np.append(levels, levels[::-1]) if BOOLEAN.parse_value(dual) else levels
        levels = np.tile(levels, int(Number(1, 10).parse_value(count)))
        self._sweep = levels, max(parse_number(delay), 0), BOOLEAN.parse_value(abort), self._get_buffer(name)

    @register_command(":INITiate[:IMMediate]")
    def initiate_measurement(self) -> None:
        if self._sweep is None or self["function"] != "VOLT":
            raise ScpiError(-221, "Settings conflict")
        levels, delay, stop_at_limit, buffer = self._sweep
        self["output"], buffer.readings = True, np.zeros((3, 0))
        self._record_readings(buffer, levels, delay + self["delay"], stop_at_limit)
        self["output"], self["level"] = False, float(levels[-1])

    @register_command(":TRACe:MAKE")
    def make_buffer(self, name: Argument, size: Argument, style: Argument = "STAN") -> None:
        if strip_quotes(name) in self._buffers:
            raise ScpiError(1115, "Parameter error: TRACe:MAKE cannot take an existing reading buffer name")
        self._buffers[strip_quotes(name)] = _Buffer(int(_BUFFER_SIZE.parse_value(size)))

    @register_command(":TRACe:DELete")
    def delete_buffer(self, name: Argument) -> None:
        self._get_buffer(name)
        if strip_quotes(name).startswith("defbuffer"):
            raise ScpiError(-221, "Settings conflict")
        del self._buffers[strip_quotes(name)]

    @register_command(":TRACe:CLEar")
    def clear_buffer(self, name: Argument = _DEFBUFFER1) -> None:
        self._get_buffer(name).readings = np.zeros((3, 0))

    @register_command(":TRACe:POINts")
    def resize_buffer(self, size: Argument, name: Argument = _DEFBUFFER1) -> None:
        self._get_buffer(name).capacity = int(_BUFFER_SIZE.parse_value(size))
        self.clear_buffer(name)

    @register_command(":TRACe:POINts?")
    def query_buffer_size(self, name: Argument = _DEFBUFFER1) -> str:
        return str(self._get_buffer(name).capacity)

    @register_command(":TRACe:ACTual[:END]?")
    def query_buffer_count(self, name: Argument = _DEFBUFFER1) -> str:
        return str(self._get_buffer(name).readings.shape[1])

    @register_command(":TRACe:DATA?")
    def query_buffer_data(
        self, first: Argument, last: Argument, name: Argument = _DEFBUFFER1, *elements: Argument
    ) -> str | bytes:
        stored = self._get_buffer(name).readings
        start, stop = (int(Number(1, stored.shape[1]).parse_value(index)) for index in (first, last))
        readings, levels, times = stored[:, start - 1 : stop]
        columns = {"READ": readings, "SOUR": levels, "REL": times - stored[2, 0]}
        selection = [columns[_ELEMENT.parse_value(element)] for element in elements or ("READ",)]
        return self._format_readings(selection, self["format"] == "SRE")

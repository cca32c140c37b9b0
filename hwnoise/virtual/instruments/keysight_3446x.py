"""Virtual Keysight 34461A and 34465A multimeters."""

from typing import ClassVar

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.circuit import Burst, Circuit
from hwnoise.virtual.instruments.base import INFINITY, Reply, VirtualInstrument, register_command
from hwnoise.virtual.instruments.settings import AUTO_MODE, BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, encode_block, strip_quotes

_TIMER_RESOLUTION = 1e-6
_RANGES = {"VOLT": Number(steps=(0.1, 1, 10, 100, 1000)), "CURR": Number(steps=(1e-4, 1e-3, 1e-2, 0.1, 1, 3))}


def _declare_sense_settings(nplc_type: Number) -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for name, notation in (("VOLT", "[:SENSe]:VOLTage[:DC]"), ("CURR", "[:SENSe]:CURRent[:DC]")):
        settings |= {
            f"{name}_range": Setting(f"{notation}:RANGe", _RANGES[name], 1.0, disables=f"{name}_auto"),
            f"{name}_auto": Setting(f"{notation}:RANGe:AUTO", AUTO_MODE, True),
            f"{name}_nplc": Setting(f"{notation}:NPLCycles", nplc_type, 10.0, 100.0),
            f"{name}_resolution": Setting(f"{notation}:RESolution", Number(0), 1e-6),
            f"{name}_aperture": Setting(f"{notation}:APERture", Number(2e-5, 1), 0.1),
            f"{name}_by_aperture": Setting(f"{notation}:APERture:ENABled", BOOLEAN, False),
            f"{name}_zero": Setting(f"{notation}:ZERO:AUTO", AUTO_MODE, True),
            f"{name}_null": Setting(f"{notation}:NULL:STATe", BOOLEAN, False, True),
        }
    return settings


def _format_readings(readings: Array) -> str:
    return ",".join(f"{reading:+.8E}" for reading in readings.tolist())


class _Function(Keyword):
    def parse_value(self, argument: Argument) -> str:
        return super().parse_value(argument).removesuffix(":DC")


class _Text:
    def parse_value(self, argument: Argument) -> str:
        return strip_quotes(argument)

    def format_value(self, value: str) -> str:
        return f'"{value}"'


_FUNCTION = _Function("VOLTage[:DC] CURRent[:DC] RESistance", quoted=True)


class Virtual34461(VirtualInstrument):
    identity = f"Keysight Technologies,34461A,{VIRTUAL_SERIAL},A.03.01-02.40-03.01-00.52-01-01"
    memory_depth = 10_000
    settings: ClassVar = _declare_sense_settings(Number(steps=(0.02, 0.2, 1, 10, 100))) | {
        "function": Setting("[:SENSe]:FUNCtion[:ON]", _FUNCTION, "VOLT", "CURR"),
        "samples": Setting(":SAMPle:COUNt", Number(1, 1e6, integer=True), 1),
        "triggers": Setting(":TRIGger:COUNt", Number(1, 1e6, integer=True), 1),
        "trigger_source": Setting(":TRIGger:SOURce", Keyword("IMMediate EXTernal BUS"), "IMM"),
        "trigger_slope": Setting(":TRIGger:SLOPe", Keyword("POSitive NEGative"), "NEG"),
        "trigger_delay": Setting(":TRIGger:DELay", Number(0, 3600), 0.0, 1.0),
        "auto_delay": Setting(":TRIGger:DELay:AUTO", BOOLEAN, True),
        "timer": Setting(":SAMPle:TIMer", Number(20e-6, 3600), 1.0),
        "display": Setting(":DISPlay[:STATe]", BOOLEAN, True),
        "text": Setting(":DISPlay:TEXT[:DATA]", _Text(), ""),
        **declare_inert(Keyword("ASCii"), "ASC", ":FORMat[:DATA]"),
        **declare_inert(BOOLEAN, False, "[:SENSe]:VOLTage[:DC]:IMPedance:AUTO"),
    }

    def __init__(self, circuit: Circuit) -> None:
        super().__init__(circuit)
        circuit.trigger_inputs.append(self._handle_trigger)
        self._is_armed = self._overflowed = False
        self._readings = np.zeros(0)

    def _get_sample_interval(self) -> float:
        # Resistance always reads as an open circuit, so it has no sense settings.
        function = self["function"] if self["function"] in _RANGES else "VOLT"
        return float(self[f"{function}_nplc"] / self.circuit.chain.line_frequency)

    @register_command(":SYSTem:LFRequency?")
    def query_line_frequency(self) -> str:
        return f"{self.circuit.chain.line_frequency:+d}"

    @register_command(":CONFigure[:VOLTage]:DC", ":CONFigure:VOLTage", args=("VOLT",))
    @register_command(":CONFigure:CURRent[:DC]", args=("CURR",))
    def select_function(self, function: str, limit: Argument = "DEF", resolution: Argument = "DEF") -> None:
        fixed_range = None if limit.upper() in ("AUTO", "DEF") else _RANGES[function].parse_value(limit)
        self.reset_settings()
        self["function"] = function
        if fixed_range is not None:
            self[f"{function}_range"], self[f"{function}_auto"] = fixed_range, False

    @register_command(":MEASure[:VOLTage]:DC?", ":MEASure:VOLTage?", args=("VOLT",))
    @register_command(":MEASure:CURRent[:DC]?", args=("CURR",))
    def measure_function(self, function: str, limit: Argument = "DEF", resolution: Argument = "DEF") -> Reply:
        self.select_function(function, limit)
        return self.take_readings()

    @register_command(":ABORt")
    def abort_measurement(self) -> None:
        self._is_armed = False

    @register_command(":INITiate[:IMMediate]")
    def initiate_measurement(self) -> None:
        if self._is_armed:
            raise ScpiError(-213, "Init ignored")
        self._readings, self._is_armed = np.zeros(0), True
        if self["function"] == "RES":
            self._readings, self._is_armed = np.array([INFINITY]), False
        elif self["trigger_source"] == "IMM":
            sample_count = self["samples"] * self["triggers"]
            self._store_readings(self.circuit.sample_steady_state(sample_count, self._get_sample_interval()))

    @register_command("*TRG")
    def handle_bus_trigger(self) -> None:
        if not (self._is_armed and self["trigger_source"] == "BUS"):
            raise ScpiError(-211, "Trigger ignored")
        self._store_readings(self.circuit.sample_steady_state(self["samples"], self._get_sample_interval()))

    def _handle_trigger(self, burst: Burst) -> None:
        if self._is_armed and (self["trigger_source"], self["trigger_slope"]) == ("EXT", "POS"):
            times = self["trigger_delay"] + np.arange(self["samples"]) * self._get_sample_interval()
            self._store_readings(
                self.circuit.sample_burst(burst, self.circuit.chain.convert_meter_time(times))
            )

    def _store_readings(self, readings: Array) -> None:
        """Quantise and store `readings`. On overflow, keep the newest ones and queue no error."""
        function = self["function"]
        if not self[f"{function}_auto"]:
            full_scale = 1.2 * self[f"{function}_range"]
            step = self.circuit.compute_adc_step(2 * full_scale, 21)
            is_overload = np.abs(readings) > full_scale
            readings = np.where(is_overload, np.sign(readings) * INFINITY, np.rint(readings / step) * step)
        self._readings, self._is_armed = readings[-self.memory_depth :], False
        self._overflowed = len(readings) > self.memory_depth

    @register_command(":STATus:QUEStionable:CONDition?", ":STATus:QUEStionable[:EVENt]?")
    def query_questionable_status(self) -> str:
        return f"{self._overflowed << 14:+d}"

    @register_command(":R?")
    def pop_readings(self, max_count: Argument = "MAX") -> bytes:
        removed, self._readings = np.split(self._readings, [int(Number(1, 2e6).parse_value(max_count))])
        return encode_block(_format_readings(removed).encode())

    @register_command(":STATus:OPERation:CONDition?")
    def query_operation_status(self) -> str:
        return f"{32 * self._is_armed:+d}"

    @register_command(":DATA:POINts?")
    def query_reading_count(self) -> str:
        return f"{len(self._readings):+d}"

    @register_command(":FETCh?")
    def fetch_readings(self) -> str | None:
        if self._is_armed:
            return None
        if not len(self._readings):
            raise ScpiError(-230, "Data corrupt or stale")
        return _format_readings(self._readings)

    @register_command(":READ?")
    def take_readings(self) -> str | None:
        if self["trigger_source"] == "BUS":
            raise ScpiError(-214, "Trigger deadlock")
        self.initiate_measurement()
        return self.fetch_readings()


class Virtual34465(Virtual34461):
    identity = Virtual34461.identity.replace("34461A", "34465A")
    memory_depth = 50_000
    settings: ClassVar = {
        **Virtual34461.settings,
        **_declare_sense_settings(Number(steps=(0.001, 0.002, 0.006, 0.02, 0.06, 0.2, 1, 10, 100))),
        "sample_source": Setting(":SAMPle:SOURce", Keyword("IMMediate TIMer"), "IMM"),
        "pretrigger": Setting(":SAMPle:COUNt:PRETrigger", Number(0, 0, integer=True), 0),
        "trigger_level": Setting(":TRIGger:LEVel", Number(-1000, 1000), 0.0),
    }

    def set_timer(self, seconds: float) -> None:
        self["timer"] = (
            round(max(seconds, super()._get_sample_interval()) / _TIMER_RESOLUTION) * _TIMER_RESOLUTION
        )

    def _get_sample_interval(self) -> float:
        return self["timer"] if self["sample_source"] == "TIM" else super()._get_sample_interval()

"""A virtual Keithley 2400."""

from collections.abc import Set
from typing import ClassVar

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.instruments.base import NOT_A_NUMBER, Reply, register_command
from hwnoise.virtual.instruments.keithley import CURRENT, MAX_POINTS, SENSE, SOURCE, VOLTAGE, VirtualKeithley
from hwnoise.virtual.instruments.settings import AUTO_MODE, BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, strip_quotes

_ELEMENTS = ("VOLT", "CURR", "RES", "TIME", "STAT")
_ELEMENT = Keyword("VOLTage CURRent RESistance TIME STATus")
_COUNT = Number(1, MAX_POINTS, integer=True)
_PROTECTION_LEVELS = (20, 40, 60, 80, 100, 120, 160)
_BUFFER_FULL = 1 << 9
_EVENT_SOURCE = Keyword("IMMediate TLINk TIMer MANual BUS")


class Virtual2400(VirtualKeithley):
    identity = f"KEITHLEY INSTRUMENTS INC.,MODEL 2400,{VIRTUAL_SERIAL},C30   Mar 17 2006 09:29:29/A02  /K/J"
    error_queue_size = 10
    error_format = '{code:d},"{text}"'
    settings: ClassVar = VirtualKeithley.settings | {
        "compliance": Setting(f"{CURRENT}:PROTection[:LEVel]", Number(1e-9, 1.05), 105e-6, 1.0),
        "protection": Setting(f"{SOURCE}:VOLTage:PROTection[:LEVel]", Number(-210, 210), 210.0),
        "mode": Setting(f"{SOURCE}:VOLTage:MODE", Keyword("FIXed LIST SWEep"), "FIX"),
        "current_mode": Setting(f"{SOURCE}:CURRent:MODE", Keyword("FIXed LIST SWEep"), "FIX"),
        "auto_off": Setting(f"{SOURCE}:CLEar:AUTO", BOOLEAN, False, True),
        "sweep_ranging": Setting(f"{SOURCE}:SWEep:RANGing", Keyword("BEST AUTO FIXed"), "BEST"),
        "direction": Setting(f"{SOURCE}:SWEep:DIRection", Keyword("UP DOWN"), "UP"),
        "delay": Setting(f"{SOURCE}:DELay", Number(0, 9999.999), 0.0, 0.5, disables="auto_delay"),
        "auto_delay": Setting(f"{SOURCE}:DELay:AUTO", BOOLEAN, True),
        "concurrent": Setting(f"{SENSE}:FUNCtion:CONCurrent", BOOLEAN, True),
        "filter": Setting(f"{SENSE}:AVERage[:STATe]", BOOLEAN, False, True),
        "auto_zero": Setting(":SYSTem:AZERo[:STATe]", AUTO_MODE, True),
        "four_wire": Setting(":SYSTem:RSENse", BOOLEAN, False, True),
        "arm_source": Setting(":ARM:SOURce", _EVENT_SOURCE, "IMM"),
        "arm_count": Setting(":ARM:COUNt", _COUNT, 1),
        "trigger_source": Setting(":TRIGger:SOURce", _EVENT_SOURCE, "IMM"),
        "trigger_delay": Setting(":TRIGger:DELay", Number(0, 999.9999), 0.0, 0.1),
        "count": Setting(":TRIGger:COUNt", _COUNT, 1, 7),
        "off_state": Setting(":OUTPut#:SMODe", Keyword("NORMal HIMPedance ZERO GUARd"), "NORM", "ZERO"),
        "format": Setting(":FORMat[:DATA]", Keyword("ASCii SREal REAL"), "ASC"),
        "byte_order": Setting(":FORMat:BORDer", Keyword("NORMal SWAPped"), "NORM"),
        "reset_time": Setting(":SYSTem:TIME:RESet:AUTO", BOOLEAN, False),
        "start": Setting(f"{SOURCE}:VOLTage:STARt", Number(-210, 210), 0.0),
        "stop": Setting(f"{SOURCE}:VOLTage:STOP", Number(-210, 210), 0.0),
        "points": Setting(f"{SOURCE}:SWEep:POINts", _COUNT, MAX_POINTS),
        "buffer_size": Setting(":TRACe:POINts", _COUNT, 100),
        "feed": Setting(":TRACe:FEED:CONTrol", Keyword("NEXT NEVer"), "NEV"),
        "measurement_enable": Setting(":STATus:MEASurement:ENABle", Number(0, 32_767, integer=True), 0),
        **declare_inert(Keyword("SENSe#"), "SENS", ":TRACe:FEED"),
        **declare_inert(Keyword("NEVer EARLy LATE"), "NEV", f"{SOURCE}:SWEep:CABort"),
        **declare_inert(Keyword("LINear"), "LIN", f"{SOURCE}:SWEep:SPACing"),
        **declare_inert(Keyword("MANual AUTO"), "MAN", f"{SENSE}:RESistance:MODE"),
        **declare_inert(Keyword("REPeat MOVing"), "REP", f"{SENSE}:AVERage:TCONtrol"),
        **declare_inert(Number(1, 100, integer=True), 10, f"{SENSE}:AVERage:COUNt"),
        **declare_inert(Number(2e-4, 210), 21.0, f"{VOLTAGE}:PROTection[:LEVel]"),
        **declare_inert(BOOLEAN, True, ":DISPlay:ENABle", ":SYSTem:BEEPer:STATe"),
    }
    _elements: tuple[str, ...] = ("VOLT", "RES")
    _functions: Set[str] = frozenset({"VOLT:DC"})
    _readings: Array | None = None
    """The latest readings, with one row per entry of `_ELEMENTS`."""
    _trace = np.zeros((len(_ELEMENTS), 0))

    @register_command("*RST")
    def reset_instrument(self) -> None:
        self.reset_settings()
        self._elements, self._functions = _ELEMENTS, {"CURR:DC"}

    def set_protection(self, volts: float) -> None:
        """Select the next lower level, or none above the highest."""
        lower_levels = [level for level in _PROTECTION_LEVELS if level <= abs(volts)]
        self["protection"] = 210 if abs(volts) > 160 else max(lower_levels, default=20)

    def get_protection_level(self) -> float:
        return float(self["protection"] if self["protection"] in _PROTECTION_LEVELS else np.inf)

    @register_command(":SYSTem:AZERo[:STATe]")
    def select_auto_zero(self, mode: Argument) -> None:
        self["auto_zero"] = AUTO_MODE.parse_value(mode)
        if mode.upper() == "ONCE":
            self.update_zero_reference()

    def set_range(self, amperes: float) -> None:
        if amperes > 10 * self["compliance"] / self.overrange:
            raise ScpiError(824, "Cannot exceed compliance range")
        self["range"] = amperes

    @register_command(f"{SOURCE}:VOLTage:STEP")
    def set_sweep_step(self, volts: Argument) -> None:
        step_volts = Number(1e-6, 420).parse_value(strip_quotes(volts).lstrip("-"))
        self["points"] = _COUNT.parse_value(str(abs(self["stop"] - self["start"]) / step_volts + 1))

    def set_count(self, count: int) -> None:
        if count * self["arm_count"] > MAX_POINTS:
            raise ScpiError(-221, "Settings conflict")
        self["count"] = count

    @register_command(":FORMat:ELEMents[:SENSe#]")
    def select_elements(self, first: Argument, *rest: Argument) -> None:
        selection = {_ELEMENT.parse_value(element) for element in (first, *rest)}
        self._elements = tuple(element for element in _ELEMENTS if element in selection)

    @register_command(":FORMat:ELEMents[:SENSe#]?")
    def query_elements(self) -> str:
        return ",".join(self._elements)

    @register_command(f"{CURRENT}:PROTection:TRIPped?")
    def query_tripped(self) -> str:
        return str(int(self.tripped))

    @register_command(f"{SENSE}:FUNCtion[:ON]")
    def enable_functions(self, first: Argument, *rest: Argument) -> None:
        selection = [self._parse_setting("sense", function) for function in (first, *rest)]
        if rest and not self["concurrent"]:
            raise ScpiError(-221, "Settings conflict")
        self["sense"] = selection[0]
        self._functions = {*selection, *(self._functions if self["concurrent"] else ())}

    @register_command(f"{SENSE}:FUNCtion[:ON]:ALL")
    def enable_all_functions(self) -> None:
        self["concurrent"], self._functions = True, {"VOLT:DC", "CURR:DC", "RES"}

    @register_command(":FORMat[:DATA]")
    def select_format(self, name: Argument, bits: Argument = "32") -> None:
        Number(32, 32).parse_value(bits)
        self["format"] = self._parse_setting("format", name)

    @register_command(":MEASure[:CURRent][:DC]?", args=("CURR:DC",))
    @register_command(":MEASure:VOLTage[:DC]?", args=("VOLT:DC",))
    @register_command(":MEASure:RESistance?", args=("RES",))
    def measure_function(self, function: str) -> Reply:
        self["output"], self["sense"], self._functions = True, function, {function, "CURR:DC"}
        self["count"] = self["arm_count"] = 1
        self["arm_source"] = self["trigger_source"] = "IMM"
        return self.take_readings()

    def _get_source_levels(self) -> Array:
        if self["mode"] == "SWE":
            levels = np.linspace(self["start"], self["stop"], self["points"])
            return levels if self["direction"] == "UP" else levels[::-1]
        return self._source_list if self["mode"] == "LIST" else np.array([self["level"]])

    @register_command(":INITiate[:IMMediate]")
    def initiate_measurement(self) -> None:
        if not (self["output"] or self["auto_off"]):
            raise ScpiError(803, "Not permitted with OUTPUT off")
        self._readings = None
        if (self["arm_source"], self["trigger_source"]) == ("IMM", "IMM"):
            self._acquire_data()

    @register_command("*TRG")
    def handle_bus_trigger(self) -> None:
        if self["arm_source"] != "BUS" or self._readings is not None:
            raise ScpiError(-211, "Trigger ignored")
        self._acquire_data()

    def _acquire_data(self) -> None:
        levels = np.resize(self._get_source_levels(), self["count"] * self["arm_count"])
        range_limit = np.inf if self["auto_range"] else self.overrange * self["range"]
        delay, start_time = self["delay"] + self["trigger_delay"], self.circuit.clock.get_time()
        self["output"] = True
        limit = min(self["compliance"], range_limit)
        currents, times, at_limit = self._measure_currents(levels, delay, limit)
        self["output"] = not self["auto_off"]
        self.update_outputs()
        status = 0x5404 + at_limit * (1 << 3 if self["compliance"] <= range_limit else 1 << 16)
        missing = np.full(len(levels), NOT_A_NUMBER)
        ohms = np.divide(levels, currents, missing.copy(), where=(currents != 0) & ("RES" in self._functions))
        currents = currents if "CURR:DC" in self._functions else missing
        # Without auto-reset, timestamps count from a power-on several hours ago.
        times = times - start_time if self["reset_time"] else times + 20_000
        self._readings = np.array([levels, currents, ohms, times, status])
        if self["feed"] == "NEXT":
            self._trace = np.hstack((self._trace, self._readings))[:, : self["buffer_size"]]
            self["feed"] = "NEV" if self._is_buffer_full() else "NEXT"

    def _format_elements(self, readings: Array | None) -> str | bytes:
        if readings is None or not readings.size:
            raise ScpiError(-230, "Data corrupt or stale")
        columns = [readings[_ELEMENTS.index(name)] for name in self._elements]
        return self._format_readings(columns, single_precision=True)

    @register_command(":FETCh?")
    def fetch_readings(self) -> str | bytes:
        return self._format_elements(self._readings)

    @register_command(":READ?")
    def take_readings(self) -> Reply:
        self.initiate_measurement()
        return None if self._readings is None else self.fetch_readings()

    @register_command(":TRACe:CLEar")
    def clear_buffer(self) -> None:
        self._trace = np.zeros((len(_ELEMENTS), 0))

    @register_command(":TRACe:POINts:ACTual?")
    def query_buffer_count(self) -> str:
        return str(self._trace.shape[1])

    @register_command(":TRACe:DATA?")
    def query_buffer_data(self) -> str | bytes:
        return self._format_elements(self._trace)

    def _is_buffer_full(self) -> bool:
        return bool(self._trace.shape[1] >= self["buffer_size"])

    def _compute_summary_bits(self) -> int:
        has_event = self["measurement_enable"] & _BUFFER_FULL and self._is_buffer_full()
        return super()._compute_summary_bits() | bool(has_event)

    @register_command(":SYSTem:ERRor:ALL?")
    def pop_all_errors(self) -> str:
        return ",".join([self.pop_error() for _ in range(max(len(self.errors), 1))])

"""A virtual Keysight 33522B. Channel 1 drives the high-impedance element, and enables its light."""

import math
import re
from typing import ClassVar

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.circuit import Burst, Circuit
from hwnoise.virtual.instruments.base import INFINITY, VirtualInstrument, register_command
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, parse_number, strip_quotes

_SOURCE = "[:SOURce#]"
_FUNCTION = f"{_SOURCE}:FUNCtion"
_SHAPE = Keyword("SINusoid SQUare TRIangle RAMP PULSe PRBS NOISe ARBitrary DC")
_POLARITY = Keyword("NORMal INVerted")
_DEFAULT_WAVEFORM = "EXP_RISE"
_GATE_VOLTS = 2.0
_BLOCK_POINTS = 128
_CLEAR_AMPLITUDE = 10.0
"""The amplitude reported after the memory is cleared with the output on."""
_MODULATIONS = ("AM", "FM", "PM", "FSKey", "BPSK", "PWM", "SWEep")


class _Load(Number):
    def parse_value(self, argument: Argument) -> float:
        is_infinite = strip_quotes(argument).upper() in ("INF", "INFINITY")
        return INFINITY if is_infinite else super().parse_value(argument)


class Virtual33500(VirtualInstrument):
    identity = f"Agilent Technologies,33522B,{VIRTUAL_SERIAL},5.00-1.19-2.00-58-00"
    channel_count = 2
    memory_depth = 1_000_000
    peak_volts = 0.0
    """The largest magnitude that channel 1 has been set to output."""
    gated = False
    """Whether channel 2 enables the light instead, as if connected to a laser's enable input."""
    settings: ClassVar = {
        "output": Setting(":OUTPut#[:STATe]", BOOLEAN, False),
        "load": Setting(":OUTPut#:LOAD", _Load(1, 10_000), 50.0),
        "polarity": Setting(":OUTPut#:POLarity", _POLARITY, "NORM", "INV"),
        "sync": Setting(":OUTPut:SYNC", BOOLEAN, True),
        "trigger_out": Setting(":OUTPut:TRIGger[:STATe]", BOOLEAN, False),
        "trigger_out_source": Setting(":OUTPut:TRIGger:SOURce", Keyword("CH1 CH2"), "CH1", "CH2"),
        "trigger_out_slope": Setting(":OUTPut:TRIGger:SLOPe", Keyword("POSitive NEGative"), "POS", "NEG"),
        "function": Setting(_FUNCTION, _SHAPE, "SIN"),
        "frequency": Setting(f"{_SOURCE}:FREQuency", Number(1e-6, 30e6), 1e3),
        "amplitude": Setting(f"{_SOURCE}:VOLTage", Number(1e-3), 0.1, 3.0),
        "offset": Setting(f"{_SOURCE}:VOLTage:OFFSet", Number(), 0.0, 2.5),
        "high_limit": Setting(f"{_SOURCE}:VOLTage:LIMit:HIGH", Number(-10, 10), 5.0),
        "low_limit": Setting(f"{_SOURCE}:VOLTage:LIMit:LOW", Number(-10, 10), -5.0),
        "limited": Setting(f"{_SOURCE}:VOLTage:LIMit:STATe", BOOLEAN, False),
        "unit": Setting(f"{_SOURCE}:VOLTage:UNIT", Keyword("VPP VRMS DBM"), "VPP", "VRMS"),
        "rate": Setting(f"{_FUNCTION}:ARBitrary:SRATe", Number(1e-6, 250e6), 40e3),
        "filter": Setting(f"{_FUNCTION}:ARBitrary:FILTer", Keyword("NORMal STEP OFF"), "STEP", "NORM"),
        "sum": Setting(f"{_SOURCE}:SUM:STATe", BOOLEAN, False, True),
        "burst": Setting(f"{_SOURCE}:BURSt:STATe", BOOLEAN, False),
        "burst_mode": Setting(f"{_SOURCE}:BURSt:MODE", Keyword("TRIGgered GATed"), "TRIG", "GAT"),
        "cycles": Setting(f"{_SOURCE}:BURSt:NCYCles", Number(1, 1e8), 1, 3),
        "burst_phase": Setting(f"{_SOURCE}:BURSt:PHASe", Number(-360, 360), 0.0, 90.0),
        "trigger": Setting(":TRIGger#:SOURce", Keyword("IMMediate EXTernal TIMer BUS"), "IMM"),
        "trigger_delay": Setting(":TRIGger#:DELay", Number(0, 1000), 0.0, 1e-3),
        "byte_order": Setting(":FORMat:BORDer", Keyword("NORMal SWAPped"), "NORM"),
        "feed": Setting(f"{_SOURCE}:COMBine:FEED", Keyword("CH1 CH2 NONE"), "NONE"),
        "continuous": Setting(":INITiate#:CONTinuous", BOOLEAN, True),
        **declare_inert(BOOLEAN, False, *(f"{_SOURCE}:{mode}:STATe" for mode in _MODULATIONS)),
        **declare_inert(BOOLEAN, False, f"{_SOURCE}:TRACk", f"{_SOURCE}:VOLTage:COUPle[:STATe]"),
        **declare_inert(BOOLEAN, True, f"{_SOURCE}:VOLTage:RANGe:AUTO", ":DISPlay"),
        **declare_inert(Keyword("CW FIXed"), "CW", f"{_SOURCE}:FREQuency:MODE"),
        **declare_inert(Keyword("NORMal GATed"), "NORM", ":OUTPut#:MODE"),
        **declare_inert(Keyword("CH1 CH2"), "CH1", ":OUTPut:SYNC:SOURce"),
        **declare_inert(Keyword("NORMal CARRier MARKer"), "NORM", ":OUTPut#:SYNC:MODE"),
        **declare_inert(_POLARITY, "NORM", ":OUTPut#:SYNC:POLarity", f"{_SOURCE}:BURSt:GATE:POLarity"),
        **declare_inert(Keyword("SRATe TRIGger"), "SRAT", f"{_FUNCTION}:ARBitrary:ADVance"),
        **declare_inert(Keyword("POSitive NEGative"), "POS", ":TRIGger#:SLOPe"),
        **declare_inert(Number(1, 1e6), 1.0, ":TRIGger#:COUNt"),
        **declare_inert(Number(1e-6, 8000), 0.01, ":TRIGger#:TIMer", f"{_SOURCE}:BURSt:INTernal:PERiod"),
        **declare_inert(Number(-360, 360), 0.0, f"{_SOURCE}:PHASe"),
        **declare_inert(Number(0, 100), 50.0, f"{_FUNCTION}:SQUare:DCYCle", f"{_FUNCTION}:RAMP:SYMMetry"),
        **declare_inert(Number(16e-9, 1e6), 1e-4, f"{_FUNCTION}:PULSe:WIDTh", f"{_FUNCTION}:PULSe:PERiod"),
    }
    constant_replies: ClassVar = {":ABORt": None}  # Bursts complete immediately.

    def __init__(self, circuit: Circuit) -> None:
        self._waveforms: dict[int, dict[str, Array]] = {}
        self._selected_names: dict[int, str] = {}
        super().__init__(circuit)
        for self.channel in (2, 1):
            self.clear_memory()

    def _compute_max_level(self) -> float:
        """Return the maximum displayed level: that of a 10 V, 50 ohm source into the configured load."""
        return float(10 * self["load"] / (self["load"] + 50))

    def set_load(self, load: float) -> None:
        previous_max_level = self._compute_max_level()
        self["load"] = load
        for name in ("amplitude", "offset", "high_limit", "low_limit"):
            self[name] *= self._compute_max_level() / previous_max_level

    def _set_clipped(self, name: str, value: float, max_magnitude: float) -> None:
        """Like the real instrument, clip an excessive `value`, apply it, and queue an error."""
        self[name] = math.copysign(min(abs(value), max_magnitude), value)
        if abs(value) > max_magnitude * (1 + 1e-9):
            raise ScpiError(-222, "Data out of range")

    def set_amplitude(self, value: float) -> None:
        self._set_clipped("amplitude", value, 2 * (self._compute_max_level() - abs(self["offset"])))
        if (excess := self._compute_limit_excess()) and self["limited"]:
            self["amplitude"] -= 2 * abs(excess)
            raise ScpiError(-221, "Settings conflict")

    def set_offset(self, value: float) -> None:
        swing = 0 if self["function"] == "DC" else self["amplitude"] / 2
        self._set_clipped("offset", value, self._compute_max_level() - swing)
        if (excess := self._compute_limit_excess()) and self["limited"]:
            self["offset"] -= excess
            raise ScpiError(-221, "Settings conflict")

    def _compute_limit_excess(self) -> float:
        """Return the signed volts by which the signal exceeds its voltage limits, or 0."""
        swing = 0 if self["function"] == "DC" else self["amplitude"] / 2
        above, below = self["offset"] + swing - self["high_limit"], self["low_limit"] - self["offset"] + swing
        return float(above if above > 1e-9 else -below if below > 1e-9 else 0.0)

    def set_limited(self, enabled: bool) -> None:
        if enabled and self._compute_limit_excess():
            raise ScpiError(-221, "Settings conflict")
        self["limited"] = enabled

    def _set_level_range(self, low: float, high: float) -> None:
        if max(-low, high) > self._compute_max_level():
            raise ScpiError(-222, "Data out of range")
        self["amplitude"], self["offset"] = high - low, (high + low) / 2

    @register_command(f"{_SOURCE}:VOLTage:HIGH?")
    def query_high_level(self) -> str:
        return f"{self['offset'] + self['amplitude'] / 2:+.9E}"

    @register_command(f"{_SOURCE}:VOLTage:LOW?")
    def query_low_level(self) -> str:
        return f"{self['offset'] - self['amplitude'] / 2:+.9E}"

    @register_command(f"{_SOURCE}:VOLTage:HIGH")
    def set_high_level(self, volts: Argument) -> None:
        high = parse_number(volts)
        self._set_level_range(min(float(self.query_low_level()), high - 1e-3), high)

    @register_command(f"{_SOURCE}:VOLTage:LOW")
    def set_low_level(self, volts: Argument) -> None:
        low = parse_number(volts)
        self._set_level_range(low, max(float(self.query_high_level()), low + 1e-3))

    @register_command(f"{_SOURCE}:APPLy:DC")
    def apply_dc(self, frequency: Argument, amplitude: Argument, offset: Argument) -> None:
        """Select DC and, like every APPLy command, switch the output on."""
        self["function"], self["burst"], self["output"] = "DC", False, True
        self.set_offset(parse_number(offset))

    @register_command(f"{_SOURCE}:DATA:VOLatile:CATalog?")
    def query_catalog(self) -> str:
        return ",".join(f'"{name}"' for name in self._waveforms[self.channel])

    @register_command(f"{_SOURCE}:DATA:VOLatile:FREE?")
    def query_free_points(self) -> str:
        blocks = sum(
            math.ceil(len(shape) / _BLOCK_POINTS) for shape in self._waveforms[self.channel].values()
        )
        return f"{self.memory_depth - (blocks - 2) * _BLOCK_POINTS:+d}"  # the default waveform takes two

    def set_burst(self, enabled: bool) -> None:
        if enabled and self["function"] == "DC":
            raise ScpiError(-221, "Settings conflict")
        self["burst"] = enabled

    @register_command(f"{_SOURCE}:DATA:VOLatile:CLEar")
    def clear_memory(self) -> None:
        if self["output"]:
            self["amplitude"] = _CLEAR_AMPLITUDE
        self._waveforms[self.channel] = {_DEFAULT_WAVEFORM: 1 - np.exp(-np.arange(250) / 25)}
        self._selected_names[self.channel] = _DEFAULT_WAVEFORM

    @register_command(f"{_SOURCE}:DATA:ARBitrary", args=("f4", 1.0))
    @register_command(f"{_SOURCE}:DATA:ARBitrary:DAC", args=("i2", 32767.0))
    def store_waveform(self, dtype: str, full_scale: float, name: Argument, *data: Argument) -> None:
        waveforms, label = self._waveforms[self.channel], strip_quotes(name).upper()
        if len(data) == 1 and isinstance(data[0], bytes):
            if len(data[0]) % np.dtype(dtype).itemsize:
                raise ScpiError(-161, "Invalid block data")
            values = np.frombuffer(data[0], ("<" if self["byte_order"] == "SWAP" else ">") + dtype)
        elif len(data) > 65_536:
            raise ScpiError(-223, "Too much data")
        else:
            values = np.array([parse_number(value) for value in data])
        if not re.fullmatch(r"[A-Z]\w{0,11}", label):
            raise ScpiError(-224, "Illegal parameter value")
        if label in waveforms:
            raise ScpiError(786, "Specified arb waveform already exists")
        if len(values) > int(self.query_free_points()):
            raise ScpiError(781, "Not enough memory to store new arb waveform")
        shape = values / full_scale
        if len(shape) < 8 or not np.abs(shape).max() <= 1:
            raise ScpiError(-222, "Data out of range")
        waveforms[label] = shape

    @register_command(f"{_FUNCTION}:ARBitrary")
    def select_waveform(self, name: Argument) -> None:
        if (label := strip_quotes(name).upper()) not in self._waveforms[self.channel]:
            raise ScpiError(785, "Specified arb waveform does not exist")
        self._selected_names[self.channel] = label

    @register_command(f"{_FUNCTION}:ARBitrary?")
    def query_selected_waveform(self) -> str:
        return f'"{self._selected_names[self.channel]}"'

    def _compute_scale(self, channel: int) -> tuple[float, float]:
        """Return the offset and the gain from a waveform sample to the volts across a high impedance."""
        factor = self["output", channel] * (1 + 50 / self["load", channel])
        swing = 0.0 if self["function", channel] == "DC" else self["amplitude", channel] / 2
        sign = -1 if self["polarity", channel] == "INV" else 1
        combined_offset = self["offset", 3 - channel] if self["feed", channel] != "NONE" else 0.0
        return factor * (self["offset", channel] + combined_offset), factor * sign * swing

    def _compute_idle_level(self, channel: int) -> float:
        """Return the level between bursts, which is that of the waveform's first sample."""
        centre, swing = self._compute_scale(channel)
        if self["function", channel] == "ARB" and self["burst", channel]:
            return centre + swing * float(self._waveforms[channel][self._selected_names[channel]][0])
        return centre

    def update_outputs(self) -> None:
        self.peak_volts = max(self.peak_volts, sum(map(abs, self._compute_scale(1))))
        self.circuit.level = self._compute_idle_level(1)
        is_enabled = self._compute_idle_level(2) > _GATE_VOLTS if self.gated else self["output", 1]
        self.circuit.is_enabled = is_enabled

    @register_command("*TRG")
    def handle_bus_trigger(self) -> None:
        bus_channels = [channel for channel in (1, 2) if self["trigger", channel] == "BUS"]
        if not (armed_channels := [channel for channel in bus_channels if self["burst", channel]]):
            raise ScpiError(-211, "Trigger ignored")
        for self.channel in armed_channels:
            self.trigger_burst()

    @register_command(":TRIGger#")
    def trigger_burst(self) -> None:
        if not (self["burst"] and self["burst_mode"] == "TRIG" and self["continuous"]):
            raise ScpiError(-211, "Trigger ignored")
        trigger_output = self["trigger_out"], self["trigger_out_source"], self["trigger_out_slope"]
        has_trigger_output = self["sync"] or trigger_output == (True, "CH1", "POS")
        if self.channel == 1 and self["function"] == "ARB" and has_trigger_output:
            shape = np.tile(self._waveforms[1][self._selected_names[1]], min(int(self["cycles"]), 4))
            if self["filter"] != "OFF":
                shape = np.convolve(shape, (0.25, 0.5, 0.25), "same")
            self.update_outputs()
            centre, swing = self._compute_scale(1)
            for trigger_input in self.circuit.trigger_inputs:
                trigger_input(Burst(centre + swing * shape, 1 / self["rate"]))

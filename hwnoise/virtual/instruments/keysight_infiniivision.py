"""A virtual Keysight InfiniiVision oscilloscope."""

from typing import ClassVar

import numpy as np

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.circuit import Burst
from hwnoise.virtual.instruments.base import register_command
from hwnoise.virtual.instruments.scope import VirtualScope, Waveform
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, encode_block, parse_number

_DEPTHS = (100, 250, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 62_500, 100_000, 200_000, 500_000, 10**6)
_CHANNEL = ":CHANnel#"
_EDGE = ":TRIGger[:EDGE]"


class VirtualInfiniiVision(VirtualScope):
    identity = f"KEYSIGHT TECHNOLOGIES,DSOX1204G,{VIRTUAL_SERIAL},02.10.2019111333"
    settings: ClassVar = {
        "display": Setting(f"{_CHANNEL}:DISPlay", BOOLEAN, True),
        "probe": Setting(f"{_CHANNEL}:PROBe", Number(0.1, 10_000), 1.0, 10.0),
        "coupling": Setting(f"{_CHANNEL}:COUPling", Keyword("AC DC"), "DC", "AC"),
        "impedance": Setting(f"{_CHANNEL}:IMPedance", Keyword("ONEMeg"), "ONEM"),
        "invert": Setting(f"{_CHANNEL}:INVert", BOOLEAN, False, True),
        "band_limit": Setting(f"{_CHANNEL}:BWLimit", BOOLEAN, False, True),
        "range": Setting(f"{_CHANNEL}:RANGe", Number(4e-3, 800), 40.0),
        "offset": Setting(f"{_CHANNEL}:OFFSet", Number(-100, 100), 0.0),
        "acquisition": Setting(":ACQuire:TYPE", Keyword("NORMal AVERage HRESolution PEAK"), "NORM", "HRES"),
        "segments": Setting(":ACQuire:MODE", Keyword("RTIMe SEGMented"), "RTIM"),
        "time_mode": Setting(":TIMebase:MODE", Keyword("MAIN WINDow XY ROLL"), "MAIN"),
        "reference": Setting(":TIMebase:REFerence", Keyword("LEFT CENTer RIGHt"), "CENT", "LEFT"),
        "duration": Setting(":TIMebase:RANGe", Number(20e-9, 500), 1e-3),
        "position": Setting(":TIMebase:POSition", Number(-500, 500), 0.0),
        "trigger_mode": Setting(":TRIGger:MODE", Keyword("EDGE GLITch PATTern TV"), "EDGE", "GLIT"),
        "sweep": Setting(":TRIGger:SWEep", Keyword("AUTO NORMal"), "AUTO"),
        "trigger_source": Setting(f"{_EDGE}:SOURce", Keyword("CHANnel# EXTernal LINE"), "CHAN1"),
        "trigger_slope": Setting(f"{_EDGE}:SLOPe", Keyword("POSitive NEGative EITHer"), "POS", "NEG"),
        "trigger_level": Setting(f"{_EDGE}:LEVel", Number(-8, 8), 0.0),
        "source": Setting(":WAVeform:SOURce", Keyword("CHANnel#"), "CHAN1"),
        "format": Setting(":WAVeform:FORMat", Keyword("WORD BYTE ASCii"), "BYTE", "ASC"),
        "byte_order": Setting(":WAVeform:BYTeorder", Keyword("LSBFirst MSBFirst"), "MSBF"),
        "unsigned": Setting(":WAVeform:UNSigned", BOOLEAN, True, False),
        "points_mode": Setting(":WAVeform:POINts:MODE", Keyword("NORMal MAXimum RAW"), "NORM"),
        "points": Setting(":WAVeform:POINts", Number(100, 8e6, integer=True), 1000),
        **declare_inert(Number(0.1, 1000), 10.0, ":EXTernal:PROBe"),
        **declare_inert(Number(2, 65_536, integer=True), 8, ":ACQuire:COUNt"),
        **declare_inert(Number(100, 100, integer=True), 100, ":ACQuire:COMPlete"),
        **declare_inert(Keyword("AC DC LFReject"), "DC", f"{_EDGE}:COUPling"),
        **declare_inert(Keyword("VOLT AMPere"), "VOLT", f"{_CHANNEL}:UNITs"),
        **declare_inert(BOOLEAN, False, f"{_CHANNEL}:VERNier", ":TIMebase:VERNier"),
    }
    arming_queries = 0
    """The number of :AER? queries after :SINGle during which it fills its pre-trigger buffer."""
    _pending_queries = 0
    _armed_event = False
    _reported_captures = 0

    @register_command(f"{_CHANNEL}:SCALe", args=("range", 8))
    @register_command(":TIMebase:SCALe", args=("duration", 10))
    def set_division_size(self, name: str, division_count: int, size: Argument) -> None:
        self[name] = self._parse_setting(name, str(division_count * parse_number(size)))

    @register_command(f"{_CHANNEL}:SCALe?", args=("range", 8))
    @register_command(":TIMebase:SCALe?", args=("duration", 10))
    def query_division_size(self, name: str, division_count: int) -> str:
        return f"{self[name] / division_count:+.5E}"

    @register_command(":WAVeform:POINts?", ":ACQuire:POINts?")
    def query_point_count(self) -> str:
        return f"{self._get_timebase()[0]:+d}"

    @register_command(":TER?")
    def pop_trigger_event(self) -> str:
        triggered, self._reported_captures = self.capture_count > self._reported_captures, self.capture_count
        return f"{triggered:+d}"

    @register_command(":AUToscale")
    def autoscale_channels(self) -> None:
        self.reset_settings()
        self.start_acquisition()
        self["range"] = 2.0

    def _get_timebase(self) -> tuple[int, float, float]:
        max_points = min(self["points"], 62_500) if self["points_mode"] == "NORM" else self["points"]
        shift = {"LEFT": 0.4, "CENT": 0.0, "RIGH": -0.4}[self["reference"]] * self["duration"]
        point_count = max(depth for depth in _DEPTHS if depth <= max_points)
        return point_count, self["duration"], self["position"] + shift

    def arm_trigger(self) -> None:
        super().arm_trigger()
        self._pending_queries = self.arming_queries
        self._armed_event |= not self._pending_queries

    def start_acquisition(self) -> None:
        super().start_acquisition()
        self._armed_event = True

    def _acquire_data(self, burst: Burst | None) -> None:
        if not self._pending_queries:
            super()._acquire_data(burst)

    def clear_status(self) -> None:
        super().clear_status()
        self._armed_event = False

    @register_command(":AER?")
    def pop_armed_event(self) -> str:
        armed, self._armed_event = self._armed_event, False
        if self._pending_queries:
            self._pending_queries -= 1
            self._armed_event = not self._pending_queries
        return f"{armed:+d}"

    @register_command(":OPERegister:CONDition?")
    def query_operation_status(self) -> str:
        return f"{4096 + 8 * self.is_running:+d}"

    @register_command(":TRIGger:FORCe")
    def force_trigger(self) -> None:
        self._acquire_data(None)

    @register_command(":DIGitize")
    def digitize_sources(self, *sources: Argument) -> None:
        self.arm_trigger()
        self.force_trigger()

    def _require_waveform(self) -> Waveform:
        if self["time_mode"] != "MAIN":
            raise ScpiError(-221, "Settings conflict")
        waveform, channel = self._get_waveform(), self._source_channel
        if (
            waveform is None
            or not 1 <= channel <= len(self.channel_waveforms)
            or not self["display", channel]
        ):
            raise ScpiError(109, "No Data For Operation")
        return self.channel_waveforms[channel - 1]

    @property
    def _source_channel(self) -> int:
        return int(self["source"].removeprefix("CHAN") or 1)

    def _get_vertical_scale(self) -> tuple[float, int]:
        """Return the volts per code, and the code at the centre of the screen."""
        code_count = 256 if self["format"] == "BYTE" else 65_536
        return self["range", self._source_channel] / code_count, code_count // 2 if self["unsigned"] else 0

    @register_command(":WAVeform:PREamble?")
    def query_preamble(self) -> str:
        waveform, (step, reference) = self._require_waveform(), self._get_vertical_scale()
        acquisition_code = ("NORM", "PEAK", "AVER", "HRES").index(self["acquisition"])
        format_code = {"BYTE": 0, "WORD": 1, "ASC": 4}[self["format"]]
        header_fields = f"{format_code:+d},{acquisition_code:+d},{len(waveform.volts):+d},+1"
        x_fields = f"{waveform.interval:+.8E},{waveform.origin:+.8E},+0"
        offset = self["offset", self._source_channel]
        return f"{header_fields},{x_fields},{step:+.8E},{offset:+.8E},{reference:+d}"

    @register_command(":WAVeform:DATA?")
    def query_waveform_data(self) -> bytes:
        span, centre = self["range", self._source_channel], self["offset", self._source_channel]
        step = max(self.circuit.compute_adc_step(span, 8), span / 65_536)
        rounded = np.rint((self._require_waveform().volts - centre) / step) * step
        words = (np.rint(rounded / span * 65_536) + 32_768).clip(0x0100, 0xFF00).astype(np.int32)
        if self["format"] == "ASC":
            volts = (words - 32_768) * (span / 65_536) + centre
            return encode_block(",".join(f"{value: .5e}" for value in volts).encode(), 8)
        if not self["unsigned"]:
            words -= 32_768
        if self["format"] == "BYTE":
            return encode_block((words >> 8).astype(np.uint8).tobytes(), 8)
        return encode_block(words.astype("<u2" if self["byte_order"] == "LSBF" else ">u2").tobytes(), 8)

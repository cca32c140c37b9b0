"""A virtual Rigol DS1054Z."""

from typing import ClassVar

import numpy as np

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.instruments.base import register_command
from hwnoise.virtual.instruments.scope import VirtualScope, Waveform
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, encode_block

_CHANNEL, _EDGE = ":CHANnel#", ":TRIGger:EDGe"
_TIME_SCALES = tuple(mantissa * 10.0**exponent for exponent in range(-8, 2) for mantissa in (1, 2, 5))
_TOTAL_DEPTHS = (12_000, 120_000, 1_200_000, 12_000_000)
_SCREEN_POINTS = 1200
_CENTRE_CODE = 127
_MAX_READ_POINTS = {"BYTE": 250_000, "WORD": 125_000, "ASC": 15_625}


class VirtualDs1000z(VirtualScope):
    identity = f"RIGOL TECHNOLOGIES,DS1054Z,{VIRTUAL_SERIAL},00.04.04.SP4"
    error_format = '{code:d},"{text}"'
    accepts_compound_messages = False
    settings: ClassVar = {
        "display": Setting(f"{_CHANNEL}:DISPlay", BOOLEAN, False, True),
        "probe": Setting(f"{_CHANNEL}:PROBe", Number(0.01, 1000), 10.0),
        "coupling": Setting(f"{_CHANNEL}:COUPling", Keyword("AC DC GND"), "DC", "AC"),
        "invert": Setting(f"{_CHANNEL}:INVert", BOOLEAN, False, True),
        "band_limit": Setting(f"{_CHANNEL}:BWLimit", Keyword("20M OFF"), "OFF", "20M"),
        "vernier": Setting(f"{_CHANNEL}:VERNier", BOOLEAN, False),
        "scale": Setting(f"{_CHANNEL}:SCALe", Number(1e-3, 100), 1.0),
        "offset": Setting(f"{_CHANNEL}:OFFSet", Number(-100, 100), 0.0),
        "acquisition": Setting(":ACQuire:TYPE", Keyword("NORMal AVERages PEAK HRESolution"), "NORM", "AVER"),
        "depth": Setting(":ACQuire:MDEPth", Number(3000, 12e6, integer=True), 3000),
        "time_mode": Setting(":TIMebase:MODE", Keyword("MAIN XY ROLL"), "MAIN"),
        "time_scale": Setting(":TIMebase[:MAIN]:SCALe", Number(steps=_TIME_SCALES), 1e-6),
        "time_offset": Setting(":TIMebase[:MAIN]:OFFSet", Number(-500, 500), 0.0),
        "trigger_mode": Setting(":TRIGger:MODE", Keyword("EDGE PULSe VIDeo PATTern"), "EDGE", "PULS"),
        "sweep": Setting(":TRIGger:SWEep", Keyword("AUTO NORMal SINGle"), "AUTO"),
        "trigger_source": Setting(f"{_EDGE}:SOURce", Keyword("CHANnel# AC"), "CHAN1"),
        "trigger_slope": Setting(f"{_EDGE}:SLOPe", Keyword("POSitive NEGative RFALl"), "POS", "NEG"),
        "trigger_level": Setting(f"{_EDGE}:LEVel", Number(-10, 10), 0.0),
        "source": Setting(":WAVeform:SOURce", Keyword("CHANnel#"), "CHAN1"),
        "mode": Setting(":WAVeform:MODE", Keyword("NORMal MAXimum RAW"), "NORM"),
        "format": Setting(":WAVeform:FORMat", Keyword("BYTE WORD ASCii"), "BYTE", "WORD"),
        "start": Setting(":WAVeform:STARt", Number(1, 12e6, integer=True), 1),
        "stop": Setting(":WAVeform:STOP", Number(1, 12e6, integer=True), _SCREEN_POINTS),
    }
    misreports_points = False
    """Whether the preamble has the screen's point count in every mode, as in firmware 00.04.02.SP4."""
    _has_stale_status = False

    @register_command(":ACQuire:MDEPth")
    def select_depth(self, argument: Argument) -> None:
        if argument.upper() == "AUTO":
            return
        depth = self.settings["depth"].data_type.parse_value(argument)
        enabled_count = sum(self["display", channel] for channel in (1, 2, 3, 4))
        if depth * (4 if enabled_count > 2 else max(enabled_count, 1)) not in _TOTAL_DEPTHS:
            raise ScpiError(-222, "Data out of range")
        if self.is_running:  # While stopped, the real instrument silently ignores the command.
            self["depth"] = depth

    def _get_timebase(self) -> tuple[int, float, float]:
        return self["depth"], 12 * self["time_scale"], self["time_offset"]

    def arm_trigger(self) -> None:
        super().arm_trigger()
        self["sweep"], self._has_stale_status = "SING", True

    @register_command(":TRIGger:STATus?")
    def query_trigger_status(self) -> str:
        is_stale, self._has_stale_status = self._has_stale_status, False
        return "WAIT" if self.is_running and not is_stale else "STOP"

    @register_command(":TFORce")
    def force_trigger(self) -> None:
        self._acquire_data(None)

    def _get_readable_waveform(self) -> Waveform:
        """Return the full memory if it is readable, and otherwise the screen's samples."""
        waveform = self._get_waveform() or Waveform(np.zeros(_SCREEN_POINTS), 0.0, 1e-8)
        if self["mode"] != "NORM" and not self.is_running:
            return waveform
        point_count = len(waveform.volts)
        volts = waveform.volts[np.arange(_SCREEN_POINTS) * point_count // _SCREEN_POINTS]
        return Waveform(volts, waveform.origin, waveform.interval * point_count / _SCREEN_POINTS)

    def _get_vertical_scale(self) -> tuple[float, int]:
        """Return the volts per code, and the offset in codes."""
        step = self["scale", 1] / 25
        return step, round(self["offset", 1] / step)

    @register_command(":WAVeform:PREamble?")
    def query_preamble(self) -> str:
        waveform, (step, origin) = self._get_readable_waveform(), self._get_vertical_scale()
        format_code = list(_MAX_READ_POINTS).index(self["format"])
        mode_code = ("NORM", "MAX", "RAW").index(self["mode"])
        point_count = _SCREEN_POINTS if self.misreports_points else len(waveform.volts)
        x_fields = f"{waveform.interval:.6e},{waveform.origin:.6e},0"
        return f"{format_code},{mode_code},{point_count},1,{x_fields},{step:.6e},{origin},{_CENTRE_CODE}"

    @register_command(":WAVeform:POINts?")
    def query_point_count(self) -> str:
        return self.query_preamble_field(2)

    @register_command(":WAVeform:DATA?")
    def query_waveform_data(self) -> bytes:
        volts = self._get_readable_waveform().volts[self["start"] - 1 : self["stop"]]
        if self["source"] != "CHAN1" or not 0 < len(volts) <= _MAX_READ_POINTS[self["format"]]:
            self.queue_error(ScpiError(-221, "Settings conflict"))
            return encode_block(b"", 9)
        step, origin = self._get_vertical_scale()
        codes = (np.rint(volts / step) + origin + _CENTRE_CODE).clip(0, 255)
        if self["format"] == "ASC":
            volts = (codes - origin - _CENTRE_CODE) * step
            return encode_block(",".join(f"{value:.6e}" for value in volts).encode(), 9)
        return encode_block(codes.astype("<u2" if self["format"] == "WORD" else "u1").tobytes(), 9)

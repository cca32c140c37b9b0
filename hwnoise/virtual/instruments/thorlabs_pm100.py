"""A virtual Thorlabs PM100D with a photodiode sensor."""

import math
from typing import ClassVar

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.instruments.base import INFINITY, VirtualInstrument, register_command
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting, declare_inert

_POWER = "[:SENSe]:POWer[:DC]"
_POWER_RANGE = Number(steps=tuple(1.3 * 10.0**exponent for exponent in range(-7, 1)))
_ZERO = "[:SENSe]:CORRection:COLLect:ZERO"


class VirtualPm100(VirtualInstrument):
    identity = f"Thorlabs,PM100D,{VIRTUAL_SERIAL},2.7.0"
    sensor = "S120C,11223344,01-Jan-2024,1,18,289"
    settings: ClassVar = {
        "wavelength": Setting("[:SENSe]:CORRection:WAVelength", Number(400, 1100), 635.0),
        "averages": Setting("[:SENSe]:AVERage[:COUNt]", Number(1, 32_767, integer=True), 1, 100),
        "unit": Setting(f"{_POWER}:UNIT", Keyword("W DBM"), "W", "DBM"),
        "range": Setting(f"{_POWER}:RANGe[:UPPer]", _POWER_RANGE, 1.3e-3),
        "auto_range": Setting(f"{_POWER}:RANGe:AUTO", BOOLEAN, True),
        "relative": Setting(f"{_POWER}:REFerence:STATe", BOOLEAN, False, True),
        "low_pass": Setting(":INPut[:PDIode]:FILTer[:LPASs][:STATe]", BOOLEAN, True),
        **declare_inert(Number(0, 0), 0.0, "[:SENSe]:CORRection[:LOSS][:INPut][:MAGNitude]"),
    }
    # The sensor measures only power, does so continuously, and has no offset to zero.
    constant_replies: ClassVar = {f"{_ZERO}:STATe?": "0"} | dict.fromkeys(
        (":CONFigure[:SCALar][:POWer]", ":INITiate[:IMMediate]", ":ABORt", f"{_ZERO}[:INITiate]")
    )

    @register_command(":SYSTem:SENSor:IDN?")
    def query_sensor_identity(self) -> str:
        return self.sensor

    @register_command(":READ?", ":FETCh?", ":MEASure[:SCALar][:POWer]?")
    def measure_power(self) -> str:
        watts = float(self.circuit.sample_steady_state(self["averages"], 3e-3).mean())
        if not self["auto_range"]:
            step = self.circuit.compute_adc_step(self["range"], 16)
            watts = INFINITY if watts > self["range"] else round(watts / step) * step
        if self["unit"] == "DBM" and watts < 9e37:
            return f"{10 * math.log10(max(watts, 1e-12) / 1e-3):.8E}"
        return f"{watts:.8E}"

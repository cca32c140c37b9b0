"""Thorlabs PM100 optical power meters."""

from typing import Annotated, Literal

from pydantic import Field

from hwnoise.core.settings import Positive
from hwnoise.drivers.instruments.scpi import ScpiInstrument, Value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchTemplate, Meter, ModeName, ReadBack, Samples
from hwnoise.drivers.transport.visa import VisaSettings

_POWER_SENSOR_BIT = 1
_PHOTODIODE_TYPE = "1"
_SAMPLE_TIME = 3e-3
_TEMPLATE = """\
address = ""  # such as "USB0::0x1313::0x8078::<serial>::INSTR"
wavelength = 850.0  # nanometres
range = 1e-3  # the maximum power, in watts
"""


class PowerMeterSettings(VisaSettings):
    wavelength: Annotated[float, Field(ge=100, le=30_000)]
    """In nanometres."""
    range: Positive
    """The maximum power to measure, in watts."""
    averages: Annotated[int, Field(ge=1, le=10_000)] = 1
    bandwidth: Literal["high", "low"] = "high"
    """For a photodiode sensor; "low" is 15 Hz."""


class PowerMeter(ScpiInstrument, Meter):
    settings_type = PowerMeterSettings
    settings: PowerMeterSettings
    template = BenchTemplate(_TEMPLATE, full_scale=1e-3)
    model_pattern = r"^THORLABS[^,]*,\s*PM100"
    meter_unit = "W"
    usb_hint = f"it must use its USBTMC driver, not Thorlabs' TLPM; {ScpiInstrument.usb_hint}"
    _rail = 0.0

    def configure(self, mode: ModeName) -> ReadBack:
        self.write("*CLS")
        sensor = self.query("SYST:SENS:IDN?")
        fields = [field.strip() for field in sensor.split(",")]
        if not (len(fields) >= 6 and fields[-1].isdigit() and int(fields[-1]) & _POWER_SENSOR_BIT):
            raise self.build_error(f"has no power sensor: it reports {sensor[:80]!r}")
        settings: dict[str, Value] = {
            "SENS:POW:UNIT": "W",
            "SENS:CORR:WAV": self.settings.wavelength,
            "SENS:AVER:COUN": self.settings.averages,
            "SENS:POW:RANG:AUTO": False,
        }
        if fields[-3] == _PHOTODIODE_TYPE:
            settings["INP:PDI:FILT:LPAS:STAT"] = self.settings.bandwidth == "low"
        self.send_commands("CONF:POW")
        replies = self.undo({"SENS:POW:REF:STAT": False}) | self.apply(settings)
        # The ranges depend on the wavelength, so the range is set last.
        self.set_value("SENS:POW:RANG", self.settings.range)
        self._rail = self.query_number("SENS:POW:RANG?")
        return replies | {"SENS:POW:RANG": self._rail, "SYST:SENS:IDN": sensor}

    def read_samples(self, count: int) -> Samples:
        duration = self.settings.averages * _SAMPLE_TIME
        samples = self.read_points(count, lambda: self.query_numbers("READ?", 1, duration)[0], self._rail)
        self.check_errors()
        return samples.clip_values(-self._rail, self._rail)


DRIVER = Driver(meter=PowerMeter)

"""The quantities that a calibration reports, with their labels and units."""

from dataclasses import dataclass
from typing import NamedTuple

from hwnoise.device.neurons import Scale


class Quantity(NamedTuple):
    """A quantity with an interval. Its unit is response^response_power * drive^drive_power."""

    label: str
    response_power: int = 0
    drive_power: int = 0
    is_signed: bool = False

    def compute_scale_factor(self, drive: Scale, response: Scale) -> float:
        """Return the factor by which these scales multiply the quantity."""
        return abs(response.gain) ** self.response_power * abs(drive.gain) ** self.drive_power

    def format_unit(self, drive: Scale, response: Scale) -> str:
        unit = drive.unit if self.drive_power else response.unit
        power = self.drive_power or self.response_power
        if unit == "1" or not power:
            return ""
        return unit if power == 1 else f"{unit}²" if unit.isalpha() else f"({unit})²"


QUANTITIES = {
    "d_a": Quantity("D_A, additive", 2),
    "d_s": Quantity("D_S, linear (shot)", 1),
    "d_m": Quantity("D_M, multiplicative"),
    "d_drive": Quantity("drive noise", 0, 2),
    "d_floor": Quantity("meter noise floor", 2),
    "d_a_common": Quantity("common additive noise", 2),
    "d_m_common": Quantity("common multiplicative noise"),
    "common_share": Quantity("correlation across neurons"),
    "d_offset": Quantity("variance of offsets", 2),
    "d_gain": Quantity("variance of gains"),
    "dead_fraction": Quantity("fraction of dead neurons"),
    "d_drift": Quantity("drift between passes", 2),
    "d_bias_drift": Quantity("bias drift between passes", 0, 2),
    "reference_drift": Quantity("reference drift, late minus early", 1, is_signed=True),
    "hysteresis": Quantity("hysteresis, down minus up", 1, is_signed=True),
    "synapse_rms_error": Quantity("rms synapse error / full scale"),
    "stuck_off": Quantity("fraction of cells stuck low"),
    "stuck_on": Quantity("fraction of cells stuck high"),
}
DIAGNOSTIC_LABELS = {
    "dark": "dark level",
    "misfit": "rms misfit of the law",
    "p_value": "p-value of the misfit",
    "lag_one": "lag-1 correlation",
    "excess_kurtosis": "excess kurtosis",
    "spectral_slope": "spectral slope",
    "bandwidth": "bandwidth, Hz",
    "rise_time": "rise time, s",
    "adc_step": "ADC step",
    "dac_bits": "DAC bits",
}
"""The quantities without an interval."""


@dataclass(frozen=True)
class Units:
    """Both scales convert normalised units to physical units."""

    drive: Scale
    response: Scale
    are_readings_physical: bool

    @property
    def normalised_to_readings(self) -> tuple[Scale, Scale]:
        return (self.drive, self.response) if self.are_readings_physical else (Scale(), Scale())

    def compute_factors(self, name: str) -> tuple[float, float]:
        """Return the factors from the readings' units to normalised and to physical units, for a quantity."""
        factor = QUANTITIES[name].compute_scale_factor(self.drive, self.response)
        return (1 / factor, 1.0) if self.are_readings_physical else (1.0, factor)

"""A generic laser driver and a generic bias supply. They imitate no particular model."""

from typing import ClassVar

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.instruments.base import VirtualInstrument
from hwnoise.virtual.instruments.settings import BOOLEAN, Number, Setting

NOMINAL_LASER_POWER = 0.01
"""The watts at which the element has its nominal response."""


class VirtualLaser(VirtualInstrument):
    """It starts on, as if set manually, so that a bench file without its control also has light."""

    identity = f"hwnoise,Laser driver,{VIRTUAL_SERIAL},1"
    settings: ClassVar = {
        "level": Setting("[:SOURce]:POWer[:LEVel]", Number(0, 0.05), 0.0, NOMINAL_LASER_POWER),
        "output": Setting(":OUTPut[:STATe]", BOOLEAN, False, True),
    }

    def update_outputs(self) -> None:
        self.circuit.set_power_ratio(self["output"] * self["level"] / NOMINAL_LASER_POWER)


class VirtualBiasSupply(VirtualInstrument):
    identity = f"hwnoise,Bias supply,{VIRTUAL_SERIAL},1"
    settings: ClassVar = {
        "level": Setting("[:SOURce]:VOLTage[:LEVel]", Number(-10, 10), 0.0),
        "output": Setting(":OUTPut[:STATe]", BOOLEAN, False),
    }

    def update_outputs(self) -> None:
        self.circuit.bias_level = self["output"] * self["level"]

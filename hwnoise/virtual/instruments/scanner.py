"""A generic scanning multimeter on the electrodes of a network. It imitates no particular model."""

from typing import ClassVar

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.electrode_circuit import ElectrodeCircuit
from hwnoise.virtual.instruments.base import VirtualInstrument, register_command


class VirtualScanner(VirtualInstrument):
    identity = f"hwnoise,Scanning multimeter,{VIRTUAL_SERIAL},1"
    settings: ClassVar = {}
    circuit: ElectrodeCircuit

    @register_command(":READ?")
    def query_readings(self) -> str:
        return ",".join(f"{value:+.6E}" for value in self.circuit.read_electrodes())

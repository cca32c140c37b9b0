"""A virtual switch matrix with the ROUTe commands of Keysight's 34980A."""

import re
from collections.abc import Collection

from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.virtual.circuit import Circuit
from hwnoise.virtual.instruments.base import VirtualInstrument, register_command
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError


class VirtualMatrix(VirtualInstrument):
    identity = f"Agilent Technologies,34980A,{VIRTUAL_SERIAL},2.51-2.43-2.07-1.05"

    def __init__(self, circuit: Circuit, channels: Collection[int], closed_channels: set[int]) -> None:
        """The relays modify `closed_channels`, which the circuit reads."""
        super().__init__(circuit)
        self._channels, self.closed_channels = set(channels), closed_channels
        self.hot_switch_count = 0
        """The number of commands that switched relays while the source was on."""

    def _parse_channels(self, arguments: tuple[Argument, ...]) -> list[int]:
        if not (match := re.fullmatch(r"\(@(\d+(?:,\d+)*)\)", ",".join(map(str, arguments)))):
            raise ScpiError(-104, "Data type error")
        channels = [int(text) for text in match[1].split(",")]
        if not self._channels.issuperset(channels):
            raise ScpiError(-222, "Data out of range")
        return channels

    @register_command(":ROUTe:CLOSe", args=(True,))
    @register_command(":ROUTe:OPEN", args=(False,))
    def switch_channels(self, is_closed: bool, *arguments: Argument) -> None:
        channels = self._parse_channels(arguments)
        self.hot_switch_count += bool(self.circuit.is_enabled)
        (self.closed_channels.update if is_closed else self.closed_channels.difference_update)(channels)

    @register_command(":ROUTe:CLOSe?", args=(True,))
    @register_command(":ROUTe:OPEN?", args=(False,))
    def query_channels(self, is_closed: bool, *arguments: Argument) -> str:
        states = (
            (channel in self.closed_channels) == is_closed for channel in self._parse_channels(arguments)
        )
        return ",".join(str(int(state)) for state in states)

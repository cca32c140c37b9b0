"""The bench of parallel channels: the table [channels]."""

from collections.abc import Mapping
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.drivers.bench.kind import BenchKind, InstrumentSpec
from hwnoise.drivers.bench.station import Role
from hwnoise.drivers.bench_file import Limits
from hwnoise.drivers.parallel.cells import FrameCells, FrameCellSettings
from hwnoise.drivers.parallel.neurons import FrameNeurons
from hwnoise.drivers.parallel.roles import ChannelSettings, FrameInstrument
from hwnoise.drivers.parallel.station import SOURCE_NAME, FrameStation
from hwnoise.drivers.roles import BenchContext


class ChannelBench(BenchKind):
    fixed_settings = ("channel_count", "cell")

    channels: ChannelSettings
    synapses: FrameCellSettings | None = None

    def assign_roles(self, instrument_names: list[str]) -> dict[str, Role]:
        return {SOURCE_NAME: "source"}

    def check_instruments(self, specs: Mapping[str, InstrumentSpec]) -> None:
        source = specs[SOURCE_NAME]
        if not issubclass(source.driver_class, FrameInstrument):
            raise InputError(f"[channels] needs a source of frames, but a {source.table['driver']} is not.")
        source.limits.check_levels("channels.drive", *self.channels.drive)

    def get_timing(self, limits: Limits) -> ChannelSettings:
        return self.channels

    def create_station(self, context: BenchContext, instruments: Mapping[str, Any]) -> FrameStation:
        return FrameStation(instruments[SOURCE_NAME])

    def build_device(self, name: str, station: FrameStation, keys: KeySource) -> Device:
        neurons = FrameNeurons(station, keys)
        if self.synapses is None:
            return Device(name, station.origin, keys, neurons=neurons)
        synapses = CellSynapses(FrameCells(neurons, self.synapses), self.synapses)
        details = {"synapses": self.synapses.model_dump(mode="json")}
        return Device(name, station.origin, keys, neurons=neurons, synapses=synapses, details=details)

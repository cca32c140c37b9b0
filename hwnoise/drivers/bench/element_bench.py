"""The bench of one element between a source and a meter: the tables [neurons] and [synapses]."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.drivers.bench.cells import build_cells
from hwnoise.drivers.bench.element_station import ElementStation
from hwnoise.drivers.bench.kind import BenchKind, InstrumentSpec
from hwnoise.drivers.bench.neurons import BenchNeurons
from hwnoise.drivers.bench.station import Role
from hwnoise.drivers.bench_file import (
    CellSettings,
    Limits,
    MemristorSettings,
    NeuronSettings,
    parse_cell_settings,
)
from hwnoise.drivers.roles import BenchContext, Meter, Sweeper


class ElementSettings(NeuronSettings):
    source: str = "source"
    """The name of the instrument that drives the element."""
    meter: str | None = None
    """The name of the instrument that reads it. The default is "meter" if that exists, or else the source."""

    def get_meter_name(self, instrument_names: Collection[str]) -> str:
        return self.meter or ("meter" if "meter" in instrument_names else self.source)


class ElementBench(BenchKind):
    fixed_settings = ("source", "meter", "cell")

    neurons: ElementSettings
    synapses: Annotated[CellSettings | None, BeforeValidator(parse_cell_settings)] = None

    def assign_roles(self, instrument_names: list[str]) -> dict[str, Role]:
        return {self.neurons.get_meter_name(instrument_names): "meter", self.neurons.source: "source"}

    def check_limits(self, limits: Limits) -> None:
        limits.check_levels("neurons.drive", *self.neurons.drive)
        if isinstance(cell := self.synapses, MemristorSettings):
            limits.check_levels("synapses.set_voltage", *cell.set_voltage)
            limits.check_levels("synapses.reset_voltage", cell.reset_voltage)
            limits.check_levels("synapses.read_voltage", cell.read_voltage)

    def check_instruments(self, specs: Mapping[str, InstrumentSpec]) -> None:
        source, meter = specs[self.neurons.source], specs[self.neurons.get_meter_name(specs)]
        self.check_limits(source.limits)
        if meter is source and not issubclass(source.driver_class, Meter):
            raise InputError(f"A [meter] is needed, since a {source.table['driver']} does not measure.")
        is_smu = issubclass(source.driver_class, Sweeper) and source.driver_class.is_source_measure_unit
        if isinstance(self.synapses, MemristorSettings) and not (is_smu and meter is source):
            raise InputError("Memristor synapses need a source-measure unit as [source], and no [meter].")

    def get_timing(self, limits: Limits) -> NeuronSettings:
        return self.neurons

    def get_cell_settings(self) -> CellSettings | None:
        return self.synapses

    def create_station(self, context: BenchContext, instruments: Mapping[str, Any]) -> ElementStation:
        source_name, meter_name = self.neurons.source, self.neurons.get_meter_name(instruments)
        return ElementStation(source_name, instruments[source_name], instruments[meter_name])

    def build_device(self, name: str, station: ElementStation, keys: KeySource) -> Device:
        neurons = BenchNeurons(station, keys)
        if self.synapses is None:
            return Device(name, station.origin, keys, neurons=neurons)
        synapses = CellSynapses(build_cells(neurons, self.synapses), self.synapses)
        details = {"synapses": self.synapses.model_dump(mode="json")}
        return Device(name, station.origin, keys, neurons=neurons, synapses=synapses, details=details)

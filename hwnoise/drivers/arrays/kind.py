"""The bench of a memristor array, a source-measure unit and a switch matrix: the table [array]."""

from collections.abc import Mapping
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.arrays.probe import ArrayProbe
from hwnoise.drivers.arrays.settings import CHANNEL_TABLES, ArraySettings
from hwnoise.drivers.arrays.station import ArrayStation
from hwnoise.drivers.arrays.switched_crossbar import SwitchedCrossbar
from hwnoise.drivers.bench.kind import BenchKind, InstrumentSpec
from hwnoise.drivers.bench.station import Role
from hwnoise.drivers.bench_file import Limits, NeuronSettings
from hwnoise.drivers.roles import BenchContext, Sweeper, SwitchMatrix


class ArrayBench(BenchKind):
    fixed_settings = ("source", "matrix", "cell", "capacity", *CHANNEL_TABLES)

    array: ArraySettings

    def assign_roles(self, instrument_names: list[str]) -> dict[str, Role]:
        return {self.array.source: "source"}

    def check_instruments(self, specs: Mapping[str, InstrumentSpec]) -> None:
        array, source = self.array, specs[self.array.source]
        if not (issubclass(source.driver_class, Sweeper) and source.driver_class.is_source_measure_unit):
            raise InputError(
                f"An array needs a source-measure unit as its source, not a {source.table['driver']}."
            )
        has_matrix = array.matrix in specs and issubclass(specs[array.matrix].driver_class, SwitchMatrix)
        if array.list_channels() and not has_matrix:
            raise InputError(
                f"The switch matrix is missing: add [instruments.{array.matrix}], a scpi_matrix."
            )
        source.limits.check_levels("array.set_voltage", *array.set_voltage)
        source.limits.check_levels("array.reset_voltage", array.reset_voltage)
        source.limits.check_levels("array.read_voltage", array.read_voltage)
        cell_count = array.shape[1] if array.readout == "line" else 1
        current = abs(array.read_voltage) * array.conductance[1] * cell_count
        if source.limits.compliance and current >= source.limits.compliance:
            raise InputError(
                f"readout={array.readout} draws up to {current:.3g} A, which reaches "
                f"limits.compliance={source.limits.compliance:g}; reduce read_voltage={array.read_voltage:g}."
            )

    def get_timing(self, limits: Limits) -> NeuronSettings:
        return NeuronSettings(drive=limits.output, slot_time=self.array.slot_time)

    def get_cell_settings(self) -> ArraySettings:
        return self.array

    def create_station(self, context: BenchContext, instruments: Mapping[str, Any]) -> ArrayStation:
        return ArrayStation(self.array, instruments[self.array.source], instruments.get(self.array.matrix))

    def build_device(self, name: str, station: ArrayStation, keys: KeySource) -> Device:
        crossbar, details = (
            SwitchedCrossbar(station),
            {"array": self.array.model_dump(mode="json", exclude={"capacity"})},
        )
        mapping = crossbar.extract_mapping(self.array)
        device = Device(name, station.origin, keys, crossbar=crossbar, mapping=mapping, details=details)
        device.cell_probe = ArrayProbe(crossbar)
        return device

"""The base class of a kind of bench: the tables of a bench file that turn named instruments into a device."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from hwnoise.core.settings import Settings
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.station import Role, Station
from hwnoise.drivers.bench_file import CellSettings, Limits, NeuronSettings
from hwnoise.drivers.roles import BenchContext, Instrument


@dataclass(frozen=True)
class InstrumentSpec:
    """A validated instrument table."""

    role: Role
    driver_class: Any
    settings: Settings
    limits: Limits
    table: dict[str, Any]
    label: str


class BenchKind(Settings):
    """Each field is one top-level table of the bench file.

    Register a subclass in the entry-point group `hwnoise.bench_kinds`, under the name of the table that
    identifies it. Limits, controls, logging, shutdown and the guard process need no code in it.
    """

    fixed_settings: ClassVar[tuple[str, ...]] = ()
    """The entries that a device setting cannot override, such as the names of instruments."""

    @abstractmethod
    def assign_roles(self, instrument_names: list[str]) -> dict[str, Role]:
        """Return the role of each instrument that this bench uses. The file has `instrument_names`."""

    @abstractmethod
    def build_device(self, name: str, station: Any, keys: KeySource) -> Device:
        """Return a device whose parts use `station`, the result of `create_station`. Send nothing."""

    def check_instruments(self, specs: Mapping[str, InstrumentSpec]) -> None:
        """Raise `InputError` if a driver lacks a capability, or a level exceeds an instrument's limits."""

    def get_timing(self, limits: Limits) -> NeuronSettings:
        """Return the drive range and slot time for which the drivers configure their instruments."""
        return NeuronSettings(drive=limits.output, slot_time=0.02)

    def get_cell_settings(self) -> CellSettings | None:
        """Return the cell that the source programs, if any."""
        return None

    def create_station(self, context: BenchContext, instruments: Mapping[str, Instrument]) -> Station:
        """Return an empty station, to which the builder adds `instruments` and the controls."""
        return Station(context)

    def list_overridable_settings(self) -> dict[str, str]:
        """Return the table of each entry that a device setting may override."""
        tables = {name: table for name, table in self if isinstance(table, Settings)}
        entries = {
            entry: name for name, table in reversed(tables.items()) for entry in type(table).model_fields
        }
        return {entry: name for entry, name in entries.items() if entry not in self.fixed_settings}

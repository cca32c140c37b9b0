"""The kinds of bench file whose recurrence is physical: [delay_loop] and [electrodes]."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.kind import BenchKind, InstrumentSpec
from hwnoise.drivers.bench.station import Role
from hwnoise.drivers.bench_file import Limits
from hwnoise.drivers.reservoirs.masked_source import ElectrodeSource, LoopSource
from hwnoise.drivers.reservoirs.resampling import compute_read_offsets
from hwnoise.drivers.reservoirs.settings import ElectrodeSettings, LoopSettings, ReservoirSettings
from hwnoise.drivers.reservoirs.station import ReservoirStation
from hwnoise.drivers.roles import BenchContext, Meter


class _ReservoirBench(BenchKind):
    fixed_settings = ("source", "meter", "meters")

    @abstractmethod
    def get_table(self) -> tuple[ReservoirSettings, tuple[str, ...]]:
        """Return the settings, and the names of the meters."""

    def assign_roles(self, instrument_names: list[str]) -> dict[str, Role]:
        settings, meter_names = self.get_table()
        roles: dict[str, Role] = dict.fromkeys(meter_names, "meter")
        return roles | {settings.source: "source"}

    def check_instruments(self, specs: Mapping[str, InstrumentSpec]) -> None:
        settings, meter_names = self.get_table()
        source = specs[settings.source]
        source.limits.check_levels("drive", *settings.drive)
        can_measure = issubclass(source.driver_class, Meter) and getattr(source.settings, "read", True)
        if settings.source in meter_names and not can_measure:
            raise InputError(f"{settings.source} cannot be a meter, because it does not measure.")

    def get_timing(self, limits: Limits) -> ReservoirSettings:
        return self.get_table()[0]

    def create_station(self, context: BenchContext, instruments: Mapping[str, Any]) -> ReservoirStation:
        settings, meter_names = self.get_table()
        meters = [instruments[name] for name in meter_names]
        return ReservoirStation(settings.source, instruments[settings.source], meters)


class LoopBench(_ReservoirBench):
    delay_loop: LoopSettings

    def get_table(self) -> tuple[ReservoirSettings, tuple[str, ...]]:
        return self.delay_loop, (self.delay_loop.meter,)

    def create_station(self, context: BenchContext, instruments: Mapping[str, Any]) -> ReservoirStation:
        station = super().create_station(context, instruments)
        if station.mode_name != "waveform" or station.channel_count != 1:
            raise InputError(
                "A delay loop needs an arbitrary waveform generator and one channel of a triggered recorder, "
                f"not {station.source.name} and {station.channel_count} of {station.meters[0].name}."
            )
        return station

    def build_device(self, name: str, station: ReservoirStation, keys: KeySource) -> Device:
        settings, model = self.delay_loop, self.delay_loop.build_model()
        read_offsets = compute_read_offsets(settings.samples_per_slot, settings.settle)
        # Only what the bench file determines. Calibration measures the rest.
        layout = model.model_dump(mode="json", include={"node_count", "input_count", "mask", "mask_seed"}) | {
            "samples_per_node": settings.samples_per_slot,
            "read_offset": round(settings.samples_per_slot - 1 - float(read_offsets.mean())),
        }
        source = LoopSource(station, settings, model)
        return Device(name, station.origin, keys, state_source=source, details={"loop": layout})


class ElectrodeBench(_ReservoirBench):
    electrodes: ElectrodeSettings

    def get_table(self) -> tuple[ReservoirSettings, tuple[str, ...]]:
        return self.electrodes, self.electrodes.meters

    def build_device(self, name: str, station: ReservoirStation, keys: KeySource) -> Device:
        return Device(name, station.origin, keys, state_source=ElectrodeSource(station, self.electrodes))

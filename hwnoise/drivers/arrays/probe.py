"""The `CellProbe` of an array behind a switch matrix."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.cell_probe import CellIndex, CellProbe
from hwnoise.device.keys import Key, derive_key
from hwnoise.drivers.arrays.journal import Arrays
from hwnoise.drivers.arrays.switched_crossbar import SwitchedCrossbar


def _mask_currents(sweep: Arrays) -> Array:
    return np.where(sweep["flags"] > 0, np.nan, sweep["currents"])


class ArrayProbe(CellProbe):
    def __init__(self, crossbar: SwitchedCrossbar) -> None:
        self._crossbar, self._station, settings = crossbar, crossbar.station, crossbar.station.settings
        self.shape, self.conductance, self._read_count = settings.shape, settings.conductance, settings.reads
        self.read_voltage, self.reset_voltage = settings.read_voltage, settings.reset_voltage
        self.set_voltage = settings.set_voltage

    def check_voltages(self, name: str, *volts: float) -> None:
        self._station.context.limits.check_levels(name, *volts)

    def _run_sweep(self, kind: str, cell: CellIndex, volts: Array, key: Key) -> Array:
        self._crossbar.loaded_key = None
        return _mask_currents(self._crossbar.run_sweep(kind, key, cell[0], [cell[1]], volts))

    def sweep_voltage(self, cell: CellIndex, volts: Array, key: Key) -> Array:
        is_reading = np.abs(volts).max() <= abs(self.read_voltage)
        with self._station.isolate_after_use():
            return self._run_sweep("read" if is_reading else "write", cell, volts, key)

    def apply_pulses(self, cell: CellIndex, volts: Array, key: Key) -> Array:
        levels = np.full((len(volts), 2 + self._read_count), self.read_voltage)
        levels[:, 0], levels[:, 1] = volts, 0.0
        size = (
            1
            if self._crossbar.is_guarded
            else max(1, (self._station.source.sweep_memory - 1) // levels.shape[1])
        )
        currents = []
        with self._station.isolate_after_use():
            for start in range(0, len(volts), size):
                batch, batch_key = levels[start : start + size], derive_key(key, start)
                if has_pulses := batch[:, 0].any():
                    readings = self._run_sweep("write", cell, batch.ravel(), batch_key)
                if self._crossbar.is_guarded or not has_pulses:
                    batch = np.where(np.arange(batch.shape[1]) > 1, batch, 0.0)
                    readings = self._run_sweep("read", cell, batch.ravel(), derive_key(batch_key, "read"))
                currents.append(readings.reshape(batch.shape)[:, 2:].mean(axis=1))
        return np.concatenate(currents) / self.read_voltage

    def program_cell(self, cell: CellIndex, level: float, key: Key) -> bool:
        self._crossbar.loaded_key = None
        with self._station.isolate_after_use():
            return not self._crossbar.program_cell(*cell, level, key)[1]

    def wait_until(self, deadline: float) -> float:
        clock = self._station.context.clock
        clock.wait_until(deadline)
        return clock.get_time()

    def estimate_duration(self, pulse_count: int, wait_time: float) -> float:
        wait_time *= not self._station.context.clock.is_virtual
        if self._crossbar.is_guarded:
            return wait_time + pulse_count * self._crossbar.estimate_sweep_time(2 * (2 + self._read_count), 2)
        return wait_time + self._crossbar.estimate_sweep_time(pulse_count * (2 + self._read_count), 1)

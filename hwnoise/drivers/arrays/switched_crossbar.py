"""A memristor array behind a switch matrix: write-verify of each cell, and products from its currents."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from hwnoise.core.formatting import format_duration
from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProductReadings
from hwnoise.device.keys import Key, derive_key
from hwnoise.drivers.arrays.journal import Arrays
from hwnoise.drivers.arrays.logged_crossbar import MISSED, NEGATIVE, SHORTED, LoggedCrossbar, LoggedTile
from hwnoise.drivers.arrays.station import ArrayStation
from hwnoise.drivers.bench.safety import defer_signals
from hwnoise.drivers.bench.write_verify import TYPICAL_PULSE_COUNT, program_level

_SWEEP_OVERHEAD, _SWITCH_TIME = 0.02, 0.15
"""Approximate seconds on real instruments: per sweep, and per change of the relays with the source off."""
_VIRTUAL_SWEEP_TIME, _VIRTUAL_SLOT_TIME, _VIRTUAL_SWITCH_TIME = 1e-3, 2e-5, 3e-3
_MAX_DRIFT = 3.0
"""After an interruption, a cell is written again if it has moved by this multiple of the tolerance."""


class _CellFaultError(Exception):
    """Stops the pulses of a cell whose readings are not those of a resistor."""

    def __init__(self, code: int, level: float) -> None:
        self.code, self.level = code, level


class SwitchedCrossbar(LoggedCrossbar):
    has_signed_weights = False
    station: ArrayStation

    def __init__(self, station: ArrayStation) -> None:
        super().__init__(station)
        self._settings = settings = station.settings
        self.max_shape = settings.shape
        low, high = station.context.limits.output
        self.has_signed_inputs = settings.readout == "cell" and low <= -settings.read_voltage <= high
        self.is_guarded = bool(settings.input_guard_channels or settings.output_guard_channels)
        self._verify_volts = np.full(2 * settings.reads, settings.read_voltage)

    def run_sweep(
        self,
        kind: str,
        key: Key,
        output: int,
        inputs: Collection[int],
        volts: Array,
        tile: LoggedTile | None = None,
    ) -> Arrays:
        def measure_sweep() -> dict[str, Any]:
            if tile is not None:
                tile.ensure_loaded()
            self.station.on_key(key)
            start_time = self.station.context.clock.get_time()
            samples = self.station.sweep_lines(output, inputs, volts, is_guarded=kind == "read")
            readings = {"currents": samples.values, "flags": samples.flags, "start_time": start_time}
            return {"output": output, "inputs": list(inputs), "volts": volts, **readings}

        if kind != "write":
            return self.journal.run_once(kind, key, measure_sweep)
        with defer_signals():  # a pulse that was sent but not logged would be repeated by a resume
            return self.journal.run_once(kind, key, measure_sweep)

    def _convert_currents(self, currents: Array | float, input_sums: Array | float) -> Array:
        """Return the sums of inputs times levels, from the currents of inputs whose sums are `input_sums`."""
        low, high = self._settings.conductance
        return np.asarray((currents / self._settings.read_voltage - low * input_sums) / (high - low))

    def _evaluate_verification(self, sweep: Arrays) -> Array:
        """Return two independent readings of the level at the end of `sweep`, or raise on a fault."""
        currents, flags = (sweep[name][-len(self._verify_volts) :] for name in ("currents", "flags"))
        levels = self._convert_currents(currents.reshape(2, -1).mean(axis=1), 1.0)
        if flags.any():
            raise _CellFaultError(SHORTED, levels[1])
        if levels.max() < self._convert_currents(0.0, 1.0) - _MAX_DRIFT * self._settings.tolerance:
            raise _CellFaultError(NEGATIVE, levels[1])
        return levels

    def program_cell(self, output: int, index: int, target: float, key: Key) -> tuple[float, int, int]:
        """Return the cell's stored level, its fault code and its pulse count."""
        pulse_count = 0

        def send_pulse(volts: float) -> Array:
            nonlocal pulse_count
            pulse_key, pulse_count = derive_key(key, output, index, pulse_count), pulse_count + 1
            # With guards, the pulse and its verification need different relays.
            levels = np.array([volts, 0.0, *([] if self.is_guarded else self._verify_volts)])
            sweep = self.run_sweep("write", pulse_key, output, [index], levels)
            if self.is_guarded:
                sweep = self.run_sweep(
                    "read", derive_key(pulse_key, "verify"), output, [index], self._verify_volts
                )
            return self._evaluate_verification(sweep)

        try:
            level, is_verified = program_level(target, self._settings, send_pulse)
        except _CellFaultError as fault:
            return fault.level, fault.code, pulse_count
        return level, 0 if is_verified else MISSED, pulse_count

    def write_tile(self, levels: Array, key: Key) -> LoggedTile:
        with self.station.isolate_after_use():
            results = [
                self.program_cell(output, index, level, key)
                for (output, index), level in np.ndenumerate(levels)
            ]
        stored, faults, pulse_counts = np.array(results).T.reshape(3, *levels.shape)
        return LoggedTile(self, levels, key, stored, faults.astype(int), int(pulse_counts.sum()))

    def restore_tile(self, tile: LoggedTile) -> None:
        key, changed_count = derive_key(tile.key, "restore", self.journal.count_entries("read")), 0
        for output, index in np.argwhere(tile.faults <= MISSED).tolist():
            sweep = self.run_sweep(
                "read", derive_key(key, output, index), output, [index], self._verify_volts
            )
            level, target = self._convert_currents(sweep["currents"].mean(), 1.0), tile.levels[output, index]
            if (
                min(abs(level - tile.stored[output, index]), abs(level - target))
                > _MAX_DRIFT * self._settings.tolerance
            ):
                changed_count += 1
                tile.pulse_count = (tile.pulse_count or 0) + self.program_cell(output, index, target, key)[2]
        if changed_count:
            self.report_event(
                f"{changed_count:,} cells changed during the interruption, and were written again."
            )

    def read_products(self, tile: LoggedTile, inputs: Array, key: Key) -> ProductReadings:
        list_sweeps = self._list_cell_sweeps if self._settings.readout == "cell" else self._list_line_sweeps
        sweeps, output_count = list_sweeps(inputs), len(tile.levels)
        sums, is_flagged = np.zeros((2, len(inputs), output_count))
        with self.station.isolate_after_use():
            for output, (lines, rows, drives, significances) in itertools.product(
                range(output_count), sweeps
            ):
                volts = drives * self._settings.read_voltage
                sweep = self.run_sweep("read", derive_key(key, output, *lines), output, lines, volts, tile)
                np.add.at(
                    sums[:, output],
                    rows,
                    significances * self._convert_currents(sweep["currents"], drives * len(lines)),
                )
                is_flagged[rows[sweep["flags"] > 0], output] = 1
        return ProductReadings(sums, is_flagged.mean(axis=1))

    def _list_cell_sweeps(self, inputs: Array) -> list[tuple[list[int], Array, Array, Array]]:
        """Return each sweep's input lines, and the vector index, drive and significance of its readings."""
        return [
            ([index], rows, column[rows], np.ones(len(rows)))
            for index, column in enumerate(inputs.T)
            if len(rows := np.flatnonzero(column))
        ]

    def _list_line_sweeps(self, inputs: Array) -> list[tuple[list[int], Array, Array, Array]]:
        """One source has one voltage, so each bit of the inputs is a pattern of connected lines."""
        max_code = 2**self._settings.input_bits - 1
        codes, readings = np.rint(inputs * max_code).astype(int), defaultdict(list)
        for row, bit in np.ndindex(len(inputs), self._settings.input_bits):
            if lines := tuple(np.flatnonzero(codes[row] >> bit & 1).tolist()):
                readings[lines].append((row, 2**bit))
        sweeps: list[Any] = [(list(lines), *np.array(pairs).T) for lines, pairs in readings.items()]
        return [(lines, rows, np.ones(len(rows)), weights / max_code) for lines, rows, weights in sweeps]

    def estimate_sweep_time(self, slot_count: int, switch_count: float) -> float:
        context = self.station.context
        if context.clock.is_virtual:
            return _VIRTUAL_SWEEP_TIME + slot_count * _VIRTUAL_SLOT_TIME + switch_count * _VIRTUAL_SWITCH_TIME
        slot_time = context.timing.slot_time + self.station.source.point_overhead
        return _SWEEP_OVERHEAD + slot_count * slot_time + switch_count * _SWITCH_TIME

    def describe_cost(self, tile_count: int, cell_count: int) -> str:
        settings = self._settings
        pulse_count = min(TYPICAL_PULSE_COUNT, settings.max_pulses)
        pulse_time = self.estimate_sweep_time(settings.pulse_slots, 2 if self.is_guarded else 1 / pulse_count)
        if settings.readout == "cell":
            switch_time, vector_time = (
                self.estimate_sweep_time(0, 1),
                self.estimate_sweep_time(1, 0) - self.estimate_sweep_time(0, 0),
            )
            write_time, read_time = pulse_count * pulse_time + switch_time, cell_count * vector_time
        else:
            write_time, sweep_count = (
                pulse_count * pulse_time,
                tile_count * self.max_shape[0] * settings.input_bits,
            )
            read_time = sweep_count * self.estimate_sweep_time(1, 1)
        reading = f", plus up to {format_duration(read_time)} per input vector" if read_time else ""
        return (
            f"{cell_count:,} cell writes in {tile_count:,} tiles: about {cell_count * pulse_count:,} "
            f"pulses and at most {cell_count * settings.max_pulses:,}, "
            f"about {format_duration(cell_count * write_time)}{reading}."
        )

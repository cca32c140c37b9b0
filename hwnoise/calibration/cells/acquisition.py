"""The plan and the measurements of a characterisation on a bench."""

import logging
import math
from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, TypedDict

import numpy as np
from pydantic import Field, SkipValidation

from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_duration
from hwnoise.core.settings import Positive, Settings
from hwnoise.core.types import Array
from hwnoise.device.cell_probe import CellIndex, CellProbe
from hwnoise.device.keys import Key, derive_key
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Output, Plan

_DEFAULT_CELL_COUNT = 8
_WEAK_SET_FRACTION, _WEAK_RESET_FRACTION = 0.02, 0.48
"""The default pulses of a ramp: within the range of `set_voltage`, and as a fraction of `reset_voltage`."""
_POINTS_PER_BRANCH, _READ_POINTS = 40, 8
_RETENTION_READS = 4
_STEPS_PER_DECADE, _CYCLES_PER_CALL = 4, 5000
_TYPICAL_WRITE_PULSES = 7
_Index = Annotated[int, Field(ge=0)]


class CharacterisationSettings(Settings):
    cells: Annotated[tuple[tuple[_Index, _Index], ...], Field(min_length=1, max_length=4096)] | None = None
    """The (output, input) index of each cell to measure. The default is eight cells spread over the array."""
    iv_loops: Annotated[int, Field(ge=0, le=1000)] = 1
    """The number of I-V loops per cell."""
    ramps: Annotated[int, Field(ge=0, le=1000)] = 2
    """The number of pulse ramps per cell and polarity."""
    pulses: Annotated[int, Field(ge=8, le=10_000)] = 100
    """The number of pulses in each ramp."""
    potentiation_voltage: float | None = None
    """The pulse that raises the conductance, in volts. The default is just above the bench's weakest set
    pulse."""
    depression_voltage: float | None = None
    """The pulse that lowers the conductance, in volts. The default is 0.48 of the bench's reset voltage."""
    retention_times: Annotated[tuple[Positive, ...], Field(max_length=1000)] = (10.0, 30.0, 100.0)
    """The times after programming at which the cells are read, in seconds."""
    cycles: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The number of set and reset cycles of the endurance test, which wears the first cell."""
    twin: SkipValidation[str | PathLike[str] | None] = None
    """The path of an array's twin, whose content the new twin includes."""


class CharacterisationOptions(TypedDict, total=False):
    """The fields of `CharacterisationSettings`, for editors."""

    cells: Sequence[tuple[int, int]] | None
    iv_loops: int
    ramps: int
    pulses: int
    potentiation_voltage: float | None
    depression_voltage: float | None
    retention_times: Sequence[float]
    cycles: int
    twin: str | PathLike[str] | None


def _build_loop(probe: CellProbe) -> Array:
    """Return the voltages from 0 to the strongest set, to the reset and back, dense around the readings."""
    branches = []
    for peak in (probe.set_voltage[1], probe.reset_voltage):
        read_voltage = math.copysign(probe.read_voltage, peak)
        rise = np.r_[
            np.linspace(0, read_voltage, _READ_POINTS, endpoint=False),
            np.linspace(read_voltage, peak, _POINTS_PER_BRANCH),
        ]
        branches += [rise, rise[-2:0:-1]]
    return np.concatenate([*branches, [0.0]])


def build_cell_plan(probe: CellProbe, options: dict[str, Any], twin: dict[str, Any] | None) -> Plan:
    count = min(_DEFAULT_CELL_COUNT, math.prod(probe.shape))
    spread_cells = np.unravel_index(
        np.linspace(0, math.prod(probe.shape) - 1, count).astype(int), probe.shape
    )
    cells = np.array(options["cells"] or np.transpose(spread_cells))
    if (is_outside := (cells >= probe.shape).any(axis=1)).any():
        raise InputError(
            f"cells has {cells[is_outside][0].tolist()}, outside the array of shape {probe.shape}."
        )
    if len(np.unique(cells, axis=0)) < len(cells):
        raise InputError(f"cells lists a cell twice: {cells.tolist()}.")
    defaults = {
        "potentiation_voltage": float(np.interp(_WEAK_SET_FRACTION, (0, 1), probe.set_voltage)),
        "depression_voltage": _WEAK_RESET_FRACTION * probe.reset_voltage,
    }
    settings: dict[str, Any] = {
        name: defaults.get(name) if value is None else value
        for name, value in options.items()
        if name != "cells"
    }
    for name in defaults:
        probe.check_voltages(name, settings[name])
    settings |= {"retention_times": sorted(set(options["retention_times"])), "twin": twin}
    settings |= {"conductance": probe.conductance, "unit": "S", "read_voltage": probe.read_voltage}
    inputs, outputs = {"cells": Input(cells, ("cell", "axis"), description="The output and the input")}, {}
    if settings["iv_loops"]:
        inputs["iv_voltage"] = Input(volts := _build_loop(probe), ("iv_point",), "V")
        outputs["iv"] = Output(
            (len(cells) * settings["iv_loops"], len(volts)), ("iv_loop", "iv_point"), unit="A"
        )
    for name in ("potentiation", "depression") if settings["ramps"] else ():
        outputs[name] = Output(
            (len(cells) * settings["ramps"], settings["pulses"] + 1), ("ramp", "pulse"), unit="S"
        )
    if times := settings["retention_times"]:
        shape, dims = (len(cells), len(times) + 1), ("cell", "retention_step")
        outputs["retention"], outputs["retention_time"] = (
            Output(shape, dims, unit="S"),
            Output(shape, dims, unit="s"),
        )
        outputs["retention_variance"] = Output(shape, dims, unit="S²", description="Of each reading")
    if cycle_count := settings["cycles"]:
        steps = np.geomspace(
            1, max(2, cycle_count), math.ceil(_STEPS_PER_DECADE * math.log10(cycle_count)) + 2
        )
        inputs["cycle"] = Input(cycles := np.unique(steps.round()), ("cycle",))
        for name in ("endurance_low", "endurance_high"):
            outputs[name] = Output((1, len(cycles)), ("endurance_cell", "cycle"), unit="S")
    if not outputs:
        raise InputError(
            "There is nothing to measure: iv_loops, ramps and cycles are 0, and retention_times is empty."
        )
    arrays = {name: output.shape for name, output in outputs.items()}
    return Plan(settings, inputs, outputs, len(list_blocks(arrays)))


def list_blocks(shapes: dict[str, Any]) -> list[tuple[str, int]]:
    """Return the output and the index of each block. Endurance is last, because it wears a cell."""
    axes = {"iv": 0, "potentiation": 0, "retention": None, "endurance_low": 1}
    return [
        (name, index)
        for name, axis in axes.items()
        if name in shapes
        for index in range(1 if axis is None else shapes[name][axis])
    ]


class _Acquisition:
    def __init__(self, probe: CellProbe, log: RunLog) -> None:
        self._probe, self._log, self._settings = probe, log, log.settings
        self._cells: list[CellIndex] = [(output, index) for output, index in log["cells"].tolist()]

    def _get_cell(self, index: int) -> CellIndex:
        return self._cells[index % len(self._cells)]

    def _program_cell(self, cell: CellIndex, level: float, key: Key) -> bool:
        if not (is_verified := self._probe.program_cell(cell, level, derive_key(key, "program", str(level)))):
            text = (
                f"The cell {list(cell)} missed the level {level:.2g}, and this measurement of it is omitted."
            )
            logging.getLogger("hwnoise").warning(text)
            self._log.add_event(text)
        return is_verified

    def measure_loop(self, index: int, key: Key) -> None:
        if self._program_cell(cell := self._get_cell(index), 0.0, key):
            self._log.write(
                "iv", index, self._probe.sweep_voltage(cell, np.array(self._log["iv_voltage"]), key)
            )

    def measure_ramps(self, index: int, key: Key) -> None:
        cell, readings = self._get_cell(index), {}
        for name, level in (("potentiation", 0.0), ("depression", 0.9)):
            if not self._program_cell(cell, level, key):
                return
            volts = np.r_[0.0, np.full(self._settings["pulses"], self._settings[f"{name}_voltage"])]
            readings[name] = self._probe.apply_pulses(cell, volts, derive_key(key, name))
        for name, values in readings.items():
            self._log.write(name, index, values)

    def measure_retention(self, index: int, key: Key) -> None:
        # The cells' ages are lost in an interruption, so a resume must not replay this block.
        key, probe, log = derive_key(key, self._log.record.event_count), self._probe, self._log
        start_times: dict[int, float] = {}

        def read_cell(row: int, step: int, deadline: float) -> None:
            time = probe.wait_until(deadline)
            values = probe.apply_pulses(
                self._cells[row], np.zeros(_RETENTION_READS), derive_key(key, row, step)
            )
            log.write("retention_time", (row, step), time - start_times.setdefault(row, time))
            log.write("retention", (row, step), values.mean())
            log.write("retention_variance", (row, step), values.var(ddof=1) / len(values))

        log.write("retention", slice(None), np.nan)
        for row, level in enumerate(np.linspace(0.9, 0.1, len(self._cells)).tolist()):
            if self._program_cell(self._cells[row], level, derive_key(key, row)):
                read_cell(row, 0, -math.inf)
        times = list(enumerate(self._settings["retention_times"], 1))
        for deadline, row, step in sorted(
            (start + time, row, step) for row, start in start_times.items() for step, time in times
        ):
            read_cell(row, step, deadline)

    def measure_endurance(self, index: int, key: Key) -> None:
        count = int(np.diff(self._log["cycle"], prepend=0)[index])
        for start in range(0, count, _CYCLES_PER_CALL):
            volts = np.tile(
                [self._probe.set_voltage[1], self._probe.reset_voltage], min(_CYCLES_PER_CALL, count - start)
            )
            high, low = self._probe.apply_pulses(self._cells[0], volts, derive_key(key, start))[-2:]
        self._log.write("endurance_high", (0, index), high)
        self._log.write("endurance_low", (0, index), low)

    def count_pulses(self, name: str, index: int) -> int:
        """Return the approximate pulse count of a block. Each point of a loop counts as one."""
        if name == "endurance_low":
            return 2 * int(np.diff(self._log["cycle"], prepend=0)[index])
        if name == "retention":
            return _TYPICAL_WRITE_PULSES * len(self._cells)
        return _TYPICAL_WRITE_PULSES + int(self._log[name].shape[1]) * (1 if name == "iv" else 2)


def measure_cells(probe: CellProbe, log: RunLog) -> None:
    acquisition = _Acquisition(probe, log)
    blocks = list_blocks({name: array.shape for name, array in log.record.arrays.items()})
    pending = [blocks[block] for block in log.pending()]
    pulse_count = sum(acquisition.count_pulses(*block) for block in pending)
    duration = probe.estimate_duration(
        pulse_count, max(log.settings["retention_times"], default=0) * (("retention", 0) in pending)
    )
    logging.getLogger("hwnoise").warning(
        f"About {pulse_count:,} pulses on {len(log['cells']):,} cells, in {format_duration(duration)}."
    )
    methods = {
        "iv": acquisition.measure_loop,
        "potentiation": acquisition.measure_ramps,
        "retention": acquisition.measure_retention,
        "endurance_low": acquisition.measure_endurance,
    }
    for block in log.pending():
        name, index = blocks[block]
        methods[name](index, derive_key(log.key, name, index))
        log.finish(block)

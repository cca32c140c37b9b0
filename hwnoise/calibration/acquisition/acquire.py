"""Acquisition of a calibration's readings from any device.

The blocks are the sweeps, the step response, the long trace with the diagnostic series, the synapses, and
then the passes. A pass contains dark readings, readings at the reference drive, and every level `repeats`
times in random order.
"""

import logging
import math
from collections.abc import Callable

import numpy as np

from hwnoise.calibration.acquisition.plan import CalibrationPlan
from hwnoise.calibration.preprocessing.mixing import MAX_LAG
from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_duration
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.neurons import Neurons
from hwnoise.device.synapses import Cells, validate_time
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import select_even_indices

type _Arrays = dict[str, Input | Output]

_SERIES_NAMES = ("sweep", "step", "trace")
"""By block index."""
SYNAPSE_BLOCK, FIRST_PASS_BLOCK = 3, 4
REFERENCE_READINGS = 2 * MAX_LAG
STEP_CYCLES = 8
_REPLAY_COUNT = 2
SETTLING_SLOTS, GROUP_SLOTS = 4, 6
"""A repeat of the common noise series has two groups of slots, and each follows some settling slots."""
_COMMON_LEVELS, _COMMON_VISITS = 5, 5
_MIN_COMMON_REPEATS, _MAX_COMMON_SLOTS = 64, 2**16
_SURVEY_LEVELS, _SURVEY_TICKS = 8, 96
_STAIR_TICKS, _STAIRCASE_READINGS = 8, 2**21
_FINE_RAMP_FRACTION = 1 / 32
_DESCRIPTIONS = {
    "sweep": "ascending and then descending through the levels",
    "step": "alternating between two levels",
    "trace": "at the reference drive",
    "replay": "two plays of one shuffled sequence",
    "ramp": "a ramp over the drive range, and a ramp over a small part of it",
    "survey": "many neurons at the same shuffled levels",
    "common": "many short repeats at a constant drive",
    "dark": "with the source off, before each pass",
    "pass": f"{REFERENCE_READINGS} at the reference drive, then the shuffled levels",
}
_MAX_WRITES = 1024
_ZERO_LEVEL_MULTIPLICITY = 4
"""Level 0 is written more often, because one cell of every differential pair is at that level."""


def build_run_plan(device: Device, plan: CalibrationPlan, dark: float | None) -> Plan:
    """Declare the settings, arrays and blocks of the run. `dark` is in normalised units."""
    settings, blocks = {"plan": plan.model_dump(mode="json")}, FIRST_PASS_BLOCK
    arrays: _Arrays = {}
    if plan.neurons and device.has_neurons:
        arrays |= _declare_neuron_arrays(device.neurons, plan)
        blocks += plan.pass_limit
    if plan.synapses and device.has_synapses and (cells := device.synapses.cells):
        mapping = device.synapses.mapping if isinstance(device.synapses, CellSynapses) else MappingSettings()
        names = set(MappingSettings.model_fields)
        settings["mapping"] = mapping.model_dump(include=names, exclude_defaults=True)
        arrays |= _declare_synapse_arrays(cells, mapping, plan)
    if not arrays:
        raise InputError(f"The device {device.name} has no neurons or synapse cells that this plan measures.")
    inputs = {name: array for name, array in arrays.items() if isinstance(array, Input)}
    outputs = {name: array for name, array in arrays.items() if isinstance(array, Output)}
    return Plan(settings | {"dark": dark}, inputs, outputs, blocks)


def _declare_readings(
    name: str, shape: tuple[int, ...], dims: tuple[str, ...], dtype: str = "float64"
) -> _Arrays:
    flags = Output(shape, dims, "uint8", description="1 clipped, 2 compliance, 4 overload")
    return {
        f"{name}_response": Output(shape, dims, dtype, description=_DESCRIPTIONS[name]),
        f"{name}_flags": flags,
    }


def _declare_neuron_arrays(neurons: Neurons, plan: CalibrationPlan) -> _Arrays:
    limits = neurons.drive_range
    low, high = plan.drive_range or limits or (-1.0, 1.0)
    if limits and (low < limits[0] or high > limits[1]):
        raise InputError(
            f"drive_range=({low:g}, {high:g}) exceeds the device's range, {limits[0]:g} to {limits[1]:g}."
        )
    drives, passes = np.linspace(low, high, plan.levels), plan.pass_limit
    # The step avoids the outer levels, which are the most likely to be clipped.
    step_low, step_high = drives[plan.levels // 4], drives[-1 - plan.levels // 4]
    series_drives = (
        np.concatenate([drives[:1], drives, drives[::-1]]).repeat(plan.dwell),
        np.tile([step_low, step_high], STEP_CYCLES).repeat(plan.dwell),
        np.full(REFERENCE_READINGS + plan.trace_readings, step_high),
    )
    arrays: _Arrays = {"level": Input(drives, ("level",), description="drive")}
    for name, drive in zip(_SERIES_NAMES, series_drives, strict=True):
        arrays[f"{name}_drive"] = Input(drive, (f"{name}_tick",), description=f"drive of the {name}")
        arrays |= _declare_readings(name, drive.shape, (f"{name}_tick",))
    if plan.dark_readings:
        arrays |= _declare_readings("dark", (passes, plan.dark_readings), ("pass", "dark_tick"))
    neuron_count = plan.parallel_neurons if neurons.layout.kind == "parallel" else 1
    ticks = REFERENCE_READINGS + plan.levels * math.ceil(plan.repeats / neuron_count)
    if plan.replay_readings and neurons.layout.kind == "multiplexed":
        length = min(REFERENCE_READINGS + plan.replay_readings, ticks)
        replayed = generator(derive_key(0, "replay order")).permutation(np.resize(drives, length))
        arrays["replay_drive"] = Input(replayed, ("replay_tick",), description="drive of both replays")
        arrays |= _declare_readings("replay", (_REPLAY_COUNT, length), ("replay", "replay_tick"))
    if length := min(plan.ramp_readings, plan.passes * ticks // 3):
        fine_range = step_high, step_high + _FINE_RAMP_FRACTION * (low - high)
        ramps = np.array([np.linspace(min(span), max(span), length) for span in ((low, high), fine_range)])
        arrays["ramp_drive"] = Input(ramps, ("ramp", "ramp_tick"), description="drive of the ramps")
        arrays |= _declare_readings("ramp", (2, neuron_count, length), ("ramp", "neuron", "ramp_tick"))
    if not neurons.scarce_readings:
        arrays |= _declare_emulator_series(neurons, plan, drives)
        stairs = generator(derive_key(0, "stair order")).permutation(drives)
        staircase = np.pad(stairs.repeat(_STAIR_TICKS), (REFERENCE_READINGS, 0), "edge")
        arrays["staircase_drive"] = Input(staircase, ("staircase_tick",))
        arrays["staircase_mean"] = Output(
            (neuron_count, len(staircase)), ("neuron", "staircase_tick"), description="of many repeats"
        )
    shape, dims = (passes, neuron_count, ticks), ("pass", "neuron", "tick")
    arrays |= _declare_readings("pass", shape, dims)
    arrays["pass_level"] = Output(shape, dims, "int16", description="index into level")
    arrays["pass_taken"] = Output((passes,), ("pass",), "bool", description="false once precision is reached")
    return arrays


def _declare_emulator_series(neurons: Neurons, plan: CalibrationPlan, drives: Array) -> _Arrays:
    """Declare the series that address more neurons, or more repeats, than a bench has."""
    if neurons.layout.kind == "parallel":
        neuron_count = min(plan.survey_neurons, neurons.channel_count or plan.survey_neurons)
        if neuron_count <= plan.parallel_neurons:
            return {}
        ordered = np.resize(drives[select_even_indices(len(drives), _SURVEY_LEVELS)], _SURVEY_TICKS)
        drive = generator(derive_key(0, "survey order")).permutation(ordered)
        shape, dims = (neuron_count, _SURVEY_TICKS), ("survey_neuron", "survey_tick")
        return {"survey_drive": Input(drive, dims[1:])} | _declare_readings("survey", shape, dims, "float32")
    if not plan.common_repeats:
        return {}
    # The two groups of a repeat are as far apart as the adjacent groups of two repeats.
    slot_count = 2 * (SETTLING_SLOTS + GROUP_SLOTS) + neurons.layout.guard_slots
    repeats = max(min(plan.common_repeats, _MAX_COMMON_SLOTS // slot_count), _MIN_COMMON_REPEATS)
    drive = np.tile(drives[select_even_indices(len(drives), _COMMON_LEVELS)], _COMMON_VISITS)
    names = ("common_step", "common_repeat", "common_slot")
    readings = _declare_readings("common", (len(drive), repeats, slot_count), names, "float32")
    return {"common_drive": Input(drive, names[:1])} | readings


def _declare_synapse_arrays(cells: Cells, mapping: MappingSettings, plan: CalibrationPlan) -> _Arrays:
    validate_time(plan.synapse_times[-1], cells.max_time)
    levels = np.linspace(0, 1, min(plan.synapse_levels, mapping.cell_levels or plan.synapse_levels))
    multiplicity, times = np.ones(len(levels), int), np.array(plan.synapse_times)
    multiplicity[0] = _ZERO_LEVEL_MULTIPLICITY if mapping.mapping == "differential" else 1
    limit = _MAX_WRITES if cells.capacity is None else max(2, cells.capacity // multiplicity.sum())
    targets = np.arange(len(levels)).repeat(multiplicity * (plan.synapse_writes or min(limit, _MAX_WRITES)))
    shuffled = generator(derive_key(0, "synapse order")).permutation(targets).astype(np.int16)
    return {
        "synapse_level": Input(levels, ("synapse_level",), description="target level"),
        "synapse_time": Input(times, ("synapse_time",), "s", "since programming"),
        "write_level": Input(shuffled, ("write",), description="index into synapse_level"),
        "stored": Output(
            (len(times), len(targets)), ("synapse_time", "write"), description="level read back"
        ),
        "read_variance": Output(
            (len(targets),), ("write",), description="of one read, if reported separately"
        ),
    }


def log_time_estimate(device: Device, log: RunLog, plan: CalibrationPlan) -> None:
    """Log the number and the duration of a bench's readings and writes, before the first one."""
    arrays, parts = log.record.arrays, []
    if "level" in arrays and device.neurons.scarce_readings:
        sizes = [arrays[f"{name}_drive"].size for name in _SERIES_NAMES]
        sizes += _REPLAY_COUNT * [arrays["replay_drive"].size] if "replay_drive" in arrays else []
        sizes += 2 * [arrays["ramp_response"][0].size] if "ramp_drive" in arrays else []
        sizes += plan.passes * [arrays["pass_level"][0].size, plan.dark_readings]
        duration = format_duration(sum(device.neurons.estimate_step_duration(1, n) for n in sizes if n))
        parts.append(f"{'at least ' if plan.precision else ''}{sum(sizes):,} readings (about {duration})")
    if "stored" in arrays and (cells := device.synapses.cells) and cells.write_time:
        writes = arrays["write_level"].size
        parts.append(f"{writes:,} synapse writes (about {format_duration(writes * cells.write_time)})")
    if parts:
        logging.getLogger("hwnoise").info("The calibration takes %s.", " and ".join(parts))


def acquire_blocks(
    device: Device, log: RunLog, plan: CalibrationPlan, is_precise: Callable[[], bool]
) -> None:
    """Acquire the pending blocks, and skip the remaining passes once `is_precise()` is true."""
    arrays = log.record.arrays
    for block in log.pending():
        key, pass_index = derive_key(log.key, "block", block), block - FIRST_PASS_BLOCK
        if pass_index >= 0:
            if _is_checkpoint(pass_index, plan.passes) and is_precise():
                log.finish(*log.pending())
                return
            _acquire_pass(device.neurons, log, pass_index, key, plan)
        elif block == SYNAPSE_BLOCK and "stored" in arrays and (cells := device.synapses.cells):
            _acquire_synapses(cells, log, key)
        elif block < SYNAPSE_BLOCK and "level" in arrays:
            name = _SERIES_NAMES[block]
            values, flags = _measure_response(device.neurons, key, log[f"{name}_drive"][None])
            _write_readings(log, name, slice(None), values[0], flags[0])
            if name == "trace":
                _acquire_diagnostics(device.neurons, log, key)
        log.finish(block)


def _is_checkpoint(pass_count: int, checkpoint: int) -> bool:
    """Return whether to refit. Checkpoints grow by 25%, so the fits take a constant fraction of the time."""
    while checkpoint < pass_count:
        checkpoint = math.ceil(1.25 * checkpoint)
    return checkpoint == pass_count


def _measure_response(neurons: Neurons, key: Key, drive: Array) -> tuple[Array, Array]:
    """Return the values and flags for drive[neuron, tick]. A tick is a slot if multiplexed, else a step."""
    if neurons.layout.kind == "multiplexed":
        readings = neurons.start(key, 1, drive.shape[1]).step(drive)
        return readings.values, readings.flags
    sequence = neurons.start(key, 1, len(drive))
    steps = [sequence.step(column[None]) for column in drive.T]
    return np.concatenate([s.values for s in steps]).T, np.concatenate([s.flags for s in steps]).T


def _write_readings(log: RunLog, name: str, index: int | slice, values: Array, flags: Array) -> None:
    log.write(f"{name}_response", index, values)
    log.write(f"{name}_flags", index, flags)


def _acquire_diagnostics(neurons: Neurons, log: RunLog, key: Key) -> None:
    """Acquire the replays, ramps, survey, common noise series and staircase, if the run declares them."""
    arrays = log.record.arrays
    for index in range(_REPLAY_COUNT if "replay_drive" in arrays else 0):
        values, flags = _measure_response(
            neurons, derive_key(key, "replay", index), log["replay_drive"][None]
        )
        _write_readings(log, "replay", index, values[0], flags[0])
    for index, ramp in enumerate(log["ramp_drive"] if "ramp_drive" in arrays else ()):
        drive = np.tile(ramp, (arrays["ramp_response"].shape[1], 1))
        _write_readings(
            log, "ramp", index, *_measure_response(neurons, derive_key(key, "ramp", index), drive)
        )
    if "survey_drive" in arrays:
        drive = np.tile(log["survey_drive"], (arrays["survey_response"].shape[0], 1))
        _write_readings(
            log, "survey", slice(None), *_measure_response(neurons, derive_key(key, "survey"), drive)
        )
    for index, level in enumerate(log["common_drive"] if "common_drive" in arrays else ()):
        drive = np.full(arrays["common_response"].shape[1:], level)
        readings = neurons.start(derive_key(key, "common", index), *drive.shape).step(drive)
        _write_readings(log, "common", index, readings.values, readings.flags)
    if "staircase_drive" in arrays:
        drive = np.tile(log["staircase_drive"], (arrays["staircase_mean"].shape[0], 1))
        repeats = math.ceil(_STAIRCASE_READINGS / drive.size)
        log.write(
            "staircase_mean", slice(None), _measure_mean(neurons, derive_key(key, "stairs"), drive, repeats)
        )


def _measure_mean(neurons: Neurons, key: Key, drive: Array, repeats: int) -> Array:
    """Return the mean response to drive[neuron, tick] over `repeats`."""
    steps = drive if neurons.layout.kind == "multiplexed" else drive.T
    sequence = neurons.start(key, repeats, steps.shape[1])
    means = np.array(
        [sequence.step(np.tile(row, (repeats, 1))).values.mean(axis=0, dtype=float) for row in steps]
    )
    return means if neurons.layout.kind == "multiplexed" else means.T


def _acquire_pass(neurons: Neurons, log: RunLog, pass_index: int, key: Key, plan: CalibrationPlan) -> None:
    if plan.dark_readings and (dark := neurons.read_dark(derive_key(key, "dark"), plan.dark_readings)):
        _write_readings(log, "dark", pass_index, dark.values[0], dark.flags[0])
    neuron_count, ticks = log["pass_level"].shape[1:]
    ordered = np.tile(np.arange(plan.levels), (neuron_count, (ticks - REFERENCE_READINGS) // plan.levels))
    reference = np.full((neuron_count, REFERENCE_READINGS), plan.levels - 1 - plan.levels // 4)
    index = np.hstack([reference, generator(derive_key(key, "order")).permuted(ordered, axis=1)])
    _write_readings(log, "pass", pass_index, *_measure_response(neurons, key, log["level"][index]))
    log.write("pass_level", pass_index, index)
    log.write("pass_taken", pass_index, True)


def _acquire_synapses(cells: Cells, log: RunLog, key: Key) -> None:
    stored, times = cells.write(log["synapse_level"][log["write_level"]], key), log["synapse_time"]
    for row, time in enumerate(times):
        log.write("stored", row, stored.values(float(time)))
    if (variance := stored.read_variance(float(times[0]))) is not None:
        log.write("read_variance", slice(None), variance)

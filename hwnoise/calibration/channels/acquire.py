"""The plan and the acquisition of a parallel bench's calibration.

Block 0 holds the dark frames and the synapses. Each later block is one pass: uniform frames at shuffled
levels, and then frames in which each channel has an independent random level.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hwnoise.calibration.acquisition.plan import CalibrationPlan
from hwnoise.calibration.results.device_calibration import DeviceCalibration
from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_duration
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key, generator
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.progress import watch_progress
from hwnoise.runfile.record import Input, Output, Plan, Record

_MAX_STEP_VALUES = 2**22
_DESCRIPTIONS = {"frame": "all channels at one level", "pattern": "each channel at a random level"}


class ChannelPlan(CalibrationPlan):
    """A reading is a whole frame, so the defaults take fewer of them."""

    repeats: Annotated[int, Field(ge=2, le=65_536)] = 32
    """Unless it is given, `build_run_plan` selects it from the channel count."""
    passes: Annotated[int, Field(ge=1, le=100_000)] = 8
    most_passes: Annotated[int, Field(ge=1, le=100_000)] = 64
    dark_readings: Annotated[int, Field(ge=0, le=1_000_000)] = 64
    pattern_frames: Annotated[int, Field(ge=0, le=65_536)] = 128
    """For parallel channels: the number of frames per pass in which each channel has an independent random
    level. They measure the crosstalk."""


def _select_repeat_count(channel_count: int) -> int:
    """Common noise has one sample per frame, and `compare` needs the variance to about 1%.

    Few channels measure each of those samples less precisely. With very many, memory is the limit.
    """
    return 64 if channel_count <= 128 else 32 if channel_count <= 4096 else 12


def _build_synapse_plan(device: Device, plan: ChannelPlan) -> Plan:
    settings = plan.model_dump(include=set(CalibrationPlan.model_fields)) | {"neurons": False}
    return DeviceCalibration.build_plan(device, DeviceCalibration.parse_settings(settings))


def _acquire_synapses(device: Device, log: RunLog, plan: ChannelPlan) -> None:
    """Calibrate the synapses as on any other device, in memory, and copy the outputs to `log`."""
    run_plan, key = _build_synapse_plan(device, plan), derive_key(log.key, "synapses")
    with watch_progress(None), RunLog.create(DeviceCalibration.kind, run_plan, key, {}, None) as inner_log:
        DeviceCalibration.execute(device, inner_log)
    for name in run_plan.outputs:
        log.write(name, slice(None), inner_log[name])


def get_synapse_calibration(record: Record) -> DeviceCalibration | None:
    """Return the calibration of the synapses in `record`, if they have been measured."""
    if (part := record.settings.get("synapses")) is None or not record.done[0]:
        return None
    arrays, done = {name: record.arrays[name] for name in part["arrays"]}, np.ones(part["blocks"], bool)
    return DeviceCalibration(replace(record, settings=part["settings"], arrays=arrays, done=done))


def build_run_plan(device: Device, plan: ChannelPlan, dark: Array | None) -> Plan:
    """Declare the run. `dark` has one normalised value per channel."""
    neurons, passes = device.neurons, plan.pass_limit
    if (count := neurons.channel_count) is None:
        raise InputError(f"The device {device.name} has no parallel channels; use calibrate.")
    if "repeats" not in plan.model_fields_set:
        plan = plan.replace(repeats=_select_repeat_count(count))
    drives = np.linspace(*(plan.drive_range or neurons.drive_range or (-1.0, 1.0)), plan.levels)
    if (limits := neurons.drive_range) and (drives[0] < limits[0] or drives[-1] > limits[1]):
        raise InputError(f"drive_range={plan.drive_range} exceeds the device's range, {limits}.")
    inputs = {"level": Input(drives, ("level",), description="drive")}
    outputs = {
        "pass_taken": Output((passes,), ("pass",), "bool", description="false once precision is reached"),
        "dark_response": Output((count,), ("channel",), description="mean with the light off"),
    }
    if dark is not None:
        inputs["specified_dark"] = Input(dark, ("channel",))
    for name, size in (("frame", plan.levels * plan.repeats), ("pattern", plan.pattern_frames * (count > 1))):
        shape, dims = (passes, size, count), ("pass", name, "channel")
        ndim = 2 if name == "frame" else 3
        if size:
            outputs[f"{name}_level"] = Output(
                shape[:ndim], dims[:ndim], "int16", description="index into level"
            )
            outputs[f"{name}_response"] = Output(shape, dims, "float32", description=_DESCRIPTIONS[name])
            outputs[f"{name}_flags"] = Output(shape, dims, "uint8", description="1 clipped, 4 overload")
    settings: dict[str, Any] = {"plan": plan.model_dump(mode="json")}
    if plan.synapses and device.has_synapses and device.synapses.cells:
        synapses = _build_synapse_plan(device, plan)
        inputs, outputs = inputs | synapses.inputs, outputs | synapses.outputs
        names = [*synapses.inputs, *synapses.outputs]
        settings["synapses"] = {"settings": synapses.settings, "arrays": names, "blocks": synapses.blocks}
    return Plan(settings, inputs, outputs, 1 + passes)


def acquire_blocks(device: Device, log: RunLog, plan: ChannelPlan, is_precise: Callable[[], bool]) -> None:
    """Acquire the pending blocks, and skip the remaining passes once `is_precise()` is true."""
    neurons, count = device.neurons, len(log["dark_response"])
    if neurons.channel_count != count:
        raise InputError(f"The run has {count:,} channels, but the device has {neurons.channel_count}.")
    if neurons.scarce_readings:
        frame_count = plan.passes * (plan.levels * plan.repeats + plan.pattern_frames)
        duration = format_duration(neurons.estimate_step_duration(frame_count, count))
        logging.getLogger("hwnoise").info(
            "The calibration takes %d frames (about %s).", frame_count, duration
        )
    for block in log.pending():
        key = derive_key(log.key, "block", block)
        if block == 0:
            frames = neurons.read_dark_frames(key, plan.dark_readings) if plan.dark_readings else None
            if frames is not None:
                log.write("dark_response", slice(None), frames.mean(axis=0))
            if "synapses" in log.settings:
                _acquire_synapses(device, log, plan)
        elif block > 1 and (block - 1) % plan.passes == 0 and is_precise():
            log.finish(*log.pending())
            return
        else:
            rng = generator(derive_key(key, "order"))
            indices = rng.permutation(np.arange(plan.levels).repeat(plan.repeats))
            _acquire_frames(device, log, "frame", block - 1, indices)
            if "pattern_level" in log.record.arrays:
                indices = rng.integers(plan.levels, size=(plan.pattern_frames, count), dtype=np.int16)
                _acquire_frames(device, log, "pattern", block - 1, indices)
            log.write("pass_taken", block - 1, True)
        log.finish(block)


def _acquire_frames(device: Device, log: RunLog, name: str, pass_index: int, indices: Array) -> None:
    count = len(log["dark_response"])
    drives = np.broadcast_to(log["level"][indices].reshape(len(indices), -1), (len(indices), count))
    log.write(f"{name}_level", pass_index, indices)
    for start in range(0, len(drives), size := max(1, _MAX_STEP_VALUES // count)):
        rows = slice(start, min(start + size, len(drives)))
        key = derive_key(log.key, name, pass_index, start)
        readings = device.neurons.start(key, *drives[rows].shape).step(drives[rows])
        log.write(f"{name}_response", (pass_index, rows), readings.values)
        log.write(f"{name}_flags", (pass_index, rows), readings.flags)

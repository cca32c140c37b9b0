"""The settings of a loop's calibration, and the runs that it plays."""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hwnoise.core.error_location import load_settings
from hwnoise.core.errors import InputError
from hwnoise.core.settings import Positive, Settings
from hwnoise.device.device import Device
from hwnoise.device.keys import generator
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.state_source import get_input_bounds
from hwnoise.experiments.esn.input_mapping import resolve_input_range
from hwnoise.runfile.record import Input, Output, Plan

_DEFAULT_READINGS, _MIN_DEFAULT_STEPS = 50_000, 400
_MAX_SAMPLES = 2**26
_WIDE_RUN_SCALE = 8.0
_MASK_SETTINGS = ("node_count", "input_count", "mask", "mask_seed")


class LoopPlan(Settings):
    steps: Annotated[int | None, Field(ge=200)] = None
    """For a delay loop: the number of scored steps of each run. The default gives about 50,000 readings,
    within 400 to 4,000 steps."""
    washout: Annotated[int, Field(ge=0)] = 150
    """For a delay loop: the number of initial steps of each run to discard."""
    input_range: tuple[float, float] | None = None
    """For a delay loop: the range of the random inputs, in the device's input units. The default is the
    device's range, or -1 to 1."""
    mask: Any = None
    """For a delay loop: the input mask, as [node] or [input, node]. It is required if the device does not
    describe its mask, as a callable does not."""
    slot_time: Positive | None = None
    """For a delay loop that does not define it: the duration of one node, in seconds. The default is 1, so
    that frequencies are per slot."""
    samples_per_node: Annotated[int | None, Field(ge=1, le=1024)] = None
    """For a delay loop: the time resolution of the model. The default is the device's, or else the best of
    1, 2, 4 and 8."""


def merge_loop_settings(plan: object, dark: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the plan file that `calibrate` received, overridden by `settings`."""
    if dark is not None:
        raise InputError(
            f"dark does not apply to a delay loop, whose dark level is fitted; omit dark={dark}."
        )
    if plan is None:
        return dict(settings)
    if not isinstance(plan, str | PathLike):
        raise InputError(
            f"For a delay loop, plan must be the path of a TOML file, not {type(plan).__name__}."
        )
    return {**load_settings(LoopPlan, plan).to_dict(), **settings}


def _describe_layout(device: Device, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the mask and the timing, which the experimenter chose. No physical parameter is read."""
    source, details = device.state_source, device.details
    loop, timing = details.get("loop", {}), details.get("timing") or details.get("neurons") or {}
    for name, owner in (("mask", loop), ("slot_time", timing)):
        if settings[name] is not None and name in owner:
            raise InputError(f"{name} does not apply, because the device {device.name} defines it.")
    if not loop and settings["mask"] is None:
        raise InputError(
            f"{device.name} has no mask, so it cannot be calibrated as a delay loop. If it is one, pass "
            "mask; for any other reservoir, use record_states and calibrate_recording."
        )
    mask_settings = {name: loop[name] for name in _MASK_SETTINGS} if loop else {"mask": settings["mask"]}
    model = LoopModel.parse(mask_settings)
    mask, shape = model.build_mask(), (source.input_count, source.node_count)
    if mask.shape != shape or not mask[0].any():
        raise InputError(f"mask must be nonzero and have {shape} inputs and nodes, not {mask.shape}.")
    slot_settings = {
        "layout": "multiplexed",
        "slot_time": timing.get("slot_time", settings["slot_time"] or 1.0),
    }
    if "neurons" in details:
        slot_settings |= {name: timing[name] for name in ("guard_slots", "step_time")}
    oversampling, native_oversampling = settings["samples_per_node"], loop.get("samples_per_node")
    oversampling = oversampling or native_oversampling
    return {
        "loop": model.to_dict(),
        "timing": slot_settings,
        "slot_count": NeuronModel.parse(slot_settings).count_slots_per_step(1, source.node_count),
        "samples_per_node": oversampling,
        "read_offset": loop["read_offset"] * oversampling // native_oversampling if loop else 0,
        "is_read_time_exact": not (loop and "timing" in details),
    }


def build_loop_plan(device: Device, settings: Mapping[str, Any]) -> Plan:
    """Declare runs of uniform inputs: one to fit, and two repeats of other inputs to check the fit.

    A source without an input limit gets a fourth, wider run, which covers more of its curve.
    """
    source, layout = device.state_source, _describe_layout(device, settings)
    steps = settings["steps"] or max(_MIN_DEFAULT_STEPS, min(4000, _DEFAULT_READINGS // source.node_count))
    step_count = settings["washout"] + steps
    if (sample_count := step_count * layout["slot_count"] * (layout["samples_per_node"] or 8)) > _MAX_SAMPLES:
        raise InputError(
            f"{step_count:,} steps have {sample_count:,} samples, above the limit of {_MAX_SAMPLES:,}; "
            "reduce steps, washout or samples_per_node."
        )
    minimum, maximum = np.array(resolve_input_range(settings["input_range"], source, source.input_count))
    inputs = generator(device.keys.fresh()).uniform(minimum, maximum, (2, step_count, source.input_count))
    source.validate_inputs(inputs[0])
    valid_minimum, valid_maximum = get_input_bounds(source)
    valid_range = source.input_range and [float(valid_minimum.max()), float(valid_maximum.min())]
    stored = layout | {"steps": steps, "washout": settings["washout"], "valid_range": valid_range}
    runs = [inputs[0], inputs[1], inputs[1]]
    if source.input_range is None and settings["input_range"] is None:
        runs.append(_WIDE_RUN_SCALE * inputs[0])
    outputs = {
        "states": Output((len(runs), step_count, source.node_count), ("run", "step", "node")),
        "limit_counts": Output((len(runs), 2), ("run", "limit"), "int64", "1", "Saturated, flagged"),
    }
    return Plan(stored, {"inputs": Input(np.array(runs), ("run", "step", "input"))}, outputs, len(runs))

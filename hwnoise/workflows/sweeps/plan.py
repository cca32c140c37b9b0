"""Validation of a sweep's settings and devices, and their conversion to the inputs of its plan."""

import contextlib
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.paths import resolve_path
from hwnoise.core.validation import validate_array
from hwnoise.device.device import Device
from hwnoise.experiments.registry import get_experiment
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.tables import to_json
from hwnoise.workflows.devices import open_device, store_coupling_files
from hwnoise.workflows.sweeps.bench_session import build_session_recipe
from hwnoise.workflows.sweeps.grid import expand_range
from hwnoise.workflows.sweeps.stored_settings import format_axis_value, is_numeric_axis, serialize_setting
from hwnoise.workflows.sweeps.units import get_unit


def build_input_plan(
    experiment: str, axes: dict[str, list[Any]], fixed: dict[str, Any], base_directory: Path
) -> tuple[Plan, dict[str, Any]]:
    """Return a sweep's plan without outputs or blocks, and the combined description of its devices."""
    experiment_type, names = get_experiment(experiment), [*fixed, *axes]
    if duplicates := sorted(axes.keys() & fixed.keys()):
        raise InputError(f"{duplicates[0]} is both an axis of the grid and a fixed setting; pass it once.")
    if "device" not in names:
        raise InputError("A sweep needs a device, or an axis named device.")
    if "out" in names:
        raise InputError("out is not a setting of a point; pass it to the sweep itself.")

    devices, descriptions, kinds = axes.get("device") or [fixed["device"]], [], {}
    for source in devices:
        with _open_source(source, base_directory) as device:
            descriptions.append(_describe_device(device, device is source))
            kinds[experiment_type.select_kind(device, fixed, base_directory) or experiment] = device.name
    if len(kinds) > 1:
        choices = " and ".join(f"{kind} on {name}" for kind, name in kinds.items())
        raise InputError(f"{experiment} runs {choices}, whose metrics differ; use one sweep for each.")
    experiment_type = get_experiment(experiment := next(iter(kinds)))

    excluded_names = {"device", *experiment_type.list_setting_names()}
    device_settings = {name: name.removeprefix("device.") for name in names if name not in excluded_names}
    if duplicates := [name for name, count in Counter(device_settings.values()).items() if count > 1]:
        raise InputError(f"{duplicates[0]} and device.{duplicates[0]} are the same setting; pass it once.")

    for name in (name for name, key in device_settings.items() if key == "coupling"):
        for description in descriptions:
            store_coupling_files(description["recipe"], axes.get(name) or [fixed[name]], base_directory)
    members = {description["recipe"]["name"]: description for description in descriptions}
    if len(members) < len(devices):
        name = Counter(item["recipe"]["name"] for item in descriptions).most_common(1)[0][0]
        raise InputError(f"The devices on an axis must have distinct names, but {name} is repeated.")
    if "device" in axes:
        axes = axes | {"device": list(members)}
    else:
        fixed = fixed | {"device": next(iter(members))}
    origin = " and ".join(dict.fromkeys(description["origin"] for description in descriptions))

    arrays: dict[str, Input] = {}

    def serialize_value(name: str, value: Any) -> Any:
        if isinstance(value, str) and value.lower() == "none":
            return None  # TOML has no null
        if name in experiment_type.device_valued_settings and value is not None:
            if isinstance(value, Device) and value.origin != "emulator":
                raise InputError(
                    f"A sweep opens {value.name} as {name}; close it, and pass its name or file."
                )
            with _open_source(value, base_directory) as device:
                value = _describe_device(device, device is value)["recipe"]
        return serialize_setting(name, experiment_type.load_setting(name, value, base_directory), arrays)

    fixed = experiment_type.resolve_fixed_settings(fixed, axes, base_directory)
    fixed = {name: serialize_value(name, expand_range(name, value)) for name, value in fixed.items()}
    stored_axes, inputs = dict.fromkeys(axes), {}  # A numeric axis is stored only as its labels.
    for name, values in axes.items():
        if is_numeric_axis(values):
            validate_array(f"The axis {name}", values)
            labels, unit = values, get_unit(experiment_type, name)
            for description in descriptions:
                unit = description.get("controls", {}).get(device_settings.get(name), {}).get("unit", unit)
        else:
            stored_axes[name] = [serialize_value(name, value) for value in values]
            labels, unit = [format_axis_value(value, index) for index, value in enumerate(values)], ""
        inputs[name] = Input(np.array(labels), (name,), unit, "axis of the grid")
    settings = {"experiment": experiment, "fixed": fixed, "axes": stored_axes}
    plan = Plan(settings | {"device_settings": device_settings}, inputs | arrays, {}, 0)
    return plan, {"name": ", ".join(members), "origin": origin, "members": members}


def _open_source(source: object, base_directory: Path) -> contextlib.AbstractContextManager[Device]:
    """Return the context of a device name or file, or of an open device, which it leaves open."""
    if isinstance(source, Device):
        return contextlib.nullcontext(source)
    if not isinstance(source, str | PathLike):
        raise InputError(f"device must be a name or the path of a file, not {source!r}.")
    path = resolve_path(base_directory, source)
    return open_device(path if path.suffix.lower() == ".toml" else source, seed=0)


def _describe_device(device: Device, is_borrowed: bool) -> dict[str, Any]:
    """Return the description of `device` with its recipe. The caller of `sweep` opened a borrowed one."""
    if is_borrowed and device.origin != "emulator":
        return dict(to_json(device.describe() | {"recipe": build_session_recipe(device)}))
    if device.recipe is None:
        raise InputError(f"A sweep opens {device.name} for each point; close it, and pass its name or file.")
    return dict(to_json(device.describe()))

"""Opening of every kind of device: presets, virtual benches, twin and bench files, and plugins."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hwnoise.core.entry_points import list_entry_points, load_entry_point
from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.core.paths import resolve_path
from hwnoise.core.settings import read_toml
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.coupling import attach_coupling
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource, derive_key
from hwnoise.device.mapping.converters import ConverterSettings
from hwnoise.device.mitigation import Mitigation, apply_mitigation
from hwnoise.emulator.presets import PRESETS, open_preset, open_twin
from hwnoise.runfile.tables import to_json
from hwnoise.virtual.registry import VIRTUAL_BENCHES


def open_device(name: str | os.PathLike[str], /, *, seed: int | None = None, **settings: Any) -> Device:
    """Open an emulator, a virtual bench, a twin or a real bench, on which any experiment can run.

    Parameters
    ----------
    name : str or path-like
        A preset: "linear", "tanh", "optical", "memristive", "uniform", "gaussian", "generic", "pcm", "rram",
        "delay_loop", "mzi_mesh" or "microring". Or a virtual bench: "sim:optical", "sim:memristor",
        "sim:camera", "sim:delay_loop", "sim:electrodes", "sim:serial" or "sim:crossbar". Or the path of a
        twin or a bench file, or a name that another package registers.
    seed : int, optional
        The seed of all emulated noise, and of the experiments' random inputs. By default one is drawn and
        logged.
    **settings
        Values that override those of the preset or the file, such as the variance `d_a=1e-4`. They depend on
        the device, and the manual's pages "Device settings" and "Bench files" list them.

    Returns
    -------
    Device
        The open device. Close a bench, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If the name or a setting is unknown, or a value or the file is invalid.
    InstrumentError
        If an instrument of a bench cannot be reached.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> with hw.open_device("linear", d_a=1e-2, seed=1) as device:
    ...     readings = device.neurons.respond(np.zeros(10_000))
    >>> print(readings.var().round(3))
    0.01
    """
    text, content = _resolve_name(name)
    settings = {key: _convert_to_builtin(value) for key, value in settings.items()}
    return reopen_device({"name": text, "seed": seed, "settings": settings, "file": content})


def _resolve_name(name: object) -> tuple[str, dict[str, Any] | None]:
    """Return a device's name as a string, and the content of its file if it has one."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A device's name must be a string or a path, not {name!r}.")
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises for ~twin.toml)
    is_file = text not in PRESETS and (text.lower().endswith(".toml") or path.is_file())
    return text, read_toml(path) if is_file else None


def _convert_to_builtin(value: Any) -> Any:
    """Convert NumPy and pandas values, ranges and iterators to JSON numbers and lists, for the recipe."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range | Iterator) else value


def reopen_device(recipe: Mapping[str, Any]) -> Device:
    """Open a device from its `recipe`, which embeds the content of any device file."""
    keys, settings = KeySource(recipe["seed"]), dict(recipe["settings"])
    mitigation_names = [name for name in Mitigation.model_fields if name in settings]
    mitigation = Mitigation.parse({name: settings.pop(name) for name in mitigation_names})
    coupling = _pop_coupling_settings(settings)
    device = _create_device(recipe["name"], recipe["file"], keys, settings)
    try:
        if mitigation != Mitigation():
            apply_mitigation(device, mitigation)
            device.details["remedy"] = mitigation.to_dict()
        if coupling.get("coupling") is not None:
            recipe = _open_coupling(device, coupling, recipe)
    except BaseException:
        device.close()
        raise
    device.recipe = to_json({**recipe, "seed": keys.seed})
    return device


def _pop_coupling_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove `coupling` and its `coupling_*` settings. A numeric `coupling` belongs to the device itself."""
    if isinstance(settings.get("coupling", 0), int | float):
        return {}
    return {name: settings.pop(name) for name in list(settings) if name.partition("_")[0] == "coupling"}


def store_coupling_files(recipe: dict[str, Any], values: Iterable[Any], base_directory: Path) -> None:
    """Add to `recipe` each file among `values`, so that it opens with any of them as `coupling` anywhere."""
    for name in (os.fspath(value) for value in values if isinstance(value, str | os.PathLike)):
        if name not in PRESETS and (content := _resolve_name(resolve_path(base_directory, name))[1]):
            recipe.setdefault("coupling_files", {})[name] = to_json(content)


def _open_coupling(device: Device, settings: dict[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Attach the emulator that `settings` describe, and return `recipe` with the content of its twin file."""
    name = settings.pop("coupling")
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    stored_name, content = recipe.get("coupling_file", (None, None))
    if isinstance(text, str) and text in recipe.get("coupling_files", {}):
        content = recipe["coupling_files"][text]
    elif text != stored_name:
        text, content = _resolve_name(name)
    # A sweep runs an emulator's points in parallel, so this setting must never open an instrument.
    if not (content.get("format") == "hwnoise-twin" if content else text.lower() in PRESETS):
        raise InputError(
            f"coupling must be a preset or a twin, not {text!r}; for a bench, use attach_coupling."
        )
    values = {key.removeprefix("coupling_"): value for key, value in settings.items()}
    options = {key: values.pop(key) for key in ("time", *ConverterSettings.model_fields) if key in values}
    keys = KeySource(values.pop("seed", derive_key(device.keys.seed, "coupling") >> 1))
    with prefix_errors("coupling"):
        attach_coupling(device, _create_device(text, content, keys, values), **options)
    return {**recipe, "settings": {**recipe["settings"], "coupling": text}, "coupling_file": (text, content)}


def _create_device(name: str, content: Any, keys: KeySource, settings: dict[str, Any]) -> Device:
    """Dispatch on the format of a device file's `content`, or on `name` if `content` is None."""
    if content is not None:
        if content.get("format") == "hwnoise-twin":
            return open_twin(name, content, keys, settings)
        if content.get("format") != "hwnoise-bench":
            raise InputError(f'{name} must begin with format = "hwnoise-twin" or format = "hwnoise-bench".')
        from hwnoise.drivers.bench.builder import open_bench

        return open_bench(name, content, keys, settings)
    if name.lower() in PRESETS:
        return open_preset(name.lower(), keys, settings)
    if name.lower() in VIRTUAL_BENCHES:
        from hwnoise.virtual.benches import open_virtual_bench

        return open_virtual_bench(name.lower(), keys, settings)
    if (open_plugin := load_entry_point("device", name)) is None:
        valid_names = [*PRESETS, *VIRTUAL_BENCHES, *list_entry_points("device"), "or a .toml file"]
        raise build_unknown_name_error("device", name, valid_names)
    device: Device = open_plugin(name, keys, settings)
    return device

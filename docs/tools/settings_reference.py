"""The device-setting reference, generated from the settings classes and the presets."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from markdown_tables import escape_text, format_table
from sphinx.pycode import ModuleAnalyzer

from hwnoise.core.settings import Settings, collect_markers
from hwnoise.device.array_twin import ArrayTwinSettings
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.mapping.converters import ConverterSettings
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.mitigation import Mitigation
from hwnoise.device.multiplier_twin import MultiplierSettings
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.recording_model import RecordingSettings
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.crossbars.microring import MicroringSettings
from hwnoise.emulator.crossbars.mzi_mesh import MeshSettings
from hwnoise.emulator.crossbars.photonic_core import PhotonicSettings
from hwnoise.emulator.optical_link import OpticalLink
from hwnoise.emulator.presets import CORE_PRESETS, LOOP_PRESETS, NEURON_PRESETS, PRESETS, SYNAPSE_PRESETS
from hwnoise.physics.markers import Requires
from hwnoise.virtual.array_circuit import ArrayPhysics
from hwnoise.virtual.camera import CameraSettings
from hwnoise.virtual.circuit import SignalChain
from hwnoise.virtual.electrode_circuit import ElectrodeChain
from hwnoise.virtual.loop_circuit import LoopChain

_INTRODUCTION = """\
# Device settings

A setting is a keyword of `hw.open_device(name, ...)`, or `--set KEY=VALUE` on the command line. It
overrides the value in a preset or a twin, and a [sweep](../guides/sweeps.md) can vary it. A device
refuses a setting that it does not have. Every `d_*` is a variance. The settings of a real bench are
described under [Bench files](bench-files.md).

## Presets

Each preset takes the groups of settings in its row, and changes these defaults."""


@dataclass(frozen=True)
class Group:
    title: str
    settings_type: type[Settings]
    introduction: str
    has_defaults: bool = True
    """False if each device replaces the defaults of the class."""


_CORES = "[photonic cores](../guides/photonic-cores.md)"
GROUPS = (
    Group(
        "Neurons",
        NeuronModel,
        "The noise-free output is x = gain f(drive + bias), and the reading is dark + x. "
        "[The neuron and its noise](../explanation/noise-model.md) gives the equations.",
    ),
    Group(
        "Optical link",
        OpticalLink,
        "If you set any of these on `optical`, its `d_a`, `d_s` and `d_m` are derived from them.",
    ),
    Group(
        "Delay loops",
        LoopModel,
        "[Delay loops](../guides/delay-loops.md) gives the equation. Twins of loops take these too.",
    ),
    Group(
        "Mitigation",
        Mitigation,
        "These [remedies](../guides/esn-tasks.md#remedies) apply to emulators, twins and benches.",
    ),
    Group(
        "Weight mapping",
        MappingSettings,
        "Every device that stores weights [maps them to cells](../explanation/synapses.md) by these.",
    ),
    Group(
        "Synapses",
        SynapseModel,
        "g is a cell's conductance or transmission as a fraction of its maximum. "
        "[Synapses](../explanation/synapses.md) gives the equations.",
    ),
    Group(
        "Converters",
        ConverterSettings,
        "These are options of the weight experiments. They become device settings with the prefix "
        "`coupling_`, when `coupling` names the preset or twin that holds a reservoir's matrix. That prefix "
        "also passes any other setting to that device, and `coupling_time` is the time since programming.",
    ),
    Group("Photonic detectors", PhotonicSettings, f"Both {_CORES} take these."),
    Group("Interferometer mesh", MeshSettings, f"These belong to `mzi_mesh`, one of the {_CORES}."),
    Group("Microrings", MicroringSettings, "A linewidth is a resonance's full width at half maximum."),
    Group(
        "Twins of recordings",
        RecordingSettings,
        "Each scale of [such a twin](../guides/recording-twins.md) multiplies a standard deviation.",
    ),
    Group(
        "Twins of arrays",
        ArrayTwinSettings,
        "Each scale of [such a twin](../guides/array-twins.md) multiplies the amplitude of a measured error.",
    ),
    Group(
        "Twins of multipliers",
        MultiplierSettings,
        "Each scale of [such a twin](../guides/multiplier-twins.md) multiplies the amplitude of an error.",
    ),
    Group(
        "Virtual signal chain",
        SignalChain,
        "The [virtual benches](virtual-benches.md) other than `sim:camera` take those of these settings that "
        'apply to their circuit. Each has its own defaults, which `device.details["virtual"]` lists.',
        has_defaults=False,
    ),
    Group("Virtual delay loop", LoopChain, "These belong to `sim:delay_loop`.", has_defaults=False),
    Group("Virtual electrodes", ElectrodeChain, "These belong to `sim:electrodes`."),
    Group("Virtual crossbar", ArrayPhysics, "These belong to `sim:crossbar`. Variances are in levels²."),
    Group("Virtual camera", CameraSettings, "These belong to `sim:camera`."),
)
_BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _format_value(value: Any) -> str:
    return f"`{value:g}`" if isinstance(value, float) else f"`{json.dumps(value)}`"


def _format_bound(bound: float) -> str:
    is_large_power = isinstance(bound, int) and bound > 2**16 and bound.bit_count() == 1
    return f"2^{int(bound).bit_length() - 1}" if is_large_power else f"{bound:,.10g}"


def _describe_values(schema: Mapping[str, Any]) -> str:
    """Describe the allowed values in the JSON `schema` of a field."""
    if "anyOf" in schema:
        return " or ".join(_describe_values(item) for item in schema["anyOf"] if item.get("type") != "null")
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = {"array": "list", "boolean": "true or false"}.get(schema.get("type"), schema.get("type", ""))
    bounds = [
        f"{symbol}\N{NBSP}{_format_bound(schema[key])}"
        for key, symbol in _BOUND_SYMBOLS.items()
        if key in schema
    ]
    return f"{kind} {', '.join(bounds)}".strip()


def _find_description(settings_type: type[Settings], name: str) -> str:
    if description := settings_type.model_fields[name].description:
        return description
    for base in settings_type.__mro__[: settings_type.__mro__.index(Settings)]:
        if lines := ModuleAnalyzer.for_module(base.__module__).find_attr_docs().get((base.__name__, name)):
            return " ".join(lines)
    raise ValueError(f"{settings_type.__name__}.{name} has no docstring.")


def _list_rows(group: Group) -> Iterator[list[str]]:
    """Yield a row for each setting that the class does not inherit unchanged from another group."""
    settings_type = group.settings_type
    bases = [other.settings_type for other in GROUPS if other.settings_type in settings_type.__mro__[1:]]
    schemas, units = settings_type.model_json_schema()["properties"], settings_type.get_units()
    for name, field in settings_type.model_fields.items():
        if bases and name in bases[-1].model_fields and name not in settings_type.__annotations__:
            continue
        description = escape_text(_find_description(settings_type, name))
        if requirement := collect_markers(settings_type, Requires).get(name):
            choices = ", ".join(f"`{value}`" for value in requirement.values)
            description += f" Applies to `{requirement.selector}` {choices}."
        is_unset = field.is_required() or field.default in (None, ())
        defaults = ["" if is_unset else _format_value(field.default)] * group.has_defaults
        yield [f"`{name}`", *defaults, units.get(name, ""), _describe_values(schemas[name]), description]


def _render_group(group: Group) -> str:
    header = ["Setting", *["Default"] * group.has_defaults, "Unit", "Values", "Meaning"]
    columns = [column for column in zip(header, *_list_rows(group), strict=True) if any(column[1:])]
    header, *rows = zip(*columns, strict=True)
    return f"## {group.title}\n\n{group.introduction}\n\n{format_table(header, rows)}"


def _describe_preset(name: str) -> list[str]:
    settings_types: list[type] = [NeuronModel] if name in NEURON_PRESETS | LOOP_PRESETS else []
    settings_types += [OpticalLink] * (name == "optical") + [LoopModel] * (name in LOOP_PRESETS)
    settings_types += [SynapseModel] * (name in SYNAPSE_PRESETS)
    settings_types += [CORE_PRESETS[name].settings_type] if name in CORE_PRESETS else []
    links = [
        f"[{group.title}](#{group.title.lower().replace(' ', '-')})"
        for group in GROUPS
        if any(issubclass(settings_type, group.settings_type) for settings_type in settings_types)
    ]
    defaults = NEURON_PRESETS.get(name, {}) | LOOP_PRESETS.get(name, {}) | SYNAPSE_PRESETS.get(name, {})
    values = [f"`{key}={json.dumps(value)}`" for key, value in defaults.items()]
    return [f"`{name}`", ", ".join(links), ", ".join(values)]


def render_settings() -> str:
    presets = format_table(["Preset", "Settings", "Defaults"], map(_describe_preset, PRESETS))
    return "\n\n".join([_INTRODUCTION, presets, *map(_render_group, GROUPS)]) + "\n"

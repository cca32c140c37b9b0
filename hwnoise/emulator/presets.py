"""Emulated devices: presets and twins."""

from collections.abc import Container
from typing import Any

from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.array_twin import open_array_twin
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource, derive_key
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.modelled_neurons import require_model
from hwnoise.device.multiplier_twin import MultiplierSettings, MultiplierTwin
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.device.recording_model import RecordingSettings
from hwnoise.device.recording_twin import RecordingTwin
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.device.twin import Twin
from hwnoise.emulator.crossbars.microring import MicroringBanks
from hwnoise.emulator.crossbars.mzi_mesh import MziMesh
from hwnoise.emulator.crossbars.photonic_core import PhotonicCore
from hwnoise.emulator.neurons.channels import FIXED_SETTINGS, ChannelNeurons
from hwnoise.emulator.neurons.neurons import EmulatedNeurons
from hwnoise.emulator.optical_link import OpticalLink
from hwnoise.emulator.reservoirs.delay_loop import DelayLoop
from hwnoise.emulator.synapses.build import build_synapses

type Values = dict[str, Any]

NEURON_PRESETS: dict[str, Values] = {
    "linear": {"transfer": "linear"},
    "tanh": {"transfer": "tanh"},
    "optical": {"transfer": "mach_zehnder", "bias": 1.0, "drive_range": (-1, 1), "d_a": 1e-4, "d_m": 1e-3},
    "memristive": {"transfer": "memristor", "alpha": 1.5, "drive_range": (-1, 1), "d_a": 1e-5, "d_m": 1e-3},
}
SYNAPSE_PRESETS: dict[str, Values] = {
    "uniform": {"cell": "uniform"},
    "gaussian": {"cell": "gaussian"},
    "generic": {"cell": "generic"},
    "pcm": {"cell": "pcm", "drift_compensation": True},
    "rram": {"cell": "rram"},
    "optical": {"cell": "transmission", "d_write_a": 1e-4, "d_write_m": 1e-3},
    "memristive": {"cell": "rram"},
}
LOOP_PRESETS: dict[str, Values] = {"delay_loop": {"transfer": "mach_zehnder", "bias": 1.7}}
"""The neuron of each delay loop."""
CORE_PRESETS: dict[str, type[PhotonicCore[Any]]] = {"mzi_mesh": MziMesh, "microring": MicroringBanks}
PRESETS = (*(NEURON_PRESETS | SYNAPSE_PRESETS | LOOP_PRESETS), *CORE_PRESETS)


def open_preset(name: str, keys: KeySource, settings: Values) -> Device:
    if core_type := CORE_PRESETS.get(name):
        core = core_type(core_type.settings_type.parse(settings))
        description = {"core": core.model.model_dump(mode="json")}
        return Device(name, "emulator", keys, details=description, crossbar=core, mapping=core.model)
    if name in LOOP_PRESETS:
        return _build_loop_device(name, keys, LOOP_PRESETS[name], {}, settings, {})
    neurons, scale = NEURON_PRESETS.get(name), Scale()
    details: Values = {}
    if name in ("optical", "memristive"):
        details["note"] = f"The numbers of the {name} preset are illustrative, not those of a real device."
    if name == "optical" and (link_settings := _pop_settings(settings, OpticalLink.model_fields)):
        link = OpticalLink.parse(link_settings)
        neuron_settings = _pop_settings(dict(settings), NeuronModel.model_fields)
        derived = link.derive_neuron_settings(NeuronModel.parse(NEURON_PRESETS[name] | neuron_settings))
        settings.pop("bandwidth", None)
        if conflicts := derived.keys() & settings.keys():
            raise InputError(f"{min(conflicts)} is derived from {', '.join(link_settings)}; do not set both.")
        neurons, scale = NEURON_PRESETS[name] | derived, Scale("A", link.photocurrent)
        details["link"] = link.model_dump() | {"bandwidth": derived["bandwidth"]}
    return _build_device(name, keys, neurons, SYNAPSE_PRESETS.get(name), settings, (Scale(), scale), details)


def open_twin(name: str, content: Values, keys: KeySource, settings: Values) -> Device:
    with prefix_errors(name):
        twin = Twin.parse(content)
    neurons, synapses = (model.to_dict() if model else None for model in (twin.neurons, twin.synapses))
    scales, source = (
        (twin.drive_scale, twin.response_scale),
        twin.model_dump(mode="json", include={"source"})["source"],
    )
    if twin.recording is not None:
        reservoir = RecordingTwin(twin.recording, RecordingSettings.parse(settings))
        details = {"twin_of": source, "recording": reservoir.settings.model_dump()}
        return Device(name, "emulator", keys, details=details, state_source=reservoir)
    if twin.array is not None:
        return open_array_twin(name, twin.array, keys, settings, source)
    if twin.multiplier is not None:
        crossbar = MultiplierTwin(twin.multiplier, MultiplierSettings.parse(settings))
        return Device(
            name, "emulator", keys, details={"twin_of": source}, crossbar=crossbar, mapping=crossbar.model
        )
    if twin.loop is not None and neurons is not None:
        return _build_loop_device(name, keys, neurons, twin.loop.to_dict(), settings, {"twin_of": source})
    if twin.channels is not None and (fixed_names := [key for key in FIXED_SETTINGS if key in settings]):
        raise InputError(f"{fixed_names[0]} cannot be set, because {name} has a curve for each channel.")
    device = _build_device(name, keys, neurons, synapses, settings, scales, {"twin_of": source})
    if twin.channels is not None:
        device.neurons = ChannelNeurons(require_model(device.neurons).model, keys, scales, twin.channels)
        device.details["channel_count"] = twin.channels.channel_count
    return device


def _pop_settings(settings: Values, names: Container[str]) -> Values:
    """Remove and return the settings that are in `names`."""
    return {name: settings.pop(name) for name in list(settings) if name in names}


def _build_loop_device(
    name: str, keys: KeySource, neuron: Values, loop: Values, settings: Values, details: Values
) -> Device:
    """Build a delay loop. `settings` override the defaults in `neuron` and `loop`."""
    valid_names = [*LoopModel.model_fields, *NeuronModel.model_fields]
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    model = LoopModel.parse(loop | _pop_settings(settings, LoopModel.model_fields))
    source = DelayLoop(model, NeuronModel.parse({"layout": "multiplexed"} | neuron | settings), keys.seed)
    details["neurons"] = source.neuron.model_dump(mode="json")
    details["loop"] = model.model_dump(mode="json") | {"delay_nodes": source.delay_nodes}
    return Device(name, "emulator", keys, details=details, state_source=source)


def _build_device(
    name: str,
    keys: KeySource,
    neurons: Values | None,
    synapses: Values | None,
    settings: Values,
    scales: tuple[Scale, Scale],
    details: Values,
) -> Device:
    """Build a device. `settings` override the defaults in `neurons` and `synapses`; None omits that part."""
    neuron_names = [] if neurons is None else list(NeuronModel.model_fields)
    valid_names = neuron_names + ([] if synapses is None else list(SynapseModel.model_fields))
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    parts: Values = {}
    if neurons is not None:
        neuron_model = NeuronModel.parse(neurons | _pop_settings(settings, neuron_names))
        parts["neurons"] = EmulatedNeurons(neuron_model, keys, scales)
        details["neurons"] = parts["neurons"].model.model_dump(mode="json")
    if synapses is not None:
        model = SynapseModel.parse(synapses | settings)
        parts["synapses"] = build_synapses(model, derive_key(keys.seed, "array"))
        details["synapses"] = model.model_dump(mode="json")
    return Device(name, "emulator", keys, details=details, **parts)

"""One interface to the noise settings of a device, whether it has neurons or a state source."""

from collections.abc import Sequence
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.mitigation import build_noise_free_neurons
from hwnoise.device.modelled_neurons import ModelledNeurons, require_model
from hwnoise.device.modelled_source import ModelledSource, get_default_search_range
from hwnoise.device.neuron_model import NOISE_TERMS
from hwnoise.device.neurons import Neurons
from hwnoise.device.state_source import StateSource

type Substrate = Neurons | StateSource
"""What a task runs on: neurons around which it closes a recurrence, or a complete reservoir."""


def get_substrate(device: Device) -> Substrate:
    return device.state_source if device.has_state_source else device.neurons


def _require_modelled_source(device: Device) -> ModelledSource:
    if not isinstance(source := device.state_source, ModelledSource):
        raise InputError(f"This needs an emulator or a twin; calibrate {device.name} and use its twin.")
    return source


def list_active_terms(device: Device) -> list[str]:
    if device.has_state_source:
        return _require_modelled_source(device).list_active_terms()
    return require_model(device.neurons).model.list_active_terms()


def replace_settings(device: Device, **changes: Any) -> Substrate:
    if device.has_state_source:
        return _require_modelled_source(device).replace_settings(**changes)
    neurons = require_model(device.neurons)
    return neurons.replace_model(neurons.model.replace(**changes))


def disable_terms(device: Device, *terms: str) -> Substrate:
    if device.has_state_source:
        return _require_modelled_source(device).disable_terms(*terms)
    neurons = require_model(device.neurons)
    return neurons.replace_model(neurons.model.disable_terms(*terms))


def build_noise_free(device: Device) -> Substrate | None:
    """Return the device without noise and with its bandwidth, or None if its model is unknown."""
    if not device.has_state_source:
        return build_noise_free_neurons(device.neurons)
    source = device.state_source
    return source.disable_terms(*source.list_active_terms()) if isinstance(source, ModelledSource) else None


def is_noise_free(device: Device) -> bool:
    """Return whether the device is known to equal the result of `build_noise_free`."""
    substrate = get_substrate(device)
    if isinstance(substrate, ModelledNeurons):
        return substrate.model == substrate.model.disable_noise()
    return isinstance(substrate, ModelledSource) and not substrate.list_active_terms()


def parse_terms(device: Device, text: str | None) -> tuple[list[str], tuple[float, float]]:
    """Split comma-separated noise settings, and return them with their range from low to high noise.

    The default is d_a, or the first searchable setting of a source that has no d_a.
    """
    source = _require_modelled_source(device) if device.has_state_source else None
    get_range = get_default_search_range if source is None else source.get_search_range
    names: Sequence[str] = list(NOISE_TERMS if source is None else source.get_settings())
    valid_names = list(filter(get_range, names))
    if text is None:
        text = "d_a" if "d_a" in valid_names else next(iter(valid_names), "d_a")
    terms = [name.strip() for name in text.split(",")]
    if unknown := [name for name in terms if name not in valid_names]:
        raise build_unknown_name_error("term", unknown[0], valid_names)
    if len({name.endswith("_bits") for name in terms}) > 1:
        raise InputError(f"term must not mix bit counts and variances, but is {text!r}.")
    search_range = get_range(terms[0])
    assert search_range is not None
    replace_settings(device, **dict.fromkeys(terms, search_range[1]))  # raises if a term does not apply
    return terms, search_range

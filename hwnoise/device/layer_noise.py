"""The neuron noise that a device adds to the outputs of a network's layers."""

from collections.abc import Mapping

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.physics.white_noise import LAW_TERMS


def get_neuron_noise(device: Device, is_required: bool) -> tuple[dict[str, float], str]:
    """Return D_A, D_S and D_M (empty if all are zero), and a note on the noise that is omitted."""
    noise, omitted = {}, ""
    if device.has_neurons:
        if not isinstance(device.neurons, ModelledNeurons):
            message = f"The neuron noise of {device.name} is unknown; calibrate it and use its twin"
            if is_required:
                raise InputError(f"{message}.")
            return {}, f"{message} to include it."
        model = device.neurons.model
        noise = {name: getattr(model, name) for name in LAW_TERMS}
        omitted = ", ".join(term for term in model.list_active_terms() if term not in noise)
    if is_required and not any(noise.values()):
        raise InputError(f"{device.name} has no D_A, D_S or D_M to add to a layer's outputs.")
    note = omitted and f"These neuron noise terms are not applied to layers: {omitted}."
    return noise if any(noise.values()) else {}, note


def scale_neuron_noise(terms: Mapping[str, float], scale: float) -> tuple[float, float, float]:
    """Return D_A, D_S and D_M in the units of a layer whose output `scale` is a neuron output of 1."""
    return terms.get("d_a", 0.0) * scale**2, terms.get("d_s", 0.0) * scale, terms.get("d_m", 0.0)

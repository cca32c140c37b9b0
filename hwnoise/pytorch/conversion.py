"""`convert_to_analog`, and the functions that control a converted module."""

import copy
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import nn

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.layer_noise import get_neuron_noise, scale_neuron_noise
from hwnoise.device.mapping.converters import ConverterOptions, ConverterSettings
from hwnoise.device.programmed_matrix import resolve_device_converters
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.pytorch.analog_layer import AnalogLayer
from hwnoise.pytorch.forward import AnalogForward
from hwnoise.pytorch.hardware import Hardware
from hwnoise.pytorch.layers import (
    LayerNames,
    choose_analog_layers,
    choose_module_layers,
    compute_module_coverage,
    list_module_layers,
    require_module_layers,
)


def copy_module[Module: nn.Module](module: Module, *, shares_parameters: bool = False) -> Module:
    """Return a digital deep copy of `module`. With `shares_parameters`, their memory is not duplicated."""
    list_module_layers(module)  # validates the module
    memo: dict[int, Any] = {}
    if shares_parameters:
        memo = {id(item): nn.Parameter(item.detach(), item.requires_grad) for item in module.parameters()}
    for submodule in module.modules():
        # Pruning and weight_norm leave computed weights as attributes, which deepcopy refuses.
        tensors = [value for value in vars(submodule).values() if isinstance(value, torch.Tensor)]
        memo |= {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    result = copy.deepcopy(module, memo)
    for submodule in result.modules():
        if isinstance(wrapper := vars(submodule).get("forward"), AnalogForward):
            wrapper.remove_wrapper()
    return result


def build_hardware(device: Device, converters: Mapping[str, Any]) -> Hardware:
    """Return `device` with the validated `ConverterOptions` in `converters`."""
    if not isinstance(device, Device):
        raise InputError(f"device must be a device from open_device, not {device!r}.")
    settings = resolve_device_converters(device, dict(ConverterSettings.parse(converters)))
    has_neurons_only = device.has_neurons and not device.has_matrix_store
    return Hardware(device, None if has_neurons_only else device.matrix_store, settings)


def attach_layers(
    module: nn.Module,
    hardware: Hardware,
    layers: LayerNames,
    key: Key,
    layer_type: type[AnalogLayer] = AnalogLayer,
) -> list[AnalogLayer]:
    """Make the selected `layers` of the digital `module` analog, in place, and return them."""
    candidates, analog_layers = require_module_layers(module), []
    layers_by_path: dict[str, list[AnalogLayer]] = defaultdict(list)
    for index in choose_module_layers(candidates, layers):
        layer = candidates[index]
        owners = [module.get_submodule(use.path) for use in layer.uses]
        analog_layers.append(layer_type(layer, owners, hardware, derive_key(key, layer.name)))
        for parts in (use.path.split(".") for use in layer.uses):
            for length in range(len(parts) + 1):
                layers_by_path[".".join(parts[:length])].append(analog_layers[-1])
    for path, contained in layers_by_path.items():
        submodule = module.get_submodule(path)
        if not isinstance(vars(submodule).get("forward"), AnalogForward):  # a shared module has several paths
            vars(submodule)["forward"] = AnalogForward(submodule, list(dict.fromkeys(contained)))
    return analog_layers


def _resolve_key(device: Device, seed: int | None) -> Key:
    if seed is None:
        return device.keys.fresh()
    return derive_key(validate_integer("seed", seed, 0, 2**64 - 1), "module")


def _log_write_estimate(layers: list[AnalogLayer]) -> None:
    if layers and (store := layers[0].hardware.store) is not None:
        store.log_write_estimate([layer.layer.shape for layer in layers])


@expand_keywords()
def convert_to_analog[Module: nn.Module](
    module: Module,
    device: Device,
    *,
    layers: LayerNames = None,
    digital_layers: LayerNames = (),
    time: float = 0.0,
    seed: int | None = None,
    neurons: Device | None = None,
    neuron_scale: float = 1.0,
    **converters: Unpack[ConverterOptions],
) -> Module:
    """Return a copy of a module whose weight matrices are multiplied on a device.

    In training mode each forward pass draws a new programming, and gradients pass straight through the
    errors. In evaluation mode one programming is kept until the weights change. The copy has the class and
    the `state_dict` of `module`, and its parameters are the exact weights.

    Parameters
    ----------
    module : torch.nn.Module
        The model to convert. It is not changed.
    device : Device
        A preset, a twin or a bench, with synapses, a crossbar or neurons.
    layers : str, int or a list of them, optional
        The layers to convert: parameter names, names of submodules, or indices into
        `list_module_layers(module)`. The default is all.
    digital_layers : str, int or a list of them, default ()
        Those of `layers` to leave digital.
    time : float, default 0.0
        The time between programming and reading, in seconds.
    seed : int, optional
        The seed of every error. By default it is drawn from the device's seed.
    neurons : Device, optional
        The preset or twin whose D_A, D_S and D_M are added to each layer's outputs. The default is `device`,
        if it has neurons with a known model.
    neuron_scale : float, default 1.0
        The value of a layer's output that corresponds to a normalised neuron output of 1.
    **converters
        The keywords `dac_bits`, `input_slices`, `adc_bits`, `adc_bound`, `output_noise` and
        `bound_management`. `help(convert_to_analog)` describes each.

    Returns
    -------
    torch.nn.Module
        The analog copy, which is called and trained like the original.

    Raises
    ------
    InputError
        If `module` has no supported layer, or an argument is invalid.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1), adc_bits=8)
    >>> analog(torch.ones(5, 3)).sum().backward()
    >>> analog.weight.grad.shape
    torch.Size([2, 3])
    """
    hardware, selected = (
        build_hardware(device, converters),
        choose_analog_layers(module, layers, digital_layers),
    )
    if not isinstance(neurons, Device | None):
        raise InputError(f"neurons must be a device from open_device, not {neurons!r}.")
    if (scale := validate_real("neuron_scale", neuron_scale)) <= 0:
        raise InputError(f"neuron_scale must be greater than 0, not {scale:g}.")
    terms, note = get_neuron_noise(neurons or device, neurons is not None or scale != 1)
    result = copy_module(module)
    analog_layers = attach_layers(result, hardware, selected, _resolve_key(device, seed))
    for layer in analog_layers:
        layer.time, layer.neuron_noise = time, scale_neuron_noise(terms, scale)
    if note:
        logging.getLogger("hwnoise").warning(note)
    with device.guard():
        device.prepare()
    _log_write_estimate(analog_layers)
    return result


def convert_to_digital[Module: nn.Module](module: Module) -> Module:
    """Return an ordinary copy of a converted module with its exact weights, such as for export.

    Parameters
    ----------
    module : torch.nn.Module
        A result of `convert_to_analog`.

    Returns
    -------
    torch.nn.Module
        A copy that multiplies by the exact weights.

    Raises
    ------
    InputError
        If `module` is not a module that can be copied.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, convert_to_digital
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> convert_to_digital(analog)
    Linear(in_features=3, out_features=2, bias=True)
    """
    return copy_module(module)


def get_analog_layers(module: nn.Module) -> dict[str, AnalogLayer]:
    """Return the analog layers in a module, by the names that they had at conversion.

    Parameters
    ----------
    module : torch.nn.Module
        A result of `convert_to_analog`, or a module that contains one.

    Returns
    -------
    dict of str to AnalogLayer
        The state of each layer, which you can inspect and change.

    Raises
    ------
    InputError
        If `module` has no analog layer.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, get_analog_layers
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> get_analog_layers(analog)
    {'weight': <AnalogLayer weight on pcm>}
    """
    by_parameter = _index_analog_layers(module)
    layers = {layer.layer.name: layer for layer in by_parameter.values()}
    if len(layers) < len(by_parameter):  # several converted modules, whose names collide
        entries = ((item.name, id(module.get_parameter(item.name))) for item in list_module_layers(module))
        return {name: by_parameter[identity] for name, identity in entries if identity in by_parameter}
    return layers


def _index_analog_layers(module: nn.Module) -> dict[int, AnalogLayer]:
    """Return the analog layers by the `id` of their parameter."""
    wrappers = (
        [vars(item).get("forward") for item in module.modules()] if isinstance(module, nn.Module) else []
    )
    layers = [layer for wrapper in wrappers if isinstance(wrapper, AnalogForward) for layer in wrapper.layers]
    if not layers:
        raise InputError(f"module must come from convert_to_analog; this {type(module).__name__} is digital.")
    return {id(layer.parameter): layer for layer in layers}


def program_layers(module: nn.Module, *, layers: LayerNames = None, seed: int | None = None) -> None:
    """Give a converted module a new programming, as on another chip.

    Parameters
    ----------
    module : torch.nn.Module
        A result of `convert_to_analog`.
    layers : str, int or a list of them, optional
        The analog layers to program again. The default is all.
    seed : int, optional
        The seed of the errors, as in `convert_to_analog`. By default it is drawn from the device's seed.

    Raises
    ------
    InputError
        If `module` has no analog layer, or one of `layers` is unknown.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, program_layers
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> program_layers(analog, seed=7)
    """
    candidates = list(get_analog_layers(module).values())
    selected = [
        candidates[index] for index in choose_module_layers([item.layer for item in candidates], layers)
    ]
    key = _resolve_key(candidates[0].hardware.device, seed)
    for layer in selected:
        layer.program_weights(derive_key(key, layer.layer.name))
    _log_write_estimate(selected)


def set_read_time(module: nn.Module, time: float) -> None:
    """Read the current programming of a converted module at another time.

    Parameters
    ----------
    module : torch.nn.Module
        A result of `convert_to_analog`.
    time : float
        The time since programming, in seconds.

    Raises
    ------
    InputError
        If `module` has no analog layer, or `time` is negative or beyond the device's model.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, set_read_time
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> set_read_time(analog, 86_400)
    """
    for layer in get_analog_layers(module).values():
        layer.time = time


def get_weight_coverage(module: nn.Module) -> WeightCoverage:
    """Return the fraction of a converted module's weights that are analog, and name the exact matrices.

    Parameters
    ----------
    module : torch.nn.Module
        A result of `convert_to_analog`.

    Returns
    -------
    WeightCoverage
        The analog `fraction` of the weights, and the `exact` matrices.

    Raises
    ------
    InputError
        If `module` has no analog layer.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, get_weight_coverage
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> get_weight_coverage(analog).fraction
    1.0
    """
    enabled = {identity for identity, layer in _index_analog_layers(module).items() if layer.is_enabled}
    layers = [
        layer for layer in list_module_layers(module) if id(module.get_parameter(layer.name)) in enabled
    ]
    return compute_module_coverage(module, layers)

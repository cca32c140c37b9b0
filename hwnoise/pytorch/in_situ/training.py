"""`train_in_situ`: its settings and its plan."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Unpack

from pydantic import Field
from torch import nn

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.device.device import Device
from hwnoise.device.mapping.converters import ConverterOptions
from hwnoise.pytorch.conversion import build_hardware
from hwnoise.pytorch.in_situ.checkpoint import describe_tensors
from hwnoise.pytorch.in_situ.result import InSituTraining, describe_twin
from hwnoise.pytorch.in_situ.session import LossFunction, Session, get_pulse_model, has_random_faults
from hwnoise.pytorch.layers import LayerNames, choose_analog_layers, compute_module_coverage
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Output, Plan

_MAX_STEP_COUNT = 10**6
_FAULT_NOTE = (
    'The stuck cells were those of fault_map="fixed"; set it to evaluate the weights on the same array.'
)
_PULSE_NOTE = "The pulses were emulated with the pulse model, and the resulting weights were programmed."


class _TrainingSettings(Settings):
    method: Literal["pat", "spsa"]
    epochs: Annotated[int, Field(ge=1)]
    optimizer: Literal["adam", "sgd"]
    learning_rate: Positive
    schedule: Literal["cosine", "constant"]
    perturbation: Positive
    max_weight: Positive | None
    pulsed_updates: bool | None
    time: NonNegative


def _list_programmed_shapes(session: Session, method: str) -> list[tuple[int, int]]:
    """Return the shape of each matrix that one step programs."""
    crossbar, counts = session.hardware.device.crossbar, session.count_products()
    if crossbar is None or crossbar.retains_tiles:
        counts = [1] * len(counts)
    shapes = [
        layer.layer.shape for layer, count in zip(session.layers, counts, strict=True) for _ in range(count)
    ]
    return shapes * (2 if method == "spsa" else 1)


@expand_keywords()
def train_in_situ(
    module: nn.Module,
    device: Device,
    batches: Iterable[Any],
    loss_function: LossFunction,
    method: Literal["pat", "spsa"] = "pat",
    twin: Device | None = None,
    *,
    epochs: int = 1,
    optimizer: Literal["adam", "sgd"] = "adam",
    learning_rate: float = 3e-3,
    schedule: Literal["cosine", "constant"] = "cosine",
    perturbation: float = 0.01,
    max_weight: float | None = None,
    pulsed_updates: bool | None = None,
    layers: LayerNames = None,
    digital_layers: LayerNames = (),
    time: float = 0.0,
    out: OutPath = None,
    **converters: Unpack[ConverterOptions],
) -> InSituTraining:
    """Train a module with every forward pass on a device. The write count is shown before the first write.

    Parameters
    ----------
    module : torch.nn.Module
        The model to train. It receives the trained parameters and buffers when the run is complete.
    device : Device
        An emulator or a bench, with a crossbar or synapses. Its seed determines the run.
    batches : iterable of (inputs, targets)
        The data of one epoch, such as a `DataLoader`. `inputs` is a tensor, or a tuple or a dict of
        arguments.
    loss_function : callable
        A function that maps (outputs, targets) to a scalar.
    method : {"pat", "spsa"}, default "pat"
        Physics-aware training backpropagates through `twin`. SPSA needs no gradient and no twin: it measures
        the loss at two opposite random perturbations of all parameters.
    twin : Device, optional
        An emulator of `device`. Without one, the backward pass uses the exact weights.
    epochs : int, default 1
        The number of passes over `batches`.
    optimizer : {"adam", "sgd"}, default "adam"
        The update rule: Adam, or stochastic gradient descent with a momentum of 0.9.
    learning_rate : float, default 0.003
        The optimizer's initial learning rate.
    schedule : {"cosine", "constant"}, default "cosine"
        Whether the learning rate decays to 0 along half a cosine.
    perturbation : float, default 0.01
        SPSA's change of each parameter, in the parameter's units.
    max_weight : float, optional
        Clip the analog weights to this magnitude after each update. It bounds the weight of a full-scale
        cell, and so the error of a stuck cell.
    pulsed_updates : bool, optional
        Whether updates pass through the pulse model of `twin` or `device`; by default if there is one.
    layers : str, int or a list of them, optional
        The layers to run on the device: parameter names, names of submodules, or indices into
        `list_module_layers(module)`. The default is all.
    digital_layers : str, int or a list of them, default ()
        Those of `layers` to leave digital.
    time : float, default 0.0
        The time between programming and reading, in seconds.
    out : str or path-like, optional
        A new run file. `hwnoise.resume(out, module=..., batches=..., loss_function=...)` finishes it.
    **converters
        The keywords `dac_bits`, `input_slices`, `adc_bits`, `adc_bound`, `output_noise` and
        `bound_management`. `help(train_in_situ)` describes each.

    Returns
    -------
    InSituTraining
        The `losses` of the steps, the number of writes, and the trained `module` on the device.

    Raises
    ------
    InputError
        If an argument is invalid, or the loss is not finite.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import train_in_situ
    >>> batches = [(torch.randn(8, 3), torch.zeros(8, 2))] * 10
    >>> run = train_in_situ(torch.nn.Linear(3, 2), hw.open_device("rram"), batches, torch.nn.MSELoss())
    >>> run.write_count
    60
    """
    hardware, selected = (
        build_hardware(device, converters),
        choose_analog_layers(module, layers, digital_layers),
    )
    _ = device.matrix_store  # raises for a device with neurons alone
    if twin is not None and not (isinstance(twin, Device) and twin.origin == "emulator"):
        raise InputError(f"twin must be an emulator from open_device, not {twin!r}.")
    options: dict[str, Any] = {
        "method": method,
        "epochs": epochs,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
    }
    options |= {
        "schedule": schedule,
        "perturbation": perturbation,
        "max_weight": max_weight,
        "pulsed_updates": pulsed_updates,
        "time": time,
    }
    settings = {**dict(_TrainingSettings.parse(options)), **hardware.converters}
    has_pulse_model = get_pulse_model(device, twin) is not None
    if settings["pulsed_updates"] and not has_pulse_model:
        raise InputError("pulsed_updates=True needs a twin with a pulse model, from characterise_cells.")
    settings["pulsed_updates"] = has_pulse_model and settings["pulsed_updates"] is not False
    settings["layers"] = [layer.name for layer in selected]
    session = Session(device, settings, module, batches, loss_function, twin)
    if (step_count := settings["epochs"] * len(session.batches)) > _MAX_STEP_COUNT:
        raise InputError(f"epochs={epochs:,} gives {step_count:,} steps; the maximum is {_MAX_STEP_COUNT:,}.")
    shapes = _list_programmed_shapes(session, method)
    settings |= {
        "batch_count": len(session.batches),
        "write_count": step_count * sum(map(math.prod, shapes)),
        "programmed_shapes": shapes,
        "tensors": describe_tensors(module),
        "coverage": compute_module_coverage(module, selected).to_json(),
        "twin": describe_twin(twin),
        "notes": [_FAULT_NOTE] * has_random_faults(hardware) + [_PULSE_NOTE] * settings["pulsed_updates"],
    }
    state_size = sum(tensor.numel() for tensor in session.list_state())
    outputs = {
        "loss": Output((step_count,), ("step",), description="The loss on the device before the update"),
        "pulse_count": Output((step_count,), ("step",), "int64", description="Emulated update pulses"),
        "checkpoint": Output((2, state_size), ("slot", "element"), description="The state after a step"),
    }
    return InSituTraining.run(device, Plan(settings, {}, outputs, step_count, {"session": session}), out)

"""The steps of in-situ training, with a checkpoint after each."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.mapping.converters import ConverterOptions
from hwnoise.device.pulse_model import PulseModel
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.pytorch.analog_layer import AnalogLayer
from hwnoise.pytorch.conversion import attach_layers, build_hardware, copy_module
from hwnoise.pytorch.hardware import Hardware
from hwnoise.pytorch.in_situ.checkpoint import check_tensors, list_tensors, pack_tensors, unpack_tensors
from hwnoise.pytorch.in_situ.pulsed_weights import PulsedWeights
from hwnoise.runfile.log import RunLog

type LossFunction = Callable[[Any, Any], Any]

_MAX_BUFFERED_BATCHES = 10_000
_SGD_MOMENTUM = 0.9


def get_pulse_model(device: Device, twin: Device | None) -> PulseModel | None:
    model = (twin and twin.pulse_model) or device.pulse_model
    return model if model and (model.potentiation or model.depression) else None


def has_random_faults(hardware: Hardware) -> bool:
    model = hardware.store and hardware.store.model
    return (
        isinstance(model, SynapseModel)
        and model.fault_map != "fixed"
        and model.stuck_off + model.stuck_on > 0
    )


def _fix_faults(hardware: Hardware) -> Hardware:
    """Return the hardware with one fault map, because a run stays on one array."""
    if (store := hardware.store) is None or store.model is None or not has_random_faults(hardware):
        return hardware
    return replace(hardware, store=store.replace_model(store.model.model_copy(update={"fault_map": "fixed"})))


def _require_length(batches: Iterable[Any]) -> Any:
    """Return `batches` as an iterable with a length, which the write count needs, that can be repeated."""
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | np.ndarray | Mapping | str):
        raise InputError(f"batches must be an iterable of (inputs, targets), not {type(batches).__name__}.")
    with contextlib.suppress(TypeError):  # a DataLoader of an iterable data set may have no length
        if isinstance(batches, Sized) and not isinstance(batches, Iterator) and len(batches):
            return batches
    buffered = list(itertools.islice(batches, _MAX_BUFFERED_BATCHES + 1))
    if not 0 < len(buffered) <= _MAX_BUFFERED_BATCHES:
        count = f"more than {_MAX_BUFFERED_BATCHES:,} batches and no length" if buffered else "no batch"
        raise InputError(f"batches has {count}; pass a list or a DataLoader.")
    return buffered


class Session:
    """Trains a copy of `module` on `device`. `settings` are those of the run."""

    def __init__(
        self,
        device: Device,
        settings: Mapping[str, Any],
        module: nn.Module,
        batches: Iterable[Any],
        loss_function: LossFunction,
        twin: Device | None = None,
    ) -> None:
        if not callable(loss_function):
            raise InputError(
                f"loss_function must be a function of (outputs, targets), not {loss_function!r}."
            )
        if "tensors" in settings:
            check_tensors(module, settings["tensors"])
        self._settings, self._original, self._loss_function = settings, module, loss_function
        self.batches, self._twin_store = _require_length(batches), None if twin is None else twin.matrix_store
        if settings.get("batch_count", len(self.batches)) != len(self.batches):
            raise InputError(
                f"batches has {len(self.batches):,} batches, but the run has {settings['batch_count']:,}."
            )
        converters = {name: settings[name] for name in ConverterOptions.__annotations__}
        self.hardware, self.module = (
            _fix_faults(build_hardware(device, converters)),
            copy_module(module).train(),
        )
        self.layers = attach_layers(self.module, self.hardware, settings["layers"], 0)
        for layer in self.layers:
            layer.time, layer.redraws_in_training = settings["time"], False
        self._parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise InputError("module has no parameter with requires_grad=True, so there is nothing to train.")
        self._optimizer = self._build_optimizer()
        model = get_pulse_model(device, twin) if settings["pulsed_updates"] else None
        self._pulsed_weights = [
            PulsedWeights(model, layer.parameter, layer.layer.shape[1])
            for layer in self.layers
            if model is not None and layer.parameter.requires_grad
        ]

    def _build_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimiser with its state allocated, so that a checkpoint has a fixed size."""
        optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(self._parameters, lr=0)
            if self._settings["optimizer"] == "adam"
            else torch.optim.SGD(self._parameters, lr=0, momentum=_SGD_MOMENTUM)
        )
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for state in optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        return optimizer

    def list_state(self) -> list[Tensor]:
        """Return every tensor that a step changes, starting with those of the module."""
        optimizer_state = [tensor for state in self._optimizer.state.values() for tensor in state.values()]
        cells = [tensor for weights in self._pulsed_weights for tensor in (weights.state, weights.scale)]
        return [*list_tensors(self.module).values(), *optimizer_state, *cells]

    @contextlib.contextmanager
    def _seed_torch(self, key: Key) -> Iterator[None]:
        """Make shuffling and dropout a function of `key`, and restore the user's generators afterwards."""
        accelerator = self._parameters[0].device
        is_cpu = accelerator.type == "cpu"
        with torch.random.fork_rng(
            [] if is_cpu else [accelerator], device_type="cuda" if is_cpu else accelerator.type
        ):
            torch.default_generator.manual_seed(key)
            if not is_cpu:
                torch.get_device_module(accelerator).manual_seed(key)
            yield

    def _compute_loss(self, module: nn.Module, batch: Any) -> Tensor:
        if not (isinstance(batch, Sequence) and len(batch) == 2):
            raise InputError(f"Each of batches must be a pair (inputs, targets), not {type(batch).__name__}.")
        reference = self._parameters[0]

        def convert_array(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=reference.dtype if array.dtype.kind == "f" else None)

        pair = dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0], batch[1]
        pair = tree_map_only(np.ndarray, convert_array, pair)
        inputs, targets = tree_map_only(Tensor, lambda tensor: tensor.to(reference.device), pair)
        if isinstance(inputs, Mapping):
            outputs = module(**inputs)
        else:
            outputs = module(*inputs) if type(inputs) in (tuple, list) else module(inputs)
        result = self._loss_function(outputs, targets)
        if not isinstance(result, Tensor | float | int | np.number) or torch.as_tensor(result).numel() != 1:
            described = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"loss_function must return one number, not {described}.")
        if not (loss := torch.as_tensor(result)).isfinite():
            raise InputError(f"loss_function returned {loss.item()}; check the data, or lower learning_rate.")
        if self._settings["method"] == "pat" and not loss.requires_grad:
            raise InputError('method="pat" needs a differentiable loss_function; use method="spsa".')
        return loss

    def count_products(self) -> list[int]:
        """Return each layer's number of products in the first batch, which is computed digitally.

        This also finds errors in the data and the loss before the first write.
        """
        module = copy_module(self._original).train()
        converters = dict.fromkeys(self.hardware.converters) | {
            "output_noise": 0.0,
            "bound_management": False,
        }
        exact = Hardware(self.hardware.device, None, converters | {"input_slices": 1})
        layers = attach_layers(module, exact, self._settings["layers"], 0)
        for layer in layers:
            layer.gradient_matrix = layer.layer.layout.to_matrix(layer.parameter.detach())
        with self._seed_torch(0), torch.enable_grad():
            self._compute_loss(module, next(iter(self.batches)))
        return [layer.product_count for layer in layers]

    def _program_layers(self, run_key: Key, index: int) -> None:
        # Pulses do not rewrite a cell, so an emulated write error stays that of the first programming.
        keeps_errors = self._pulsed_weights and self.hardware.device.origin == "emulator"
        for layer in self.layers:
            layer.program_weights(
                derive_key(run_key, "program", layer.layer.name, 0 if keeps_errors else index)
            )
            layer.reset_reads(index)

    def _predict_matrix(self, layer: AnalogLayer, key: Key) -> Tensor:
        """Return the twin's effective weights, or the exact ones without a twin."""
        if (store := self._twin_store) is None:
            return layer.layer.layout.to_matrix(layer.parameter.detach())
        time = min(layer.time, store.max_time)
        stored = store.program_for_time(layer.build_targets(), derive_key(key, layer.layer.name), time)
        return torch.tensor(stored.values(time))

    def _backpropagate_loss(self, batch: Any, run_key: Key, step: int) -> float:
        self._program_layers(run_key, step)
        for layer in self.layers:
            layer.gradient_matrix = self._predict_matrix(layer, derive_key(run_key, "twin", step))
        self._optimizer.zero_grad()
        with self._seed_torch(derive_key(run_key, "dropout", step)), torch.enable_grad():
            loss = self._compute_loss(self.module, batch)
            loss.backward()
        return loss.item()

    @torch.no_grad()
    def _estimate_gradients(self, batch: Any, run_key: Key, step: int) -> float:
        """Set the gradients from the losses at two opposite random perturbations of all parameters."""
        random, size = generator(derive_key(run_key, "signs", step)), self._settings["perturbation"]
        signs = [
            torch.from_numpy(random.integers(2, size=item.shape) * 2 - 1).to(item)
            for item in self._parameters
        ]
        centres, losses = [parameter.clone() for parameter in self._parameters], []
        for index, direction in enumerate((size, -size)):
            for parameter, centre, sign in zip(self._parameters, centres, signs, strict=True):
                parameter.copy_(centre + direction * sign)
            self._program_layers(run_key, 2 * step + index)
            with self._seed_torch(derive_key(run_key, "dropout", step)):
                losses.append(self._compute_loss(self.module, batch).item())
        for parameter, centre, sign in zip(self._parameters, centres, signs, strict=True):
            parameter.copy_(centre).grad = sign * ((losses[0] - losses[1]) / (2 * size))
        return float(np.mean(losses))

    def _iterate_batches(self, run_key: Key, first_step: int) -> Iterator[tuple[int, Any]]:
        """Yield each step from `first_step` with its batch, in the order of an uninterrupted run."""
        count = len(self.batches)
        for epoch in range(first_step // count, self._settings["epochs"]):
            with self._seed_torch(derive_key(run_key, "epoch", epoch)):
                iterator = iter(self.batches)
            for step in range(epoch * count, (epoch + 1) * count):
                with self._seed_torch(derive_key(run_key, "batch", step)):
                    if (batch := next(iterator, None)) is None:
                        raise InputError(
                            f"batches has the length {count:,}, but ended after {step % count:,}."
                        )
                if step >= first_step:
                    yield step, batch

    def _log_write_estimate(self, log: RunLog, step_count: int) -> None:
        shapes = [tuple(shape) for shape in self._settings["programmed_shapes"]]
        write_count = step_count * sum(map(math.prod, shapes))
        steps = "1 step" if step_count == 1 else f"{step_count:,} steps"
        message = f"In-situ training takes {steps} and {write_count:,} weight writes."
        logging.getLogger("hwnoise").warning(message)
        log.add_event(message)
        if self.hardware.store is not None:
            self.hardware.store.log_write_estimate(shapes * step_count)

    def run_steps(self, log: RunLog) -> None:
        """Run the pending steps, and copy the trained tensors into the user's module."""
        self._settings = settings = log.settings
        step_count, first_step = len(log.record.done), int(log.record.done.sum())
        if first_step:
            unpack_tensors(log["checkpoint"][(first_step - 1) % 2], self.list_state())
        self._log_write_estimate(log, step_count - first_step)
        set_gradients = self._backpropagate_loss if settings["method"] == "pat" else self._estimate_gradients
        for step, batch in self._iterate_batches(log.key, first_step):
            log.write("loss", step, set_gradients(batch, log.key, step))
            decay = (1 + math.cos(math.pi * step / step_count)) / 2 if settings["schedule"] == "cosine" else 1
            self._optimizer.param_groups[0]["lr"] = settings["learning_rate"] * decay
            self._optimizer.step()
            for layer in self.layers if (limit := settings["max_weight"]) else ():
                if layer.parameter.requires_grad:
                    layer.parameter.detach().clamp_(-limit, limit)
            pulse_counts = [
                weights.apply_update(derive_key(log.key, "pulses", step, index))
                for index, weights in enumerate(self._pulsed_weights)
            ]
            log.write("pulse_count", step, sum(pulse_counts))
            # Two slots alternate, so that an interrupted write leaves the previous checkpoint intact.
            if log.record.path is not None or step == step_count - 1:
                log.write("checkpoint", step % 2, pack_tensors(self.list_state()))
            log.finish(step)
        unpack_tensors(log["checkpoint"][(step_count - 1) % 2], list_tensors(self._original).values())
        self._program_layers(log.key, 2 * step_count)
        self._optimizer.zero_grad()
        for layer in self.layers:
            layer.gradient_matrix, layer.redraws_in_training = None, self.hardware.device.origin == "emulator"
        self.module.eval()

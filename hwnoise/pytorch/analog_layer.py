"""One weight matrix of a converted module: its programming, and the products with it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_real
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.synapses import ExactValues, StoredValues, validate_time
from hwnoise.physics.white_noise import add_white_noise
from hwnoise.pytorch.gradients import StraightThroughProduct, substitute_values
from hwnoise.pytorch.hardware import Hardware, LayerReading
from hwnoise.pytorch.layers import ModuleLayer
from hwnoise.pytorch.multipliers import draw_deviates
from hwnoise.pytorch.windows import Convolution

_CALIBRATION_VECTOR_COUNT = 2048
_CALIBRATION_INTERVAL = 100
"""The number of training steps between calibrations of an ADC's bound."""


@dataclass
class _Programming:
    """What the device holds, and the caches of its latest reading."""

    signature: tuple[object, ...]
    """The parameter's identity and version at programming, and `row_sums` its fingerprint."""
    row_sums: Tensor | None
    stored: StoredValues | None = None
    """None if the device is repeatable, in which case a reading at another time programs it again."""
    reading: LayerReading | None = None
    weights: Tensor | None = None


class AnalogLayer:
    """The state of one layer of a module from `convert_to_analog`. `get_analog_layers` returns them.

    Attributes
    ----------
    layer : ModuleLayer
        The name, shape and uses of the weights.
    is_enabled : bool
        If false, the layer is computed digitally, without any error.
    key : int
        The address of all errors of the layer.
    step_count : int
        The number of forward passes in training mode. Each step has its own errors, so set this to resume.
    adc_bound : float or None
        The calibrated bound in full-scale cells, with `adc_bound="calibrate"`.
    neuron_noise : tuple of float
        D_A, D_S and D_M of the outputs, in the layer's units.
    gradient_matrix : Tensor or None
        The weights[output, input] of the backward pass. By default these are the stored weights of synapses,
        and the exact weights for a crossbar, whose stored weights are unknown.
    product_count : int
        The number of products through the converters in the latest forward pass.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import convert_to_analog, get_analog_layers, get_weight_coverage
    >>> analog = convert_to_analog(torch.nn.Linear(3, 2), hw.open_device("pcm", seed=1))
    >>> get_analog_layers(analog)["weight"].is_enabled = False
    >>> get_weight_coverage(analog).fraction
    0.0
    """

    def __init__(self, layer: ModuleLayer, owners: Sequence[nn.Module], hardware: Hardware, key: Key) -> None:
        self.layer, self.owners, self.hardware = layer, list(owners), hardware
        self.is_enabled, self.step_count, self.neuron_noise = True, 0, (0.0, 0.0, 0.0)
        self.gradient_matrix: Tensor | None = None
        self.redraws_in_training = hardware.device.origin == "emulator"
        self.activation_count = 0
        """The number of running `forward` calls of submodules that contain the layer."""
        self._time, self._has_warned = 0.0, False
        self.program_weights(key)

    def __repr__(self) -> str:
        return f"<AnalogLayer {self.layer.name} on {self.hardware.device.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """Omit the programming, which a copy repeats from `key`."""
        return vars(self) | {"_programming": None, "activation_count": 0}

    @property
    def parameter(self) -> Tensor:
        """The exact weights, also during a forward pass."""
        attribute = self.layer.uses[0].attribute
        if (parameter := self.owners[0]._parameters.get(attribute)) is None:
            raise InputError(f"{self.layer.name} is no longer a parameter; call convert_to_analog again.")
        return parameter

    @property
    def time(self) -> float:
        """Seconds between programming and reading."""
        return self._time

    @time.setter
    def time(self, time: float) -> None:
        store, previous = self.hardware.store, self._time
        self._time = validate_time(validate_real("time", time), store.max_time if store else math.inf)
        if self._programming is not None and self._time != previous:
            self._programming.reading = self._programming.weights = None
        self.reset_reads()

    @property
    def clipped_fraction(self) -> float:
        """The fraction of the readings since `reset_reads` that saturated the ADC."""
        return float(self._clipped_count) / max(1, self._output_count)

    @property
    def stored(self) -> StoredValues:
        """The current programming, with its `note` and `pulse_count`. An emulator repeats it."""
        programming = self._programming or self._build_programming(is_training=False)
        return programming.stored or self._write_weights(self.build_targets())

    def program_weights(self, key: Key, stored: StoredValues | None = None) -> None:
        """Start a new programming, which is written at its first use.

        Parameters
        ----------
        key : int
            An integer that determines the emulated errors.
        stored : StoredValues, optional
            Values as [output, input] to take as the programming of the current weights instead, such as those
            that a bench stored earlier.
        """
        self.key = key
        self.adc_bound: float | None = None
        self._programming: _Programming | None = None
        self._is_training = False
        if stored is not None:
            self._programming = _Programming(self._get_signature(), self._sum_rows(), stored)
        self.reset_reads()

    def reset_reads(self, read_index: int = 0) -> None:
        """Restart the sequence of read noise in evaluation mode, and the count of clipped readings.

        Parameters
        ----------
        read_index : int, default 0
            The index of the read noise that the next forward pass gets.
        """
        self._read_count, self.product_count, self._output_count = read_index, 0, 0
        self._clipped_count: Tensor | float = 0.0

    def _get_signature(self) -> tuple[object, ...]:
        parameter = self.parameter
        version = 0 if parameter.is_inference() else parameter._version
        return id(parameter), version, parameter.dtype, parameter.device

    def _sum_rows(self) -> Tensor:
        """Return a fingerprint of the weights, because a write through `.data` changes no version."""
        return self.parameter.detach().flatten(1).sum(1, dtype=self._get_compute_dtype(self.parameter))

    @staticmethod
    def _get_compute_dtype(tensor: Tensor) -> torch.dtype:
        return torch.promote_types(tensor.dtype, torch.float32)

    def build_targets(self) -> Array:
        """Return the exact weights[output, input] in CPU memory."""
        matrix = self.layer.layout.to_matrix(self.parameter.detach())
        return matrix.to("cpu", self._get_compute_dtype(matrix)).contiguous().numpy()

    def _get_programming_key(self) -> Key:
        return derive_key(self.key, "step", self.step_count) if self._is_training else self.key

    def _write_weights(self, targets: Array, time: float | None = None) -> StoredValues:
        """Program `targets`. With `time`, the result is valid at that time only."""
        store, key = self.hardware.store, self._get_programming_key()
        if store is None:
            return ExactValues(targets.copy())
        with self.hardware.device.guard():
            try:
                return (
                    store.program(targets, key)
                    if time is None
                    else store.program_for_time(targets, key, time)
                )
            except InputError:
                validate_array(f"The weights of {self.layer.name}", targets)  # names the layer
                raise

    def _build_programming(self, is_training: bool) -> _Programming:
        self._programming, self._is_training = None, is_training  # releases the previous arrays first
        programming, store = _Programming(self._get_signature(), None), self.hardware.store
        if not is_training:
            programming.row_sums = self._sum_rows()
        if store is not None and (self.hardware.has_crossbar or not store.repeatable):
            programming.stored = self._write_weights(self.build_targets())
        self._programming = programming
        return programming

    def _is_programming_current(self) -> bool:
        programming = self._programming
        if programming is None or programming.row_sums is None:
            return False
        return programming.signature == self._get_signature() and programming.row_sums.equal(self._sum_rows())

    def start_pass(self) -> None:
        """Program the weights if the mode or a change of the weights requires it, and read them.

        :meta private:
        """
        self.product_count, device = 0, self.hardware.device
        # Gradient checkpointing repeats a forward pass inside the backward pass, with the same errors.
        if self._programming is None or torch._C._current_graph_task_id() == -1:
            self._read_count += 1
            if self.owners[0].training and self.redraws_in_training:
                self.step_count += 1
                if not self._is_training or self.step_count % _CALIBRATION_INTERVAL == 0:
                    self.adc_bound = None
                self._build_programming(is_training=True)
            elif not self._is_programming_current():
                if self.owners[0].training and self._programming is not None:
                    raise InputError(
                        f"Training would write {self.layer.name} to the bench {device.name} at every step; "
                        "train on its twin, or use train_in_situ, which shows the write count first."
                    )
                self.adc_bound = None
                self._build_programming(is_training=False)
        _ = self.reading

    @property
    def reading(self) -> LayerReading:
        """The current programming at `time`, with its converters.

        :meta private:
        """
        programming = self._programming or self._build_programming(is_training=False)
        if programming.reading is None:
            stored, time = programming.stored, self._time
            programming.reading = LayerReading(
                self.hardware,
                self.build_targets,
                lambda targets: stored or self._write_weights(targets, time),
                time,
            )
        return programming.reading

    def read_weights(self) -> Tensor:
        """Return the effective weights like the parameter, to which their gradient passes unchanged."""
        reading, programming = self.reading, self._programming
        assert programming is not None
        if programming.weights is None:
            with torch.inference_mode(False):  # the cache may be used by autograd later
                programming.weights = self.layer.layout.from_matrix(reading.read_matrix()).to(self.parameter)
        return substitute_values(self.parameter, programming.weights)

    def read_gradient_weights(self) -> Tensor:
        """Return the weights of the backward pass, without measuring a crossbar.

        :meta private:
        """
        if not torch.is_grad_enabled():
            return self.parameter
        if self.gradient_matrix is None:
            return self.parameter if self.reading.is_on_crossbar else self.read_weights()
        weights = self.layer.layout.from_matrix(self.gradient_matrix).to(self.parameter)
        return substitute_values(self.parameter, weights)

    def log_digital_product(self, operation: str) -> None:
        """Warn once that `operation` bypasses the converters.

        :meta private:
        """
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("hwnoise").warning(
                f"{self.layer.name} is read by {operation}, which gets its stored weights but no converters, "
                "read noise or neuron noise."
            )

    def compute_product(
        self, inputs: Tensor, weights: Tensor, bias: Tensor | None, geometry: Convolution | None = None
    ) -> Tensor:
        """Return the device's linear product or convolution. `weights` are those of the backward pass.

        :meta private:
        """
        device_type = inputs.device.type
        is_autocast = torch.is_autocast_enabled(device_type) and inputs.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else inputs.dtype

        def compute_outputs() -> Tensor:
            values = inputs.detach().to(self._get_compute_dtype(inputs))
            addend = None if bias is None else bias.detach().to(values.dtype)
            with torch.autocast(device_type, enabled=False):
                return self._multiply_inputs(values, addend, geometry).to(dtype)

        outputs: Tensor = StraightThroughProduct.apply(inputs, weights, bias, geometry, compute_outputs)
        if (
            not torch.is_grad_enabled()
            and self._programming is not None
            and self._programming.weights is None
        ):
            self.reading.release_states()
        return outputs

    def _multiply_inputs(self, inputs: Tensor, bias: Tensor | None, geometry: Convolution | None) -> Tensor:
        read_index = 0 if self._is_training else self._read_count
        key = derive_key(
            self._get_programming_key(), "read", self._time.hex(), read_index, self.product_count
        )
        self.product_count += 1
        if self.adc_bound is None and self.hardware.converters["adc_bound"] == "calibrate" and inputs.any():
            self.calibrate_adc(self._sample_vectors(inputs, geometry))
        multiplier = self.reading.get_multiplier(
            inputs, geometry.group_count if geometry else 1, self.adc_bound
        )
        if geometry is None:
            outputs, fraction = multiplier.multiply_vectors(inputs.reshape(-1, inputs.shape[-1]), bias, key)
            outputs = outputs.view(*inputs.shape[:-1], -1)
        else:
            outputs, fraction = multiplier.convolve_inputs(inputs, geometry, bias, key)
        if not self._is_training:
            self._clipped_count = self._clipped_count + fraction * outputs.numel()
            self._output_count += outputs.numel()
        if any(self.neuron_noise):
            deviates = draw_deviates(outputs, derive_key(key, "neurons"))
            outputs = add_white_noise(outputs, deviates, *self.neuron_noise)
        return outputs

    def _sample_vectors(self, inputs: Tensor, geometry: Convolution | None) -> Tensor:
        if geometry is not None:
            window_count = math.prod(geometry.compute_output_size(inputs.shape[2:]))
            item_count = max(4, _CALIBRATION_VECTOR_COUNT // window_count)
            inputs = geometry.extract_windows(inputs[:: -(-len(inputs) // item_count)])
        vectors = inputs.reshape(-1, inputs.shape[-1])
        # A random sample, because a fixed stride may select one token or pixel position only.
        generator = torch.Generator().manual_seed(derive_key(self.key, "sample"))
        return vectors[torch.randperm(len(vectors), generator=generator)[:_CALIBRATION_VECTOR_COUNT]]

    def calibrate_adc(self, vectors: Tensor) -> float:
        """Set `adc_bound` to the range that minimises the output error.

        Parameters
        ----------
        vectors : torch.Tensor
            Typical inputs of the layer, as [vector, input].

        Returns
        -------
        float
            The range, in full-scale cells.
        """
        key = derive_key(self._get_programming_key(), "calibrate")
        self.adc_bound = self.reading.calibrate_adc_bound(vectors, key)
        return self.adc_bound

"""The `Model` contract of the weight experiments for PyTorch modules."""

import hashlib
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.inference.batches import Batch, Inputs, count_samples, describe_input, select_samples
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.inference.engines.base import AnalogLayers, AnalogScores, Measurements, Perturbation
from hwnoise.inference.metrics import Metric
from hwnoise.inference.model import ModelProfile
from hwnoise.pytorch.conversion import copy_module
from hwnoise.pytorch.engine_layers import EngineLayer, attach_engine_layers
from hwnoise.pytorch.layers import (
    ModuleLayer,
    choose_module_layers,
    compute_module_coverage,
    require_module_layers,
)
from hwnoise.pytorch.module_calls import (
    ActivationObserver,
    call_module,
    convert_inputs,
    convert_output,
    copy_for_inference,
    list_modified_parameters,
    undo_activation,
)
from hwnoise.pytorch.prefix_cache import PrefixCache, WeightChange
from hwnoise.pytorch.tensor_metrics import BatchScorer

_MAX_BATCH_SIZE = 256
_MIN_BATCH_ELEMENTS = 2**18
_MAX_GPU_BATCH_SIZE, _MAX_GPU_BATCH_ELEMENTS, _GPU_BYTES_PER_BATCH_ELEMENT = 2**14, 2**27, 512
"""A GPU needs large batches. Their limit follows its total memory, not the free one, so that runs repeat."""
_MIN_AFFINE_FACTORS = 4
_WEIGHTS_PER_BATCH_ELEMENT = 48
"""A batch's largest tensor has this many times fewer elements than the model, since several coexist."""
_MAX_RESIDENT_WEIGHTS = 2**21
"""A larger model saves memory at the cost of time; see `Model.releases_cells`."""


@dataclass(frozen=True)
class _MatrixLayer:
    name: str
    shape: tuple[int, int]
    weight_count: int
    source: ModuleLayer
    parameter: Tensor

    @property
    def matrix(self) -> Array:
        matrix = self.source.layout.to_matrix(self.parameter.detach())
        array = matrix.to("cpu", torch.promote_types(matrix.dtype, torch.float32)).numpy().view()
        array.flags.writeable = False  # it may share the memory of the user's module
        return array


class ModuleModel:
    """Runs copies of `module` in evaluation mode, which share the memory of its parameters."""

    def __init__(self, module: nn.Module, metric: Metric) -> None:
        self._module = module = getattr(module, "_orig_mod", module)  # unwraps torch.compile
        self._metric, self._sources = metric, require_module_layers(module)
        self.layers = [
            _MatrixLayer(item.name, item.shape, item.weight_count, item, module.get_parameter(item.name))
            for item in self._sources
        ]
        for layer in self.layers:
            validate_array(f"The weights of {layer.name}", matrix := layer.matrix, matrix.dtype)
        parameters = inspect.signature(module.forward).parameters.values()
        positional = [item for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
        self.input_names: Sequence[str] = [item.name for item in positional]
        self.required_input_count = sum(item.default is item.empty for item in positional)
        self.releases_cells = sum(layer.weight_count for layer in self.layers) > _MAX_RESIDENT_WEIGHTS
        self._private_names: set[str] = set()
        self._activation: str | None = None
        self._order: dict[int, int] = {}
        self._is_cacheable: dict[int | None, bool] = {}

    def choose_layers(self, names: Any) -> list[int]:
        if not (indices := choose_module_layers(self._sources, names)):
            raise InputError(
                f"No layer is chosen; the model has {', '.join(item.name for item in self.layers)}."
            )
        return indices

    def compute_coverage(self, indices: Sequence[int]) -> WeightCoverage:
        return compute_module_coverage(self._module, [self._sources[index] for index in indices])

    def serialize_model(self) -> None:
        return None

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(re.sub(r"0x[0-9a-fA-F]+", "", repr(self._module)).encode())
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()

    def replace_matrix(self, index: int, matrix: Array) -> nn.Module:
        result, layer = copy_module(self._module), self.layers[index]
        weights = layer.source.layout.from_matrix(torch.from_numpy(matrix)).to(layer.parameter)
        parameter = nn.Parameter(weights.contiguous(), layer.parameter.requires_grad)
        for use in layer.source.uses:  # a tied embedding keeps the exact weights
            setattr(result.get_submodule(use.path), use.attribute, parameter)
        return result

    def validate_inputs(self, inputs: Inputs) -> Inputs:
        for key, value in inputs.items():
            name = describe_input(key) if len(inputs) > 1 else "inputs"
            if isinstance(value, np.ndarray) and not value.size:
                raise InputError(f"{name} is empty.")
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value.min()):
                raise InputError(f"{name} holds NaN at index {np.argwhere(np.isnan(value))[0].tolist()}.")
        return inputs

    def convert_array(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def _run_module(self, module: nn.Module, inputs: Inputs) -> Array:
        return convert_output(call_module(module, inputs, self.layers[0].parameter), self._activation)

    def profile_model(self, batch: Batch) -> ModelProfile:
        inputs, module = select_samples(batch.inputs, slice(2)), copy_for_inference(self._module, None)
        if sum(np.size(value) for value in inputs.values()) > _MIN_BATCH_ELEMENTS:
            inputs = select_samples(inputs, slice(1))
        sizes: dict[nn.Module, int] = {}

        def record_size(submodule: nn.Module, arguments: Any, output: Any) -> None:
            size = max((leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), default=0)
            sizes[submodule] = max(sizes.get(submodule, 1), size // count_samples(inputs))

        hooks = [submodule.register_forward_hook(record_size) for submodule in module.modules()]
        with ActivationObserver() as observer:
            output = call_module(module, inputs, self.layers[0].parameter)
        for hook in hooks:  # their reference cycle would keep the copy in memory
            hook.remove()
        if self._metric.uses_classes:
            if not output.is_floating_point():
                raise InputError(f"The module must return class scores, not {output.dtype} labels.")
            self._activation = observer.find_activation(output)
        self._private_names = list_modified_parameters(self._module, module)
        counts = [
            max(item.weight_count, item.shape[1] * sizes.get(module.get_submodule(item.uses[0].path), 1))
            for item in self._sources
        ]
        parameter_count = sum(parameter.numel() for parameter in module.parameters())
        element_count = max(_MIN_BATCH_ELEMENTS, parameter_count // _WEIGHTS_PER_BATCH_ELEMENT)
        max_size = _MAX_BATCH_SIZE
        if (device := self.layers[0].parameter.device).type == "cuda":
            capacity = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_BATCH_ELEMENT
            max_size, element_count = _MAX_GPU_BATCH_SIZE, min(_MAX_GPU_BATCH_ELEMENTS, capacity)
        batch_size = min(max_size, max(1, element_count // max(sizes.values())))
        return ModelProfile(convert_output(output[:1], self._activation), batch_size, counts)

    def select_layers(self, indices: Sequence[int]) -> None:
        """Do nothing, because any layer can be modified."""

    @cached_property
    def _digital_module(self) -> nn.Module:
        return copy_for_inference(self._module, self._private_names)

    def compute_outputs(self, inputs: Inputs) -> Array:
        return self._run_module(self._digital_module, inputs)

    @cached_property
    def _sweep_module(self) -> tuple[nn.Module, PrefixCache]:
        module = copy_for_inference(self._module, self._private_names)
        return module, PrefixCache(module, self._sources)

    def _run_perturbed(
        self, inputs: Inputs, change: WeightChange | None, is_cached: bool, tensors: Any = None
    ) -> Tensor:
        module, cache = self._sweep_module
        cache.start_pass(change, is_cached=is_cached)
        try:
            output = call_module(module, inputs, self.layers[0].parameter, tensors)
            return undo_activation(output, self._activation)
        finally:
            cache.release_weights()

    def _check_caching(self, inputs: Inputs, indices: set[int | None]) -> None:
        """Test on one sample that stored outputs can replace the calls before each layer.

        They cannot if those calls have side effects, such as writing to their input or to a shared list.
        """
        inputs, cache = select_samples(inputs, slice(1)), self._sweep_module[1]
        expected = self._run_perturbed(inputs, None, is_cached=False).cpu().numpy().copy()
        self._order = {index: rank for rank, index in enumerate(dict.fromkeys(cache.read_indices))}
        tolerance = 1e-5 * np.abs(expected).max(where=np.isfinite(expected), initial=0)
        for index in sorted(indices, key=self._get_rank):
            change = (
                None if index is None else WeightChange(index, self.layers[index].parameter.detach().clone())
            )
            try:
                outputs = [
                    self._run_perturbed(inputs, change, is_cached=True).cpu().numpy() for _ in range(2)
                ]
                is_equal = all(np.allclose(item, expected, 0, tolerance, equal_nan=True) for item in outputs)
            except InputError, ValueError, AttributeError:
                is_equal = False
            self._is_cacheable[index] = is_equal
            if not is_equal:
                cache.clear_calls()
        cache.clear_calls()

    def _get_rank(self, index: int | None) -> int:
        """Return a layer's position in execution order. The clean pass, None, is last."""
        return len(self.layers) + 1 if index is None else self._order.get(index, len(self.layers))

    def measure_perturbations(self, batch: Batch, perturbations: Sequence[Perturbation]) -> Measurements:
        if not perturbations:
            return [[self._metric.measure_batch(self.compute_outputs(batch.inputs), batch.targets)]]
        if unchecked := {None, *(item.layer for item in perturbations)} - self._is_cacheable.keys():
            self._check_caching(batch.inputs, unchecked)
        like = self.layers[0].parameter
        tensors = convert_inputs(batch.inputs, like)
        scorer = BatchScorer(self._metric, batch.targets, None if like.is_cpu else like.device)

        def measure_pass(change: WeightChange | None) -> Any:
            is_cached = self._is_cacheable[change.layer_index if change else None]
            return scorer.start_measurement(self._run_perturbed(batch.inputs, change, is_cached, tensors))

        measurements = {}
        try:
            for number, item in sorted(
                enumerate(perturbations), key=lambda pair: self._get_rank(pair[1].layer)
            ):
                exact, layout = self.layers[item.layer].parameter.detach(), self._sources[item.layer].layout
                error = layout.from_matrix(torch.from_numpy(item.error)).to(exact.device)
                direction = error if len(item.factors) >= _MIN_AFFINE_FACTORS else None
                measurements[number] = [
                    measure_pass(
                        WeightChange(
                            item.layer,
                            torch.add(exact, error, alpha=factor).to(exact.dtype),
                            direction,
                            factor,
                        )
                    )
                    for factor in item.factors.tolist()
                ]
            clean = measure_pass(None)
        finally:
            self._sweep_module[1].clear_calls()
        pending = [clean, *(entry for number in sorted(measurements) for entry in measurements[number])]
        return [scorer.collect_measurements(pending)]

    @cached_property
    def _analog_module(self) -> tuple[nn.Module, list[EngineLayer]]:
        module = copy_for_inference(self._module, self._private_names)
        return module, attach_engine_layers(module)

    def compute_analog_outputs(self, inputs: Inputs, layers: AnalogLayers) -> AnalogScores:
        module, engine_layers = self._analog_module
        for index, layer in enumerate(engine_layers):
            if not layer.has_matrix(layers.get(index)):
                layer.release_matrix()
        # The largest layer needs the most memory to program, so it goes first.
        for index in sorted(layers, key=lambda index: -self.layers[index].weight_count):
            engine_layers[index].set_matrix(layers[index], self.releases_cells)
        outputs = self._run_module(module, inputs)
        return outputs, {index: engine_layers[index].clipped_fraction for index in layers}

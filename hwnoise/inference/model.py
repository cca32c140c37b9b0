"""The contract between the weight experiments and a model of any format."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from hwnoise.core.types import Array
from hwnoise.inference.batches import Batch, Inputs
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.inference.engines.base import AnalogLayers, AnalogScores, Measurements, Perturbation
from hwnoise.inference.metrics import Metric


class WeightLayer(Protocol):
    """One matrix[output, input], which is programmed once however often the model uses it."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def weight_count(self) -> int: ...

    @property
    def matrix(self) -> Array: ...


class ModelProfile(NamedTuple):
    outputs: Array
    """Those of the first sample of the profiled batch."""
    max_batch_size: int
    """The sample count that keeps the memory of a pass bounded."""
    multiplication_counts: list[int]
    """Per layer and sample."""


class Model(Protocol):
    """A model that is opened for one metric. Layers are identified by their index in `layers`."""

    releases_cells: bool
    """Whether an emulator's cells are programmed again for each reading, instead of being kept in memory."""
    input_names: Sequence[str]
    required_input_count: int

    @property
    def layers(self) -> Sequence[WeightLayer]: ...

    def choose_layers(self, names: Any) -> list[int]:
        """Return the indices of the layers that a user's `layers` argument selects."""

    def compute_coverage(self, indices: Sequence[int]) -> WeightCoverage: ...

    def serialize_model(self) -> bytes | None:
        """Return the model for a run file, or None if it is code."""

    def compute_fingerprint(self) -> str: ...

    def replace_matrix(self, index: int, matrix: Array) -> Any:
        """Return a copy of the user's model with other weights in one layer."""

    def validate_inputs(self, inputs: Inputs) -> Inputs:
        """Return a batch's arguments as the model takes them, as far as is known without running it."""

    def convert_array(self, array: Array) -> Any:
        """Return `array` in the tensor type of the model's framework."""

    def profile_model(self, batch: Batch) -> ModelProfile:
        """Run the first samples of `batch`. Call this before any of the following methods."""

    def select_layers(self, indices: Sequence[int]) -> None:
        """Prepare for passes that modify the layers at `indices`."""

    def compute_outputs(self, inputs: Inputs) -> Array: ...

    def measure_perturbations(self, batch: Batch, perturbations: Sequence[Perturbation]) -> Measurements:
        """Return the metric's measurements with clean weights and with each perturbation."""

    def compute_analog_outputs(self, inputs: Inputs, layers: AnalogLayers) -> AnalogScores:
        """Return the outputs with all selected `layers` in hardware, and their clipped fractions."""


def is_torch_module(source: object) -> bool:
    """Return whether `source` is a PyTorch module, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def open_model(source: Any, metric: Metric) -> Model:
    """Return the `Model` for an ONNX model, its path, or a PyTorch module."""
    # Resolved by name, because both implementations import this module and only one may import PyTorch.
    name = "pytorch.module_model:ModuleModel" if is_torch_module(source) else "inference.onnx_model:OnnxModel"
    model: Model = pkgutil.resolve_name(f"hwnoise.{name}")(source, metric)
    return model

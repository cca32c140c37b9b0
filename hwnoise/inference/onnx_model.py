"""The `Model` contract for ONNX graphs."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.batches import Batch, Inputs
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.inference.engines.base import AnalogLayers, AnalogScores, Engine, Measurements, Perturbation
from hwnoise.inference.graph import Graph, ModelSource, load_model
from hwnoise.inference.graph_inputs import pack_samples, validate_graph_inputs
from hwnoise.inference.layers import choose_layers, compute_layer_coverage, replace_matrix, require_layers
from hwnoise.inference.metrics import Accuracy, Metric
from hwnoise.inference.model import ModelProfile

if TYPE_CHECKING:
    from hwnoise.inference.network import Network

_MAX_BATCH_OUTPUTS = 2**26
_MAX_CACHED_SHAPES = 4


class OnnxModel:
    """An engine has fixed input shapes, so batches that are padded to different lengths each get one."""

    releases_cells = False

    def __init__(self, source: ModelSource, metric: Metric) -> None:
        self._model, self._metric = load_model(source), metric
        self._graph = Graph(self._model, keeps_tail=not metric.uses_classes)
        self.layers = require_layers(self._graph)
        self.input_names: Sequence[str] = list(self._graph.inputs)
        self.required_input_count = len(self.input_names)
        self._indices: list[int] = []
        self._is_classifier = False
        self._engines: dict[object, tuple[Network, Engine | None]] = {}

    def choose_layers(self, names: Any) -> list[int]:
        return choose_layers(self.layers, names)

    def compute_coverage(self, indices: Sequence[int]) -> WeightCoverage:
        excluded = (layer for index, layer in enumerate(self.layers) if index not in indices)
        coverage = compute_layer_coverage(self._graph, self.layers)
        return coverage.exclude_layers((layer.name, layer.weight_count) for layer in excluded)

    def serialize_model(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(self.serialize_model()).hexdigest()

    def replace_matrix(self, index: int, matrix: Array) -> onnx.ModelProto:
        return replace_matrix(self._model, self.layers[index], matrix)

    def validate_inputs(self, inputs: Inputs) -> Inputs:
        return validate_graph_inputs(self._graph, inputs)

    def convert_array(self, array: Array) -> Array:
        return array

    def _get_network(self, samples: Array) -> tuple[object, Network, Engine | None]:
        from hwnoise.inference.network import Network  # imports Numba

        key = samples.dtype, samples.shape[1:]
        if key not in self._engines:
            if len(self._engines) == _MAX_CACHED_SHAPES:
                del self._engines[next(iter(self._engines))]
            self._engines[key] = Network(self._graph, samples, self.layers, self._is_classifier), None
        return key, *self._engines[key]

    def _get_engine(self, inputs: Inputs) -> tuple[Engine, Array]:
        key, network, engine = self._get_network(samples := pack_samples(self._graph, inputs))
        if engine is None:
            self._engines[key] = network, (engine := network.build_engine(self._indices, len(samples)))
        return engine, samples

    def profile_model(self, batch: Batch) -> ModelProfile:
        self._is_classifier = isinstance(self._metric, Accuracy) and batch.targets.ndim == 1
        _, network, _ = self._get_network(pack_samples(self._graph, batch.inputs))
        if self._metric.uses_classes and network.outputs_labels:
            raise InputError(
                f"The model's output {self._graph.score_name} is a label; export its class scores."
            )
        outputs = network.first_scores
        return ModelProfile(
            outputs, max(1, _MAX_BATCH_OUTPUTS // outputs.size), network.count_multiplications()
        )

    def select_layers(self, indices: Sequence[int]) -> None:
        if list(indices) != self._indices:
            self._indices = list(indices)
            self._engines = {key: (network, None) for key, (network, _) in self._engines.items()}

    def compute_outputs(self, inputs: Inputs) -> Array:
        engine, samples = self._get_engine(inputs)
        return np.asarray(engine.compute_scores(samples))

    def measure_perturbations(self, batch: Batch, perturbations: Sequence[Perturbation]) -> Measurements:
        engine, samples = self._get_engine(batch.inputs)
        return engine.measure_perturbations(samples, batch.targets, perturbations, self._metric)

    def compute_analog_outputs(self, inputs: Inputs, layers: AnalogLayers) -> AnalogScores:
        engine, samples = self._get_engine(inputs)
        return engine.compute_analog_scores(samples, layers)

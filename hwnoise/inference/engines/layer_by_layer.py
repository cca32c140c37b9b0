"""Runs of an engine that collect each layer's input vectors over all images."""

import hashlib
from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass, field

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProductReadings, ProgrammedTile
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.inference.engines.base import AnalogLayer, AnalogLayers

_MAX_SAMPLE_VECTORS = 2048

type RunLayers = Callable[[AnalogLayers], object]
"""Runs the model on all inputs, with the given layers in hardware."""
type _RequestId = tuple[Key, bytes]


@dataclass
class _Pass:
    """The requests of one pass to the first matrix whose results are missing."""

    matrix: _DeferredMatrix | None = None
    requests: dict[_RequestId, Array] = field(default_factory=dict)
    resolved_count: int = 0
    """The number of products that were available before the first missing one."""


@dataclass
class _DeferredMatrix(ProgrammedTile):
    """Returns stored products. It queues an unknown input, and returns zeros in the meantime."""

    layer: AnalogLayer
    output_count: int
    current: _Pass = field(default_factory=_Pass)
    results: dict[_RequestId, ProductReadings] = field(default_factory=dict)

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        request, current = (key, hashlib.blake2b(inputs.tobytes()).digest()), self.current
        if request in self.results:
            current.resolved_count += current.matrix is None
            return self.results[request]
        current.matrix = current.matrix or self
        if current.matrix is self:
            current.requests[request] = inputs.copy()
        return ProductReadings(np.zeros((len(inputs), self.output_count)))

    def resolve_requests(self, requests: dict[_RequestId, Array]) -> None:
        inputs, key = np.concatenate(list(requests.values())), derive_key(self.layer.key, len(self.results))
        readings = self.layer.matrix.multiply_inputs(inputs, key, self.layer.time)
        clipped, start = np.broadcast_to(readings.clipped_fractions, len(inputs)), 0
        for request, vectors in requests.items():
            rows = slice(start, start := start + len(vectors))
            self.results[request] = ProductReadings(readings.values[rows], clipped[rows])


def run_layer_by_layer(
    run_layers: RunLayers, layers: AnalogLayers, output_counts: Mapping[int, int]
) -> AnalogLayers:
    """Return `layers` with stored products, for which each layer in `output_counts` multiplies once.

    An engine runs all layers on one block of images before the next block, which would reprogram a reused
    array for every block. Here the digital part of the model runs once per layer instead.
    """
    matrices = {index: _DeferredMatrix(layers[index], count) for index, count in output_counts.items()}
    deferred = {**layers, **{index: replace(layers[index], matrix=matrices[index]) for index in matrices}}
    previous_count = -1
    while True:
        current = _Pass()
        for matrix in matrices.values():
            matrix.current = current
        run_layers(deferred)
        if current.matrix is None:
            return deferred
        if current.resolved_count <= previous_count:
            raise InputError("The model's layer inputs differ between runs; remove its random nodes.")
        previous_count = current.resolved_count
        current.matrix.resolve_requests(current.requests)


def _sample_rows(rows: Array, key: Key) -> Array:
    return rows[generator(key).choice(len(rows), min(len(rows), _MAX_SAMPLE_VECTORS), replace=False)]


@dataclass
class _SamplingMatrix(ProgrammedTile):
    weights: Array
    samples: list[Array] = field(default_factory=list)

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        self.samples.append(_sample_rows(inputs, key))
        return ProductReadings(inputs @ self.weights.T)


def sample_layer_inputs(run_layers: RunLayers, weights: dict[int, Array], key: Key) -> dict[int, Array]:
    """Return a random sample [vector, input] of each layer's inputs in the digital model."""
    matrices = {index: _SamplingMatrix(matrix) for index, matrix in weights.items()}
    run_layers({index: AnalogLayer(matrices[index], key) for index in matrices})
    return {
        index: _sample_rows(np.concatenate(matrix.samples), key)
        for index, matrix in matrices.items()
        if matrix.samples
    }

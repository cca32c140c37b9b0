"""The interface between a model and its engines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProgrammedTile
from hwnoise.device.keys import Key
from hwnoise.inference.metrics import Metric


@dataclass(frozen=True)
class Perturbation:
    """One layer's weights as W + factor * error[output, input], for each entry of `factors`."""

    layer: int
    """The index among the model's layers."""
    error: Array
    factors: Array


@dataclass(frozen=True)
class AnalogLayer:
    """One layer's programmed matrix, read `time` seconds after programming with the noise of `key`."""

    matrix: ProgrammedTile
    key: Key
    time: float = 0.0
    neuron_noise: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """D_A, D_S and D_M, in the units of the layer's output."""


type AnalogLayers = Mapping[int, AnalogLayer]
type AnalogScores = tuple[Array, dict[int, float]]
type Measurements = Sequence[Sequence[Any]]
"""A metric's measurements as [block of samples][variant]: clean weights, then each perturbation's factors."""


class Engine(Protocol):
    """Scores are the outputs by image; a classifier's are [image, class]. Layers are identified by index."""

    def compute_scores(self, images: Array) -> Array: ...

    def measure_perturbations(
        self, images: Array, targets: Any, perturbations: Sequence[Perturbation], metric: Metric
    ) -> Measurements: ...

    def compute_analog_scores(self, images: Array, layers: AnalogLayers) -> AnalogScores:
        """Return the scores with `layers` in hardware, and each layer's fraction of clipped readings."""


def choose_batch_size(count: int, max_size: int, min_batch_count: int) -> int:
    """Return the size that splits `count` samples into the fewest batches of nearly equal size."""
    return math.ceil(count / max(math.ceil(count / max(1, max_size)), min_batch_count))


def split_range(count: int, block_size: int) -> list[slice]:
    return [slice(start, start + block_size) for start in range(0, count, block_size)]

"""Errors for a layer too large to write to a bench, resampled from a measured sample of levels."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.synapses import Cells, StoredValues

_MAX_LEVELS = 33


def choose_sample_shape(capacity: int, cell_levels: int | None) -> tuple[int, int]:
    """Return the level count and the repeats per level for a sample of about `capacity` writes."""
    level_count = min(max(2, math.isqrt(capacity // 2)), _MAX_LEVELS, cell_levels or _MAX_LEVELS)
    return level_count, max(1, capacity // level_count)


class LevelSample:
    """Evenly spaced levels, each written several times to physical cells."""

    def __init__(self, cells: Cells, shape: tuple[int, int], key: Key) -> None:
        self.level_count, self.repeat_count = shape
        # Random order, so that a bench's slow drift is not confounded with the level.
        order = generator(derive_key(key, "order")).permutation(math.prod(shape))
        self.targets = (order // self.repeat_count / (self.level_count - 1)).astype(np.float32)
        self._inverse_order = np.argsort(order).astype(np.int32)
        self.stored = cells.write(self.targets, derive_key(key, "write"))

    def draw_errors(self, levels: Array, key: Key) -> StoredValues:
        """Give each cell the error of one write at an adjacent level, the nearer one with higher probability.

        Resampling preserves what a mean and a variance would lose, such as stuck cells and skewed errors.
        """
        random = generator(key)
        position = levels * np.float32(self.level_count - 1) + random.random(levels.shape, np.float32)
        level = np.minimum(position.astype(np.int32), self.level_count - 1)
        repeat = random.integers(self.repeat_count, size=levels.shape, dtype=np.int32)
        return _ResampledLevels(self, levels, self._inverse_order[level * self.repeat_count + repeat])


@dataclass(frozen=True)
class _ResampledLevels(StoredValues):
    sample: LevelSample
    levels: Array
    write_indices: Array

    def values(self, time: float = 0.0) -> Array:
        errors = self.sample.stored.values(time) - self.sample.targets
        return np.asarray(self.levels + errors.astype(np.float32)[self.write_indices])

    def read_variance(self, time: float = 0.0) -> Array | None:
        variance = self.sample.stored.read_variance(time)
        return None if variance is None else variance[self.write_indices]

    @property
    def note(self) -> str:
        return (
            f"Not stored weight by weight: the errors of {self.levels.size:,} cells were drawn from "
            f"{self.sample.level_count} levels, each written {self.sample.repeat_count:,} times on the "
            f"device. {self.sample.stored.note}"
        ).strip()

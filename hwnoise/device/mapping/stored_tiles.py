"""The tiles of weights that synapses hold, multiplied in NumPy with the synapses' read noise."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.mapping.crossbar_synapses import CrossbarWeights
from hwnoise.device.mapping.tiled_matrix import SliceTile, TiledMatrix, TileSums
from hwnoise.device.mapping.weights import split_axis
from hwnoise.device.synapses import StoredValues
from hwnoise.physics.readout import Readout


class SliceState(NamedTuple):
    """One weight slice at one time. Every array is [output, input]; see `StoredValues` for their meaning."""

    weights: Array
    read_variance: Array | None
    full_scale: Array
    offset: Array | None


class StateCache:
    """Reads the slices of `stored`, and caches them for the latest time."""

    def __init__(self, stored: StoredValues, target_weights: Array) -> None:
        self.stored, self._target_weights = stored, target_weights
        self.shape: tuple[int, int] = target_weights.shape[0], target_weights.shape[1]
        self._cache: tuple[float, list[SliceState]] | None = None

    def read_states(self, time: float) -> list[SliceState]:
        if self._cache is None or self._cache[0] != time:
            self._cache = None  # release the arrays before allocating new ones
            self._cache = time, [self._read_slice(part, time) for part in self.stored.list_slices()]
        return self._cache[1]

    def _read_slice(self, part: StoredValues, time: float) -> SliceState:
        if (full_scale := part.full_scale(time)) is None:
            full_scale = np.abs(self._target_weights).max()
        if (offset := part.compute_offset(time)) is not None:
            offset = np.broadcast_to(offset, self.shape)
        weights, variance = part.values(time), part.read_variance(time)
        return SliceState(weights, variance, np.broadcast_to(full_scale, self.shape), offset)

    def list_tiles(self, tile_inputs: int | None) -> list[SliceTile]:
        """Return one tile per weight slice and range of inputs. Each spans all outputs."""
        return [
            _StoredTile(self, index, slice(None), inputs)
            for index in range(len(self.stored.list_slices()))
            for inputs in split_axis(self.shape[1], tile_inputs)
        ]


@dataclass
class _StoredTile(SliceTile):
    cache: StateCache
    slice_index: int
    outputs: slice
    inputs: slice

    def read_sums(self, drives: Array, max_drive: float, key: Key, time: float) -> TileSums:
        state, first = self.cache.read_states(time)[self.slice_index], self.inputs.start
        values = drives @ state.weights[:, self.inputs].T
        if state.read_variance is not None:
            deviations = np.sqrt(np.square(drives) @ state.read_variance[:, self.inputs].T)
            values += deviations * generator(derive_key(key, "read")).standard_normal(values.shape)
        offset = 0.0 if state.offset is None else state.offset[:, first]
        return TileSums(values, state.full_scale[:, first], offset)


def build_tiled_matrix(
    stored: StoredValues, target_weights: Array, tile_inputs: int | None, readout: Readout
) -> TiledMatrix:
    """Return the product with `stored`: in the array if it is on a crossbar, and otherwise in NumPy."""
    states = StateCache(stored, target_weights)
    tiles = stored.tiles if isinstance(stored, CrossbarWeights) else states.list_tiles(tile_inputs)
    return TiledMatrix(states.shape, tiles, readout)

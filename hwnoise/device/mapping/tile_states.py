"""Weights that were read at one time, with one scale and one offset per output of a tile."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.mapping.stored_tiles import SliceState
from hwnoise.device.mapping.weights import TileGrid
from hwnoise.device.synapses import StoredValues


class TileState(NamedTuple):
    """A `SliceState` whose `full_scale` and `offset` are [output, input tile]."""

    weights: Array
    read_variance: Array | None
    full_scale: Array
    offset: Array | None


def compact_state(state: SliceState, tile_inputs: int | None, outputs: slice = slice(None)) -> TileState:
    """Return the rows `outputs` of `state`, with one column of scales per tile."""
    width = tile_inputs or state.weights.shape[1]
    return TileState(
        state.weights[outputs],
        None if state.read_variance is None else state.read_variance[outputs],
        state.full_scale[outputs, ::width].copy(),
        None if state.offset is None else state.offset[outputs, ::width].copy(),
    )


def _sum_arrays(arrays: Iterable[Array | None]) -> Array | None:
    terms = [array for array in arrays if array is not None]
    return functools.reduce(np.add, terms) if terms else None


@dataclass
class StateValues(StoredValues):
    """The sum of the weight slices `states`, which is the same at every `time`."""

    states: Sequence[TileState]
    tile_inputs: int | None

    def _expand_tiles(self, arrays: Iterable[Array | None]) -> Array | None:
        grid, total = TileGrid(self.states[0].weights.shape, None, self.tile_inputs), _sum_arrays(arrays)
        return None if total is None else grid.expand_tiles(total)

    def list_slices(self) -> list[StoredValues]:
        return [StateValues([state], self.tile_inputs) for state in self.states]

    def values(self, time: float = 0.0) -> Array:
        return functools.reduce(np.add, (state.weights for state in self.states))

    def read_variance(self, time: float = 0.0) -> Array | None:
        return _sum_arrays(state.read_variance for state in self.states)

    def full_scale(self, time: float = 0.0) -> Array | None:
        return self._expand_tiles(state.full_scale for state in self.states)

    def compute_offset(self, time: float = 0.0) -> Array | None:
        return self._expand_tiles(state.offset for state in self.states)

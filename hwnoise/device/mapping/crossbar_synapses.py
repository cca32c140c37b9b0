"""Signed weights of any shape on a `Crossbar`: sign mapping, tiles, slices, copies, drift compensation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.crossbar import Crossbar, OpticalTile, ProductReadings, ProgrammedTile
from hwnoise.device.effects import collect_active_effects, disable_effects
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.slices import (
    compute_drift_gain,
    compute_signal,
    count_weight_slices,
    round_levels,
    slice_weights,
    split_polarities,
)
from hwnoise.device.mapping.tiled_matrix import OpticalState, SliceTile, TileSums
from hwnoise.device.mapping.weights import MappingSettings, compute_target_weights, split_axis
from hwnoise.device.synapses import StoredValues, Synapses, validate_time

_ONE_HOT_NOTE = "The stored weights were measured with one-hot inputs, and include the noise of that reading."


def fit_mapping(settings: MappingSettings, crossbar: Crossbar) -> MappingSettings:
    """Return `settings` with tile sizes that default to, and must not exceed, `crossbar.max_shape`."""
    sizes = {}
    for axis, name in enumerate(("tile_outputs", "tile_inputs")):
        max_size = validate_integer(f"max_shape[{axis}]", crossbar.max_shape[axis])
        sizes[name] = getattr(settings, name) or max_size
        if sizes[name] > max_size:
            shape = f"{crossbar.max_shape[0]:,} outputs and {crossbar.max_shape[1]:,} inputs"
            raise InputError(f"{name}={sizes[name]:,} is too large for the array, which has {shape}.")
    return settings.model_copy(update=sizes)


class CrossbarSynapses(Synapses):
    """Presents a crossbar as a store of weights, whose values are read through its products."""

    def __init__(self, crossbar: Crossbar, mapping: MappingSettings | None = None) -> None:
        self.crossbar, self.mapping = crossbar, fit_mapping(mapping or MappingSettings(), crossbar)
        self.tile_outputs, self.tile_inputs = self.mapping.tile_outputs, self.mapping.tile_inputs
        self.repeatable, self.model = crossbar.repeatable, crossbar.model
        self.slice_count, self.input_slices = count_weight_slices(self.mapping), self.mapping.input_slices
        self.has_pair_tiles = self.mapping.mapping == "differential" and not crossbar.has_signed_weights

    @property
    def max_time(self) -> float:
        return self.crossbar.max_time

    def program(self, weights: Array, key: Key) -> CrossbarWeights:
        return CrossbarWeights(self, weights, key)

    def list_effects(self) -> list[str]:
        return list(dict.fromkeys([*collect_active_effects(self.mapping), *super().list_effects()]))

    def disable_effects(self, names: Sequence[str]) -> CrossbarSynapses:
        model = self.crossbar.model
        crossbar = self.crossbar.replace_model(disable_effects(model, names)) if model else self.crossbar
        return CrossbarSynapses(crossbar, disable_effects(self.mapping, names))

    def list_tile_bounds(self, shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
        axes = split_axis(shape[0], self.tile_outputs), split_axis(shape[1], self.tile_inputs)
        return list(itertools.product(*axes))

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:
        array_count = self.slice_count * self.mapping.cells_per_weight * (1 + self.has_pair_tiles)
        tile_shapes = [
            (outputs.stop - outputs.start, inputs.stop - inputs.start)
            for shape in shapes
            for outputs, inputs in self.list_tile_bounds(shape)
        ]
        self.crossbar.log_write_estimate([shape for shape in tile_shapes for _ in range(array_count)])


@dataclass
class _Array:
    """One `program_tile` call's levels, and their coefficient in the tile's signal."""

    crossbar: Crossbar
    levels: Array
    coefficient: float
    key: Key
    tile: ProgrammedTile | None = None
    pulse_count: int | None = None

    def load_tile(self) -> ProgrammedTile:
        """Return the programmed tile. It is programmed first unless the crossbar still holds it."""
        if self.tile is None or not (self.crossbar.retains_tiles or self.tile.is_loaded()):
            self.tile = self.crossbar.program_tile(self.levels.copy(), self.key)
            if self.tile.pulse_count is not None:
                self.pulse_count = (self.pulse_count or 0) + self.tile.pulse_count
        return self.tile

    def multiply_inputs(self, inputs: Array, key: Key, time: float) -> ProductReadings:
        """Multiply inputs in [-1, 1]. Unsigned hardware reads the negative parts as additional vectors."""
        count, has_negative = len(inputs), np.zeros(len(inputs), bool)
        if not self.crossbar.has_signed_inputs and (has_negative := inputs.min(axis=1) < 0).any():
            positive, negative = split_polarities(inputs)
            inputs = np.concatenate([positive, negative[has_negative]])
        readings = self._read_tile(self.load_tile(), inputs, key, time)
        clipped = np.array(np.broadcast_to(readings.clipped_fractions, len(inputs)), float)
        differences = readings.values[:count].copy()
        differences[has_negative] -= readings.values[count:]
        clipped[:count][has_negative] = (clipped[:count][has_negative] + clipped[count:]) / 2
        return ProductReadings(differences, clipped[:count])

    def read_levels(self, time: float) -> tuple[Array, bool]:
        """Return the effective levels[output, input], and whether they were measured."""
        tile = self.load_tile()
        if (levels := tile.compute_mean_levels(time)) is not None:
            return levels, False
        key = derive_key(self.key, "one-hot", time.hex())
        return self._read_tile(tile, np.eye(self.levels.shape[1]), key, time).values.T, True

    def _read_tile(self, tile: ProgrammedTile, inputs: Array, key: Key, time: float) -> ProductReadings:
        validate_array("The array's inputs", inputs)
        expected, readings = (len(inputs), len(self.levels)), tile.multiply_inputs(inputs.copy(), key, time)
        values = validate_array("The array's outputs", readings.values)
        if values.shape != expected:
            raise InputError(f"multiply_inputs must return values of shape {expected}, not {values.shape}.")
        return ProductReadings(values, readings.clipped_fractions)


@dataclass
class _CrossbarTile(SliceTile):
    outputs: slice
    inputs: slice
    arrays: list[_Array]
    weight_per_level: Array
    offset: Array
    has_drift_compensation: bool
    is_measured: bool = False
    _magnitudes: dict[float, Array] = field(default_factory=dict)

    def _read_signal(self, time: float) -> Array:
        signal = np.zeros(self.arrays[0].levels.shape)
        for array in self.arrays:
            levels, self.is_measured = array.read_levels(time)
            signal += array.coefficient * levels
        self._magnitudes.setdefault(time, np.abs(signal).sum(keepdims=True)[0])
        return signal

    def _compute_full_scale(self, time: float) -> Array:
        if not (self.has_drift_compensation and time > 0):
            return self.weight_per_level
        for probe_time in (0.0, time):
            if probe_time not in self._magnitudes:
                self._read_signal(probe_time)
        gain = compute_drift_gain(self._magnitudes[0.0], self._magnitudes[time])
        return np.asarray(self.weight_per_level * gain)

    def read_weights(self, time: float) -> Array:
        full_scale = self._compute_full_scale(time)
        return np.asarray(self._read_signal(time) * full_scale[:, None] - self.offset[:, None])

    @property
    def is_optical(self) -> bool:
        return all(isinstance(array.tile, OpticalTile) for array in self.arrays)

    def read_optical_state(self, time: float) -> OpticalState:
        chips = [(array.coefficient, cast(OpticalTile, array.tile).response) for array in self.arrays]
        return OpticalState(self.read_weights(time), self._compute_full_scale(time), self.offset, chips)

    def read_sums(self, drives: Array, max_drive: float, key: Key, time: float) -> TileSums:
        inputs, full_scale = drives / max_drive, self._compute_full_scale(time)
        signal, clipped = np.zeros((len(drives), len(full_scale))), np.zeros(len(drives))
        for index, array in enumerate(self.arrays):
            readings = array.multiply_inputs(inputs, derive_key(key, "array", index), time)
            signal += array.coefficient * readings.values
            clipped += readings.clipped_fractions
        values = signal * (full_scale * max_drive) - drives.sum(axis=1, keepdims=True) * self.offset
        return TileSums(values, full_scale, self.offset, clipped / len(self.arrays))


class CrossbarWeights(StoredValues):
    """A layer on a crossbar. Without `retains_tiles`, a tile is programmed only when it is read."""

    def __init__(self, synapses: CrossbarSynapses, weights: Array, key: Key) -> None:
        crossbar, settings = synapses.crossbar, synapses.mapping
        self._targets, self._max_time = compute_target_weights(weights, settings), crossbar.max_time
        self._cached_read: tuple[float, Array] | None = None
        self.tiles: list[_CrossbarTile] = []
        parts, copy_count = slice_weights(self._targets, settings, np.float64), settings.cells_per_weight
        bounds = synapses.list_tile_bounds(self._targets.weights.shape)
        for part, (outputs, inputs) in itertools.product(parts, bounds):
            planes = round_levels(part.levels[:, outputs, inputs], settings)
            planes = planes if synapses.has_pair_tiles else compute_signal(planes)[None]
            tile_key = derive_key(key, "tile", len(self.tiles))
            arrays = [
                _Array(crossbar, levels, (-1) ** polarity / copy_count, derive_key(tile_key, copy, polarity))
                for copy, (polarity, levels) in itertools.product(range(copy_count), enumerate(planes))
            ]
            column = inputs.start // (settings.tile_inputs or inputs.stop)
            scales = part.weight_per_level[outputs, column], part.offset[outputs, column]
            self.tiles.append(_CrossbarTile(outputs, inputs, arrays, *scales, settings.drift_compensation))
        self._arrays = [array for tile in self.tiles for array in tile.arrays]
        if crossbar.retains_tiles:
            for array in self._arrays:
                array.load_tile()

    def values(self, time: float = 0.0) -> Array:
        time = validate_time(time, self._max_time)
        if self._cached_read is None or self._cached_read[0] != time:
            weights = np.zeros(self._targets.weights.shape)
            for tile in self.tiles:
                weights[tile.outputs, tile.inputs] += tile.read_weights(time)
            self._cached_read = time, weights
        return self._cached_read[1].astype(self._targets.weights.dtype)

    @property
    def pulse_count(self) -> int | None:
        counts = [array.pulse_count for array in self._arrays if array.pulse_count is not None]
        return sum(counts) if counts else None

    @property
    def note(self) -> str:
        notes = [array.tile.note for array in self._arrays if array.tile is not None]
        notes += [self._targets.note, _ONE_HOT_NOTE * any(tile.is_measured for tile in self.tiles)]
        return " ".join(dict.fromkeys(filter(None, notes)))

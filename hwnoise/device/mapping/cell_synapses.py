"""Signed weights on cells of any kind: sign mapping, tiles, slices, copies and drift compensation."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwnoise.core.formatting import format_duration
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.level_sample import LevelSample, choose_sample_shape
from hwnoise.device.mapping.slices import (
    WeightSlice,
    compute_drift_gain,
    compute_signal,
    count_weight_slices,
    round_levels,
    slice_weights,
)
from hwnoise.device.mapping.weights import MappingSettings, TileGrid, compute_target_weights
from hwnoise.device.synapses import Cells, StoredValues, Synapses, validate_time


class CellSynapses(Synapses):
    """Weights stored on `cells`, emulated or physical.

    A layer that needs more writes than `cells.capacity` draws its errors from levels measured on the cells.
    """

    cells: Cells

    def __init__(self, cells: Cells, mapping: MappingSettings | None = None) -> None:
        self.cells = cells
        self.mapping = mapping or MappingSettings()
        self.tile_outputs, self.tile_inputs = self.mapping.tile_outputs, self.mapping.tile_inputs
        self.slice_count, self.input_slices = count_weight_slices(self.mapping), self.mapping.input_slices
        self.repeatable = cells.repeatable and cells.capacity is None
        self._sample: LevelSample | None = None

    def program(self, weights: Array, key: Key) -> StoredValues:
        targets = compute_target_weights(weights, self.mapping)
        parts = slice_weights(targets, self.mapping, np.float32)
        slices = [
            _MappedSlice(self, part, *self.store_levels(part.levels, key, index), targets.note)
            for index, part in enumerate(parts)
        ]
        return slices[0] if len(slices) == 1 else SlicedWeights(slices)

    def store_levels(self, levels: Array, key: Key, slice_index: int) -> tuple[StoredValues, Array | None]:
        """Write the copies of levels[polarity, output, input], as [copy, polarity, output, input].

        An override may also return a digital gain [output, input tile] that is applied after the ADC.
        """
        rounded = round_levels(levels, self.mapping)
        copies = np.ascontiguousarray(
            np.broadcast_to(rounded, (self.mapping.cells_per_weight, *levels.shape))
        )
        return self._write_levels(
            copies, derive_key(key, "slice", slice_index) if slice_index else key, slice_index
        ), None

    def _write_levels(self, levels: Array, key: Key, slice_index: int) -> StoredValues:
        """Write `levels` to the cells, or resample their errors if they exceed the cells' capacity."""
        shape = self._choose_sample_shape(levels.size)
        if shape is None:
            return self.cells.write_array(levels, key, slice_index)
        if self._sample is None:
            self._sample = LevelSample(self.cells, shape, derive_key(key, "sample"))
        return self._sample.draw_errors(levels, key)

    def _choose_sample_shape(self, write_count: int) -> tuple[int, int] | None:
        """Return the levels and repeats that replace `write_count` writes, or None if all are performed."""
        if self.cells.capacity is None or write_count <= self.cells.capacity:
            return None
        return choose_sample_shape(self.cells.capacity, self.mapping.cell_levels)

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:
        self._sample = None  # A device changes between runs, so each run measures a new sample.
        if self.cells.capacity is None and not self.cells.write_time:
            return
        writes_per_weight = self.mapping.cells_per_weight * (1 if self.mapping.mapping == "offset" else 2)
        sizes = [math.prod(shape) * writes_per_weight for shape in shapes] * self.slice_count
        direct_sizes = [size for size in sizes if self._choose_sample_shape(size) is None]
        write_count, parts = sum(direct_sizes), []
        if direct_sizes:
            parts.append(f"{len(direct_sizes):,} of {len(sizes):,} programmings are stored weight by weight")
        if sample_shape := self._choose_sample_shape(max(sizes, default=0)):
            write_count += math.prod(sample_shape)
            parts.append(
                f"{len(sizes) - len(direct_sizes):,} of {len(sizes):,} programmings draw their errors from "
                f"{sample_shape[0]} levels written {sample_shape[1]:,} times each"
            )
        if parts:
            duration = format_duration(write_count * self.cells.write_time)
            # Unconfigured logging drops levels below WARNING, and the user must see this in time to cancel.
            message = f"{write_count:,} writes, about {duration}: {'; '.join(parts)}."
            logging.getLogger("hwnoise").warning(message)


class _MappedSlice(StoredValues):
    def __init__(
        self, synapses: CellSynapses, part: WeightSlice, cells: StoredValues, gain: Array | None, note: str
    ) -> None:
        self._weights, self._offset, self._ideal_signal = (
            part.weights,
            part.offset,
            compute_signal(part.levels),
        )
        self._weight_per_level, self._cells, self._note = part.weight_per_level, cells, note
        self._static_gain = np.ones_like(part.weight_per_level) if gain is None else gain
        self._settings = settings = synapses.mapping
        self._max_time, self._off_signal = synapses.max_time, synapses.cells.off_signal
        self._tiles = TileGrid(part.weights.shape, settings.tile_outputs, settings.tile_inputs)
        self._cached_read: tuple[float, Array, Array] | None = None

    def _read_signal(self, time: float) -> tuple[Array, Array]:
        """Return the signal [output, input] at `time`, and its digital gain [output, tile]."""
        cached = self._cached_read
        if cached is None or cached[0] != time:
            copies = self._cells.values(validate_time(time, self._max_time))
            signal = compute_signal(copies[0] if len(copies) == 1 else copies.mean(axis=0))
            gain = self._static_gain
            if self._settings.drift_compensation and time > 0:
                magnitude = self._tiles.reduce_tiles(np.add, np.abs(signal))
                gain = gain * compute_drift_gain(self._initial_magnitude, magnitude)
            self._cached_read = cached = (time, signal, gain)
        return cached[1:]

    @functools.cached_property
    def _initial_magnitude(self) -> Array:
        """Each tile's summed output magnitude under one-hot inputs, at time 0."""
        return self._tiles.reduce_tiles(np.add, np.abs(self._read_signal(0.0)[0]))

    def values(self, time: float = 0.0) -> Array:
        signal, gain = self._read_signal(time)
        # Only the error passes through the levels, so a device without errors returns its weights exactly.
        error = signal * self._tiles.expand_tiles(gain)
        error -= self._ideal_signal
        error *= self._tiles.expand_tiles(self._weight_per_level)
        return np.asarray(self._weights + error)

    def read_variance(self, time: float = 0.0) -> Array | None:
        variance = self._cells.read_variance(validate_time(time, self._max_time))
        if variance is None:
            return None
        weight_per_copy = self.full_scale(time) / len(variance)
        return np.asarray(variance.sum(axis=(0, 1)) * weight_per_copy**2, self._weights.dtype)

    def full_scale(self, time: float = 0.0) -> Array:
        return self._tiles.expand_tiles(self._weight_per_level * self._read_signal(time)[1])

    def compute_offset(self, time: float = 0.0) -> Array | None:
        if self._settings.mapping != "offset":
            return None
        return np.asarray(self._tiles.expand_tiles(self._offset) + self._off_signal * self.full_scale(time))

    @property
    def pulse_count(self) -> int | None:
        return self._cells.pulse_count

    @property
    def note(self) -> str:
        return f"{self._cells.note} {self._note}".strip()


@dataclass(frozen=True)
class SlicedWeights(StoredValues):
    """Weights that are the digital sum of `slices`."""

    slices: Sequence[StoredValues]

    def list_slices(self) -> Sequence[StoredValues]:
        return self.slices

    def values(self, time: float = 0.0) -> Array:
        return np.asarray(sum(part.values(time) for part in self.slices))

    def read_variance(self, time: float = 0.0) -> Array | None:
        variances = [value for part in self.slices if (value := part.read_variance(time)) is not None]
        return np.asarray(sum(variances)) if variances else None

    def full_scale(self, time: float = 0.0) -> Array | None:
        scales = [value for part in self.slices if (value := part.full_scale(time)) is not None]
        return np.asarray(sum(scales)) if scales else None

    @property
    def pulse_count(self) -> int | None:
        counts = [part.pulse_count for part in self.slices if part.pulse_count is not None]
        return sum(counts) if counts else None

    @property
    def note(self) -> str:
        notes = [part.note for part in self.slices]
        if len(set(notes)) == 1:
            return notes[0]
        return " ".join(f"Slice {index}: {note}" for index, note in enumerate(notes) if note)

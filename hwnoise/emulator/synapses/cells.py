"""The base of all emulated cells: the off level, stuck cells, write-verify and the generic read noise."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.device.synapses import Cells, StoredValues, validate_time
from hwnoise.emulator.draws import draw_normal, draw_uniform, draw_uniform_by_position
from hwnoise.kernels.pool import map_blocks
from hwnoise.physics.cells import compute_cell_variance

BLOCK_SIZE = 2**15
"""The number of cells processed at a time, which keeps a formula's intermediate arrays in cache."""


@dataclass(frozen=True)
class Block:
    """A block of programmed cells. Their noise is a function of `key`, so it is redrawn and never stored."""

    target: Array
    """g, the conductance or transmission as a fraction of its maximum, in float32."""
    key: Key

    def draw_deviates(self, label: str) -> Array:
        """Return one standard normal deviate for each cell."""
        return draw_normal(self.target.shape, self.key, label)


def derive_block_key(key: Key, start: int) -> Key:
    """Return the key of the block whose first cell has the flat index `start`."""
    return derive_key(key, "cells", start)


class EmulatedCells(Cells):
    """A subclass defines a cell's g at a time since programming, and its variance between reads."""

    repeatable = True
    array_key: Key = 0
    """The address of the faults with `fault_map="fixed"`."""

    def __init__(self, model: SynapseModel) -> None:
        self.model, self.off_signal = model, model.off_level / (1 - model.off_level)
        self.has_read_noise = bool(model.d_read_a or model.d_read_m)

    @abstractmethod
    def compute_conductance(self, block: Block, time: float) -> Array:
        """Return g with every frozen error."""

    def compute_read_variance(self, block: Block, time: float) -> Array:
        """Return the variance of g between reads."""
        g = self.compute_conductance(block, time)
        return np.asarray(compute_cell_variance(g, self.model.d_read_a, self.model.d_read_m))

    def write(self, levels: Array, key: Key) -> StoredValues:
        return self.write_array(levels, key, 0)

    def write_array(self, levels: Array, key: Key, array_index: int) -> StoredValues:
        targets = validate_array("levels", levels, np.float32).copy()
        low, high = targets.min(), targets.max()
        if low < 0 or high > 1:
            raise InputError(f"levels must be from 0 to 1, not {low if low < 0 else high:g}.")
        return _ProgrammedCells(self, targets, key, derive_key(self.array_key, "faults", array_index))


type _Formula = Callable[[Block, Array], Array]
"""Maps a block and its target levels to one value per cell."""


class _ProgrammedCells(StoredValues):
    def __init__(self, cells: EmulatedCells, levels: Array, key: Key, fault_key: Key) -> None:
        self._cells, self._levels, self._shape, self._key = cells, levels.ravel(), levels.shape, key
        self._model = model = cells.model
        self._span, self._block_starts = 1 - model.off_level, range(0, levels.size, BLOCK_SIZE)
        self._fault_draws = self._pulse_counts = None
        if model.fault_map == "fixed" and (model.stuck_off or model.stuck_on):
            self._fault_draws = draw_uniform_by_position(levels.shape, fault_key).ravel()
        self._miss_count = 0
        if model.verify_tolerance is not None:
            pulse_counts, miss_counts = zip(*map_blocks(self._verify_block, self._block_starts), strict=True)
            self._pulse_counts, self._miss_count = np.concatenate(pulse_counts), sum(miss_counts)

    def _build_level_formula(self, time: float) -> _Formula:
        cells, span = self._cells, self._span
        return lambda block, levels: levels + (cells.compute_conductance(block, time) - block.target) / span

    def _build_variance_formula(self, time: float) -> _Formula:
        return lambda block, _: self._cells.compute_read_variance(block, time) / self._span**2

    def values(self, time: float = 0.0) -> Array:
        return self._map_cells(self._build_level_formula(validate_time(time, self._cells.max_time)), 1.0)

    def read_variance(self, time: float = 0.0) -> Array | None:
        formula = self._build_variance_formula(validate_time(time, self._cells.max_time))
        return self._map_cells(formula, 0.0) if self._cells.has_read_noise else None

    @property
    def pulse_count(self) -> int | None:
        return None if self._pulse_counts is None else int(self._pulse_counts.sum())

    @property
    def note(self) -> str:
        counts, limit = f"{self._miss_count:,} of {self._levels.size:,}", self._model.max_pulses
        return f"{counts} cells missed their level within max_pulses={limit}." if self._miss_count else ""

    def _evaluate_pulse(
        self, formula: _Formula, stuck_on_value: float, start: int, pulse: int, indices: Array | slice
    ) -> Array:
        """Return `formula` after write number `pulse`, for those cells of a block that receive that write."""
        model, cells = self._model, slice(start, start + BLOCK_SIZE)
        levels, key = self._levels[cells][indices], derive_block_key(self._key, start)
        block = Block(
            model.off_level + self._span * levels, derive_key(key, "pulse", pulse) if pulse else key
        )
        values = np.asarray(formula(block, levels))
        if model.stuck_off or model.stuck_on:
            if self._fault_draws is None:
                draws = draw_uniform(self._levels[cells].shape, key, "stuck")[indices]
            else:
                draws = self._fault_draws[cells][indices]
            values[draws < model.stuck_off + model.stuck_on] = 0
            values[draws < model.stuck_on] = stuck_on_value
        return values

    def _verify_block(self, start: int) -> tuple[Array, int]:
        """Return each cell's number of writes, and the number of cells that never passed verification."""
        levels = self._levels[start : start + BLOCK_SIZE]
        pulse_counts, pending = np.zeros(len(levels), np.uint16), np.arange(len(levels))
        for pulse in range(self._model.max_pulses):
            pulse_counts[pending] += 1
            readings = self._evaluate_pulse(self._build_level_formula(0.0), 1.0, start, pulse, pending)
            if self._cells.has_read_noise:
                variance = self._evaluate_pulse(self._build_variance_formula(0.0), 0.0, start, pulse, pending)
                readings += np.sqrt(variance) * draw_normal(pending.shape, self._key, "verify", start, pulse)
            pending = pending[np.abs(readings - levels[pending]) > self._model.verify_tolerance]
            if not len(pending):
                break
        return pulse_counts, len(pending)

    def _map_cells(self, formula: _Formula, stuck_on_value: float) -> Array:
        """Evaluate `formula` for every cell after its last write. A cell that is stuck off gets 0."""
        result = np.empty_like(self._levels)

        def fill_block(start: int) -> None:
            out = result[start : start + BLOCK_SIZE]
            out[:] = self._evaluate_pulse(formula, stuck_on_value, start, 0, slice(None))
            if self._pulse_counts is not None:
                pulse_counts = self._pulse_counts[start : start + BLOCK_SIZE]
                for pulse in range(1, pulse_counts.max()):
                    indices = np.flatnonzero(pulse_counts > pulse)
                    out[indices] = self._evaluate_pulse(formula, stuck_on_value, start, pulse, indices)

        map_blocks(fill_block, self._block_starts)
        return result.reshape(self._shape)

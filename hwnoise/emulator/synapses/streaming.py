"""The fast path for weights that are read at one time only, one block of cells after another.

It draws the same noise as `CellSynapses.program`, but never holds the levels of a whole layer.
"""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import Key
from hwnoise.device.mapping.slices import compute_drift_gain
from hwnoise.device.mapping.tile_states import StateValues, TileState
from hwnoise.device.mapping.weights import TileGrid, compute_target_weights, split_axis
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.cells import BLOCK_SIZE, Block, EmulatedCells, derive_block_key
from hwnoise.kernels.tensors.scaling import accumulate_errors, add_scaled_errors, compute_levels


def supports_streaming(model: SynapseModel, weights: Array) -> bool:
    """Return whether each weight is one cell or one pair, which is written once and read directly."""
    has_further_stage = model.line_resistance or model.verify_tolerance or model.cell_levels
    is_single_stage = not (has_further_stage or model.stuck_off or model.stuck_on)
    is_matrix = weights.ndim == 2 and weights.size > 0 and weights.dtype == np.float32
    return is_single_stage and is_matrix and model.cells_per_weight == model.weight_slices == 1


class StreamedLayer:
    """One programming of float32 weights[output, input] on `cells`."""

    def __init__(self, cells: EmulatedCells, weights: Array, key: Key) -> None:
        self._cells, self._key, model = cells, key, cells.model
        if model.clip_sigma or model.weight_bits:
            weights = compute_target_weights(weights, model).weights
        self._weights = weights = np.require(weights, requirements=["C", "W"])
        groups = TileGrid(
            weights.shape, 1 if model.scaling == "channel" else model.tile_outputs, model.tile_inputs
        )
        with np.errstate(invalid="ignore"):
            scale = np.maximum(
                groups.reduce_tiles(np.maximum, weights), -groups.reduce_tiles(np.minimum, weights)
            )
        if not np.isfinite(scale).all():
            validate_array("weights", weights)
        self._tiles = TileGrid(weights.shape, model.tile_outputs, model.tile_inputs)
        self._width, self._divisor = model.tile_inputs or weights.shape[1], np.where(scale > 0, scale, 1)
        self._offset = scale if model.mapping == "offset" else None
        self._weight_per_level = scale if self._offset is None else 2 * scale
        self._planes = [(1.0, 0.0), (-1.0, 0.0)] if self._offset is None else [(0.5, 0.5)]
        """For each polarity, the gain and the shift from a normalised weight to its level."""

    def _simulate_cells(self, time: float, errors: Array, variances: Array | None = None) -> None:
        """Write each weight's error in levels to `errors`, and add its read variance to `variances`."""
        cells, size, off_level = self._cells, self._weights.size, self._cells.model.off_level
        flat_errors, buffer, span = errors.reshape(-1), np.empty(BLOCK_SIZE, np.float32), 1 - off_level
        for block in split_axis(len(self._planes) * size, BLOCK_SIZE):
            targets, parts = buffer[: block.stop - block.start], []
            for plane in range(block.start // size, (block.stop - 1) // size + 1):
                start, stop = max(block.start, plane * size), min(block.stop, (plane + 1) * size)
                indices, first = slice(start - block.start, stop - block.start), start - plane * size
                compute_levels(
                    self._weights, self._divisor, self._width, *self._planes[plane], first, targets[indices]
                )
                parts.append((plane, indices, slice(first, first + stop - start)))
            if off_level:
                targets *= span
                targets += off_level
            cell_block = Block(targets, derive_block_key(self._key, block.start))
            values = cells.compute_conductance(cell_block, time).astype(np.float32, copy=False)
            for plane, indices, positions in parts:
                gain = (-1) ** plane / span
                accumulate_errors(values[indices], targets[indices], gain, plane == 0, flat_errors[positions])
            if variances is not None:
                cell_variances = cells.compute_read_variance(cell_block, time) / span**2
                for _, indices, positions in parts:
                    variances.reshape(-1)[positions] += cell_variances[indices]

    def _split_rows(self) -> list[slice]:
        return split_axis(len(self._weights), max(1, BLOCK_SIZE // self._weights.shape[1]))

    def _compute_ideal_signal(self, rows: slice) -> Array:
        gain, shift = self._planes[0]
        return np.asarray(self._weights[rows] / self._tiles.expand_tiles(self._divisor[rows]) * gain + shift)

    def _sum_magnitudes(self, errors: Array) -> Array:
        """Return each tile's summed output magnitude under one-hot inputs, as [output, input tile]."""
        starts = np.arange(0, errors.shape[1], self._width)
        sums = np.concatenate(
            [
                np.add.reduceat(np.abs(self._compute_ideal_signal(rows) + errors[rows]), starts, axis=1)
                for rows in self._split_rows()
            ]
        )
        return TileGrid(sums.shape, self._cells.model.tile_outputs, 1).reduce_tiles(np.add, sums)

    def read_values(self, time: float) -> StateValues:
        errors, full_scale, expand = (
            np.empty_like(self._weights),
            self._weight_per_level,
            self._tiles.expand_tiles,
        )
        variances = np.zeros_like(errors) if self._cells.has_read_noise else None
        if is_compensated := self._cells.model.drift_compensation and time > 0:
            self._simulate_cells(0.0, errors)
            initial_magnitude = self._sum_magnitudes(errors)
        self._simulate_cells(time, errors, variances)
        if is_compensated:
            gains = compute_drift_gain(initial_magnitude, self._sum_magnitudes(errors))
            full_scale = full_scale * gains
            for rows in self._split_rows():
                gain = expand(gains[rows])
                errors[rows] = errors[rows] * gain + self._compute_ideal_signal(rows) * (gain - 1)
        add_scaled_errors(self._weights, self._weight_per_level, self._width, errors)
        for rows in self._split_rows() if variances is not None else ():
            variances[rows] *= expand(full_scale[rows]) ** 2  # type: ignore[index]
        offset = None if self._offset is None else self._offset + self._cells.off_signal * full_scale
        return StateValues([TileState(errors, variances, full_scale, offset)], self._cells.model.tile_inputs)

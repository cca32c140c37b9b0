"""The fast path for weights on synapses: tiles, slices, converters and the product in one compiled kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProductReadings, ProgrammedTile
from hwnoise.device.keys import Key
from hwnoise.device.mapping.stored_tiles import StateCache
from hwnoise.device.mapping.tile_states import TileState, compact_state
from hwnoise.device.mapping.tiled_matrix import TiledMatrix
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.products import DirectProduct, Scratch, from_panels, to_panels
from hwnoise.inference.engines.windows import PADDING
from hwnoise.kernels.layers import crossbar as kernels
from hwnoise.kernels.layers.direct import pad_outputs
from hwnoise.kernels.layers.optics import Optics, count_optics_rows
from hwnoise.kernels.layers.rows import PANEL
from hwnoise.kernels.tensors.packing import choose_level_unit, pack_levels
from hwnoise.physics.readout import Readout


class OutputStage(NamedTuple):
    """Maps product[outputs] to (gain * product + bias + neuron noise) * scale + shift."""

    gain: float
    bias: Array
    scale: Array | float = 1.0
    shift: Array | float = 0.0
    outputs: slice = slice(None)

    def select_outputs(self, outputs: slice) -> OutputStage:
        """Return the stage of a product that computes only `outputs` of those that this stage maps."""
        bias, scale, shift = np.broadcast_arrays(self.bias, self.scale, self.shift)
        return OutputStage(self.gain, bias[outputs], scale[outputs], shift[outputs])


@dataclass
class SynapseTile(ProgrammedTile):
    """The float32 equivalent of `TiledMatrix(states.shape, states.list_tiles(tile_inputs), readout)`."""

    states: StateCache
    tile_inputs: int | None
    readout: Readout

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        (output_count, input_count), scratch = self.states.shape, Scratch()
        direct = DirectProduct.from_dense_shape(output_count, input_count)
        product = FusedProduct.build_for_synapses(
            AnalogLayer(self, key, time), direct, OutputStage(1.0, np.zeros(output_count))
        )
        panels = to_panels(inputs, direct.channels, direct.pixels, scratch)
        out, clipped = product.read_panels(panels, 0, len(inputs), scratch)
        values = from_panels(out[:, :output_count], len(inputs))
        return ProductReadings(values, clipped / product.reading_count)


def _join_slices(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Concatenate along the tile axis, because the kernel treats each weight slice as further tiles."""
    parts = list(arrays)
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


class PackedLayer:
    """Weight slices in the format of the fused kernel. `output_gains` multiply the outputs digitally."""

    def __init__(
        self,
        states: Sequence[TileState],
        tile_inputs: int | None,
        readout: Readout,
        output_gains: Array | float = 1.0,
        optics: Optics | None = None,
    ) -> None:
        input_count = states[0].weights.shape[1]
        self._width = width = min(tile_inputs or input_count, input_count)
        self._readout, self._slice_count = readout, len(states)
        levels, variances = [], []
        for weights, variance, full_scale, offset in states:
            gains, zeros = 1 / np.where(full_scale > 0, full_scale, 1), np.zeros(full_scale.shape, np.float32)
            levels.append((weights, zeros if offset is None else offset, gains))
            if variance is not None:
                variances.append(pack_levels(variance, zeros, gains**2, width))
        allows_pairs = readout.input_slice_count == 1 and optics is None
        unit = choose_level_unit(levels, width, readout.dac_steps if allows_pairs else 0.0)
        cells = _join_slices(pack_levels(*item, width, unit) for item in levels)
        tile_gains = output_gains * _join_slices(state.full_scale.T for state in states)
        offsets = [state.offset.T for state in states if state.offset is not None]
        self._arguments = (
            cells,
            unit,
            _join_slices(variances) if variances else cells[:0],
            pad_outputs(tile_gains),
            pad_outputs(output_gains * _join_slices(offsets) if offsets else tile_gains[:0]),
            optics,
        )
        output_count = self._arguments[3].shape[1]
        self._scratch_row_count = kernels.count_scratch_rows(width, output_count)
        self._scratch_row_count += count_optics_rows(width, output_count) if optics else 0
        self.reading_count = tile_gains.size * readout.input_slice_count
        """The number of conversions per input vector."""

    def split_input_rows(self, rows: Array) -> Array:
        """Return the source rows[window, input] as [window, tile, input]."""
        return _join_slices(
            [kernels.split_into_tiles(rows, self._width, PADDING)] * self._slice_count, axis=1
        )

    def read_panels(
        self, source: Array, rows: Array, affine: Array, key: Key, first_panel: int, scratch: Scratch
    ) -> tuple[Array, Array]:
        """Return the output panels, and the clipped readings of each lane; see `read_crossbar`."""
        out = scratch.get_rows("product", len(source), len(rows) * affine.shape[1])
        buffer = scratch.get_rows("work", self._scratch_row_count)
        clipped = np.empty((len(source), PANEL), np.float32)
        kernels.read_crossbar(
            source,
            rows,
            *self._arguments,
            affine,
            self._readout,
            np.uint64(key),
            first_panel,
            buffer,
            out,
            clipped,
        )
        return out, clipped.ravel()


class FusedProduct:
    """Windows, tiles, converters and `stage` in one kernel call. `states` are those of `layer.matrix`."""

    def __init__(
        self,
        layer: AnalogLayer,
        direct: DirectProduct,
        stage: OutputStage,
        states: Sequence[TileState],
        tile_inputs: int | None,
        optics: Optics | None = None,
    ) -> None:
        assert isinstance(layer.matrix, SynapseTile | TiledMatrix)
        gains, bias = np.asarray(stage.gain), stage.bias
        if not any(layer.neuron_noise):
            gains, bias = gains * stage.scale, bias * stage.scale + stage.shift
        d_a, d_s, d_m = layer.neuron_noise
        readout = layer.matrix.readout._replace(d_a=d_a, d_s=d_s, d_m=d_m)
        self._packed = PackedLayer(states, tile_inputs, readout, gains, optics)
        self._rows, self._key = self._packed.split_input_rows(direct.compute_input_rows()), layer.key
        self._affine = pad_outputs(np.array(np.broadcast_arrays(bias, stage.scale, stage.shift)))
        self.direct, self.reading_count = direct, len(self._rows) * self._packed.reading_count

    @classmethod
    def build_for_synapses(
        cls, layer: AnalogLayer, direct: DirectProduct, stage: OutputStage
    ) -> FusedProduct:
        tile = layer.matrix
        assert isinstance(tile, SynapseTile)
        states = tile.states.read_states(layer.time)
        compact_states = [compact_state(state, tile.tile_inputs, stage.outputs) for state in states]
        return cls(layer, direct, stage, compact_states, tile.tile_inputs)

    def read_panels(
        self, source: Array, first_panel: int, lane_count: int, scratch: Scratch, key: Key | None = None
    ) -> tuple[Array, Array]:
        """Return the output panels in the layout of `direct`, and the clipped readings of each used lane.

        A `key` replaces that of the layer.
        """
        out, clipped = self._packed.read_panels(
            source, self._rows, self._affine, self._key if key is None else key, first_panel, scratch
        )
        return out, clipped[:lane_count]

"""The fast path for weights on photonic cores, in the same kernel as those on synapses."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProgrammedTile
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.tile_states import TileState
from hwnoise.device.mapping.tiled_matrix import OpticalState, TiledMatrix
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.products import DirectProduct, Scratch
from hwnoise.inference.engines.synapse_crossbar import FusedProduct, OutputStage
from hwnoise.kernels.layers.optics import Optics
from hwnoise.kernels.tensors.packing import pack_levels


def is_optical(matrix: ProgrammedTile) -> bool:
    return isinstance(matrix, TiledMatrix) and all(tile.is_optical for tile in matrix.tiles)


def _pack_optics(states: Sequence[OpticalState], rows: slice, width: int) -> Optics | None:
    """Return the output `rows` of all chips of `states`, or None if they have no noise."""
    chips = [chip for state in states for chip in state.chips]
    terms = np.array([(coefficient, chip.d_a, chip.d_s) for coefficient, chip in chips], np.float32)
    first = chips[0][1]
    if not (terms[:, 1:].any() or first.d_laser):
        return None

    def pack_matrices(matrices: list[Array]) -> Array:
        padded = np.hstack([np.pad(item[rows], [(0, 0), (0, width - item.shape[1])]) for item in matrices])
        gains = np.ones((len(padded), len(matrices)))
        return pack_levels(padded, 0 * gains, gains, width)

    levels = pack_matrices([chip.levels for _, chip in chips])
    power_levels = pack_matrices([chip.power_levels for _, chip in chips])
    return Optics(levels, power_levels, terms, len(states[0].chips), first.d_laser**0.5, first.is_coherent)


def _join_states(states: Sequence[OpticalState], rows: slice) -> TileState:
    """Return the output `rows` of one weight slice, whose tiles along the inputs are `states`."""
    full_scale = np.stack([state.full_scale[rows] for state in states], axis=1)
    offset = np.stack([state.offset[rows] for state in states], axis=1)
    weights = np.hstack([state.weights[rows] for state in states])
    return TileState(weights, None, full_scale, offset if offset.any() else None)


class OpticalProduct:
    """One `FusedProduct` for each range of outputs, because each has its own lasers and input scaling."""

    def __init__(self, layer: AnalogLayer, direct: DirectProduct, stage: OutputStage) -> None:
        matrix = layer.matrix
        assert isinstance(matrix, TiledMatrix)
        first, stop, _ = stage.outputs.indices(matrix.shape[0])
        by_outputs: defaultdict[tuple[int, int], list[OpticalState]] = defaultdict(list)
        for tile in matrix.tiles:
            if tile.outputs.start < stop and first < tile.outputs.stop:
                by_outputs[tile.outputs.start, tile.outputs.stop].append(tile.read_optical_state(layer.time))
        width = matrix.tiles[0].inputs.stop
        self._products: list[tuple[slice, FusedProduct]] = []
        for (tile_start, tile_stop), states in by_outputs.items():
            start, end = max(first, tile_start), min(stop, tile_stop)
            rows, outputs = slice(start - tile_start, end - tile_start), slice(start - first, end - first)
            slices = itertools.batched(states, -(-matrix.shape[1] // width), strict=True)
            product = FusedProduct(
                layer,
                direct,
                stage.select_outputs(outputs),
                [_join_states(tiles, rows) for tiles in slices],
                width,
                _pack_optics(states, rows, width),
            )
            self._products.append((outputs, product))
        self._key = layer.key
        self.direct, self.reading_count = direct, sum(item.reading_count for _, item in self._products)

    def read_panels(
        self, source: Array, first_panel: int, lane_count: int, scratch: Scratch, key: Key | None = None
    ) -> tuple[Array, Array]:
        """See `FusedProduct.read_panels`."""
        key = self._key if key is None else key
        if len(self._products) == 1:
            return self._products[0][1].read_panels(source, first_panel, lane_count, scratch, key)
        shape = len(source), len(self.direct.pixels), -1, source.shape[2]
        out, clipped = scratch.get_rows("joined", len(source), self.direct.row_count), np.zeros(lane_count)
        by_window = out.reshape(shape)
        for outputs, product in self._products:
            part, counts = product.read_panels(
                source, first_panel, lane_count, scratch, derive_key(key, "outputs", outputs.start)
            )
            by_window[:, :, outputs] = part.reshape(shape)[:, :, : outputs.stop - outputs.start]
            clipped += counts
        by_window[:, :, outputs.stop :] = 0
        return out, clipped

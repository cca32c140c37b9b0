"""An analog layer on panels of images, through `multiply_inputs` or through the fused fast path."""

from collections.abc import Callable, Iterable

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import derive_key, generator
from hwnoise.inference.engines.base import AnalogLayer, AnalogLayers, AnalogScores
from hwnoise.inference.engines.optical_product import OpticalProduct, is_optical
from hwnoise.inference.engines.products import DirectProduct, Scratch, from_panels
from hwnoise.inference.engines.synapse_crossbar import FusedProduct, OutputStage, SynapseTile
from hwnoise.inference.engines.windows import PADDING
from hwnoise.kernels.layers.rows import PANEL
from hwnoise.kernels.pool import map_blocks
from hwnoise.physics.white_noise import compute_noise_variance


class GenericProduct:
    """The equivalent of `FusedProduct` for any `ProgrammedTile`, with one input vector per window."""

    def __init__(self, layer: AnalogLayer, direct: DirectProduct, stage: OutputStage) -> None:
        self._layer, self._stage, self._rows = layer, stage, direct.compute_input_rows()
        self.direct, self.reading_count = direct, len(self._rows)

    def read_panels(
        self, source: Array, first_panel: int, lane_count: int, scratch: Scratch
    ) -> tuple[Array, Array]:
        layer, stage, key = self._layer, self._stage, derive_key(self._layer.key, "panel", first_panel)
        windows = np.where(self._rows == PADDING, 0, from_panels(source, lane_count)[:, self._rows])
        readings = layer.matrix.multiply_inputs(windows.reshape(-1, self.direct.depth), key, layer.time)
        values = stage.gain * readings.values[:, stage.outputs] + stage.bias
        if any(layer.neuron_noise):
            deviations = np.sqrt(compute_noise_variance(values, *layer.neuron_noise))
            values = generator(derive_key(key, "neurons")).normal(values, deviations)
        lanes = np.zeros((len(source) * PANEL * len(self._rows), self.direct.stride), np.float32)
        lanes[: len(values), : values.shape[1]] = values * stage.scale + stage.shift
        out = scratch.get_rows("product", len(source), self.direct.row_count)
        out[:] = lanes.reshape(len(source), PANEL, -1).swapaxes(1, 2)
        clipped = np.broadcast_to(readings.clipped_fractions, len(values))
        return out, clipped.reshape(lane_count, -1).sum(axis=1)


def build_analog_product(
    layer: AnalogLayer, direct: DirectProduct, stage: OutputStage
) -> FusedProduct | OpticalProduct | GenericProduct:
    if isinstance(layer.matrix, SynapseTile):
        return FusedProduct.build_for_synapses(layer, direct, stage)
    return (OpticalProduct if is_optical(layer.matrix) else GenericProduct)(layer, direct, stage)


def run_analog_blocks(
    run_block: Callable[[slice], AnalogScores], blocks: Iterable[slice], layers: AnalogLayers
) -> AnalogScores:
    """Merge the scores of all blocks, and average their clipped fractions, which are summed over images.

    Blocks run in parallel only on the fast path, because a `ProgrammedTile` need not be thread-safe.
    """
    is_fused = all(
        isinstance(layer.matrix, SynapseTile) or is_optical(layer.matrix) for layer in layers.values()
    )
    results = map_blocks(run_block, blocks) if is_fused else [run_block(block) for block in blocks]
    scores = np.concatenate([block_scores for block_scores, _ in results])
    return scores, {index: sum(clipped[index] for _, clipped in results) / len(scores) for index in layers}

"""The fast path on a CPU: windows, converters, noise and the product in the kernel of analog inference."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.mapping.tile_states import TileState
from hwnoise.device.mapping.tiled_matrix import TiledMatrix
from hwnoise.device.mapping.weights import split_axis
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.optical_product import OpticalProduct
from hwnoise.inference.engines.products import DirectProduct, Scratch
from hwnoise.inference.engines.synapse_crossbar import OutputStage, PackedLayer
from hwnoise.kernels.layers.direct import pad_outputs
from hwnoise.kernels.layers.rows import PANEL
from hwnoise.kernels.pool import map_blocks
from hwnoise.kernels.tensors import panels
from hwnoise.physics.readout import Readout
from hwnoise.pytorch.multipliers import Multiplier, Product
from hwnoise.pytorch.windows import Convolution

_BLOCK_ELEMENTS = 2**17
"""A block's inputs and outputs have about this many elements, so that they stay in cache."""
_MIN_PARALLEL_PRODUCTS = 2**23
_scratch = Scratch()


@functools.lru_cache(maxsize=256)
def _compute_offsets(geometry: Convolution, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the flat index of each window's first element in an item of `shape`, and those of its taps."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def build_grid(counts: Sequence[int], spacings: Sequence[int]) -> Array:
        axes = [
            np.arange(count) * spacing * step
            for count, spacing, step in zip(counts, spacings, steps, strict=True)
        ]
        return np.asarray(functools.reduce(np.add.outer, axes).ravel(), np.int64)

    corners = build_grid((1, *geometry.compute_output_size(shape[1:])), (1, *geometry.strides))
    return corners, build_grid((shape[0], *geometry.taps), (1, *geometry.dilations))


class _PanelMultiplier(Multiplier):
    """Multiplies one group of float32 tensors in CPU memory, with one vector in each lane of a panel."""

    _output_count: int
    _input_count: int
    _reading_count: int
    """The number of conversions per input vector."""

    @abstractmethod
    def _read_panels(self, source: Array, affine: Array, key: Key, first_panel: int) -> tuple[Array, Array]:
        """Return the output panels with the bias affine[0], and the clipped readings of each lane."""

    def _multiply_lanes(
        self,
        count: int,
        gather: Callable[[slice, Array], None],
        scatter: Callable[[slice, Array], None],
        bias: Tensor | None,
        key: Key,
    ) -> float:
        """Multiply `count` vectors in blocks, and return the clipped fraction."""
        affine = pad_outputs(np.zeros((3, self._output_count)))
        if bias is not None:
            affine[0, : self._output_count] = bias.numpy()
        row_count = affine.shape[1]

        def multiply_block(lanes: slice) -> float:
            panel_count = -(-(lanes.stop - lanes.start) // PANEL)
            source = _scratch.get_rows("source", panel_count, self._input_count)
            gather(lanes, source)
            out, clipped = self._read_panels(source, affine, key, lanes.start // PANEL)
            panels.propagate_nan(source, out)
            scatter(lanes, out)
            return float(clipped[: lanes.stop - lanes.start].sum())

        blocks = split_axis(
            count, PANEL * max(1, _BLOCK_ELEMENTS // (PANEL * (self._input_count + row_count)))
        )
        is_parallel = (
            torch.get_num_threads() > 1 and count * self._input_count * row_count > _MIN_PARALLEL_PRODUCTS
        )
        counts = map_blocks(multiply_block, blocks) if is_parallel else map(multiply_block, blocks)
        return sum(counts) / (count * self._reading_count)

    def multiply_groups(self, vectors: Tensor, key: Key) -> Product:
        values, clipped_fraction = self.multiply_vectors(vectors[0], None, key)
        return Product(values[None], clipped_fraction)

    def multiply_vectors(self, vectors: Tensor, bias: Tensor | None, key: Key) -> Product:
        outputs = vectors.new_empty(len(vectors), self._output_count)
        source, target = vectors.contiguous().numpy(), outputs.numpy()
        fraction = self._multiply_lanes(
            len(source),
            lambda lanes, out: panels.gather_vectors(source[lanes], out),
            lambda lanes, rows: panels.scatter_vectors(rows, target[lanes]),
            bias,
            key,
        )
        return Product(outputs, fraction)

    def convolve_inputs(
        self, inputs: Tensor, geometry: Convolution, bias: Tensor | None, key: Key
    ) -> Product:
        if geometry.is_transposed:
            return super().convolve_inputs(inputs, geometry, bias, key)
        outputs = inputs.new_empty(
            len(inputs), self._output_count, *geometry.compute_output_size(inputs.shape[2:])
        )
        if any(geometry.padding):
            inputs = functional.pad(inputs, [size for size in reversed(geometry.padding) for _ in range(2)])
        corners, taps = _compute_offsets(
            geometry._replace(padding=(0,) * len(geometry.taps)), inputs.shape[1:]
        )
        source, target = inputs.contiguous().flatten(1).numpy(), outputs.flatten(2).numpy()
        fraction = self._multiply_lanes(
            len(source) * len(corners),
            lambda lanes, out: panels.gather_windows(
                source, corners, taps, lanes.start, lanes.stop - lanes.start, out
            ),
            lambda lanes, rows: panels.scatter_windows(rows, lanes.start, lanes.stop - lanes.start, target),
            bias,
            key,
        )
        return Product(outputs, fraction)


class FusedMultiplier(_PanelMultiplier):
    """The equivalent of `TensorMultiplier`."""

    def __init__(self, states: Sequence[TileState], tile_inputs: int | None, readout: Readout) -> None:
        self._output_count, self._input_count = states[0].weights.shape
        self._packed = PackedLayer(states, tile_inputs, readout)
        self._rows = self._packed.split_input_rows(np.arange(self._input_count, dtype=np.int32)[None])
        self._reading_count = self._packed.reading_count

    def _read_panels(self, source: Array, affine: Array, key: Key, first_panel: int) -> tuple[Array, Array]:
        return self._packed.read_panels(source, self._rows, affine, key, first_panel, _scratch)


class OpticalMultiplier(_PanelMultiplier):
    """The equivalent of `CrossbarMultiplier` for a matrix on a photonic core."""

    def __init__(self, matrix: TiledMatrix, time: float) -> None:
        self._output_count, self._input_count = matrix.shape
        direct, stage = (
            DirectProduct.from_dense_shape(*matrix.shape),
            OutputStage(1.0, np.zeros(self._output_count)),
        )
        self._product = OpticalProduct(AnalogLayer(matrix, 0, time), direct, stage)
        self._reading_count = self._product.reading_count

    def _read_panels(self, source: Array, affine: Array, key: Key, first_panel: int) -> tuple[Array, Array]:
        out, clipped = self._product.read_panels(source, first_panel, len(source) * PANEL, _scratch, key)
        out += affine[0, :, None]
        return out, clipped

"""An analog product between ONNX tensors: one use of a programmed layer."""

import functools
import math
from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProductReadings, ProgrammedTile
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.stored_tiles import SliceState, StateCache
from hwnoise.device.synapses import StoredValues
from hwnoise.inference.engines.analog_products import build_analog_product
from hwnoise.inference.engines.base import AnalogLayer, split_range
from hwnoise.inference.engines.chain_plan import Shapes
from hwnoise.inference.engines.products import DirectProduct, Scratch, from_panels, to_panels
from hwnoise.inference.engines.synapse_crossbar import OutputStage, SynapseTile
from hwnoise.inference.engines.windows import Windows, compute_transposed_pixels
from hwnoise.inference.graph import Tensors, get_attributes
from hwnoise.inference.layers import Layer
from hwnoise.inference.tied_weights import TiedUse
from hwnoise.inference.weight_uses import WeightUse

type NodeOutputs = tuple[Tensors, dict[int, float]]
"""A node's output tensors, and the fraction of clipped readings by the input index of the weights."""


class BoundUse(NamedTuple):
    use: WeightUse
    analog: AnalogLayer
    """Holds the matrix in the layout of `use`."""


@dataclass
class _TiedValues(StoredValues):
    """One weight slice of `states` as a tied use reads it, such as in the transposed direction.

    Scales per tile or channel do not align with this use's outputs, so their maximum applies to all.
    """

    states: StateCache
    tied: TiedUse
    slice_index: int = 0

    def list_slices(self) -> list[StoredValues]:
        return [replace(self, slice_index=index) for index in range(len(self.states.stored.list_slices()))]

    def _read_state(self, time: float) -> SliceState:
        return self.states.read_states(time)[self.slice_index]

    def values(self, time: float = 0.0) -> Array:
        return self.tied.scale * self.tied.select_values(self._read_state(time).weights)

    def read_variance(self, time: float = 0.0) -> Array | None:
        variance = self._read_state(time).read_variance
        return None if variance is None else self.tied.scale**2 * self.tied.select_values(variance)

    def full_scale(self, time: float = 0.0) -> Array | None:
        return np.array(abs(self.tied.scale) * self._read_state(time).full_scale.max())

    def compute_offset(self, time: float = 0.0) -> Array | None:
        offset = self._read_state(time).offset
        return None if offset is None else np.array(self.tied.scale * offset.max())


@dataclass
class _ReadBackMatrix(ProgrammedTile):
    """A tied use of an array that multiplies in one direction: it is read back, and multiplied digitally."""

    analog: AnalogLayer
    input_count: int
    tied: TiedUse

    @functools.cached_property
    def _weights(self) -> Array:
        one_hot, analog = np.eye(self.input_count, dtype=np.float32), self.analog
        stored = analog.matrix.multiply_inputs(one_hot, analog.key, analog.time).values.T
        return self.tied.scale * self.tied.select_values(stored)

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        return ProductReadings(inputs @ self._weights.T)


def bind_use(layer: Layer, tied: TiedUse, analog: AnalogLayer) -> BoundUse:
    """Return one use of `layer`, with the layer's programming and with independent read noise."""
    if tied is not layer.uses[0]:
        analog = replace(analog, key=derive_key(analog.key, "use", tied.use.output, tied.use.weight_index))
    if tied.indices is not None and isinstance(tile := analog.matrix, SynapseTile):
        states = StateCache(_TiedValues(tile.states, tied), tied.use.matrix)
        analog = replace(analog, matrix=replace(tile, states=states))
    elif tied.indices is not None:
        analog = replace(analog, matrix=_ReadBackMatrix(analog, layer.shape[1], tied))
    if isinstance(analog.matrix, SynapseTile):
        analog.matrix.states.read_states(analog.time)  # fills the cache before several threads read it
    return BoundUse(tied.use, analog)


class RowProduct:
    """The product by the matrix rows `rows`, plus `bias`. Each vector or window occupies one lane."""

    def __init__(self, bound: BoundUse, rows: slice, bias: Array, scratch: Scratch) -> None:
        use, analog = bound
        self._output_count, self._scratch = len(bias), scratch
        direct = DirectProduct.from_dense_shape(len(bias), use.shape[1])
        layer = replace(analog, key=derive_key(analog.key, rows.start))
        self._product = build_analog_product(layer, direct, OutputStage(use.gain, bias, outputs=rows))

    def multiply_vectors(self, vectors: Array, call_index: int) -> tuple[Array, float]:
        return self.multiply_windows(vectors, np.arange(vectors.shape[1]), np.zeros((1, 1), int), call_index)

    def multiply_windows(
        self, items: Array, channels: Array, pixels: Array, call_index: int
    ) -> tuple[Array, float]:
        """Return [lane, output] and the clipped fraction. `call_index` addresses calls of equal size."""
        lane_count, panels = len(items) * len(pixels), to_panels(items, channels, pixels, self._scratch)
        out, counts = self._product.read_panels(panels, call_index * len(panels), lane_count, self._scratch)
        clipped = float(counts.mean(dtype=float)) / self._product.reading_count
        return from_panels(out[:, : self._output_count].copy(), lane_count), clipped


def build_group_products(bound: BoundUse, group_count: int, scratch: Scratch) -> list[RowProduct]:
    """Return the products by `group_count` equal ranges of rows."""
    output_count = bound.use.shape[0]
    bias = np.zeros(output_count) if bound.use.bias is None else bound.use.bias
    groups = split_range(output_count, output_count // group_count)
    return [RowProduct(bound, rows, bias[rows], scratch) for rows in groups]


class TensorProduct:
    """A Conv, ConvTranspose, Gemm or MatMul."""

    def __init__(self, bound: BoundUse, shapes: Shapes, scratch: Scratch) -> None:
        use = self._use = bound.use
        attributes = self._attributes = get_attributes(use.node)
        self._products = build_group_products(bound, attributes.get("group", 1), scratch)
        if use.op_type.startswith("Conv"):
            source, self._counts = shapes[use.input_name], shapes[use.node.output[0]][2:]
            geometry = attributes, source[2:], use.weights.shape[2:], self._counts
            if use.op_type == "Conv":
                self._pixels = Windows.from_node(*geometry).compute_pixel_indices()
            else:
                self._pixels = compute_transposed_pixels(*geometry)
            self._channels = np.arange(source[1]).reshape(len(self._products), -1) * math.prod(source[2:])

    def run_node(self, tensors: Mapping[str, Array], block_index: int) -> NodeOutputs:
        use, source = self._use, tensors[self._use.input_name]
        is_conv = use.op_type.startswith("Conv")
        output, clipped = (self._convolve if is_conv else self._multiply)(source, block_index)
        if use.bias is None:
            addend = self._attributes.get("beta", 1.0) * tensors[use.node.input[2]]
            output = output + (addend.reshape(-1, *[1] * (output.ndim - 2)) if is_conv else addend)
        return {use.output: np.ascontiguousarray(output, source.dtype)}, {use.weight_index: clipped}

    def _convolve(self, source: Array, block_index: int) -> tuple[Array, float]:
        items = source.reshape(len(source), -1)
        results = [
            product.multiply_windows(items, channels, self._pixels, block_index)
            for channels, product in zip(self._channels, self._products, strict=True)
        ]
        lanes = np.concatenate([values for values, _ in results], axis=1)
        clipped = sum(fraction for _, fraction in results) / len(results)
        return np.moveaxis(lanes.reshape(len(source), *self._counts, -1), -1, 1), clipped

    def _multiply(self, source: Array, block_index: int) -> tuple[Array, float]:
        is_right = bool(self._use.weight_index)
        is_transposed = bool(self._attributes.get("transA" if is_right else "transB")) == is_right
        vectors = source.swapaxes(-1, -2) if is_transposed and source.ndim > 1 else source
        lanes, clipped = self._products[0].multiply_vectors(
            vectors.reshape(-1, vectors.shape[-1]), block_index
        )
        output = lanes.reshape(*vectors.shape[:-1], -1)
        return output.swapaxes(-1, -2) if not is_right and source.ndim > 1 else output, clipped

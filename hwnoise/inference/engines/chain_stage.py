"""One layer of a chain with its activation and pooling, on panels of images."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.chain_plan import Epilogue
from hwnoise.inference.engines.products import InputLayout, Product, Scratch, select_product
from hwnoise.inference.engines.synapse_crossbar import OutputStage
from hwnoise.inference.layers import Layer
from hwnoise.kernels.layers.direct import pad_outputs
from hwnoise.kernels.layers.epilogue import apply_epilogue
from hwnoise.kernels.layers.rows import PANEL

_ZERO_FACTOR = np.zeros(1, np.float32)


class ChainStage:
    """A layer and its epilogue, whose affine scaling is folded into the weights."""

    def __init__(self, layer: Layer, layout: InputLayout, epilogue: Epilogue, scratch: Scratch) -> None:
        assert layer.bias is not None
        self.layout, self.matrix, self._scratch = layout, layer.matrix, scratch
        self.output_stage = OutputStage(layer.gain, layer.bias, epilogue.scale, epilogue.shift)
        self._gains = (layer.gain * epilogue.scale[:, None]).astype(np.float32)
        self.product = select_product(layout, len(epilogue.scale))
        self._weights = self.pack_weights(self.matrix)
        self._bias = pad_outputs(layer.bias * epilogue.scale + epilogue.shift)
        self.pool = np.arange(layout.windows.count)[:, None] if epilogue.pool is None else epilogue.pool
        self.pool_rows = self.product.window_rows[self.pool]
        self.activation, self.tap_weights = epilogue.activation, epilogue.tap_weights.astype(np.float32)
        self.row_count = len(self.pool) * epilogue.stride

    def scale_weights(self, matrix: Array) -> Array:
        return np.asarray(matrix * self._gains)

    def pack_weights(self, matrix: Array) -> Array:
        return self.product.pack_weights(self.scale_weights(matrix))

    def multiply_into(
        self, source: Array, out: Array, weights: Array | None = None, has_bias: bool = True
    ) -> None:
        """Set `out` to the product by packed `weights`, which default to the layer's."""
        weights, bias = self._weights if weights is None else weights, self._bias * np.float32(has_bias)
        self.product.multiply(source, weights, bias, self._scratch, out)

    def multiply_panels(self, source: Array, buffer_name: str, error: Array | None = None) -> Array:
        """Return the layer's output, or the change in it that a packed weight `error` causes."""
        out = self._scratch.get_rows(buffer_name, len(source), self.product.row_count)
        self.multiply_into(source, out, error, has_bias=error is None)
        return out

    def activate_panels(
        self,
        clean: Array,
        buffer_name: str = "activation",
        delta: Array | None = None,
        factors: Array = _ZERO_FACTOR,
        product: Product | None = None,
    ) -> Array:
        """Return the activated and pooled panels of clean + factor * delta, ordered by factor."""
        out = self._scratch.get_rows(buffer_name, len(factors), len(clean), self.row_count)
        windows = self.pool_rows if product is None else product.window_rows[self.pool]
        delta = clean if delta is None else delta
        apply_epilogue(clean, delta, factors, self.activation, windows, self.tap_weights, out)
        return out.reshape(-1, self.row_count, PANEL)

    def run_panels(self, source: Array) -> Array:
        return self.activate_panels(self.multiply_panels(source, "product"))

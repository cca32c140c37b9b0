"""The stage after a perturbed one at many factors; `hwnoise.kernels.layers.breakpoints` gives the method."""

import math
from collections.abc import Iterator

import numpy as np

from hwnoise.core.types import Array
from hwnoise.inference.engines.base import split_range
from hwnoise.inference.engines.chain_stage import ChainStage
from hwnoise.inference.engines.products import DirectProduct, Scratch
from hwnoise.inference.engines.windows import PADDING
from hwnoise.kernels.buffers import allocate_aligned, round_up
from hwnoise.kernels.layers.breakpoints import BREAKPOINT, apply_breakpoints, find_breakpoints
from hwnoise.kernels.layers.rows import PANEL
from hwnoise.kernels.simd import LANES

MAX_FACTOR_COUNT = 128
"""Per group of factors, which bounds the memory for one image."""
_MAX_FACTOR = 1e4
"""Beyond this, the rounding error of a slope could matter at a factor where its feature is clipped."""
_MAX_BREAKPOINTS_PER_FEATURE = 2
_MAX_OUTPUT_ELEMENTS = 2**20
_BREAKPOINT_COST = 2.5
"""The cost of all breakpoints, in direct products."""
_FEATURE_COST = 8
"""The added cost, in multiplications, of one feature of either stage at one factor."""
_ROW_DENSITY = 0.6
"""The typical fraction of rows that a direct product does not skip."""


def is_worthwhile(stage: ChainStage, following: ChainStage, factors: Array) -> bool:
    """Return whether breakpoints apply, and cost less than one product of `following` for each factor."""
    is_convex = not stage.tap_weights.size and stage.activation[2] == math.inf
    if not is_convex or following.tap_weights.size or factors.max() > _MAX_FACTOR:
        return False
    product, count = following.product, min(len(factors), MAX_FACTOR_COUNT)
    product_cost = product.cost * (_ROW_DENSITY if isinstance(product, DirectProduct) else 1)
    saving = product_cost - _FEATURE_COST * (stage.row_count + following.row_count)
    direct_cost = following.layout.windows.count * following.matrix.size
    return bool(count * saving > 2 * product_cost + _BREAKPOINT_COST * direct_cost)


def _list_readers(input_rows: Array, row_count: int, width: int) -> tuple[Array, Array]:
    """Invert input_rows[window, input] into the `reader_starts` and `readers` of `apply_breakpoints`.

    The weights are in reverse order, so adjacent windows read a pixel with adjacent weights, in one run.
    """
    order = np.argsort(input_rows, axis=None, kind="stable")[np.count_nonzero(input_rows == PADDING) :]
    rows, (windows, inputs) = input_rows.flat[order], np.divmod(order, input_rows.shape[1])
    weight_rows = input_rows.shape[1] - 1 - inputs
    is_continued = (np.diff(rows) == 0) & (np.diff(windows) == 1) & (np.diff(weight_rows) == 1)
    starts = np.flatnonzero(np.r_[True, ~is_continued])
    runs = 2 * windows[starts], weight_rows[starts], np.diff(starts, append=len(order))
    return np.searchsorted(rows[starts], np.arange(row_count + 1)), width * np.stack(runs, axis=1)


class BreakpointStage:
    """Computes the activated features of `following` from the clean output of `stage` and its change."""

    def __init__(self, stage: ChainStage, following: ChainStage, scratch: Scratch) -> None:
        self._stage, self._following, self._scratch = stage, following, scratch
        output_count, input_count = following.matrix.shape
        direct = DirectProduct(following.layout, output_count)
        self._stride, width = direct.stride, round_up(direct.stride, LANES)
        self._weights = allocate_aligned(input_count, width)
        self._weights[:, :output_count] = following.scale_weights(following.matrix).T[::-1]
        self._reader_starts, self._readers = _list_readers(
            direct.compute_input_rows(), stage.row_count, width
        )
        self._state_shape, self._pools = (
            (len(direct.pixels), width // LANES, 2, LANES),
            following.pool * 2 * width,
        )

    def compute_features(self, clean: Array, delta: Array, factors: Array) -> Iterator[Array] | None:
        """Return chunks of features[lane * len(factors) + factor, row] for one panel [row, PANEL].

        Returns None for too many breakpoints, or inputs that are not finite.
         `factors` are float32, in descending order.
        """
        stage, scratch = self._stage, self._scratch
        lines, heads = (
            scratch.get_rows("lines", 2, stage.row_count),
            np.full((PANEL, len(factors)), -1, np.int32),
        )
        size = _MAX_BREAKPOINTS_PER_FEATURE * stage.row_count * PANEL * BREAKPOINT.itemsize // 4
        breakpoints = scratch.get_elements("breakpoints", size).view(BREAKPOINT)
        arguments = (
            stage.activation,
            stage.pool_rows,
            lines,
            scratch.get_rows("work", 4 * stage.pool.shape[1] + 5),
            heads,
            breakpoints,
        )
        is_finite = np.isfinite(np.einsum("ij,ij->", clean, delta))
        if not (is_finite and find_breakpoints(clean, delta, factors, *arguments)):
            return None
        outputs = scratch.get_rows("output lines", 2, self._following.product.row_count)
        self._following.multiply_into(lines[:1], outputs[:1])
        self._following.multiply_into(lines[1:], outputs[1:], has_bias=False)
        chunk_size = max(1, _MAX_OUTPUT_ELEMENTS // (len(factors) * self._following.row_count))
        return (
            self._evaluate_lanes(outputs, lanes.start, heads[lanes], breakpoints, factors)
            for lanes in split_range(PANEL, chunk_size)
        )

    def _evaluate_lanes(
        self, lines: Array, first_lane: int, heads: Array, breakpoints: Array, factors: Array
    ) -> Array:
        following, width = self._following, self._weights.shape[1]
        size = heads.size * following.row_count
        out = self._scratch.get_elements("features", size + width)
        apply_breakpoints(
            lines,
            following.product.window_rows,
            first_lane,
            heads,
            breakpoints,
            self._reader_starts,
            self._readers,
            self._weights,
            factors,
            following.activation,
            self._pools,
            self._stride,
            allocate_aligned(*self._state_shape),
            out,
        )
        return out[:size].reshape(heads.size, -1)

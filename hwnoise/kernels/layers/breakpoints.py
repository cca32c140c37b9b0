"""A layer's outputs at many noise factors, from the breakpoints of its inputs.

After a max pool and a piecewise linear activation, each feature of clean + factor * delta is a piecewise
linear function of the factor, with about one breakpoint. The next layer's outputs are then
intercept + factor * slope, and both change only by one input's weights at each breakpoint.
"""

import math
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_nonallocating_kernel
from hwnoise.kernels.layers.rows import (
    PANEL,
    activate,
    fill_row,
    find_lowest_bit,
    get_lane_mask,
    load_row,
    multiply_add,
    select_max,
    store_row,
    wrap_formula,
)
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.simd import LANES
from hwnoise.kernels.vector import Vector

BREAKPOINT = np.dtype(
    [("next", np.int32), ("row", np.int32), ("intercept", np.float32), ("slope", np.float32)]
)
"""A change of one feature's line, in a linked list that -1 terminates."""


def _select_larger(score: Vector, other_score: Vector, *lines: Vector) -> list[Vector]:
    """Return the larger score, and its line. `lines` are the two (intercept, slope)."""
    pairs = (other_score, score), (lines[2], lines[0]), (lines[3], lines[1])
    return [score.select_below(other_score, *pair) for pair in pairs]


def _find_crossing(intercept: Vector, slope: Vector, other_intercept: Vector, other_slope: Vector) -> Vector:
    """Return the factor below which the other line is higher, or minus infinity."""
    return other_slope.select_below(slope, (other_intercept - intercept) / (slope - other_slope), -math.inf)


_keep_larger = wrap_formula(_select_larger, 3)
_compute_crossing = wrap_formula(_find_crossing)
_subtract = wrap_formula(lambda left, right: left - right)


@compile_nonallocating_kernel
def find_breakpoints(
    clean: Array,
    delta: Array,
    factors: Array,
    activation: tuple[float, float, float],
    windows: Array,
    lines: Array,
    scratch: Array,
    heads: Array,
    breakpoints: Array,
) -> bool:
    """Describe one panel of `apply_epilogue`, and return whether `breakpoints` had room for it.

    With a max pool and no upper limit, a feature is the upper envelope of one line per tap, of those times
    the activation's slope, and of the lower limit. It is traced along the descending `factors`.

    lines[:, row] receives the intercept and the slope at factors[0]. heads[lane, index], which must be -1,
    receives the list of changes between factors[index - 1] and factors[index]. `scratch` has 4 rows per tap,
    and 5 more.
    """
    (negative_gain, low, _), tap_count, last = activation, windows.shape[1], len(factors) - 1
    row_count, count = lines.shape[1], 0
    channel_count, tap_line_count = row_count // len(windows), tap_count * (1 if negative_gain == 1 else 2)
    # The first three rows receive a breakpoint's factor and changes, and the others are pairs for the lines.
    end = 3 + 2 * tap_line_count
    store_row(scratch, end, fill_row(low))
    store_row(scratch, end + 1, fill_row(0))
    end += 2 if low > -math.inf else 0
    for row in range(row_count):
        window, channel = row // channel_count, row % channel_count
        for line in range(tap_line_count):
            tap, gain = (line, 1.0) if line < tap_count else (line - tap_count, negative_gain)
            store_row(
                scratch, 3 + 2 * line, multiply_add(load_row(clean, windows[window, tap] + channel), gain, 0)
            )
            store_row(
                scratch, 4 + 2 * line, multiply_add(load_row(delta, windows[window, tap] + channel), gain, 0)
            )
        score, intercept, slope = fill_row(-math.inf), fill_row(0), fill_row(0)
        for line in range(3, end, 2):
            other_intercept, other_slope = load_row(scratch, line), load_row(scratch, line + 1)
            value = multiply_add(other_slope, factors[0], other_intercept)
            score, intercept, slope = _keep_larger(
                score, value, intercept, slope, other_intercept, other_slope
            )
        store_row(lines, row, intercept)
        store_row(lines, row_count + row, slope)
        while True:  # the slope decreases at each breakpoint, so no line is visited twice
            score, new_intercept, new_slope = fill_row(factors[last]), intercept, slope
            for line in range(3, end, 2):
                other_intercept, other_slope = load_row(scratch, line), load_row(scratch, line + 1)
                crossing = _compute_crossing(intercept, slope, other_intercept, other_slope)
                score, new_intercept, new_slope = _keep_larger(
                    score, crossing, new_intercept, new_slope, other_intercept, other_slope
                )
            mask = get_lane_mask(_subtract(new_slope, slope))
            if not mask:
                break
            if count + PANEL > len(breakpoints):
                return False
            store_row(scratch, 0, score)
            store_row(scratch, 1, _subtract(new_intercept, intercept))
            store_row(scratch, 2, _subtract(new_slope, slope))
            intercept, slope = new_intercept, new_slope
            while mask:
                lane, index, size = find_lowest_bit(mask), 0, last
                while size > 1:  # bisects without an unpredictable branch
                    index += (size >> 1) * (factors[np.uint64(index + (size >> 1))] >= scratch[0, lane])
                    size -= size >> 1
                item = breakpoints[count]
                item.next, item.row = heads[lane, index + 1], row
                item.intercept, item.slope = scratch[1, lane], scratch[2, lane]
                heads[lane, index + 1] = count
                count += 1
                mask &= mask - np.uint64(1)
    return True


def _emit_channel_loop(builder: Any, width: simd.Value) -> Any:
    return cgutils.for_range_slice(builder, simd.INDEX(0), width, simd.INDEX(LANES))


def _emit_line_offsets(builder: Any, start: simd.Value, channel: simd.Value) -> list[simd.Value]:
    """Return the offsets of a vector of intercepts and of its slopes, which share a cache line."""
    offset = builder.add(start, builder.add(channel, channel))
    return [offset, builder.add(offset, simd.INDEX(LANES))]


@simd.compile_emitter
def _add_breakpoint(
    builder: Any, state: Any, start: Any, width: Any, weights: Any, weight_start: Any, *changes: Any
) -> None:
    """Add each of `changes` times `width` weights to the intercepts and the slopes from element `start`."""
    gains = [simd.broadcast(builder, change) for change in changes]
    with _emit_channel_loop(builder, width) as (channel, _):
        simd.disable_unrolling(builder)
        weight = simd.load(builder, weights, builder.add(weight_start, channel))
        offsets = _emit_line_offsets(builder, start, channel)
        totals = [simd.load(builder, state, offset) for offset in offsets]
        for offset, gain, total in zip(offsets, gains, totals, strict=True):
            simd.store(builder, simd.multiply_add(builder, gain, weight, total), state, offset)


@simd.compile_emitter
def _evaluate_window(
    builder: Any, state: Any, width: Any, taps: Any, tap_count: Any, out: Any, start: Any, *scalars: Any
) -> None:
    """Store the activated maximum of the lines at the elements `taps`. `scalars`: factor, activation."""
    factor, *activation = (Vector(builder, simd.broadcast(builder, scalar)) for scalar in scalars)

    def evaluate_tap(tap: simd.Value, channel: simd.Value) -> Vector:
        offsets = _emit_line_offsets(builder, builder.load(builder.gep(taps, [tap])), channel)
        intercept, slope = (Vector(builder, simd.load(builder, state, offset)) for offset in offsets)
        return slope * factor + intercept

    with _emit_channel_loop(builder, width) as (channel, _):
        maximum = cgutils.alloca_once_value(builder, evaluate_tap(simd.INDEX(0), channel).value)
        with cgutils.for_range_slice(builder, simd.INDEX(1), tap_count, simd.INDEX(1)) as (tap, _):
            simd.disable_unrolling(builder)
            builder.store(
                select_max(Vector(builder, builder.load(maximum)), evaluate_tap(tap, channel)).value, maximum
            )
        result = activate(Vector(builder, builder.load(maximum)), *activation)
        simd.store(builder, result.value, out, builder.add(start, channel))


@compile_nonallocating_kernel
def apply_breakpoints(
    lines: Array,
    window_rows: Array,
    first_lane: int,
    heads: Array,
    breakpoints: Array,
    reader_starts: Array,
    readers: Array,
    weights: Array,
    factors: Array,
    activation: tuple[float, float, float],
    pools: Array,
    stride: int,
    state: Array,
    out: Array,
) -> None:
    """Fill `out` with the next layer's activated features [lane, factor, pool, stride], from `first_lane`.

    lines[:, window_rows[window] + output] are that layer's intercepts and slopes at factors[0]. The entries
    of `readers` from reader_starts[row] are the products that read a row, as runs of (first element of
    `state`, first element of weights[input, width], weight count). `state` is scratch
    [window, vector, 2, LANES], and pools[pool, tap] are element indices in it. Up to `width` elements beyond
    the end of the features are overwritten.
    """
    width, start = weights.shape[1], 0
    for lane in range(len(heads)):
        for window in range(len(window_rows)):
            for output in range(stride):
                row, vector, column = np.uint64(window_rows[window] + output), output // LANES, output % LANES
                state[window, vector, 0, column] = lines[0, row, first_lane + lane]
                state[window, vector, 1, column] = lines[1, row, first_lane + lane]
        for index in range(len(factors)):
            position = heads[lane, index]
            while position >= 0:
                item = breakpoints[position]
                position, intercept, slope = item.next, item.intercept, item.slope
                for reader in range(reader_starts[item.row], reader_starts[item.row + 1]):
                    target, source, count = readers[reader, 0], readers[reader, 1], readers[reader, 2]
                    _add_breakpoint(state, target, count, weights, source, intercept, slope)
            for pool in range(len(pools)):
                _evaluate_window(
                    state, width, pools[pool], pools.shape[1], out, start, factors[index], *activation
                )
                start += stride

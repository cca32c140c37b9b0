"""Convolutions and dense layers by direct multiplication. A dense layer has one window of one tap."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.jit import compile_nonallocating_kernel, compile_routine
from hwnoise.kernels.layers.rows import TILE, is_nonzero, load_row, multiply_pairs, multiply_tile, store_row


def pad_outputs(values: Array) -> Array:
    """Return values[..., output] as float32, zero-padded to a multiple of `TILE` outputs."""
    padded = np.zeros((*values.shape[:-1], round_up(values.shape[-1], TILE)), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded


def pack_weights(weights: Array) -> Array:
    """Return weights[..., output, input] as [..., tile, input, TILE], the kernels' read order."""
    *batch_shape, outputs, inputs = weights.shape
    packed = np.zeros((*batch_shape, -(-outputs // TILE), inputs, TILE), np.float32)
    for row in range(TILE):
        rows = weights[..., row::TILE, :]
        packed[..., : rows.shape[-2], :, row] = rows
    return packed


@compile_routine
def multiply_rows(weights: Array, tile: int, is_paired: bool, drive: Array, sums: Array) -> None:
    """Set the rows `sums` to packed weights[tile] @ `drive`."""
    _, groups, depth, _ = weights.shape
    for first in range(0, groups * TILE, TILE):
        offset = (tile * groups * TILE + first) * depth
        if is_paired:
            multiply_pairs((weights, offset), (drive, 0), depth, None, (sums, first), None)
        else:
            multiply_tile((weights, offset), (drive, 0), depth, None, (sums, first), None)


@compile_nonallocating_kernel
def convolve_direct(
    source: Array,
    channels: Array,
    pixels: Array,
    weights: Array,
    bias: Array,
    patch: Array,
    weight_offsets: Array,
    out: Array,
) -> None:
    """Set row `window * len(bias) + output` of each panel of `out` to bias + packed weights @ window.

    A window consists of the rows channels[c] + pixels[window, tap]; a negative pixel is padding. Rows that
    are zero for the entire panel, which is common after a ReLU, are skipped. `patch` and `weight_offsets`
    are scratch buffers with one entry per input.
    """
    (tiles, depth, _), taps = weights.shape, pixels.shape[1]
    for panel in range(len(source)):
        for window in range(len(pixels)):
            nonzero_count = 0
            for channel in range(len(channels)):
                base = panel * source.shape[1] + channels[channel]
                for tap in range(taps):
                    if pixels[window, tap] >= 0:
                        value = load_row(source, base + pixels[window, tap])
                        store_row(patch, nonzero_count, value)
                        weight_offsets[nonzero_count] = (channel * taps + tap) * TILE
                        nonzero_count += is_nonzero(value)
            row = panel * out.shape[1] + window * len(bias)
            for first in range(0, tiles * TILE, TILE):
                filters, target = (weights, first * depth), (out, row + first)
                multiply_tile(filters, (patch, 0), nonzero_count, (bias, first), target, weight_offsets)

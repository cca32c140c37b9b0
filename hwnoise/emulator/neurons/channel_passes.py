"""The passes over a tile that differ by channel: curves, crosstalk, the variance law and common modes."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.emulator.neurons.data import Channels, Grid, Tile
from hwnoise.kernels.jit import compile_inline, compile_routine
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE
from hwnoise.physics.white_noise import compute_noise_variance

_compute_noise_variance = compile_inline(compute_noise_variance)
_DEVIATES_PER_ROW = 8
"""At least the number of common modes, and a divisor of `GROUP_SIZE`."""


@compile_routine
def apply_channel_curves(values: Array, buffer: Array, tile: Tile, grid: Grid, channels: Channels) -> None:
    """Replace each drive with the detected signal m."""
    segments, sources, weights = channels.segments, channels.sources, channels.weights
    low, scale = np.float32(channels.min_drive), np.float32(channels.segments_per_unit)
    last_segment, end = np.uint32(segments.shape[1] - 1), np.float32(segments.shape[1])
    for row in range(tile.row_count):
        signals, total = values[row * grid.stride :], np.float32(0)
        for i in range(grid.width):
            position = (signals[i] - low) * scale
            position = min(position if position > 0 else np.float32(0), end)  # NaN must not become an index
            index = min(np.uint32(position), last_segment)
            fraction = position - np.float32(index)
            x = segments[i, index, 0] * fraction + segments[i, index, 1]
            buffer[i] = x = (x * fraction + segments[i, index, 2]) * fraction + segments[i, index, 3]
            total += x
        for i in range(grid.width):
            signal = channels.offsets[i] + channels.stray_light[i] * total
            for entry in range(sources.shape[1]):
                signal += weights[i, entry] * buffer[sources[i, entry]]
            signals[i] = signal
        for i in range(grid.width, grid.stride):
            signals[i] = 0


@compile_routine
def add_channel_variance(variance: Array, values: Array, tile: Tile, grid: Grid, law: Array) -> None:
    d_a, d_s, d_m = law[0], law[1], law[2]
    for row in range(tile.row_count):
        signals, totals = values[row * grid.stride :], variance[row * grid.stride :]
        for i in range(grid.width):
            totals[i] += _compute_noise_variance(signals[i], d_a[i], d_s[i], d_m[i])


@compile_routine
def add_common_modes(
    total: Array, values: Array, draws: Array, tile: Tile, grid: Grid, loadings: Array, stream: int
) -> None:
    skip = _DEVIATES_PER_ROW * tile.first_row % GROUP_SIZE
    count, first = skip + _DEVIATES_PER_ROW * tile.row_count, _DEVIATES_PER_ROW * tile.first_row - skip
    fill_normal(draws, count, grid.key, stream, tile.step, first)
    for row in range(tile.row_count):
        signals, totals = values[row * grid.stride :], total[row * grid.stride :]
        for mode in range(loadings.shape[1]):
            deviate = draws[skip + _DEVIATES_PER_ROW * row + mode]
            additive, relative = loadings[0, mode], loadings[1, mode]
            for i in range(grid.width):
                totals[i] += deviate * (additive[i] + relative[i] * signals[i])


@compile_routine
def apply_detectors(values: Array, tile: Tile, grid: Grid, channels: Channels) -> None:
    """Add each channel's dark level, and clip to its reading range."""
    dark, low, high = channels.dark, channels.reading_range[0], channels.reading_range[1]
    for row in range(tile.row_count):
        readings = values[row * grid.stride :]
        for i in range(grid.width):
            readings[i] = min(max(readings[i] + dark[i], low[i]), high[i])

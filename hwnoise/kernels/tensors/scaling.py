"""Conversion between weights[output, input] and cell levels, with one scale per [output, input tile]."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_nonallocating_kernel


@compile_nonallocating_kernel
def compute_levels(
    weights: Array, scales: Array, width: int, gain: float, shift: float, first: int, out: Array
) -> None:
    """Set `out` to max(weights / scales * gain + shift, 0), from the flat index `first` of `weights`."""
    (output, column), done_count = divmod(first, weights.shape[1]), 0
    tile = column // width
    while done_count < len(out):
        end = min((tile + 1) * width, weights.shape[1], column + len(out) - done_count)
        source, target, scale = weights[output, column:end], out[done_count:], scales[output, tile]
        for index in range(len(source)):
            level = source[index] / scale * np.float32(gain) + np.float32(shift)
            target[index] = level if level > 0 else np.float32(0)
        done_count += end - column
        output, column, tile = (output + 1, 0, 0) if end == weights.shape[1] else (output, end, tile + 1)


@compile_nonallocating_kernel
def accumulate_errors(values: Array, targets: Array, gain: float, is_first: bool, out: Array) -> None:
    """Add (values - targets) * gain to `out`, or overwrite it if `is_first`."""
    for index in range(len(values)):
        error = (values[index] - targets[index]) * np.float32(gain)
        out[index] = error if is_first else out[index] + error


@compile_nonallocating_kernel
def add_scaled_errors(weights: Array, weight_per_level: Array, width: int, errors: Array) -> None:
    """Overwrite `errors`, which are in levels, with weights + errors * weight_per_level."""
    for output in range(len(weights)):
        for tile in range(weight_per_level.shape[1]):
            source, scale = weights[output, tile * width : (tile + 1) * width], weight_per_level[output, tile]
            target = errors[output, tile * width :]
            for index in range(len(source)):
                target[index] = source[index] + target[index] * scale

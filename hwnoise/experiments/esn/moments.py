"""Means and variances, accumulated block by block in float64."""

from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array

_VALUES_IN_CACHE = 2**15


class Moments(NamedTuple):
    repeats: Array
    mean: Array
    variance: Array


def compute_block_moments(outputs: Array) -> tuple[Array, Array, Array]:
    """Return the mean over repeats of outputs[step, repeat, output], and two sums of squared deviations.

    The first sum is over repeats, as [step, output]. The second is over steps and outputs, as [repeat].
    """
    repeat_squares = np.zeros(outputs.shape[1])
    if len(repeat_squares) == 1:
        return outputs[:, 0].astype(np.float64), np.zeros(outputs[:, 0].shape), repeat_squares
    mean, squares = np.empty((2, len(outputs), outputs.shape[2]))
    steps_per_chunk = max(1, _VALUES_IN_CACHE // outputs[0].size)
    for start in range(0, len(outputs), steps_per_chunk):
        steps = slice(start, start + steps_per_chunk)
        deviations = outputs[steps].transpose(0, 2, 1).astype(np.float64, order="C")
        mean[steps] = np.einsum("sor->so", deviations) / outputs.shape[1]
        deviations -= mean[steps, :, None]
        deviations *= deviations
        squares[steps] = np.einsum("sor->so", deviations)
        repeat_squares += np.einsum("sor->r", deviations)
    return mean, squares, repeat_squares


def merge_blocks(counts: Array, means: Array, squares: Array) -> Moments:
    """Pool blocks along the first axis. A block whose count is zero is ignored, whatever its values."""
    total = counts.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        if len(counts) == 1:
            variance = np.where(total > 1, squares[0] / (total - 1), np.nan)
            return Moments(total, np.where(total > 0, means[0], np.nan), variance)
        offsets = np.where(counts > 0, means - means[0], 0)
        shift = (counts * offsets).sum(axis=0) / total
        pooled = (np.where(counts > 0, squares, 0) + counts * (offsets - shift) ** 2).sum(axis=0)
        return Moments(total, means[0] + shift, np.where(total > 1, pooled / (total - 1), np.nan))


def compute_snr(mean: Array, variance: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.abs(mean) / np.sqrt(variance))

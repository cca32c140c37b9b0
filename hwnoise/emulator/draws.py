"""Random numbers for arrays of cells and of detector readings."""

import itertools
import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.jit import compile_kernel
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE

# `fill_normal` makes two passes over its output, so it receives chunks that stay in cache.
_CHUNK_SIZE = 256 * GROUP_SIZE
_PATCH_SIZE = 64


@compile_kernel
def _fill_chunks(out: Array, key: np.uint64) -> None:
    for start in range(0, len(out), _CHUNK_SIZE):
        fill_normal(out[start:], min(_CHUNK_SIZE, len(out) - start), key, 0, 0, start)


def draw_normal(shape: tuple[int, ...], key: Key, *labels: str | int) -> Array:
    """Return standard normal float32 deviates that depend only on `key` and `labels`."""
    count = math.prod(shape)
    out = np.empty(round_up(count, GROUP_SIZE), np.float32)
    _fill_chunks(out, np.uint64(derive_key(key, *labels)))
    return out[:count].reshape(shape)


def draw_uniform(shape: tuple[int, ...], key: Key, *labels: str | int) -> Array:
    """Return float32 deviates, uniform on [0, 1), that depend only on `key` and `labels`."""
    return generator(derive_key(key, *labels)).random(shape, np.float32)


def draw_uniform_by_position(shape: tuple[int, ...], key: Key) -> Array:
    """Return uniform deviates [..., row, column] that depend on `key` and their index, but not on `shape`."""
    *array_shape, row_count, column_count = (1, 1, *shape)[-max(2, len(shape)) :]
    out = np.empty((*array_shape, row_count, column_count), np.float32)
    corners = itertools.product(range(0, row_count, _PATCH_SIZE), range(0, column_count, _PATCH_SIZE))
    for index, (row, column) in itertools.product(np.ndindex(*array_shape), corners):
        patch = out[index][row : row + _PATCH_SIZE, column : column + _PATCH_SIZE]
        deviates = draw_uniform((len(patch), _PATCH_SIZE), key, *index, row, column)
        patch[:] = deviates[:, : patch.shape[1]]
    return out.reshape(shape)

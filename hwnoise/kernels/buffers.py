"""Scratch arrays for kernels."""

import math

import numpy as np

from hwnoise.core.types import Array

_CACHE_LINE_BYTES = 64


def allocate_aligned(*shape: int) -> Array:
    """Return float32 zeros aligned to a cache line, so that no vector load spans two lines."""
    byte_count = 4 * math.prod(shape)
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(np.float32).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

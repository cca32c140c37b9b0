"""The order in which a drive visits its levels. A visit is a run of consecutive readings at one level."""

import numpy as np

from hwnoise.core.types import Array

_ORDER_WINDOW_SIZE = 2**16


def find_visits(series: Array) -> tuple[Array, Array]:
    """Return the first index and the length of each run of equal entries of `series`."""
    starts = np.append(0, np.flatnonzero(series[1:] != series[:-1]) + 1)
    return starts, np.diff(starts, append=len(series))


def compute_directions(series: Array) -> Array:
    """Return the sign of the latest change at each entry of `series`; the first visit copies the next."""
    starts, lengths = find_visits(series)
    signs = np.where(series[starts[1:]] > series[starts[:-1]], np.int8(1), np.int8(-1))
    return np.append(signs[0] if len(signs) else np.int8(1), signs).repeat(lengths)


def is_ordered(series: Array) -> bool:
    """Return whether an entry of `series` predicts the next, as in a staircase or a sweep."""
    head = series[:_ORDER_WINDOW_SIZE].astype(float)
    return bool(len(head) < 2 or np.mean(np.diff(head) ** 2) <= 1.3 * head.var())

"""Detection of the zeros that an aborted acquisition leaves in a preallocated array."""

import numpy as np

from hwnoise.calibration.preprocessing.converter import find_step
from hwnoise.calibration.preprocessing.visits import find_visits
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_MIN_ZEROS, _MIN_TRAILING_ZEROS = 3, 8
_MIN_SIGMAS = 5
_CONTEXT_SIZE = 64


def count_trailing_fill(drive: Array, response: Array) -> int:
    """Return the length of a final run of zeros that the readings before it could not have produced."""
    if response[-_MIN_TRAILING_ZEROS:].any() or not response.any():
        return 0
    count = int(np.argmax(response[::-1] != 0))
    context = response[:-count][-_CONTEXT_SIZE:]
    # Photon counts and a rectifier approach zero through zeros, and a noise-free dark level has zero drive.
    is_abrupt = len(context) == _CONTEXT_SIZE and int(np.count_nonzero(context)) > 0.9 * _CONTEXT_SIZE
    is_noisy = len(np.unique(context)) > 2 and np.diff(context).std() > 0
    tail, earlier = drive[-count:], drive[:-count]
    is_covered = earlier.min() <= tail.max() and tail.min() <= earlier.max()
    if is_covered:
        # The same drives gave non-zero responses earlier.
        is_same = (earlier >= tail.min()) & (earlier <= tail.max())
        is_abrupt &= not is_same.any() or float(np.mean(response[:-count][is_same] == 0)) < 0.02
    return count if is_abrupt and is_noisy and tail.any() else 0


def find_zero_fill(grouping: Grouping, values: Array) -> Array | None:
    """Return the mask of the zeros in values[1, time] that are not readings, or None if there are none."""
    if np.count_nonzero(is_zero := values == 0) < _MIN_ZEROS or is_zero.all():
        return None
    readings, others = values[~is_zero], grouping[~is_zero]
    (mean, variance), step = others.compute_moments(readings), find_step(readings)
    deviation = np.maximum(np.sqrt(variance), step or 0.0)
    is_improbable = (abs(mean) > _MIN_SIGMAS * deviation) & (variance > 0)
    is_fill = is_zero & is_improbable[grouping.index]
    if step is None:
        # Without a grid, a level with readings of both signs gives an exact zero with probability 0.
        is_bipolar = (others[readings > 0].count > 0) & (others[readings < 0].count > 0)
        is_fill |= is_zero & is_bipolar[grouping.index]
    if np.count_nonzero(is_fill) < _MIN_ZEROS:
        return None
    if step is None:
        return np.asarray(is_zero & ((others.count > 0) | (grouping.drive != 0))[grouping.index])
    starts, lengths = find_visits(is_zero[0])
    is_fill_run = np.logical_or.reduceat(is_fill[0], starts)
    # Zero is also a valid code here, so only the runs that are as long as the certain ones are fill.
    is_fill_run |= is_zero[0, starts] & (lengths >= max(2, np.median(lengths[is_fill_run])))
    return np.asarray(is_fill_run.repeat(lengths)[None])

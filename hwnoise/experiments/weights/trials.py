"""Statistics over the programmings of an experiment."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array

MAX_TRIALS = 100_000
UNBOUNDED = (-np.inf, np.inf)
_MAX_LIST_SIZE = 100_000


def validate_non_negative_list(name: str, values: ArrayLike) -> Array:
    array = np.atleast_1d(validate_array(name, values))
    if array.ndim != 1 or len(array) > _MAX_LIST_SIZE:
        raise InputError(f"{name} must list at most {_MAX_LIST_SIZE:,} numbers, but has shape {array.shape}.")
    if array.min() < 0:
        raise InputError(f"{name} must be zero or more, not {array.min():g}.")
    return array


class ConfidenceBand(NamedTuple):
    """A mean over trials and its 95% interval. With one trial the bounds are NaN.

    Attributes
    ----------
    value : numpy.ndarray
        The mean.
    low : numpy.ndarray
        The lower bound.
    high : numpy.ndarray
        The upper bound.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> run = hw.analog_inference(hw.open_device("pcm"), hw.bundled_lenet(), images, labels, times=[0])
    >>> value, low, high = run.interval()
    >>> bool(low[0] <= value[0] <= high[0])
    True
    """

    value: Array
    low: Array
    high: Array


def compute_trial_interval(scores: Array, limits: tuple[float, float] = (0, 1)) -> ConfidenceBand:
    """Return Student's interval within `limits` along the last axis, from the trials that are not NaN."""
    from scipy.special import stdtrit

    count = (~np.isnan(scores)).sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        mean = np.nansum(scores, axis=-1) / count
        variance = np.nansum((scores - mean[..., None]) ** 2, axis=-1) / (count - 1)
        margin = stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
        return ConfidenceBand(mean, (mean - margin).clip(*limits), (mean + margin).clip(*limits))

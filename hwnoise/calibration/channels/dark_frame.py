"""The validation of a dark level that the user specifies for parallel channels."""

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.neurons import Scale

_MIN_COUNTS_GAIN = 100
"""A response with at least this full scale is taken to be in counts."""


def validate_dark(dark: ArrayLike, channel_count: int) -> Array:
    """Return one dark level per channel, from one number or a dark frame."""
    if (array := validate_array("dark", dark)).size not in (1, channel_count):
        raise InputError(f"dark must have 1 or {channel_count:,} values, not the shape {array.shape}.")
    return np.resize(array, channel_count)


def get_alternative_dark(dark: Array, scale: Scale) -> Array | None:
    """Undo the normalisation of `dark` if the user may have passed normalised values; else return None."""
    passed = scale.offset + scale.gain * np.asarray(dark)
    is_fraction = np.abs(passed).max() < 1 and passed.mean() > 1 / scale.gain
    return passed if scale.gain >= _MIN_COUNTS_GAIN and is_fraction else None

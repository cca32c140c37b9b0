"""Detection of the neurons of a parallel device that do not respond to their drive."""

import numpy as np

from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

_MIN_RELATIVE_GAIN, _MAX_RELATIVE_GAIN = 0.02, 0.5
"""Of a typical neuron. Between these limits, a neuron is dead if its gain is not significant."""
_GAIN_SIGMAS, _MIN_TYPICAL_SIGMAS = 4.5, 9


def find_dead_neurons(level_index: Array, values: Array) -> Array | None:
    """Return a mask by neuron for arrays of [neuron, reading]; None if noise hides the neurons' response."""
    template = Grouping(np.zeros(level_index.max() + 1), level_index).compute_mean(values)[level_index]
    template, centred = (array - array.mean(axis=1, keepdims=True) for array in (template, values))
    norms = np.sum(template**2, axis=1)
    if not (norms > 0).all():
        return None
    gains = np.sum(template * centred, axis=1) / norms
    errors = np.sqrt(np.mean((centred - gains[:, None] * template) ** 2, axis=1) / norms)
    # This mean is weighted by the gain, so it does not depend on the number of dead neurons.
    typical = (gains @ gains - errors @ errors) / gains.sum()
    if typical <= _MIN_TYPICAL_SIGMAS * np.median(errors):
        return None
    limits = np.clip(_GAIN_SIGMAS * errors, _MIN_RELATIVE_GAIN * typical, _MAX_RELATIVE_GAIN * typical)
    return np.asarray(np.abs(gains) < limits)

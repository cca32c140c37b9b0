"""Separation of a repeatable response from noise, by two plays of one drive sequence."""

import math

import numpy as np

from hwnoise.calibration.preprocessing.nuisance import MAX_UNEXPLAINED_FRACTION, Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings

_MIN_PAIRS = 100
_MIN_SIGMAS = 5


def find_repeatable_part(replay: CleanReadings) -> Nuisance | None:
    """Return the part of the residuals that recurs in both series of `replay`, if it is significant.

    The test needs no model of the memory, so it also detects a nonlinear echo.
    """
    scores = replay.compute_scores()
    is_paired = (scores != 0).all(axis=0)
    if (count := np.count_nonzero(is_paired)) < _MIN_PAIRS:
        return None
    # First differences suppress slow noise, whose correlation between two plays has a large sampling error.
    first, second = np.diff(scores[:, is_paired])
    correlation = float(first @ second / (first @ first + second @ second) * 2)
    if correlation < max(MAX_UNEXPLAINED_FRACTION, _MIN_SIGMAS * math.sqrt(1.5 / count)):
        return None
    # The second half excludes the decay of the state that preceded each play.
    difference = np.diff(replay.values[:, is_paired], axis=0)[0, count // 2 :]
    description = (
        f"{correlation:.1%} of the scatter recurs when a sequence is replayed, so it is an echo of earlier "
        "drives (feedback or a delay), "
        f"not noise; replays differ by a variance of {difference.var() / 2:.3g}."
    )
    return Nuisance("echo", description, correlation, is_removed=False)

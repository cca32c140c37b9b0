"""Responses beyond the meter's range: overload values, and levels that saturate without a flag."""

import math

import numpy as np

from hwnoise.calibration.statistics.levels import Levels


def exclude_saturated_levels(levels: Levels) -> Levels:
    """Exclude levels at either extreme of the response where the curve flattens and the variance falls."""
    for sign in (1, -1):
        used = np.flatnonzero(levels.used)
        if len(used) < 4:
            break
        inward = used[np.argsort(-sign * levels.mean[used], kind="stable")]
        mean, variance, drive = sign * levels.mean[inward], levels.variance[inward], levels.drive[inward]
        # The noise of the unsaturated levels sets the distance within which the rail affects a level.
        deviation = np.sqrt(np.maximum.accumulate(variance))
        unsaturated = np.flatnonzero(mean[0] - mean > 3 * deviation + 1e-3 * np.ptp(mean))
        if len(unsaturated) < 2 or unsaturated[0] == 0:
            continue
        first, second = unsaturated[:2]
        min_ratio = max(4, math.exp(3 * math.sqrt(2 / levels.dof[inward[[0, first]]].min())))
        min_variance = max(0.7 * np.median(variance[unsaturated]), levels.min_deviation**2)
        rolls_over = variance[0] < variance[first] / min_ratio and variance[first] > min_variance
        distance = np.abs(drive[:first] - drive[first]).max() / abs(drive[first] - drive[second])
        deficit = 0.9 * distance * (mean[first] - mean[second]) - (mean[0] - mean[first])
        flattens = deficit > 4 * (1 + distance) * math.hypot(*levels.mean_error[inward[[first, second]]])
        if rolls_over and (flattens or (variance[0] == 0 and mean[0] != 0)):
            mask = np.isin(np.arange(len(levels)), inward[:first])
            levels = levels.exclude_levels(
                mask, "saturated: the response flattens and its variance rolls over"
            )
    return levels

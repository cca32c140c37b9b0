"""The intervals of a comparison, and the equivalence test that gives its verdict."""

import math
from typing import NamedTuple, Self

from scipy.special import fdtri, stdtrit

from hwnoise.core.intervals import Z95, Interval, compute_normal_interval
from hwnoise.core.types import Array

AGREE, DISAGREE, INCONCLUSIVE = "agree", "disagree", "inconclusive"
_SCATTER_TEST_LEVEL = 0.95


class Estimates(NamedTuple):
    """Each with its 95% interval."""

    predicted: Interval
    measured: Interval

    @classmethod
    def from_runs(cls, predicted: Array, measured: Array, calibration_error: float) -> Self:
        """Estimate from each run's metric. `calibration_error` is a standard error of the prediction."""
        twin_dof, twin_variance = len(predicted) - 1, float(predicted.var(ddof=1))
        dof, variance = len(measured) - 1, float(measured.var(ddof=1))
        # A few runs estimate their scatter badly, so the twin's is pooled unless an F test rejects that.
        if variance < twin_variance * fdtri(dof, twin_dof, _SCATTER_TEST_LEVEL):
            variance = max(variance, (dof * variance + twin_dof * twin_variance) / (dof + twin_dof))
            dof += twin_dof
        measured_error = stdtrit(dof, 0.975) / Z95 * math.sqrt(variance / len(measured))
        sampling_error = stdtrit(twin_dof, 0.975) / Z95 * math.sqrt(twin_variance / len(predicted))
        return cls(
            compute_normal_interval(predicted.mean(), math.hypot(sampling_error, calibration_error)),
            compute_normal_interval(measured.mean(), float(measured_error)),
        )

    def compute_difference(self) -> Interval:
        """Return predicted minus measured, as a fraction of the measured value."""
        predicted, measured = self
        half_width = math.hypot(predicted.high - predicted.value, measured.high - measured.value)
        scale = abs(measured.value) or abs(predicted.value) or 1.0
        return compute_normal_interval((predicted.value - measured.value) / scale, half_width / Z95 / scale)


def choose_verdict(difference: Interval, tolerance: float) -> str:
    """Return agree if the whole interval is within ±`tolerance`, and disagree if it is wholly outside."""
    if -tolerance <= difference.low and difference.high <= tolerance:
        return AGREE
    return DISAGREE if difference.low > tolerance or difference.high < -tolerance else INCONCLUSIVE

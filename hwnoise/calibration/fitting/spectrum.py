"""The spectrum and Allan deviation of one long trace, and its decomposition into noise types."""

from dataclasses import dataclass

import numpy as np
from scipy.fft import rfft

from hwnoise.calibration.statistics import correlation
from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.types import Array

_MIN_TRACE_LENGTH, _MAX_TRACE_LENGTH = 64, 2**20
_BIN_COUNT = 40
_MIN_BIN_WIDTH = 3
_MAX_DOF = 800
"""Equivalent to an error of 5%; real noise does not match an ideal Allan curve more closely."""
_MIN_DEVIANCE_DECREASE = 12.0


@dataclass(frozen=True)
class Spectrum:
    drive: float
    interval: float
    """The time between readings."""
    frequency: Array
    density: Array
    """One-sided, so that its integral is the variance."""
    density_dof: Array
    slope: float
    """Of log density against log frequency: 0 for white noise, -1 for 1/f."""
    allan: correlation.AllanCurve
    fractions: dict[str, float]
    """Of the trace's variance: white, 1/f, telegraph and drift."""
    telegraph_time: float | None


def analyse_trace(trace: Array, drive: float, interval: float) -> Spectrum | None:
    """Return the spectrum of readings that are `interval` apart; None if `trace` is short or constant."""
    trace = trace[:_MAX_TRACE_LENGTH]
    if len(trace) < _MIN_TRACE_LENGTH or (allan := correlation.compute_allan_curve([trace])) is None:
        return None
    window = np.hanning(len(trace))
    power = np.abs(rfft((trace - trace.mean()) * window)[1:]) ** 2 * 2 * interval / (window @ window)
    # The bins are logarithmic, with at least _MIN_BIN_WIDTH frequencies each.
    edges = np.geomspace(1, len(power) / _MIN_BIN_WIDTH, _BIN_COUNT).astype(int) - 1
    starts = _MIN_BIN_WIDTH * np.unique(edges)[:-1]
    counts = np.diff(starts, append=len(power))
    frequency = (starts + (counts + 1) / 2) / (len(trace) * interval)
    density = np.maximum(np.add.reduceat(power, starts) / counts, 1e-300)
    slope = float(np.polyfit(np.log(frequency), np.log(density), 1, w=np.sqrt(np.minimum(counts, 30)))[0])
    dof = counts.clip(2)  # Two per frequency, of which the window removes about half.
    return Spectrum(
        drive, interval, frequency, density, dof, slope, allan, *_decompose_noise(allan, interval)
    )


def _decompose_noise(curve: correlation.AllanCurve, interval: float) -> tuple[dict[str, float], float | None]:
    """Return each noise type's fraction of the variance, and the time constant of any telegraph noise.

    The Allan variance of white noise falls with the span, 1/f is flat, telegraph peaks, and drift rises.
    """
    spans = curve.spans.astype(float)
    ticks = np.geomspace(1, max(1, curve.length / 32), 2 * len(spans))
    telegraph_columns = correlation.predict_allan_variance(correlation.make_relaxation_process(ticks), spans)
    design = np.column_stack([1 / spans, np.ones_like(spans), spans, telegraph_columns])
    problem = VarianceProblem(design, curve.variance, np.minimum(curve.dof, _MAX_DOF))
    # The variance of a trace is half the sum of its Allan variances over the octaves.
    variances = problem.fit_forward_selection(_MIN_DEVIANCE_DECREASE) * design.sum(axis=0)
    white, flicker, drift, *telegraph = (variances / variances.sum()).tolist()
    fractions = {"white": white, "1/f": flicker, "telegraph": sum(telegraph), "drift": drift}
    return fractions, float(ticks[np.argmax(telegraph)]) * interval if any(telegraph) else None

"""Detection of a coarse DAC from the steps that it leaves in the response to a slow ramp."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hwnoise.core.types import Array
from hwnoise.physics.converters import make_converter, quantise_value

_MAX_BITS = 16
_MAX_WINDOW = 16
_MIN_JUMP_FRACTION, _MIN_SIGMAS = 0.6, 5
"""A smooth curve makes at most a quarter of its change between two codes within the windows of a jump."""
_MIN_PARTIAL_CODES = 6
_TIE_WIDTH = 1e-6
"""Relative to the range."""


@dataclass(frozen=True)
class Dac:
    bits: int
    limits: tuple[float, float]
    raised_ties: tuple[float, ...] = ()
    """The drives halfway between two codes that are rounded up. The others are rounded down."""

    def quantise_drive(self, drive: Array) -> Array:
        converter = make_converter(self.bits, self.limits)
        bias = (
            np.where(np.isin(drive, self.raised_ties), 1, -1) * _TIE_WIDTH * (converter.high - converter.low)
        )
        return np.asarray(quantise_value(drive + bias, *converter))

    def resolve_ties(self, levels: Array, means: Array) -> Dac:
        """Return the DAC that rounds each tie in `levels` to the code whose response is nearer its mean."""
        from scipy.interpolate import make_interp_spline

        low, high = (replace(self, raised_ties=ties).quantise_drive(levels) for ties in ((), tuple(levels)))
        codes, rows = np.unique(low[low == high], return_index=True)
        if len(codes) < 2:
            return self
        curve = make_interp_spline(codes, means[low == high][rows], k=min(3, len(codes) - 1))
        is_raised = np.abs(curve(high) - means) < np.abs(curve(low) - means)
        return replace(self, raised_ties=tuple(levels[is_raised].tolist()))


def find_dac(
    drives: Array, responses: Array, limits: tuple[float, float], levels: Array, means: Array
) -> Dac | None:
    """Return the DAC over `limits` whose steps appear in the ramps [ramp, tick].

    `means` are the responses at the drives `levels`, and must come from other readings than `responses`.
    """
    best: Dac | None = None
    for bits in range(1, _MAX_BITS + 1):
        dac = Dac(bits, limits)
        for drive, response in zip(drives, responses, strict=True):
            codes, starts = np.unique(dac.quantise_drive(drive), return_index=True)
            # A code that the ramp covers only in part exaggerates the jump next to it.
            is_covered = len(codes) >= min(2**bits, _MIN_PARTIAL_CODES)
            weights = np.diff(np.interp(codes, levels, means))
            if best is not None:
                # DACs share some steps, so a finer one must show steps that the coarser one lacks.
                weights *= np.diff(best.quantise_drive(codes)) == 0
            if is_covered and _has_jumps(response, starts, weights):
                best = dac
                break
    return best and best.resolve_ties(levels, means)


def _has_jumps(response: Array, starts: Array, weights: Array) -> bool:
    """Return whether `response` changes at `starts` rather than between them. `weights` are by step."""
    stops = np.append(starts[1:], len(response))
    window = min(int(np.median(stops - starts)) // 4, max(1, len(response) // 128), _MAX_WINDOW)
    if window < 1:
        return False
    sums = np.append(0, np.cumsum(response - response.mean()))

    def compute_mean(first: Array, last: Array) -> Array:
        first, last = first.clip(0, len(response) - 1), last.clip(1, len(response))
        return np.asarray((sums[last] - sums[first]) / (last - first))

    def compute_jump(ticks: Array) -> Array:
        return np.asarray(compute_mean(ticks, ticks + window) - compute_mean(ticks - window, ticks))

    change = float(np.diff(compute_mean(starts, stops)) @ weights)
    jump = float(compute_jump(starts[1:]) @ weights)
    # The same statistic in the middle of each code has the slope of a smooth curve and any slow noise.
    control = compute_jump((starts + stops) // 2)[1:] * weights
    white_variance = 1.1 * np.median(np.abs(np.diff(response))) ** 2 * 2 / window * (weights @ weights)
    error = math.sqrt(2 * max(float(control @ control), white_variance))
    return change > 0 and jump > _MIN_JUMP_FRACTION * change and jump - control.sum() > _MIN_SIGMAS * error

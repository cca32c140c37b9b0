"""Drift of the offset and the gain within one series of readings.

Both are piecewise linear in time, fitted to the scatter within the levels. Drift differs from slow noise in
that its power is concentrated in the slowest octaves.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.core.types import Array

_MAX_OCTAVE, _REFERENCE_OCTAVES = 7, 3
_MIN_SEGMENT_READINGS = 24
_MIN_VISITS, _MIN_PASSES = 4, 4
_MIN_POWER_RATIO = 20
"""1/f noise exceeds this in about one series in 100."""
_MIN_FRACTION, _MAX_REMAINING_FRACTION = 0.002, 0.1
_MAX_UNRESOLVED_OFFSET = 0.1
"""Of the peak output."""
_PENALTY = 4.0
_STEEP_RATIO = 2.5
"""Of the power in adjacent octaves: 2 for 1/f noise, and 4 for a step or a random walk."""
_WHITE_RATIO, _SMOOTH_RATIO = 2.5, 10
"""Of the finest octave's power to the noise's, and of the next octave's to it (32 for a smooth curve)."""
_RIDGE = 1e-7
_FAMILIES = ((0, 1), (0,), (1,))
"""Offset and gain, offset alone, and gain alone."""


@dataclass(frozen=True)
class _TrendFit:
    knots: Array
    """The offset and the gain, as [2, knot] on the finest grid."""
    explained: float
    dof: float
    offset_variance: float
    """The mean sampling variance of the offset about its mean, for scores of unit variance."""


def fit_drift(
    clean: CleanReadings, branch: Array, visit_count: int, dark: float | None
) -> tuple[Array, float, list[Nuisance]] | None:
    """Return the drift as [1, time], the fraction of the degrees of freedom that it absorbs, and its report.

    `branch` is true for the rising readings of `clean.sample`, so that hysteresis is not fitted as drift.
    """
    sample, levels, length = clean.sample, clean.levels, clean.values.size
    max_octave = min(_MAX_OCTAVE, (len(sample.rows) // _MIN_SEGMENT_READINGS).bit_length() - 1)
    if max_octave < _REFERENCE_OCTAVES or visit_count < _MIN_VISITS or len(np.unique(sample.index)) < 3:
        return None
    quietest = np.argmin(np.where(levels.used, levels.variance, np.inf))
    x = levels.mean - (levels.mean[quietest] if dark is None else dark)
    x /= (peak := abs(x[levels.used]).max() or 1.0)
    gram, moments, total = _build_equations(clean, x, branch, 2**max_octave)
    fits = [_fit_knots(gram, moments, octave, _FAMILIES[0]) for octave in range(max_octave + 1)]

    def compute_power(low: int, high: int) -> float:
        return (fits[high].explained - fits[low].explained) / max(fits[high].dof - fits[low].dof, 1)

    noise_power = max(total - fits[-1].explained, 1e-12 * total) / (len(sample.rows) - fits[-1].dof)
    finest_power = max(noise_power, compute_power(max_octave - 1, max_octave))
    is_smooth = finest_power < max(
        _WHITE_RATIO * noise_power, compute_power(max_octave - 2, max_octave - 1) / _SMOOTH_RATIO
    )
    # Within a single visit of a level, only a smooth drift can be told from that level's slow noise.
    octave_limit = min(max_octave, (visit_count // 2).bit_length() - 1)
    if is_smooth or visit_count >= _MIN_PASSES * len(levels):
        octave_limit = max_octave
    if not any(
        fits[octave].explained > _MIN_FRACTION * total
        and fits[octave].explained / max(fits[octave].dof, 1)
        > _MIN_POWER_RATIO * max(noise_power, compute_power(octave, octave + _REFERENCE_OCTAVES))
        for octave in range(min(octave_limit, max_octave - _REFERENCE_OCTAVES) + 1)
    ):
        return None
    is_steep = compute_power(max_octave - 3, max_octave - 1) > _STEEP_RATIO**1.5 * finest_power
    penalty = _PENALTY * (noise_power if is_steep else finest_power)
    octave = max(range(octave_limit + 1), key=lambda k: fits[k].explained - penalty * fits[k].dof)
    # The offset or the gain alone needs finer knots than both together, which share a level's trend.
    octaves = range(octave, min(octave + 1, octave_limit) + 1)
    trials = [fits[octave], *(_fit_knots(gram, moments, k, name) for k in octaves for name in _FAMILIES[1:])]
    fit = max(
        trials, key=lambda trial: trial.explained - penalty * (trial.dof + 2 * trial.knots.any(1).sum())
    )

    times, grid = np.arange(length), np.linspace(0, length, fit.knots.shape[1])
    offset, gain = (np.interp(times, grid, knots)[None] for knots in fit.knots)
    # A level's noise belongs to its actual output, so the gain is removed only relative to the level's mean.
    gain -= clean.grouping.compute_mean(gain)[clean.grouping.index]
    offset -= offset[0, 0]
    # If each level is visited once, the offset between levels rests on the slopes within them.
    between = clean.grouping.compute_mean(offset)
    if between.std() > offset.std() / 2:
        error = finest_power * fit.offset_variance
        weight = max(0.0, 1 - 2 * error / between.var()) * (np.ptp(between) < peak / 2)
        offset -= (1 - weight) * between[clean.grouping.index]
    drift = offset + gain * x[clean.grouping.index]
    offset_range, gain_range = np.ptp(fit.knots, axis=1).tolist()
    # The knots are arbitrary where the levels' means absorb the offset.
    offset_range = min(offset_range, max(float(np.ptp(offset)), _MAX_UNRESOLVED_OFFSET * peak))
    parts = [f"{offset_range:.3g} in offset"] * bool(offset_range)
    parts += [f"{gain_range / peak:.1%} in gain"] * bool(gain_range)
    description = f"A drift of {' and '.join(parts)} was removed; the twin does not have it."
    nuisances = [Nuisance("drift", description, offset_range + gain_range)]
    # The octaves beyond the finest have as much power in total as the finest, if it falls as a step's does.
    remaining = (finest_power / noise_power - 1) * (fits[-1].dof - fits[-2].dof) / len(sample.rows)
    remaining += (
        (fits[-1].explained - fits[octave].explained) / noise_power - fits[-1].dof + fits[octave].dof
    ) / len(sample.rows)
    if is_steep and remaining > _MAX_REMAINING_FRACTION:
        fraction = min(remaining, 1.0)
        description = f"About {fraction:.0%} of the variance is drift that is too fast to be removed."
        nuisances.append(Nuisance("drift", description, fraction, is_removed=False))
    return drift, fit.dof / len(sample.rows), nuisances


def _build_equations(
    clean: CleanReadings, x: Array, branch: Array, segments: int
) -> tuple[Array, Array, float]:
    """Return the normal equations and the sum of squares, with each level's and branch's mean eliminated."""
    sample = clean.sample
    segment, ramp = np.divmod(sample.rows * segments / clean.values.size, 1)
    weights, count = clean.inverse_deviation[sample.index], len(sample.rows)
    hats = np.column_stack([1 - ramp, ramp]) * weights[:, None]
    entries = np.hstack([hats, hats * x[sample.index, None]])
    columns = segment.astype(int)[:, None] + [0, 1, segments + 1, segments + 2]
    design = csr_array(
        (entries.ravel(), columns.ravel(), 4 * np.arange(count + 1)), (count, 2 * segments + 2)
    )
    group = 2 * sample.index + branch
    sizes = np.bincount(group).clip(1)
    scores = sample.scores - (np.bincount(group, sample.scores) / sizes)[group]
    sums = (csr_array((sizes[group] ** -0.5, group, np.arange(count + 1))).T @ design).toarray()
    gram = (design.T @ design).toarray()
    # The ridge term suppresses a drift that the levels' means absorb.
    return np.array([gram - sums.T @ sums, _RIDGE * gram]), design.T @ scores, float(scores @ scores)


def _fit_knots(gram: Array, moments: Array, octave: int, family: tuple[int, ...]) -> _TrendFit:
    """Fit the functions in `family` with 2^`octave` segments."""
    fine = np.linspace(0, 2**octave, len(moments) // 2)
    hats = (1 - abs(fine[:, None] - np.arange(2**octave + 1))).clip(0)
    basis = np.kron(np.eye(2)[:, family], hats)
    within, ridge = basis.T @ gram @ basis
    regularised = within + ridge + 1e-6 * np.diag(ridge.diagonal() + 1e-3 * ridge.diagonal().mean())
    inverse = np.linalg.inv(regularised)
    knots = basis @ (inverse @ (basis.T @ moments))
    centred = basis[: len(fine)] - basis[: len(fine)].mean(axis=0)
    offset_variance = float(np.sum(centred @ inverse * centred)) / len(fine)
    return _TrendFit(
        knots.reshape(2, -1), float(knots @ moments), float(np.sum(inverse * within)), offset_variance
    )

"""Each channel's transfer curve, from its mean at each level."""

import math

import numpy as np
from scipy.special import ndtr

from hwnoise.calibration.channels.cells import Cells
from hwnoise.core.types import Array

_MAX_DEGREE = 20
_COEFFICIENT_THRESHOLD = 8.0
"""The mean squared z-score over the channels above which a polynomial coefficient is retained."""
_MAX_CHI_SQUARED = 2.5
_MAX_OVERDRIVE = 4.0
"""In standard deviations of the noise. A signal further beyond a rail cannot be inferred."""


def undo_clipping(cells: Cells, variance: Array) -> Array:
    """Return the means that give the measured ones when noise of this `variance` is clipped at the rails."""
    overdrives = np.linspace(_MAX_OVERDRIVE, -8, 241)
    margins = np.exp(-(overdrives**2) / 2) / math.sqrt(2 * math.pi) - overdrives * ndtr(-overdrives)
    mean = cells.mean.copy()
    for sign, rail, is_clipped in zip((-1, 1), cells.reading_range, cells.is_clipped, strict=True):
        levels, channels = np.nonzero(is_clipped & (variance > 0))
        sigma = np.sqrt(variance[levels, channels])
        margin = sign * (rail[channels] - cells.mean[levels, channels]) / sigma
        mean[levels, channels] += sign * sigma * np.interp(margin, margins, overdrives + margins)
    return mean


def smooth_curves(drives: Array, mean: Array, mean_variance: Array) -> Array:
    """Replace mean[level, channel] with a polynomial in each channel where that is within the noise.

    Noise in the knots would otherwise be a nonlinearity of the twin that the bench does not have.
    """
    typical = mean_variance.mean(axis=0)
    if not (is_noisy := typical > 0).any():
        return mean
    positions = np.interp(drives, drives[[0, -1]], (-1, 1))
    basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(positions, min(_MAX_DEGREE, len(drives) - 1))).Q
    energies = ((basis.T @ mean[:, is_noisy]) ** 2 / typical[is_noisy]).mean(axis=1)
    size = int(np.flatnonzero(energies > _COEFFICIENT_THRESHOLD).max(initial=1)) + 2
    if size > min(_MAX_DEGREE, len(drives) - 3):
        return mean
    basis, weights = basis[:, :size], 1 / np.where(is_noisy, mean_variance + 1e-3 * typical, 1.0)
    matrix = np.tensordot(weights, basis[:, :, None] * basis[:, None], (0, 0))
    smooth = basis @ np.linalg.solve(matrix, ((weights * mean).T @ basis)[..., None])[..., 0].T
    chi_squared = (weights * (smooth - mean) ** 2).sum(axis=0) / (len(drives) - size)
    return np.where(is_noisy & (chi_squared < _MAX_CHI_SQUARED), smooth, mean)


def resample_curves(drives: Array, curves: Array, knot_count: int) -> Array:
    """Return curves[channel, level] at `knot_count` evenly spaced drives."""
    from scipy.interpolate import Akima1DInterpolator

    spline = Akima1DInterpolator(drives, curves, axis=1, method="makima")
    return np.asarray(spline(np.linspace(drives[0], drives[-1], knot_count)))

"""The complete fit of a parallel bench's frames, in the units of the readings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hwnoise.calibration.channels.cells import Cells, Frames, summarise_cells
from hwnoise.calibration.channels.checks import Finding, find_structure
from hwnoise.calibration.channels.common_modes import CommonModes, fit_common_modes
from hwnoise.calibration.channels.crosstalk import Crosstalk, build_uncoupled, fit_crosstalk
from hwnoise.calibration.channels.curves import smooth_curves, undo_clipping
from hwnoise.calibration.channels.law import ChannelLaw, fit_channel_law
from hwnoise.calibration.fitting.variance_law import MIN_LEVELS
from hwnoise.core.types import Array
from hwnoise.physics.white_noise import compute_noise_variance

_DEAD_FRACTION = 0.05
"""A channel is dead if its drive changes its reading by less than this fraction of the median."""
_FLAT_Z = 8.0
_DARK_SAMPLE_CHANNELS = 128
_NEGLIGIBLE_DARK = 0.005
"""A fraction of the response's span."""
_MAX_CLIPPED_FRACTION, _MIN_CLIPPED_FRACTION = 0.25, 0.01
_MAX_PATTERN_EXCESS, _PATTERN_Z = 0.1, 5.0
_VARIANCE_SAMPLE_FRAMES = 256
_MAX_REMAINING_EIGENVALUE = 2.0


@dataclass(frozen=True)
class ChannelFit:
    drives: Array
    cells: Cells
    dark: Array
    """[channel]."""
    dark_source: str
    """Completes "The signal is measured from ..."."""
    alternative_laws: list[ChannelLaw]
    """The laws for other dark levels that the readings do not exclude."""
    law: ChannelLaw
    modes: CommonModes
    crosstalk: Crosstalk
    is_dead: Array
    finding: Finding | None
    pattern_excess: float
    """The significant variance of the random frames beyond the model's, as a fraction of it; NaN if none."""

    @property
    def signal(self) -> Array:
        """[level, channel]: the mean reading above the dark level."""
        return np.asarray(self.cells.mean - self.dark)

    @property
    def total_variance(self) -> Array:
        """[level, channel]: the model's variance before clipping."""
        return np.asarray(self.law.fitted + self.modes.compute_variance(self.signal))

    @property
    def clipped_fraction(self) -> float:
        is_clipped = self.cells.is_clipped.any(axis=0)[:, ~self.is_dead]
        return float(is_clipped.mean()) if is_clipped.size else 0.0

    def compute_relative_crosstalk(self) -> sparse.csr_array:
        """Return the weights between distinct channels, divided by each source's diagonal weight."""
        matrix, diagonal = self.crosstalk.matrix, self.crosstalk.matrix.diagonal()
        factors = 1 / np.where(self.is_dead, np.inf, diagonal)
        return sparse.csr_array((matrix - sparse.diags_array(diagonal)) * factors)

    @property
    def has_remaining_modes(self) -> bool:
        return self.modes.remaining_eigenvalue > _MAX_REMAINING_EIGENVALUE

    @property
    def verdict(self) -> str:
        has_excess = self.pattern_excess > 0
        has_misfit = has_excess or not self.law.fits
        # Few photons also pile up at zero, so the lower rail counts only if the model fails.
        is_saturated = self.cells.is_clipped[1][:, ~self.is_dead].sum() > _MAX_CLIPPED_FRACTION * len(
            self.drives
        ) * np.sum(~self.is_dead)
        is_constant = (self.cells.variance == 0) & ~self.cells.is_clipped.any(axis=0)
        is_unresolved = self.cells.variance.any() and self.cells.is_usable.any(axis=1).sum() < MIN_LEVELS
        causes = {
            f"no-fit: {self.finding and self.finding.cause}": self.finding,
            "no-fit: no response": self.is_dead.all(),
            "no-fit: quantisation": not self.law.fits and is_constant.any(),
            "no-fit: saturation": is_saturated
            or (has_misfit and self.clipped_fraction > _MIN_CLIPPED_FRACTION),
            "no-fit": not self.law.fits or is_unresolved,
            "no-fit: crosstalk": has_excess,
            "no-fit: spatial correlation": self.has_remaining_modes or self.modes.neighbour_correlation,
        }
        return next((verdict for verdict, applies in causes.items() if applies), "fits")


def _infer_dark(cells: Cells) -> tuple[float, str, list[float]]:
    """Return the dark level, its source, and other plausible levels.

    A wrong dark level mixes D_A, D_S and D_M, and leaves residuals only if it needs a negative term.
    """
    mean, dof = cells.mean, cells.dof * cells.is_usable
    if not len(channels := np.flatnonzero(dof.any(axis=0))):
        return 0.0, "zero", []
    channels = channels[:: math.ceil(len(channels) / _DARK_SAMPLE_CHANNELS)]
    mean, variance, dof = mean[:, channels], cells.variance[:, channels], dof[:, channels]
    lowest, highest = np.quantile(mean.min(axis=0), 0.1), np.quantile(mean.max(axis=0), 0.9)
    quietest = np.median(mean[np.where(dof > 0, variance, np.inf).argmin(axis=0), np.arange(len(channels))])
    nearest = float(np.clip(0.0, lowest, highest))
    # An offset much larger than the response is not light, and would only make the terms collinear.
    is_plausible = abs(nearest) < 2 * (highest - lowest)
    if is_plausible and fit_channel_law(mean, variance, dof).fits:
        return 0.0, "zero", [nearest] if abs(nearest) > _NEGLIGIBLE_DARK * (highest - lowest) else []
    candidates = {
        "the lowest response": lowest,
        "the highest response": highest,
        "the quietest response": quietest,
    }
    for source, dark in candidates.items():
        if fit_channel_law(mean - dark, variance, dof).fits:
            offset = np.clip(0.0, dark - np.ptp(mean), dark + np.ptp(mean))
            return float(dark), source, [float(offset), float(np.median(mean.min(axis=0))), float(quietest)]
    return (0.0, "zero", []) if is_plausible else (nearest, "the response nearest to zero", [])


def _compute_pattern_excess(residuals: Array, variance: Array) -> float:
    """Compare residuals[channel, frame] with the model's variance; return 0 if they are consistent."""
    typical = variance.mean(axis=1)
    if not (is_noisy := typical > 0).any():
        return 0.0
    weights = (is_noisy / np.where(is_noisy, typical, 1) / is_noisy.sum()).astype(np.float32)
    by_frame = weights @ np.square(residuals)
    excess, error = float(by_frame.mean()) - 1, float(by_frame.std()) / math.sqrt(len(by_frame))
    return excess if excess > max(_MAX_PATTERN_EXCESS, _PATTERN_Z * error) else 0.0


def fit_channels(
    drives: Array,
    frames: Frames,
    patterns: Frames | None,
    dark: Array | None,
    dark_source: str = "",
    alternative_dark: Array | None = None,
) -> ChannelFit:
    """Fit uniform `frames` at the ascending `drives`, and the crosstalk from the random `patterns`.

    The intervals also cover `alternative_dark`, unless the readings exclude it.
    """
    cells = summarise_cells(frames, len(drives))
    other_darks: Sequence[Array | float] = []
    if alternative_dark is not None:
        excess = np.median(alternative_dark - cells.mean.min(axis=0))
        other_darks = [alternative_dark] if excess < _NEGLIGIBLE_DARK * np.ptp(cells.mean) else []
    if dark is None:
        level, dark_source, other_darks = _infer_dark(cells)
        dark = np.full(cells.mean.shape[1], level)
    signal, dof = cells.mean - dark, cells.dof * cells.is_usable
    modes = fit_common_modes(cells, signal)
    law = fit_channel_law(signal, modes.independent_variance, dof)
    if not law.fits:
        smooth = smooth_curves(drives, cells.mean, cells.variance / cells.counts[:, None])
        slope = np.gradient(smooth, drives, axis=0, edge_order=2)
        extended = fit_channel_law(signal, modes.independent_variance, dof, slope)
        law = extended if extended.fits else law
    other_laws = [fit_channel_law(cells.mean - x, modes.independent_variance, dof) for x in other_darks]
    other_laws = [other for other in other_laws if other.fits]

    variance = law.fitted + modes.compute_variance(signal)
    mean_variance = np.where(law.fits, variance, cells.variance) / cells.counts[:, None]
    means = smooth_curves(drives, undo_clipping(cells, variance), mean_variance).T
    chance_ratio = 1 + _FLAT_Z * math.sqrt(2 / (len(drives) - 1))
    is_flat = np.ptp(cells.mean, axis=0) == 0
    is_flat |= cells.mean.var(axis=0) <= chance_ratio * (cells.variance / cells.counts[:, None]).mean(axis=0)
    crosstalk, excess = build_uncoupled(means, is_flat), math.nan
    if patterns is not None and not is_flat.all():
        crosstalk, predictions, residuals = fit_crosstalk(means, is_flat, patterns, cells.reading_range)
        sample = predictions[:, :_VARIANCE_SAMPLE_FRAMES].T - dark
        expected = compute_noise_variance(sample, *law.terms.T[:3]) + modes.compute_variance(sample)
        expected += (law.fitted - compute_noise_variance(signal, *law.terms.T[:3])).mean(axis=0)
        excess = _compute_pattern_excess(residuals, expected.T + mean_variance.mean(axis=0)[:, None])
    spans = np.abs(crosstalk.matrix.diagonal()) * np.ptp(crosstalk.curves, axis=1)
    is_dead = is_flat | (spans < _DEAD_FRACTION * np.median(spans[~is_flat]) if not is_flat.all() else True)
    finding = find_structure(frames, cells)
    return ChannelFit(
        drives, cells, dark, dark_source, other_laws, law, modes, crosstalk, is_dead, finding, excess
    )

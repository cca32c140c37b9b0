"""The quantities, maps and notes that a `ChannelFit` reports."""

import math

import numpy as np

from hwnoise.calibration.channels.fit import ChannelFit
from hwnoise.core.formatting import format_list
from hwnoise.core.intervals import Interval, compute_normal_interval
from hwnoise.core.types import Array
from hwnoise.physics.white_noise import LAW_TERMS

SPECIFIED_DARK = "the specified dark level"
MAP_LABELS = {
    "span": "response span",
    "half_drive": "drive at half response",
    "dark": "dark level",
    "d_a": "D_A",
    "d_s": "D_S",
    "d_m": "D_M",
    "common_fraction": "common fraction of the variance",
    "crosstalk": "crosstalk received",
    "dead": "dead",
}
_MAX_LISTED_CHANNELS = 12


def collect_estimates(fit: ChannelFit) -> dict[str, Interval]:
    """Return the means over the channels. An interval also covers a dark level that is not excluded."""
    estimates = {}
    for index, name in enumerate(LAW_TERMS):
        intervals = [
            compute_normal_interval(law.terms[:, index].mean(), law.covariance[index, index] ** 0.5, 0.0)
            for law in (fit.law, *fit.alternative_laws)
        ]
        estimates[name] = Interval(
            intervals[0].value, min(x.low for x in intervals), max(x.high for x in intervals)
        )
    # All channels share the error of the scores' scale, which is a straight-line fit over the levels.
    weights, signal = fit.cells.dof / fit.cells.dof.sum(), fit.signal
    design = np.stack([np.ones(len(signal)), np.median(signal, axis=1)], axis=1)
    solver = np.linalg.pinv(design * np.sqrt(weights))
    shared = solver**2 @ fit.modes.compute_variance(signal).mean(axis=1) / (2 * fit.cells.dof.sum())
    noise = fit.modes.loading_variance
    values = np.square(fit.modes.loadings).sum(axis=1).mean(axis=1) - noise
    error_variances = shared + noise / len(fit.dark)
    errors = np.sqrt(4 * np.abs(values) * error_variances + 2 * (error_variances + noise) ** 2)
    for name, value, error in zip(("d_a_common", "d_m_common"), values, errors, strict=True):
        estimates[name] = compute_normal_interval(value, error, 0.0)
    return estimates


def compute_common_error(fit: ChannelFit) -> float:
    """Return the relative standard error of the common variance, averaged over the levels and channels.

    The errors of `d_a_common` and `d_m_common` are anticorrelated, so they overstate the error of the sum.
    """
    common = fit.modes.compute_variance(fit.signal).mean(axis=1)
    if not common.any():
        return 0.0
    # The independent noise that remains in a frame's score adds to the sampling error.
    scatter = common + fit.law.fitted.mean(axis=1) / len(fit.dark)
    return float(np.sqrt(2 * np.sum(scatter**2 / fit.cells.dof[:, 0])) / common.sum())


def _find_half_drives(drives: Array, means: Array) -> Array:
    """Return the drive at which each of means[level, channel] is half way between its extremes."""
    centred = means - (means.min(axis=0) + means.max(axis=0)) / 2
    before, after, channels = centred[:-1], centred[1:], np.arange(means.shape[1])
    # Of several crossings, the one nearest to the middle of the drive range is used.
    distances = np.abs((drives[:-1] + drives[1:]) - (drives[0] + drives[-1]))[:, None]
    segments = np.where(before * after <= 0, distances, np.inf).argmin(axis=0)
    start, rise = before[segments, channels], (after - before)[segments, channels]
    return np.asarray(drives[segments] - start / np.where(rise, rise, np.inf) * np.diff(drives)[segments])


def collect_maps(fit: ChannelFit) -> dict[str, Array]:
    total = fit.total_variance.sum(axis=0)
    crosstalk = fit.compute_relative_crosstalk().sum(axis=1) + fit.crosstalk.stray_light
    return {
        "span": np.ptp(fit.cells.mean, axis=0),
        "half_drive": np.where(fit.is_dead, np.nan, _find_half_drives(fit.drives, fit.crosstalk.curves.T)),
        "dark": np.array(fit.dark),
        **dict(zip(LAW_TERMS, fit.law.terms.T, strict=False)),
        "common_fraction": (total - fit.law.fitted.sum(axis=0)) / np.where(total > 0, total, np.inf),
        "crosstalk": np.where(math.isnan(fit.pattern_excess), np.nan, crosstalk),
        "dead": fit.is_dead.astype(float),
    }


def list_notes(fit: ChannelFit) -> list[str]:
    notes = [fit.finding.description] if fit.finding else []
    notes.append(f"The signal is measured from {fit.dark_source}.")
    if fit.alternative_laws and fit.dark_source == SPECIFIED_DARK:
        notes.append(
            "dark is below 1 in every channel and looks normalised, but it takes the unit of the raw "
            "readings, such as counts. The intervals cover both interpretations; correct it with "
            "reanalyse(dark=...)."
        )
    elif fit.alternative_laws:
        notes.append("Other dark levels also fit, and the intervals cover them; pass dark to narrow them.")
    if not fit.cells.variance.any():
        notes.append("Repeated frames are identical, so the noise is below the resolution of the readings.")
    if not fit.law.fits:
        notes.append(f"The variances deviate from the law by {fit.law.misfit:.0%} rms; so will the twin's.")
    if len(fit.law.pooled) > len(LAW_TERMS):
        notes.append(f"The drive has noise of variance {fit.law.pooled[-1]:.3g}, which the twin includes.")
    if fit.clipped_fraction:
        notes.append(
            f"{fit.clipped_fraction:.1%} of the channels' levels clip; the law is fitted without them."
        )
    if dead := np.flatnonzero(fit.is_dead).tolist():
        listed = format_list(dead, _MAX_LISTED_CHANNELS)
        notes.append(
            f"{len(dead):,} of {len(fit.dark):,} channels do not respond to their own drive: {listed}."
        )
    if math.isnan(fit.pattern_excess) and len(fit.dark) > 1:
        notes.append("Crosstalk needs frames with a random level in each channel, so the twin has none.")
    elif fit.pattern_excess > 0:
        notes.append(
            f"Random frames deviate from the twin by {1 + fit.pattern_excess:.3g} times its noise variance, "
            "so the channels interact in a way that linear crosstalk between intensities does not describe."
        )
    if fit.has_remaining_modes:
        notes.append(f"The noise is correlated between channels beyond the twin's {fit.modes.rank} modes.")
    if correlation := fit.modes.neighbour_correlation:
        notes.append(
            f"The noise of channels whose indices differ by {correlation.offset} has a correlation of "
            f"{correlation.value:+.2f}, which the twin omits; larger regions or binning reduce it."
        )
    return notes

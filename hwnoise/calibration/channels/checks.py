"""Tests for structure in time that a memoryless model would count as noise.

Each test groups the standardised residuals, and measures the fraction of their variance that the group means
explain. It therefore assumes nothing about the shape of the effect.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from hwnoise.calibration.channels.cells import Cells, Frames
from hwnoise.core.types import Array

_MAX_TESTED_CHANNELS = 192
_MIN_FRACTION, _SIGNIFICANCE = 0.03, 1e-5
_LAGS = (1, 2, 3, 4, -1)
_TIME_BLOCKS, _EPOCHS = 32, 4
_MIN_AUTOCORRELATION, _AUTOCORRELATION_Z = 0.05, 5.0
_OUTLIER_Z, _MAX_OUTLIER_FRACTION = 6.0, 0.02
_TIE_RATIO = 0.9
_DESCRIPTIONS = {
    "drift": "The response changes during the run; the twin treats that as white noise.",
    "hysteresis": "The response depends on the direction of the last change of the drive.",
    "frame lag": "A frame depends on adjacent drives; raise slot_time, settle or discard_frames.",
    "correlated noise": "The noise is correlated between frames; the twin treats it as white.",
    "outliers": f"Some readings deviate by more than {_OUTLIER_Z:g} standard deviations.",
}


@dataclass(frozen=True)
class Finding:
    cause: str
    fraction: float
    """Of the measured variance."""

    @property
    def description(self) -> str:
        return f"{_DESCRIPTIONS[self.cause]} This accounts for {self.fraction:.0%} of the measured variance."


def _list_groupings(indices: Array) -> list[tuple[str, Array, bool]]:
    """Return each test's cause, each frame's group, and whether the groups subdivide the levels."""
    frames, changes = np.arange(len(indices)), np.diff(indices, prepend=indices[0])
    last_change = np.maximum.accumulate(np.where(changes != 0, frames, 0))
    branches = 2 * indices + (changes[last_change] < 0)
    return [
        ("drift", frames * _TIME_BLOCKS // len(frames), False),
        ("drift", _EPOCHS * indices + frames * _EPOCHS // len(frames), True),
        ("hysteresis", branches, True),
        ("frame lag", 3 * branches + np.minimum(frames - last_change, 2), True),
        ("frame lag", 2 * branches + (np.roll(changes, -1) != 0), True),
        *(("frame lag", np.roll(indices, lag), False) for lag in _LAGS),
    ]


def find_structure(frames: Frames, cells: Cells) -> Finding | None:
    """Return the effect that explains most of the variance, if any is significant."""
    channels = np.flatnonzero(cells.is_usable.any(axis=0))
    if not len(channels):
        return None
    # An odd stride samples every column of a frame whose width is a power of two.
    channels, indices = channels[:: math.ceil(len(channels) / _MAX_TESTED_CHANNELS) | 1], frames.level_indices
    variance = np.where(cells.is_usable, cells.variance, np.inf)[:, channels]
    deviations = frames.values[:, channels] - cells.mean[:, channels].astype(np.float32)[indices]
    scores = deviations / np.sqrt(variance, dtype=np.float32)[indices]
    gram, dof = (scores.T @ scores).astype(float), float(cells.dof.sum())
    energy = float(gram.trace())
    # Common noise makes the channels dependent; this is a lower bound of their effective number.
    effective_count = energy / np.linalg.eigvalsh(gram)[-1]
    findings = []
    for cause, labels, is_nested in _list_groupings(indices):
        _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        if (group_dof := len(sizes) - (len(cells.counts) if is_nested else 1)) < 1 or group_dof >= dof:
            continue
        membership = sparse.csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))
        explained = float(np.square(membership @ scores).sum(axis=1) @ (1 / sizes)) / energy
        fraction = (explained * dof - group_dof) / (dof - group_dof)
        p_value = chdtrc(group_dof * effective_count, explained * dof * effective_count)
        if fraction > _MIN_FRACTION and p_value < _SIGNIFICANCE:
            findings.append(Finding(cause, min(fraction, 1.0)))
    if findings:
        maximum = max(finding.fraction for finding in findings)
        return next(finding for finding in findings if finding.fraction >= _TIE_RATIO * maximum)

    threshold = max(_MIN_AUTOCORRELATION, _AUTOCORRELATION_Z / math.sqrt(dof * effective_count))
    for lag in (1, 2):
        # Subtracting a level's mean anticorrelates its readings.
        bias = np.sum((indices[lag:] == indices[:-lag]) / cells.counts[indices[lag:]]) / dof
        if (correlation := abs(np.vdot(scores[lag:], scores[:-lag]) / energy + bias)) > threshold:
            return Finding("correlated noise", min(float(correlation), 1.0))
    squares = deviations**2 / cells.smooth_variance(cells.variance)[:, channels].astype(np.float32)[indices]
    fraction = float(squares[squares > _OUTLIER_Z**2].sum() / squares.sum())
    return Finding("outliers", fraction) if fraction > _MAX_OUTLIER_FRACTION else None

"""Readings that are grouped into levels, with the record of what preprocessing found in them."""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hwnoise.calibration.preprocessing.converter import ConverterEstimate
from hwnoise.calibration.preprocessing.memory import Memristor
from hwnoise.calibration.preprocessing.mixing import Mixing
from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.statistics.levels import Grouping, Levels
from hwnoise.core.types import Array

_SAMPLE_SIZE = 2**16
"""Tests for a nuisance use at most this many readings, and so take a constant time."""


@dataclass(frozen=True)
class ScoreSample:
    """Valid readings from the whole record: flat indices, level indices and z-scores."""

    rows: Array
    index: Array
    scores: Array


@dataclass(frozen=True, kw_only=True)
class Artefacts:
    """The effects that preprocessing detected, and removed where it could."""

    converter: ConverterEstimate = field(default_factory=ConverterEstimate)
    mixing: Mixing = field(default_factory=Mixing)
    memristor: Memristor | None = None
    unexplained_memory: float = 0.0
    """The fraction of the variance that depends on past drives but fits neither memory model."""
    is_binned: bool = False
    unsettled_count: int = 0
    """The number of readings during a step of the drive or its settling time."""
    glitch_indices: tuple[int, ...] = ()
    nuisances: tuple[Nuisance, ...] = ()


@dataclass(frozen=True)
class CleanReadings(Artefacts):
    """`values`, `is_valid` and the grouping's index are [series, time]."""

    grouping: Grouping
    values: Array
    is_valid: Array
    """False for a reading that is flagged, or was computed from a flagged one."""
    reasons: Array
    """The reason for excluding each level, or an empty string."""

    @cached_property
    def valid_grouping(self) -> Grouping:
        return self.grouping if self.is_valid.all() else self.grouping[self.is_valid]

    def select_valid(self, values: Array) -> Array:
        """Return the entries of values[series, time] that `valid_grouping` indexes, with no needless copy."""
        return values if self.valid_grouping is self.grouping else values[self.is_valid]

    @cached_property
    def levels(self) -> Levels:
        grouping = self.valid_grouping
        moments = grouping.compute_moments(self.select_valid(self.values))
        levels = Levels.from_moments(grouping.drive, *moments, grouping.count)
        return replace(levels, reasons=np.where(self.reasons == "", levels.reasons, self.reasons))

    @cached_property
    def inverse_deviation(self) -> Array:
        """By level; zero if the level is excluded or has no noise."""
        return self.levels.compute_inverse_deviation(self.levels.min_deviation**2)

    @cached_property
    def head_scores(self) -> Array:
        """The z-scores of the first readings as [series, time], for tests that need consecutive ones."""
        length = min(self.values.shape[1], _SAMPLE_SIZE)
        window = np.s_[: _SAMPLE_SIZE // length, :length]
        index = self.grouping.index[window]
        residuals = self.values[window] - self.levels.mean[index]
        return np.asarray(residuals * self.inverse_deviation[index] * self.is_valid[window])

    @cached_property
    def sample(self) -> ScoreSample:
        rows = np.arange(min(self.values.size, _SAMPLE_SIZE))
        if self.values.size > _SAMPLE_SIZE:
            # A constant stride would alias a periodic drive.
            jitter = np.random.default_rng(0).random(_SAMPLE_SIZE)
            rows = np.unique(((rows + jitter) * (self.values.size / _SAMPLE_SIZE)).astype(int))
        position = np.unravel_index(rows, self.values.shape)
        index = self.grouping.index[position].astype(np.intp)
        scores = (self.values[position] - self.levels.mean[index]) * self.inverse_deviation[index]
        is_usable = self.is_valid[position] & (self.inverse_deviation[index] > 0)
        return ScoreSample(rows[is_usable], index[is_usable], scores[is_usable])

    def compute_scores(self) -> Array:
        """Return each reading's z-score within its level; zero if it is invalid or its level is excluded."""
        mean, scale = self.levels.mean, self.inverse_deviation
        flat, scores = self.values.ravel(), np.empty(self.values.shape)

        def score_chunk(index: Array, chunk: slice) -> None:
            scores.ravel()[chunk] = (flat[chunk] - mean[index]) * scale[index]

        self.grouping.map_chunks(score_chunk)
        scores[~self.is_valid] = 0
        return scores

    def replace_artefacts(self, **artefacts: Any) -> CleanReadings:
        """Return a copy with other `Artefacts` fields. Unlike `replace`, it keeps the cached statistics."""
        annotated = copy(self)
        vars(annotated).update(artefacts)
        return annotated

    def __getitem__(self, key: tuple[slice, slice]) -> CleanReadings:
        return replace(
            self, grouping=self.grouping[key], values=self.values[key], is_valid=self.is_valid[key]
        )

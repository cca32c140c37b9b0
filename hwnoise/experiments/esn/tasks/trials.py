"""The block loop of a task experiment, which sees a reservoir only as a `StateSource`.

A variant's trials first try every input scale on the first seed, and then run every seed at the best scale.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import DivergenceError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.state_source import StateReadings, StateSequence, StateSource
from hwnoise.experiments.esn.input_mapping import InputMap, fit_input_map
from hwnoise.experiments.esn.tasks.plan import get_loss_name, get_reservoir_type
from hwnoise.experiments.esn.tasks.series import stack_delays
from hwnoise.kernels.pool import get_thread_count, map_blocks
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Record

type SourceFactory = Callable[[int, float], StateSource]
"""Builds the reservoir of a seed index at an input scale. Several threads call it."""
type _Writes = list[tuple[str, Any, Any]]
"""The arguments of one block's calls of `RunLog.write`."""

_WORST_SCORES = {"nmse": np.inf, "ser": 1.0}
_MAX_CONCURRENT_STATES = 2**28


def get_trial_done_mask(record: Record) -> Array:
    """Return whether each trial is finished, as [variant, trial]."""
    return record.done[1 : -record.settings["seeds"]].reshape(record.arrays["test_score"].shape)


def select_input_scale(record: Record, variant_index: int) -> float:
    scales, losses = record.arrays["scale"], record.arrays[get_loss_name(record.settings)]
    return float(scales[np.argmin(losses[variant_index, : len(scales)])])


@dataclass
class Trial:
    """One reservoir on one seed's data. A search trial must not read the test data."""

    source: StateSource
    input_map: InputMap
    key: Key
    seed_index: int
    ridge: float | None
    is_search: bool = False
    is_baseline: bool = False
    counts: Array = field(default_factory=lambda: np.zeros(3, np.int64))
    """The saturated drives, the flagged readings and all readings so far."""

    def acquire_states(self, values: Array, key: Key) -> Array:
        """Apply the unmapped values[step, channel] to a new sequence, and return states[step, node]."""
        readings = self.source.start_sequence(key, 1).acquire_states(self.input_map.map_values(values))
        self.counts += readings.saturated_count, readings.flagged_counts.sum(), readings.values.size
        return np.asarray(readings.values[0])


@dataclass(frozen=True)
class Outcome:
    loss: float
    """The validation loss, for which lower is better."""
    score: float = np.nan
    ridge: float = np.nan
    states: Array | None = None
    """[step, node], aligned with the run's inputs."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """Values of the outputs whose first two dimensions are the variant and a leading range of seeds."""


class Scorer(ABC):
    """Trains and scores a readout. It reads its data from the run's record."""

    def __init__(self, record: Record) -> None:
        self.settings, self.arrays = record.settings, record.arrays

    def get_series(self, name: str, seed_index: int) -> Array:
        return np.asarray(self.arrays[name][seed_index % len(self.arrays[name])])

    @abstractmethod
    def get_training_inputs(self, seed_index: int) -> Array: ...

    @abstractmethod
    def get_filter_delays(self) -> tuple[int, int]:
        """Return the linear filter's shortest delay and its tap count."""

    @abstractmethod
    def score_trial(self, trial: Trial) -> Outcome: ...

    def get_first_sample_step(self) -> int:
        """Return the index in `Outcome.states` at which the stored sample of states starts."""
        return int(self.settings["washout"])

    def estimate_duration(self, source: StateSource) -> float:
        """Return the approximate instrument time of one trial, in seconds."""
        return source.estimate_duration(self.arrays["inputs"].shape[1], 1)


@dataclass(frozen=True)
class _TapLine(StateSource):
    """The baseline: its states are the delayed inputs."""

    channel_count: int
    min_delay: int
    tap_count: int

    @property
    def node_count(self) -> int:
        return self.channel_count * self.tap_count

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        return _TapSequence(self, np.zeros((self.min_delay + self.tap_count, self.channel_count)))


@dataclass
class _TapSequence(StateSequence):
    line: _TapLine
    history: Array

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        series, history_size = np.concatenate([self.history, inputs]), len(self.history)
        taps = stack_delays(series, self.line.min_delay, self.line.tap_count)[history_size:]
        self.history = series[-history_size:]
        return StateReadings(taps[None], np.zeros((1, len(taps)), np.int32))


class TrialRunner:
    def __init__(self, log: RunLog, scorer: Scorer, *, allows_divergence: bool) -> None:
        self._log, self._scorer, self._allows_divergence = log, scorer, allows_divergence
        self._seed_count, self._channel_count = log.settings["seeds"], log["inputs"].shape[2]

    def run_variant(self, variant_index: int, build_source: SourceFactory) -> None:
        """Run the variant's unfinished trials. On hardware they run serially, and their states are logged."""
        log, trial_count = self._log, self._log["test_score"].shape[1]
        search_count = trial_count - self._seed_count
        # This call also fills the factory's cache before the threads use it.
        first_source = build_source(0, 1.0)

        def run_trial(index: int) -> _Writes:
            is_search, seed_index = index < search_count, max(0, index - search_count)
            scale = log["scale"][index] if is_search else select_input_scale(log.record, variant_index)
            # A generated reservoir applies the scale through its input weights.
            map_scale = 1.0 if get_reservoir_type(log.settings) == "generated" else scale
            # Every variant gets the same noise, so that the differences between variants are paired.
            key, input_map = derive_key(log.key, "trial", index), self._fit_map(seed_index, map_scale)
            trial = Trial(
                build_source(seed_index, scale), input_map, key, seed_index, log.settings["ridge"], is_search
            )
            try:
                outcome = self._scorer.score_trial(trial)
            except DivergenceError:
                if not (is_search or self._allows_divergence):
                    raise
                outcome = Outcome(
                    np.inf, np.nan if is_search else _WORST_SCORES.get(log.settings["metric"], 0.0)
                )
            return self._list_writes(variant_index, index, trial, outcome)

        memory_limit = max(1, _MAX_CONCURRENT_STATES // (log["inputs"].shape[1] * first_source.node_count))
        batch_size = 1 if first_source.scarce_readings else min(4 * get_thread_count(), memory_limit)
        for trials in (range(search_count), range(search_count, trial_count)):
            self._run_blocks(1 + variant_index * trial_count, trials, run_trial, batch_size)

    def copy_first_variant(self, variant_index: int) -> None:
        """Finish the variant's trials with the outputs of the first variant, which is finished."""
        log, trial_count = self._log, self._log["test_score"].shape[1]
        for name, label in log.record.labels.items():
            if label.is_output and label.dims[:1] == ("variant",):
                log.write(name, variant_index, np.array(log[name][0]))
        first_block = 1 + variant_index * trial_count
        log.finish(*range(first_block, first_block + trial_count))

    def run_linear_filter(self) -> None:
        """Score the baseline, a ridge readout of delayed inputs, for each unfinished seed."""
        source = _TapLine(self._channel_count, *self._scorer.get_filter_delays())

        def score_filter(seed_index: int) -> _Writes:
            input_map = self._fit_map(seed_index, 1.0, is_baseline=True)
            outcome = self._scorer.score_trial(
                Trial(source, input_map, 0, seed_index, None, is_baseline=True)
            )
            return [("filter_score", seed_index, outcome.score)]

        first_block = len(self._log.record.done) - self._seed_count
        self._run_blocks(first_block, range(self._seed_count), score_filter, get_thread_count())

    def _fit_map(self, seed_index: int, scale: float, *, is_baseline: bool = False) -> InputMap:
        settings = {} if is_baseline else self._log.settings
        bounds = settings.get("input_range") or np.outer([-1, 1], np.ones(self._channel_count))
        series = self._scorer.get_series("inputs", seed_index), self._scorer.get_training_inputs(seed_index)
        return fit_input_map(settings.get("input_mapping", "standardise"), *series, bounds, scale)

    def _list_writes(self, variant_index: int, index: int, trial: Trial, outcome: Outcome) -> _Writes:
        arrays = self._log.record.arrays
        names = (
            get_loss_name(self._log.settings),
            "test_score",
            "trial_ridge",
            "saturated",
            "flagged",
            "reading_count",
        )
        values = outcome.loss, outcome.score, outcome.ridge, *trial.counts
        writes: _Writes = [
            (name, (variant_index, index), value) for name, value in zip(names, values, strict=True)
        ]

        def add_leading_part(name: str, prefix: tuple[int, ...], array: Array) -> None:
            if name in arrays:
                region = tuple(map(slice, np.minimum(array.shape, arrays[name].shape[len(prefix) :])))
                writes.append((name, prefix + region, array[region].copy()))

        if outcome.states is not None and trial.source.scarce_readings:
            add_leading_part("states", (variant_index, index), outcome.states)
        if outcome.states is not None and not (trial.is_search or variant_index or trial.seed_index):
            add_leading_part("state_sample", (), outcome.states[self._scorer.get_first_sample_step() :])
        for name, array in outcome.arrays.items():
            if name in arrays and trial.seed_index < arrays[name].shape[1]:
                add_leading_part(name, (variant_index, trial.seed_index), array)
        # A run file of an earlier version lacks some outputs.
        return [write for write in writes if write[0] in arrays]

    def _run_blocks(
        self, first_block: int, offsets: range, run: Callable[[int], _Writes], batch_size: int
    ) -> None:
        """Run the unfinished blocks in parallel batches, and write their outputs from this thread."""
        pending = [offset for offset in offsets if not self._log.is_done(first_block + offset)]
        for batch in itertools.batched(pending, batch_size, strict=False):
            for arguments in itertools.chain(*map_blocks(run, batch)):
                self._log.write(*arguments)
            self._log.finish(*(first_block + offset for offset in batch))

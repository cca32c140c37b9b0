"""Averaging on a state source: each state is the mean over several runs of the whole sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.modelled_source import ModelledSource
from hwnoise.device.state_source import StateReadings, StateSequence, StateSource


def average_source(source: StateSource, run_count: int) -> StateSource:
    """Return `source` with each repeat averaged over `run_count` runs. A known model stays accessible."""
    if run_count == 1:
        return source
    wrapper = _AveragedModelledSource if isinstance(source, ModelledSource) else AveragedSource
    return wrapper(source, run_count)


class AveragedSource(StateSource):
    def __init__(self, inner: StateSource, run_count: int) -> None:
        self.inner, self.run_count = inner, run_count

    node_count = property(lambda self: self.inner.node_count)
    input_count = property(lambda self: self.inner.input_count)
    input_range = property(lambda self: self.inner.input_range)
    input_margin = property(lambda self: self.inner.input_margin)
    can_continue = property(lambda self: self.inner.can_continue)
    scarce_readings = property(lambda self: self.inner.scarce_readings)

    def adapt_input_count(self, input_count: int) -> StateSource:
        return average_source(self.inner.adapt_input_count(input_count), self.run_count)

    def resize_nodes(self, node_count: int) -> StateSource | None:
        resized = self.inner.resize_nodes(node_count)
        return resized and average_source(resized, self.run_count)

    def estimate_duration(self, step_count: int, repeat_count: int) -> float:
        return self.inner.estimate_duration(step_count, repeat_count * self.run_count)

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        return self.inner.validate_inputs(inputs)

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        return _AveragedSequence(
            self.inner.start_sequence(key, repeat_count * self.run_count), self.run_count
        )


class _AveragedModelledSource(AveragedSource, ModelledSource):
    inner: ModelledSource

    noise_terms = property(lambda self: self.inner.noise_terms)

    def get_settings(self) -> Mapping[str, Any]:
        return self.inner.get_settings()

    def get_search_range(self, term: str) -> tuple[float, float] | None:
        return self.inner.get_search_range(term)

    def replace_settings(self, **changes: Any) -> ModelledSource:
        return _AveragedModelledSource(self.inner.replace_settings(**changes), self.run_count)


@dataclass
class _AveragedSequence(StateSequence):
    inner: StateSequence
    run_count: int

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        readings = self.inner.acquire_states(inputs)
        values, flagged_counts = (
            array.reshape(-1, self.run_count, *array.shape[1:])
            for array in (readings.values, readings.flagged_counts)
        )
        saturated_count = -(-readings.saturated_count // self.run_count)
        return StateReadings(values.mean(axis=1), flagged_counts.max(axis=1), saturated_count)

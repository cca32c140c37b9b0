"""The keywords of `calibrate`, for editors. The plan classes hold their defaults and descriptions."""

from collections.abc import Sequence
from typing import TypedDict

from numpy.typing import ArrayLike


class CalibrationOptions(TypedDict, total=False):
    neurons: bool
    synapses: bool
    drive_range: tuple[float, float] | None
    levels: int
    repeats: int
    passes: int
    precision: float | None
    most_passes: int
    parallel_neurons: int
    dark_readings: int
    dwell: int
    trace_readings: int
    replay_readings: int
    ramp_readings: int
    survey_neurons: int
    common_repeats: int
    synapse_levels: int
    synapse_writes: int | None
    synapse_times: Sequence[float]
    pattern_frames: int
    steps: int | None
    washout: int
    input_range: tuple[float, float] | None
    mask: ArrayLike | None
    slot_time: float | None
    samples_per_node: int | None
    programmings: int | None
    vectors: int | None

"""The arguments of the neuron kernels. Every setting is a run-time value, so none causes a recompilation.

Neuron values are stored in flat float32 arrays with one row per repeat. A row holds its guard slots, then its
neurons, then padding up to `stride`. A tile is a few rows, which stay in cache through all passes of a step.
"""

from collections import namedtuple
from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.physics.converters import Converter
from hwnoise.physics.noise_terms import TERMS_BY_SETTING, NoiseSettings

LINEAR, TANH, RELU, MACH_ZEHNDER, SINH, TABLE, MEMRISTOR = range(7)

FLOAT_TERMS = [name for name in TERMS_BY_SETTING if NoiseSettings.model_fields[name].annotation is float]
TermValues = namedtuple("TermValues", FLOAT_TERMS)  # type: ignore[misc]
"""The value of every declared noise term that is a single float, by name."""


class Grid(NamedTuple):
    key: np.uint64
    repeats: int
    guard_slots: int
    width: int
    """The number of guard slots and neurons in a row."""
    stride: int
    tile_rows: int
    multiplexed: bool
    slots_per_step: int


class Tile(NamedTuple):
    step: int
    first_row: int
    row_count: int
    offset: int
    """The flat index of the first value."""
    size: int


class Coupling(NamedTuple):
    """gamma * w_res, packed by `coupling.pack_coupling`.

    A block is a panel of adjacent columns, or one column of a sparse matrix. Its row in `blocks` holds its
    first column, width, depth (the number of entries), offsets in `sources` and `weights`, and shape index.
    """

    kind: int
    blocks: Array
    sources: Array
    weights: Array


class Polyline(NamedTuple):
    """A piecewise linear function, which is constant outside its knots. It has no knots if it is unused."""

    knots: Array
    values: Array
    slopes: Array
    segment_by_bin: Array
    """For each of many equal bins that span the knots, a segment at or before the bin's start."""
    bins_per_unit: float


class Curve(NamedTuple):
    """gain * f(slope * drive + shift) + floor."""

    kind: int
    slope: float
    shift: float
    gain: float
    floor: float
    memory_fraction: float
    table: Polyline


class Relaxation(NamedTuple):
    """Exponentially relaxing state: one value per neuron if parallel, one in total if multiplexed."""

    rate: float
    """The relaxation coefficient, 1 - exp(-tick / time_constant); 0 if the term is disabled."""
    gap_decay: float
    """The decay factor over the idle gap between two multiplexed steps."""
    level: float
    """The initial and resting value; for a noise process, its standard deviation."""
    state: Array


class OctaveBank(NamedTuple):
    """Slow noise as a sum of deviates, where deviate k is held for 2^(k + 1) ticks."""

    sigmas: Array
    phases: Array
    samples: Array
    """[octave, value], followed by one row with their sum."""


class Noise(NamedTuple):
    terms: Any
    """A `TermValues`, whose fields a type checker cannot know."""
    white_fraction: float
    """The white fraction of the variance law; the `correlated` bank has the remainder."""
    white_flicker: float
    """The variance of the fastest octave of the 1/f noise, which is merged into the white draw."""
    table: Polyline
    correlated: OctaveBank
    flicker: OctaveBank
    telegraph: Relaxation
    drift: Relaxation
    bias_drift: Relaxation


class Channels(NamedTuple):
    """The part of a `ChannelModel` that a sequence uses. The arrays are empty for identical neurons."""

    segments: Array
    min_drive: float
    segments_per_unit: float
    sources: Array
    weights: Array
    offsets: Array
    stray_light: Array
    law: Array
    loadings: Array
    dark: Array
    reading_range: Array


class Physics(NamedTuple):
    dac: Converter
    curve: Curve
    memory: Relaxation
    gains: Array
    """With `offsets`, each column's frozen spread; empty if there is none."""
    offsets: Array
    noise: Noise
    low_pass: Relaxation
    taps: Array
    history: Array
    """The slots that precede the current row, followed by space for that row."""
    rest_output: float
    dark: float
    adc: Converter
    channels: Channels


class Scratch(NamedTuple):
    """One thread's scratch tiles."""

    values: Array
    draws: Array
    slow_noise: Array
    variance: Array

"""The common options of task experiments."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from pydantic import Field, SkipValidation

from hwnoise.core.settings import NonNegative, Positive, Unit
from hwnoise.device.reservoir import Reservoir

MAX_NEURONS = 20_000
MAX_STEPS = 10_000_000


class GeneratedReservoirOptions(TypedDict, total=False):
    """They do not apply to a device's built-in state source, or to an explicit `reservoir`."""

    neurons: Annotated[int, Field(100, ge=1, le=MAX_NEURONS)]
    """The number of neurons of a generated reservoir."""
    matrix: Annotated[str, Field("random")]
    """The coupling of a generated reservoir: uniform, band, ring, random or positive."""
    density: Annotated[float | None, Field(None, gt=0, le=1)]
    """The fraction of a random matrix that is not zero. By default each neuron has 10 sources."""
    spectral_radius: Annotated[NonNegative, Field(0.9)]
    """The spectral radius of the coupling, multiplied by the neurons' slope."""
    slope: Annotated[Positive | None, Field(None)]
    """The slope of the transfer curve at the working point, in normalised units. By default it is
    measured."""
    rest_output: Annotated[float | None, Field(None)]
    """The neurons' output at the working point, in normalised units. By default it is measured."""
    leak: Annotated[float, Field(1.0, gt=0, le=1)]
    """The weight of a new reading in the state. With 1, no earlier state is retained."""
    bias: Annotated[NonNegative, Field(0.2)]
    """The half width of the uniform spread of the neurons' biases about the working point, as a normalised
    drive."""


class StudyOptions(GeneratedReservoirOptions, total=False):
    """The keyword arguments of every task experiment. None selects a default, or a search on validation."""

    reservoir: Annotated[SkipValidation[Reservoir | None], Field(None)]
    """A network that is used unchanged for every seed, instead of generated ones."""
    seeds: Annotated[int | None, Field(None, ge=1, le=10_000)]
    """The number of trials, each with its own generated reservoir and series. The default is 6, or 3 on a
    bench."""
    first_seed: Annotated[int, Field(0, ge=0, le=2**62)]
    """The seed of the first trial. Reservoirs and series do not depend on the device's seed, so they are
    identical on every device."""
    input_mapping: Annotated[str | None, Field(None)]
    """How the series is scaled: standardise (zero mean, unit variance), range or none. The default is
    standardise for a generated reservoir, range for a device that is a reservoir itself, and none for a
    reservoir that you pass."""
    input_range: Annotated[tuple[Any, Any] | None, Field(None)]
    """The (minimum, maximum) onto which the mapping "range" scales the series, in the device's input
    units. The default is the device's input range, or -1 to 1."""
    input_scale: Annotated[Positive | None, Field(None)]
    """The factor on the mapped series. By default it is selected by validation for a generated reservoir,
    and is otherwise 1."""
    ridge: Annotated[Positive | None, Field(None)]
    """The readout's ridge penalty, relative to the mean variance of the states. By default it is selected
    by validation."""
    washout: Annotated[int | None, Field(None, ge=0, le=MAX_STEPS)]
    """The number of initial steps to discard. The default is 200, more for a task with a long memory, and
    at most a tenth of a measured series."""


class SeriesOptions(StudyOptions, total=False):
    train: Annotated[int | None, Field(None, ge=10, le=MAX_STEPS)]
    """The number of training steps. The default is 4,000 or 10 per node, whichever is larger, or about 60%
    of a measured series."""
    validation: Annotated[int | None, Field(None, ge=10, le=MAX_STEPS)]
    """The number of steps on which the ridge and the input scale are selected. The default is 1,000, or
    15% of a measured series."""
    test: Annotated[int | None, Field(None, ge=10, le=MAX_STEPS)]
    """The number of steps that are scored. The default is 2,000 (10,000 for the channel task), or 25% of a
    measured series."""


class TaskOptions(SeriesOptions, total=False):
    horizon: Annotated[int | None, Field(None, ge=1, le=100_000)]
    """The number of steps by which a forecast leads. The default is 17 for mackey-glass, and 1 for santafe
    and lorenz."""
    snr: Annotated[float | None, Unit("dB"), Field(None, ge=-50, le=200)]
    """The signal-to-noise ratio of the channel task, in dB. The default is 28."""


class TaskSettings(TaskOptions, total=False):
    task: Annotated[Any, Field("narma10")]


class ReferenceOptions(TypedDict, total=False):
    noise_free: Annotated[bool, Field(True)]
    """Whether to score the same reservoir without noise too."""


class GenerationOptions(SeriesOptions, ReferenceOptions, total=False):
    test: Annotated[int | None, Field(None, ge=10, le=MAX_STEPS)]
    """The number of steps within which the forecasts lie. The default is twice their length and at least
    2,000, or 25% of a measured series."""
    steps: Annotated[int | None, Field(None, ge=1, le=MAX_STEPS)]
    """The length of each forecast, in steps. The default is 1,000, and at most half of the test steps."""
    starts: Annotated[int | None, Field(None, ge=1, le=1000)]
    """The number of forecasts per seed. The default is 4, or 1 on a bench."""
    threshold: Annotated[Positive, Field(0.4)]
    """The norm of the error at which a forecast stops being valid, in standard deviations of the series."""
    term: Annotated[str | None, Field(None)]
    """The device setting that takes each of the levels. The default is d_a, if the device has it."""
    levels: Annotated[Sequence[float] | None, Field(None)]
    """Up to 64 values of `term` at which a preset or a twin is scored too."""


class ClassificationOptions(StudyOptions, ReferenceOptions, total=False):
    washout: Annotated[int | None, Field(None, ge=0, le=MAX_STEPS)]
    """The number of steps at the mean input that precede each sequence. The default is 100, or 20 on a bench
    of neurons."""
    features: Annotated[str | None, Field(None)]
    """The states that the readout sees: their mean over a sequence, the last, or both. By default this is
    selected by validation."""
    test_fraction: Annotated[float, Field(0.3, gt=0, lt=1)]
    """The fraction of each class that is held out for the test."""
    test_indices: Annotated[Any, Field(None)]
    """The held-out sequences, as indices or as a Boolean mask, instead of a random `test_fraction`."""

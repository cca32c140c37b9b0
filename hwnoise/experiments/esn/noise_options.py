"""The keywords of `esn_noise` and `esn_noise_study`."""

from typing import Annotated, Any, TypedDict

from pydantic import Field, SkipValidation


class NoiseOptions(TypedDict, total=False):
    repeats: Annotated[int | None, Field(None)]
    """The number of runs with the same inputs. The default is 1,000, or 100 on a bench."""
    record_states: Annotated[bool, Field(False)]
    """Whether to store every neuron's state at every step. A bench always does."""


class PaperReservoirOptions(TypedDict, total=False):
    neurons: Annotated[int, Field(100)]
    """The number of neurons."""
    gamma: Annotated[float, Field(0.5)]
    """The weight of the feedback. The input has the weight 1 - gamma."""
    matrix: Annotated[str, Field("uniform")]
    """The coupling: uniform, band, ring, random or positive."""
    zeta: Annotated[int, Field(2)]
    """The half width of a band matrix, in neurons."""
    edges: Annotated[str, Field("cut")]
    """Whether the band is cut or wrapped at the edges of the matrix."""
    density: Annotated[float, Field(1.0)]
    """The fraction of a random matrix that is not zero."""
    leak: Annotated[float, Field(1.0)]
    """The weight of a new reading in the state. With 1, no earlier state is retained."""
    bias: Annotated[SkipValidation[float], Field(0.0)]
    """A normalised drive that is added to every neuron's. In Python, it may also have one value per
    neuron."""


class NoiseStudyOptions(NoiseOptions, PaperReservoirOptions, total=False):
    steps: Annotated[int, Field(200)]
    """The number of time steps."""
    signal: Annotated[str, Field("sine")]
    """The input: sine, or random for a fixed series of uniformly distributed values."""
    period: Annotated[float, Field(100.0)]
    """The period of the sine, in steps."""
    input_range: Annotated[tuple[Any, Any] | None, Field(None)]
    """The (minimum, maximum) that the signal spans, in the device's input units. The default is the input
    range of a device that is a reservoir itself, or else -1 to 1."""

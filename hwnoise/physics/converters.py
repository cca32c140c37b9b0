"""A neuron's DAC and ADC: 2^bits uniform levels that include both limits of the range."""

from typing import NamedTuple

from hwnoise.physics.operations import Operand, clip, round_nearest, select_below


class Converter(NamedTuple):
    low: float
    high: float
    step: float
    """The distance between adjacent levels; 0 if the converter is disabled."""


def make_converter(bits: int | None, limits: tuple[float, float] | None) -> Converter:
    """Return a converter over `limits`, which default to (-1, 1). `bits=None` disables it."""
    low, high = limits or (-1.0, 1.0)
    return Converter(low, high, (high - low) / (2**bits - 1) if bits else 0.0)


def quantise_value(value: Operand, low: Operand, high: Operand, step: Operand) -> Operand:
    """Return the nearest level. The top level equals `high` exactly, so that clipping is detectable."""
    level = round_nearest((value - low) / step) * step + low
    return select_below(level, high - step * 0.5, clip(level, low, high), high)


def compute_quantisation_variance(step: float) -> float:
    """Return the variance of a rounding error that is uniform over one `step`."""
    return step**2 / 12

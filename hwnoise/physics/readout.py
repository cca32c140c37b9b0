"""The converters of a crossbar tile: a signed DAC, input bit slices, and a signed ADC."""

import math
from typing import NamedTuple

from hwnoise.physics.operations import Operand, clip, round_nearest

TIE_BREAK = 1 + 2**-22
"""A halved input's peak is a tie between two DAC levels. This factor rounds it up, despite rounding error."""


class Readout(NamedTuple):
    """A tile's converters and noise, in units where inputs lie in [-1, 1] and a full-scale weight is 1."""

    dac_steps: float = 0.0
    """The number of positive DAC levels; 0 disables quantisation."""
    adc_step: float = 0.0
    """The spacing of ADC levels; 0 disables quantisation."""
    bound: float = math.inf
    output_variance: float = 0.0
    max_halvings: int = 0
    """The maximum number of times that an input which saturates the ADC is halved and read again."""
    input_slice_count: int = 1
    """The number of digits of a DAC code. Each digit has its own conversion."""
    input_base: float = 0.0
    """The radix of those digits, a power of two. It is unused with one slice."""
    d_a: float = 0.0
    d_s: float = 0.0
    d_m: float = 0.0


def _divide_towards_zero(integer: Operand, divisor: Operand) -> Operand:
    return round_nearest((integer - clip(integer, -1, 1) * ((divisor - 1) * 0.5)) / divisor)


def extract_digit(code: Operand, significance: Operand, base: Operand) -> Operand:
    """Return the digit of the integer `code` with this `significance`, a power of `base`, and its sign."""
    quotient = _divide_towards_zero(code, significance)
    return quotient - _divide_towards_zero(quotient, base) * base


def convert_reading(reading: Operand, adc_step: float, bound: float) -> Operand:
    """Return the ADC's output: `reading` clipped to [-bound, bound], and rounded unless `adc_step` is 0."""
    clipped = clip(reading, -bound, bound)
    return round_nearest(clipped / adc_step) * adc_step if adc_step else clipped

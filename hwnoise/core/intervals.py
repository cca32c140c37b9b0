"""Estimates with a 95% interval."""

import math
from dataclasses import dataclass

Z95 = 1.959964
_MIN_RELATIVE_WIDTH = 1e-9
"""A narrower interval is the rounding error of an exact value."""


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval. Printing rounds it to the precision that the interval supports.

    Attributes
    ----------
    value : float
        The estimate.
    low : float
        The lower bound, in the same unit.
    high : float
        The upper bound, in the same unit.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> d_a = hw.fit_noise(drive, response, dark=0).d_a
    >>> d_a.low < d_a.value < d_a.high
    True
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{} [{}, {}]".format(*format_to_precision(self, self.value, self.low, self.high))


def format_to_precision(estimate: Interval, *numbers: float) -> list[str]:
    """Format `numbers` in one notation, rounded at the second significant digit of the half-width.

    An `estimate` without a finite, non-zero width gives four significant digits.
    """
    margins = [x for x in (estimate.value - estimate.low, estimate.high - estimate.value) if math.isfinite(x)]
    half_width = sum(margin / len(margins) for margin in margins)
    bounds = estimate.value, estimate.low, estimate.high
    magnitude = max((abs(x) for x in bounds if math.isfinite(x)), default=0.0)
    if not _MIN_RELATIVE_WIDTH * magnitude < half_width < math.inf:
        return [f"{number:.4g}" for number in numbers]
    last_exponent, is_scientific = _get_exponent(half_width, 2) - 1, not 1e-3 <= magnitude < 1e6

    def format_number(number: float) -> str:
        if not math.isfinite(number) or number == 0:
            return f"{number:zg}"
        rounded = round(float(number), -last_exponent)
        if rounded == 0 and (estimate.low > 0 or estimate.high < 0):
            # An interval that excludes zero must not appear to include it.
            return format(number, ".0e" if is_scientific else ".1g")
        if not is_scientific:
            return f"{rounded:z.{max(0, -last_exponent)}f}"
        return f"{rounded:.{max(0, _get_exponent(rounded, 15) - last_exponent)}e}" if rounded else "0"

    return [format_number(number) for number in numbers]


def _get_exponent(number: float, digit_count: int) -> int:
    """Return the decimal exponent of `number` after rounding to `digit_count` significant digits."""
    return int(f"{number:.{digit_count - 1}e}".partition("e")[2])


def format_percentages(estimate: Interval, *, is_signed: bool = False) -> list[str]:
    """Format the value and the bounds of a fraction as percentages, as `format_to_precision` rounds them."""
    percent = scale_interval(estimate, 100)
    texts = format_to_precision(percent, percent.value, percent.low, percent.high)
    return [f"{'+' * (is_signed and float(text) > 0)}{text}%" for text in texts]


def compute_normal_interval(value: float, standard_error: float, minimum: float = -math.inf) -> Interval:
    """Return the interval of a normally distributed estimate, truncated at `minimum`."""
    low, high = value - Z95 * standard_error, max(value, minimum) + Z95 * standard_error
    return Interval(float(max(value, minimum)), float(max(low, minimum)), float(high))


def compute_standard_error(estimate: Interval) -> float:
    """Use the upper half-width, which truncation at zero does not affect."""
    return (estimate.high - estimate.value) / Z95


def scale_interval(estimate: Interval, factor: float) -> Interval:
    return Interval(estimate.value * factor, estimate.low * factor, estimate.high * factor)


def subtract_variance(total: Interval, component: float, standard_error: float) -> Interval:
    """Subtract an independently measured variance `component` that has this `standard_error`."""
    remainder = total.value - component
    lower_width = math.hypot(total.value - total.low, Z95 * standard_error)
    upper_width = math.hypot(total.high - total.value, Z95 * standard_error)
    return Interval(max(remainder, 0.0), max(remainder - lower_width, 0.0), max(remainder, 0.0) + upper_width)


def describe_variance(estimate: Interval) -> Interval | str:
    """Return a table cell; a variance whose interval includes zero is shown as an upper bound."""
    if estimate.low > 0:
        return estimate
    if estimate.high == 0:
        return "0"
    return f"below {estimate.high:.2g}" if math.isfinite(estimate.high) else "not measurable"

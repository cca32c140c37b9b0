"""The declaration of every noise term of a neuron. `docs/explanation/noise-model.md` gives their equations.

A field gives the term's name, bounds, unit, layout restriction and description; its default is the neutral
value. Noise budgets, the kernel's parameters, the automatic ADC range and the theory are derived from it.
"""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Bits, Fraction, NonNegative, Positive, Settings, Unit, collect_markers
from hwnoise.core.types import Array
from hwnoise.physics.markers import Requires, Term

_MAX_OCTAVES = 40
NORMALISED = Unit("normalised")
Duration = Annotated[Positive, Unit("s")]
_SQUARED = Unit("normalised²")
_Variance = Annotated[NonNegative, _SQUARED]
_PARALLEL, MULTIPLEXED = Requires("layout", "parallel"), Requires("layout", "multiplexed")
_TABLE = Term("white", theory="first-order", name="noise_table")
_FILTER = Term("filter", theory="first-order", name="bandwidth")
_ADC = Term("meter", theory="first-order", name="adc_bits")


class NoiseSettings(Settings):
    """Every `d_*` is a variance, and x is the noise-free output measured from the dark level."""

    d_a: Annotated[_Variance, Term("white", power=0, theory="recursion")] = 0.0
    """The additive variance D_A in the law D_A + D_S |x| + D_M x², independent between neurons."""
    d_s: Annotated[NonNegative, NORMALISED, Term("white", power=1, theory="recursion")] = 0.0
    """The shot-noise coefficient D_S of that law."""
    d_m: Annotated[NonNegative, Term("white", power=2, theory="recursion")] = 0.0
    """The multiplicative variance D_M of that law."""
    noise_table_output: Annotated[tuple[float, ...], NORMALISED, _TABLE] = ()
    """The outputs x at which `noise_table_variance` was measured."""
    noise_table_variance: Annotated[tuple[NonNegative, ...], _SQUARED, _TABLE] = ()
    """A measured variance as a function of x, which is added to the law's."""
    correlation_shares: Annotated[tuple[NonNegative, ...], Field(max_length=_MAX_OCTAVES)] = ()
    """Entry k is the fraction of that variance which is held for 2^k ticks (steps, or slots if multiplexed).

    The entries are normalised to sum to 1. The correlation at a lag is sum_k entry_k max(0, 1 - lag / 2^k).
    """
    d_a_common: Annotated[_Variance, Term("white", power=0, theory="recursion")] = 0.0
    """Additive noise that is drawn once for all neurons of a repeat and step."""
    d_m_common: Annotated[NonNegative, Term("white", power=2, theory="recursion")] = 0.0
    """Multiplicative noise that is drawn once for all neurons of a repeat and step."""
    d_drive: Annotated[_Variance, Term("white", theory="recursion")] = 0.0
    """White noise on the drive, before the transfer curve."""
    d_floor: Annotated[_Variance, Term("meter", power=0, theory="recursion")] = 0.0
    """The meter's white noise, added after the low-pass filter."""

    d_flicker: Annotated[_Variance, Term("slow", power=0, theory="first-order")] = 0.0
    """The total variance of noise with a 1/f^flicker_exponent spectrum."""
    flicker_exponent: Annotated[float, Field(gt=0, lt=2)] = 1.0
    """The exponent of that spectrum."""
    flicker_octaves: Annotated[int, Field(ge=2, le=_MAX_OCTAVES)] = 12
    """The number of octaves below the tick rate that this spectrum covers."""
    d_telegraph: Annotated[_Variance, Term("slow", power=0, theory="first-order")] = 0.0
    """Two-level random telegraph noise with the autocorrelation exp(-t / telegraph_time)."""
    telegraph_time: Duration = 10.0
    """The correlation time of `d_telegraph`."""
    d_drift: Annotated[_Variance, Term("slow", power=0, theory="first-order")] = 0.0
    """An Ornstein-Uhlenbeck process with the autocorrelation exp(-t / drift_time)."""
    drift_time: Duration = 1000.0
    """The correlation time of `d_drift`."""
    d_bias_drift: Annotated[_Variance, Term("slow", theory="first-order")] = 0.0
    """An Ornstein-Uhlenbeck process on the drive, which moves the curve's working point."""
    bias_drift_time: Duration = 1000.0
    """The correlation time of `d_bias_drift`."""

    d_gain: Annotated[NonNegative, _PARALLEL, Term("frozen", power=2, theory="recursion")] = 0.0
    """The variance of the gain between neurons, fixed by the device's seed."""
    d_offset: Annotated[_Variance, _PARALLEL, Term("frozen", power=0, theory="recursion")] = 0.0
    """The variance of the offset between neurons, fixed by the device's seed."""
    dead_fraction: Annotated[Fraction, _PARALLEL, Term("frozen", theory="recursion")] = 0.0
    """The probability that a neuron's x is always 0."""

    bandwidth: Annotated[Positive | None, Unit("Hz"), _FILTER] = None
    """A one-pole low-pass filter: each reading retains exp(-2 pi bandwidth tick) of the previous one."""
    impulse_response: Annotated[tuple[float, ...], Field(max_length=256), MULTIPLEXED, _FILTER] = ()
    """Measured mixing between slots: entry k weights the slot at lag k."""
    dac_bits: Annotated[Bits | None, Term("dac", theory="first-order")] = None
    """The drive has 2^bits levels that include both limits of `drive_range`, or of [-1, 1] without it."""
    adc_bits: Annotated[Bits | None, _ADC] = None
    """A reading has 2^bits levels that include both limits of `adc_range`."""
    adc_range: Annotated[tuple[float, float] | None, NORMALISED, _ADC] = None
    """The ADC's limits. By default, the response over `drive_range` with a margin for the noise."""

    @property
    def response_time(self) -> float | None:
        """The low-pass filter's time constant in seconds; None without a `bandwidth`."""
        return 1 / (2 * math.pi * self.bandwidth) if self.bandwidth else None

    def compute_octave_fractions(self) -> Array:
        """Return `correlation_shares` normalised to sum to 1; [1] for white noise."""
        weights = np.array(self.correlation_shares or (1.0,))
        return np.asarray(weights / weights.sum())

    def compute_flicker_variances(self) -> Array:
        """Return, for each octave k, the part of `d_flicker` that is held for 2^k ticks."""
        weights = 2.0 ** (np.arange(self.flicker_octaves) * (self.flicker_exponent - 1))
        weights[0] /= 1 - 2**-self.flicker_exponent  # the white octave also represents all faster ones
        return np.asarray(self.d_flicker * weights / weights.sum())

    def compute_total_variance(self, outputs: Array) -> Array:
        """Return the variance at `outputs` of all terms with a `power`, plus the noise table's maximum."""
        # The order of summation determines the last bit of `adc_range`, which run files store.
        fast, slow = np.zeros((2, 1 + max(term.power or 0 for term in TERMS_BY_SETTING.values())))
        for name, term in TERMS_BY_SETTING.items():
            if term.power is not None:
                (slow if term.kind == "slow" else fast)[term.power] += getattr(self, name)
        slow[0] += max(self.noise_table_variance, default=0)
        return np.asarray(sum(value * abs(outputs) ** power for power, value in enumerate(fast + slow)))


TERMS_BY_SETTING = collect_markers(NoiseSettings, Term)

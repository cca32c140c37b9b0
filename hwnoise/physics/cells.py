"""Errors of analog memory cells. g is a conductance or a transmission as a fraction of its maximum.

The RRAM fits are those of aihwkit 1.1 to the measurements of Wan et al., Nature 608, 504 (2022).
"""

from hwnoise.physics.operations import Operand, asin, clip, sin, sqrt

RRAM_MAX_CONDUCTANCE = 40.0
"""In microsiemens."""
RRAM_TIMES = (1.0, 86_400.0, 172_800.0)
RRAM_SIGMA_POLYNOMIALS = (
    (0.348, 16.030, -43.853, 45.393, -16.815),
    (0.701, 22.086, -50.773, 47.095, -16.458),
    (0.782, 20.274, -43.507, 37.062, -11.934),
)
"""At each of `RRAM_TIMES`, the error's standard deviation in microsiemens, in ascending powers of g."""


def compute_cell_variance(g: Operand, d_a: Operand, d_m: Operand) -> Operand:
    """Return d_a + d_m g^2, the variance of a write error or of read noise."""
    return g * g * d_m + d_a


def add_phase_error(g: Operand, deviate: Operand, d_phase: float, off_level: float) -> Operand:
    """Return a modulator's g = off_level + (1 - off_level) sin^2(phase / 2) after a normal phase error."""
    half_phase = asin(sqrt(clip((g - off_level) / (1 - off_level), 0, 1)))
    amplitude = sin(deviate * (sqrt(d_phase) / 2) + half_phase)
    return amplitude * amplitude * (1 - off_level) + off_level

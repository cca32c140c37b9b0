"""The variance law of a neuron's white noise."""

from hwnoise.physics.operations import Operand, sqrt

LAW_TERMS = ("d_a", "d_s", "d_m")
"""The names of the law's coefficients, in ascending powers of |x|."""


def compute_noise_variance(output: Operand, d_a: Operand, d_s: Operand, d_m: Operand) -> Operand:
    """Return D_A + D_S |x| + D_M x^2 for the noise-free `output` x, measured from the dark level."""
    magnitude = abs(output)
    return (magnitude * d_m + d_s) * magnitude + d_a


def add_white_noise(output: Operand, deviate: Operand, d_a: Operand, d_s: Operand, d_m: Operand) -> Operand:
    """Return `output` plus noise that follows the variance law, from a standard normal `deviate`."""
    return sqrt(compute_noise_variance(output, d_a, d_s, d_m)) * deviate + output


def compute_mean_noise_variance(mean_magnitude: Operand, mean_square: Operand, *law: Operand) -> Operand:
    """Return the expectation of the variance `law` (d_a, d_s, d_m) for a random x, from E|x| and E[x^2]."""
    return compute_noise_variance(mean_magnitude, *law) + (mean_square - mean_magnitude**2) * law[2]

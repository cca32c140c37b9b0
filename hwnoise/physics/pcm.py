"""Phase-change memory: programming noise, drift and 1/f read noise of the normalised conductance g.

The model is that of Nandakumar et al., ICECS 2019, fitted to the data of Joshi et al., Nat. Commun. 11, 2473
(2020), with the constants of aihwkit 1.1. Every `deviate` is standard normal.
"""

import math

from hwnoise.physics.operations import Operand, clip, evaluate_polynomial, expm1, log

MAX_CONDUCTANCE = 25.0
"""In microsiemens."""
_FIRST_READ_DELAY = 20.0
"""Seconds from the programming pulse to the read that defines time zero."""
_READ_DURATION = 250e-9
_MIN_LOG_ARGUMENT = 1e-7


def compute_scales(time: float, write: float, drift: float, read: float) -> tuple[float, float, float]:
    """Return the `scale` of programming noise, drift and read noise at `time`, with these multipliers."""
    # 1/f noise is integrated from the reciprocal of the cell's age up to the bandwidth of a read.
    log_band = math.log(time + _FIRST_READ_DELAY + _READ_DURATION) - math.log(2 * _READ_DURATION)
    return write / MAX_CONDUCTANCE, drift * math.log1p(time / _FIRST_READ_DELAY), read * math.sqrt(log_band)


def add_programming_noise(deviate: Operand, target: Operand, scale: Operand) -> Operand:
    sigma = evaluate_polynomial(target, (0.26348, 1.9650, -1.1731)) * scale
    return clip(sigma * deviate + target, 0, math.inf)


def apply_drift(g: Operand, target: Operand, deviate: Operand, scale: Operand) -> Operand:
    """Return g after power-law decay with a folded normal exponent; `scale` is the logarithm of the age."""
    log_target = log(clip(target, _MIN_LOG_ARGUMENT, math.inf))
    exponent_mean = clip(log_target * -0.0155 + 0.0244, 0.049, 0.1)
    exponent_sigma = clip(log_target * -0.0125 - 0.0059, 0.008, 0.045)
    log_decay = clip(abs(exponent_sigma * deviate + exponent_mean) * scale, 0, 80)
    return expm1(log_decay * -1) * g + g


def compute_relative_read_sigma(programmed: Operand, scale: Operand) -> Operand:
    """Return the standard deviation of the 1/f noise divided by g, from the `programmed` g before drift."""
    log_programmed = log(clip(programmed, _MIN_LOG_ARGUMENT, math.inf))
    return clip((expm1(log_programmed * -0.65) + 1) * 0.0088, 0, 0.2) * scale


def add_read_noise(g: Operand, relative_sigma: Operand, deviate: Operand) -> Operand:
    return clip(relative_sigma * deviate * g + g, 0, math.inf)

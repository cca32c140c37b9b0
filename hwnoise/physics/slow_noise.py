"""Noise that is correlated in time: sample-and-hold octaves and drift."""

import math

import numpy as np

from hwnoise.physics.operations import Operand, clip


def compute_hold_correlation(lag: Operand, hold_time: Operand) -> Operand:
    """Return the autocorrelation at `lag` of a deviate that is redrawn every `hold_time`."""
    return clip(1 - lag / hold_time, 0, math.inf)


def advance_drift(state: Operand, decay: Operand, sigma: Operand, deviate: Operand) -> Operand:
    """Return an Ornstein-Uhlenbeck `state` after an interval t, for `decay` = exp(-t / drift_time).

    `sigma` is the stationary standard deviation. Numba compiles this function for scalars, hence `np.sqrt`.
    """
    return decay * state + sigma * np.sqrt(1 - decay * decay) * deviate

"""The response of a cell to one programming pulse. A level is its conductance, scaled to [0, 1]."""

from collections.abc import Sequence

from hwnoise.physics.operations import Operand, clip, evaluate_polynomial, expm1


def compute_mean_step(
    level: Operand, run_length: Operand, coefficients: Sequence[float], lag: float, lag_pulses: float
) -> Operand:
    """Return the mean change of `level` in a pulse that follows `run_length` pulses of the same polarity.

    It is a polynomial in the level, times 1 - lag exp(-run_length / lag_pulses).
    """
    return evaluate_polynomial(level, coefficients) * (
        expm1(run_length * (-1 / lag_pulses)) * -lag + (1 - lag)
    )


def advance_level(level: Operand, step: Operand, deviate: Operand, step_sigma: float) -> Operand:
    """Return the level after a pulse whose mean change is `step`. `deviate` is standard normal."""
    return clip(level + step + deviate * step_sigma, 0.0, 1.0)

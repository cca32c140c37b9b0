"""The named operations that formulas may use in addition to arithmetic and `abs`.

An operation calls the operand's method of the same name, so an operand type supports it by defining that
method, as `hwnoise.kernels.vector.Vector` does. Otherwise it calls `math` for a float and NumPy for an array.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

type Operand = Any
"""A float, a NumPy array, or any other type with arithmetic operators and the operations of this module."""


def _define_operation(name: str, implementation: Callable[..., Any] | None = None) -> Callable[..., Operand]:
    array_function = implementation or getattr(np, name)
    float_function = getattr(math, name, array_function)

    def apply_operation(operand: Operand, *arguments: Operand) -> Operand:
        default = float_function if isinstance(operand, float) else array_function
        return getattr(type(operand), name, default)(operand, *arguments)

    return apply_operation


asin, expm1, log, sin, sqrt, tanh = map(_define_operation, ("asin", "expm1", "log", "sin", "sqrt", "tanh"))
clip, round_nearest = _define_operation("clip"), _define_operation("round")
select_below = _define_operation("select_below", lambda x, limit, *choices: np.where(x < limit, *choices))
"""`select_below(x, limit, if_below, otherwise)`, elementwise."""


def evaluate_polynomial(x: Operand, coefficients: Sequence[float]) -> Operand:
    """Evaluate a polynomial of degree 1 or more by Horner's rule. `coefficients` are in ascending order."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total

"""Formulas on SIMD vectors, written as Python expressions and emitted as LLVM code.

A pass built by `compile_elementwise` is always vectorised and keeps its order of operations, which Numba's
loops do not guarantee. `Vector` is an operand type for the formulas in `hwnoise.physics`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import ArrayLike

from hwnoise.kernels import simd
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.physics.operations import evaluate_polynomial

GROUP_SIZE = 32
"""A pass processes complete groups of this many elements, which are the same on every host."""
_MAX_VECTOR_SIZE = max(GROUP_SIZE, simd.LANES * simd.REGISTERS // 4)
"""LLVM splits such a vector into several registers, whose latencies then overlap."""


@dataclass(frozen=True, eq=False)
class Vector:
    """An LLVM vector of floats or integers. Python numbers in an expression become constants."""

    builder: Any
    value: simd.Value

    @property
    def size(self) -> int:
        return int(self.value.type.count)

    @property
    def _is_float(self) -> bool:
        return bool(self.value.type.element == simd.FLOAT)

    def _lower_operand(self, other: Vector | float) -> simd.Value:
        if isinstance(other, Vector):
            return other.value
        return self.value.type([float(np.float32(other)) if self._is_float else other] * self.size)

    def _emit_binary(self, instruction: str, other: Vector | float) -> Vector:
        emit = getattr(self.builder, f"f{instruction}" if self._is_float else instruction)
        flags = ["contract"] if self._is_float else []
        return Vector(self.builder, emit(self.value, self._lower_operand(other), flags=flags))

    __add__ = __radd__ = partialmethod(_emit_binary, "add")
    __sub__ = partialmethod(_emit_binary, "sub")
    __mul__ = __rmul__ = partialmethod(_emit_binary, "mul")
    __truediv__ = partialmethod(_emit_binary, "div")
    __and__ = partialmethod(_emit_binary, "and_")
    __xor__ = partialmethod(_emit_binary, "xor")
    __lshift__ = partialmethod(_emit_binary, "shl")
    __rshift__ = partialmethod(_emit_binary, "lshr")

    def _emit_call(self, name: str) -> Vector:
        return Vector(self.builder, simd.call_llvm_function(self.builder, name, self.value))

    __abs__ = partialmethod(_emit_call, "fabs")
    sqrt = partialmethod(_emit_call, "sqrt")
    round = partialmethod(_emit_call, "rint")

    def select_below(self, limit: Vector | float, then: Vector | float, otherwise: Vector | float) -> Vector:
        mask = self.builder.fcmp_ordered("<", self.value, self._lower_operand(limit))
        return Vector(self.builder, self.builder.select(mask, *map(self._lower_operand, (then, otherwise))))

    def clip(self, low: Vector | float, high: Vector | float) -> Vector:
        """Clip to [low, high]. NaN propagates, so that a diverged state remains detectable."""
        bounded = self.select_below(low, low, self)
        return Vector(self.builder, self._lower_operand(high)).select_below(bounded, high, bounded)

    def _emit_cast(self, instruction: str, element_type: Any, size: int) -> Vector:
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, emit(self.value, ir.VectorType(element_type, size)))

    def to_float(self) -> Vector:
        return self._emit_cast("sitofp", simd.FLOAT, self.size)

    def bitcast_float(self) -> Vector:
        return self._emit_cast("bitcast", simd.FLOAT, self.size)

    def to_bits(self) -> Vector:
        """Reinterpret the bits as 32-bit integers."""
        words_per_element = 1 if self._is_float else self.value.type.element.width // 32
        return self._emit_cast("bitcast", ir.IntType(32), self.size * words_per_element)

    def shuffle_elements(self, indices: ArrayLike, other: Vector | None = None) -> Vector:
        """Return the elements at `indices` of this vector concatenated with `other`."""
        mask = ir.VectorType(ir.IntType(32), np.size(indices))(np.ravel(indices).tolist())
        return Vector(self.builder, self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def split_groups(self, group_size: int = GROUP_SIZE) -> tuple[Vector, Vector]:
        """Return the first halves of all groups, and their second halves."""
        first, second = np.arange(self.size).reshape(-1, 2, group_size // 2).swapaxes(0, 1)
        return self.shuffle_elements(first), self.shuffle_elements(second)

    def join(self, other: Vector, group_size: int = GROUP_SIZE) -> Vector:
        """Invert `split_groups`."""
        indices = np.arange(2 * self.size).reshape(2, -1, group_size // 2).swapaxes(0, 1)
        return self.shuffle_elements(indices, other)

    def tanh(self) -> Vector:
        """Evaluate a minimax rational fit with a relative error below 5e-7; tanh 8 is 1 in float32."""
        x = self.clip(-8, 8)
        square = x * x
        numerator = (1, 0.134467948, 0.00357431266, 2.19391132e-05, 1.52924452e-08)
        denominator = (1, 0.467801241, 0.0261748013, 0.000341571752, 8.54768805e-07)
        result: Vector = x * evaluate_polynomial(square, numerator) / evaluate_polynomial(square, denominator)
        return result

    def expm1(self) -> Vector:
        """Evaluate exp(x) - 1 to float32 precision, for |x| <= 80."""
        # Adding 1.5 * 2^23 rounds to an integer and leaves it in the lowest bits.
        shifted = self * (1 / math.log(2)) + 1.5 * 2**23
        reduced = (shifted - 1.5 * 2**23) * -math.log(2) + self
        power = ((shifted.to_bits() << 23) + (127 << 23)).bitcast_float()
        series = reduced.evaluate_fit(lambda x: np.expm1(x) / x, -0.347, 0.347, 5)
        return series * (reduced * power) + (power - 1)

    def log(self) -> Vector:
        """Evaluate ln x from the exponent and the mantissa, for a positive normalised float x."""
        bits = self.to_bits()
        fraction = ((bits & 0x7FFFFF) + 0x3F800000).bitcast_float() - 1
        return ((bits >> 23) - 127).to_float() * math.log(2) + fraction.evaluate_fit(np.log1p, 0, 1, 7)

    def sinpi(self, degree: int = 4) -> Vector:
        """Evaluate sin(pi x) for |x| <= 1/2, to float32 precision unless `degree` is lowered."""
        return self * (self * self).evaluate_fit(lambda s: np.sin(np.pi * s**0.5) / s**0.5, 0, 0.25, degree)

    def evaluate_fit(self, function: Callable[[Any], Any], low: float, high: float, degree: int) -> Vector:
        """Evaluate the Chebyshev interpolant of `function` on [low, high], which is nearly minimax."""
        series = Chebyshev.interpolate(function, degree, (low, high))
        result: Vector = evaluate_polynomial(self, series.convert(kind=Polynomial).coef.tolist())
        return result


def emit_vector_loops(builder: Any, count: simd.Value) -> Iterator[tuple[simd.Value, int]]:
    """Emit loops over `count` elements in complete groups. In each body, yield the offset and vector size."""
    start = simd.INDEX(0)
    for size in sorted({_MAX_VECTOR_SIZE, GROUP_SIZE}, reverse=True):
        end = builder.and_(builder.add(count, simd.INDEX(GROUP_SIZE - 1)), simd.INDEX(-size))
        with cgutils.for_range_slice(builder, start, end, simd.INDEX(size)) as (offset, _):
            simd.disable_unrolling(builder)  # the vectors already span several registers
            yield offset, size
        start = end


def compile_elementwise(formula: Callable[..., Any]) -> Callable[..., None]:
    """Turn `formula(a, b, ...)` into a pass `apply(count, a, b, ...)` that overwrites the array `a`.

    The other operands are float32 arrays or floats. The arrays must hold `count` rounded up to `GROUP_SIZE`.
    """

    def emit_pass(builder: Any, count: simd.Value, *operands: simd.Value) -> None:
        for offset, size in emit_vector_loops(builder, count):
            values = (
                simd.broadcast(builder, operand, size)
                if operand.type == simd.FLOAT
                else simd.load(builder, operand, offset, ir.VectorType(simd.FLOAT, size))
                for operand in operands
            )
            result = formula(*(Vector(builder, value) for value in values))
            simd.store(builder, result.value, operands[0], offset)

    return simd.compile_emitter(emit_pass)

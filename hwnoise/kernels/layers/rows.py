"""Rows: one feature of `PANEL` images, in vector registers.

Activations are float32 [panel, row, PANEL]. With the image axis innermost, a layer of any shape fills every
lane, and a convolution differs from a dense layer only in its tables of row indices.
"""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from hwnoise.kernels import simd
from hwnoise.kernels.jit import compile_intrinsic, compile_kernel
from hwnoise.kernels.numba_compat import cgutils
from hwnoise.kernels.vector import Vector

TILE = 5
"""Outputs per register tile. A tile occupies 10 of 16 registers, or 20 of 32."""
_VECTORS = simd.REGISTERS // 8
PANEL = _VECTORS * simd.LANES
_ROW = ir.VectorType(simd.FLOAT, PANEL)


def compile_row_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel in another directory that uses this module, so that its cache follows both."""
    return compile_kernel(function, dependencies=[sys.modules[__name__]])


def compile_nonallocating_row_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    return compile_kernel(function, allocates=False, dependencies=[sys.modules[__name__]])


class _RowType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("hwnoise.Row")


@register_model(_RowType)
class _RowModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, row_type: Any) -> None:
        super().__init__(manager, row_type, _ROW)


_ROW_TYPE = _RowType()


def _emit_offset(builder: Any, row: simd.Value, extra: int = 0) -> simd.Value:
    return builder.add(builder.mul(row, simd.INDEX(PANEL)), simd.INDEX(extra))


@compile_intrinsic
def load_row(typing_context: Any, array: Any, row: Any) -> Any:
    """Load the row at flat index `row` of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> simd.Value:
        pointer = simd.get_data_pointer(context, builder, array, arguments[0])
        return simd.load(builder, pointer, _emit_offset(builder, arguments[1]), _ROW)

    return _ROW_TYPE(array, types.int64), emit


@compile_intrinsic
def store_row(typing_context: Any, array: Any, row: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = simd.get_data_pointer(context, builder, array, arguments[0])
        simd.store(builder, arguments[2], pointer, _emit_offset(builder, arguments[1]))

    return types.void(array, types.int64, _ROW_TYPE), emit


def wrap_formula(expression: Callable[..., Any], result_count: int = 1) -> Callable[..., Any]:
    """Wrap a function of `Vector`s as an intrinsic from rows or scalars to `result_count` rows."""

    def resolve_types(typing_context: Any, *operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> simd.Value:
            rows = list(cgutils.unpack_tuple(builder, arguments[0]))
            for index, operand_type in enumerate(operands):
                if operand_type != _ROW_TYPE:
                    scalar = context.cast(builder, rows[index], operand_type, types.float32)
                    rows[index] = simd.broadcast(builder, scalar, PANEL)
            result = expression(*(Vector(builder, row) for row in rows))
            if result_count == 1:
                return result.value
            return context.make_tuple(builder, signature.return_type, [row.value for row in result])

        return_type = _ROW_TYPE if result_count == 1 else types.UniTuple(_ROW_TYPE, result_count)
        return return_type(types.StarArgTuple.from_types(operands)), emit

    return compile_intrinsic(resolve_types)


def select_max(left: Vector, right: Vector) -> Vector:
    return left.select_below(right, right, left)


def activate(value: Vector, slope: Vector, low: Vector, high: Vector) -> Vector:
    """Return max(value, slope * value), clipped to [low, high]."""
    return select_max(value, value * slope).clip(low, high)


fill_row = wrap_formula(lambda value: value)
multiply_add = wrap_formula(lambda left, right, addend: left * right + addend)


def _emit_lane_mask(builder: Any, row: simd.Value) -> simd.Value:
    bits = builder.bitcast(row, ir.VectorType(ir.IntType(32), PANEL))
    return builder.bitcast(builder.icmp_unsigned("!=", bits, bits.type(None)), ir.IntType(PANEL))


@compile_intrinsic
def is_nonzero(typing_context: Any, row: Any) -> Any:
    """Return whether any bit of `row` is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> simd.Value:
        mask = _emit_lane_mask(builder, arguments[0])
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(_ROW_TYPE), emit


@compile_intrinsic
def get_lane_mask(typing_context: Any, row: Any) -> Any:
    """Return an integer with one bit for each lane of `row`, which is set if any bit of the lane is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> simd.Value:
        return builder.zext(_emit_lane_mask(builder, arguments[0]), simd.INDEX)

    return types.uint64(_ROW_TYPE), emit


@compile_intrinsic
def find_lowest_bit(typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> simd.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit


def _add_pair_products(builder: Any, left: simd.Value, right: simd.Value, total: simd.Value) -> simd.Value:
    """Multiply and add lanes of two 16-bit integers. LLVM lowers this pattern to x86's pmaddwd."""
    shorts, words = (ir.VectorType(ir.IntType(bits), 2 * simd.LANES) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(side, shorts), words) for side in (left, right)))
    even, odd = (total.type(list(range(first, 2 * simd.LANES, 2))) for first in (0, 1))
    pairs = builder.add(*(builder.shuffle_vector(products, products, half) for half in (even, odd)))
    return builder.add(pairs, total)


def _build_tile_product(is_paired: bool) -> Callable[..., Any]:
    def resolve_types(
        typing_context: Any, weights: Any, inputs: Any, depth: Any, start: Any, out: Any, weight_offsets: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            def get_pointer(position: int, stride: int) -> simd.Value:
                pair = signature.args[position]
                array, offset = cgutils.unpack_tuple(builder, arguments[position])
                shift = builder.mul(context.cast(builder, offset, pair[1], types.int64), simd.INDEX(stride))
                return builder.gep(simd.get_data_pointer(context, builder, pair[0], array), [shift])

            def load_scalars(base: simd.Value) -> list[simd.Value]:
                return [builder.load(builder.gep(base, [simd.INDEX(row)])) for row in range(TILE)]

            weight_base, input_base, out_base = map(get_pointer, (0, 1, 4), (1, PANEL, PANEL), strict=True)
            lanes = range(0, PANEL, simd.LANES)

            def load_operands(k: simd.Value) -> tuple[list[simd.Value], list[simd.Value]]:
                weight_offset = builder.mul(k, simd.INDEX(TILE))
                if weight_offsets != types.none:
                    table = simd.get_data_pointer(context, builder, weight_offsets, arguments[5])
                    weight_offset = builder.load(builder.gep(table, [k]))
                vectors = [simd.load(builder, input_base, _emit_offset(builder, k, lane)) for lane in lanes]
                return load_scalars(builder.gep(weight_base, [weight_offset])), vectors

            zero = ir.IntType(32)(0) if is_paired else simd.FLOAT(0)
            first = [zero] * TILE if start == types.none else load_scalars(get_pointer(3, 1))
            tile = [[simd.broadcast(builder, value)] * _VECTORS for value in first]
            step = _add_pair_products if is_paired else simd.multiply_add
            tile = simd.accumulate_tile(builder, tile, arguments[2], load_operands, step)
            for row, sums in enumerate(tile):
                for lane, total in zip(lanes, sums, strict=True):
                    value = builder.sitofp(total, simd.VECTOR) if is_paired else total
                    simd.store(builder, value, out_base, simd.INDEX(row * PANEL + lane))

        return types.void(weights, inputs, types.int64, start, out, weight_offsets), emit

    return compile_intrinsic(resolve_types)


multiply_tile = _build_tile_product(is_paired=False)
"""Compute `TILE` rows of out = start + sum(inputs[k] * weights[k] for k < depth).

The arguments are (weights, inputs, depth, start, out, weight_offsets). The `TILE` weights of step k begin at
element weight_offsets[k], or at k * TILE if that is None. The other arrays are passed as (array, offset), in
rows for `inputs` and `out`, and in elements for `weights` and `start`. `start` may be None.
"""
multiply_pairs = _build_tile_product(is_paired=True)
"""`multiply_tile` with start=None, where each weight and each input lane is a pair of 16-bit integers."""

"""LLVM vector code for intrinsics: the host's vector width, and the register tile of every matrix product."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from hwnoise.kernels.jit import compile_intrinsic
from hwnoise.kernels.numba_compat import cgutils, get_cpu_features

Value = Any
"""An llvmlite value."""
Tile = list[list[Value]]


def _detect_vector_registers() -> tuple[int, int]:
    """Return the number of float32 lanes in a vector register, and the number of such registers."""
    features = get_cpu_features()
    if "+avx512f" in features:
        return 16, 32
    if "+avx" in features:
        return 8, 16
    return (4, 32) if "+neon" in features else (4, 16)


LANES, REGISTERS = _detect_vector_registers()
FLOAT = ir.FloatType()
INDEX = ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)


def get_data_pointer(context: Any, builder: Any, array_type: Any, array: Value) -> Value:
    return context.make_array(array_type)(context, builder, array).data


def compile_emitter(emit: Callable[..., None]) -> Callable[..., None]:
    """Turn `emit(builder, a, b, ...)` into an intrinsic that kernels call with the arguments `(a, b, ...)`.

    `emit` receives an array as its data pointer, a float as float32, and an integer or a boolean as int64.
    """

    def resolve_types(typing_context: Any, *argument_types: Any) -> Any:
        def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            def lower_argument(value: Value, value_type: Any) -> Value:
                if isinstance(value_type, types.Array):
                    return get_data_pointer(context, builder, value_type, value)
                target_type = types.float32 if isinstance(value_type, types.Float) else types.int64
                return context.cast(builder, value, value_type, target_type)

            values = cgutils.unpack_tuple(builder, arguments[0])
            emit(builder, *map(lower_argument, values, argument_types, strict=True))

        return types.void(types.StarArgTuple.from_types(argument_types)), emit_call

    return compile_intrinsic(resolve_types)


def broadcast(builder: Any, scalar: Value, lanes: int = LANES) -> Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


def load(builder: Any, pointer: Value, offset: Value, vector_type: Any = VECTOR) -> Value:
    """Load the vector that starts `offset` elements after `pointer`."""
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer()), align=4)


def store(builder: Any, vector: Value, pointer: Value, offset: Value) -> None:
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=4)


def call_llvm_function(builder: Any, name: str, *operands: Value) -> Value:
    """Call `llvm.<name>` on float32 vectors of one type."""
    vector_type = operands[0].type
    signature = ir.FunctionType(vector_type, [vector_type] * len(operands))
    symbol = f"llvm.{name}.v{vector_type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), operands)


def multiply_add(builder: Any, left: Value, right: Value, addend: Value) -> Value:
    """Emit left * right + addend, fused if the host supports it."""
    return call_llvm_function(builder, "fmuladd", left, right, addend)


def emit_prefetch(builder: Any, pointer: Value) -> None:
    """Start loading the cache line at `pointer` into L2. Any address is allowed."""
    byte_pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, byte_pointer), word(0), word(2), word(1)])


def disable_unrolling(builder: Any) -> None:
    """Emit an empty assembly statement in a loop's body, because LLVM does not unroll a loop with a call."""
    marker = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(marker, [], attrs=["nounwind"])


def accumulate_tile(
    builder: Any,
    start: Tile,
    depth: Value,
    operands: Callable[[Value], tuple[Sequence[Value], Sequence[Value]]],
    step: Callable[[Any, Value, Value, Value], Value] = multiply_add,
) -> Tile:
    """Emit the loop `tile[r][v] += scalars[r] * vectors[v]` over k < depth, with the tile in registers.

    `operands(k)` emits the loads of the scalars and vectors for k; a scalar may also be a vector. The tile
    and its operands must fit in `REGISTERS` with one to spare: 6 by 2 of 16, and 6 by 4 or 8 by 3 of 32.
    `step` can replace the multiply-add.
    """
    sums = [[cgutils.alloca_once_value(builder, value) for value in row] for row in start]
    with cgutils.for_range(builder, depth) as loop:
        scalars, vectors = operands(loop.index)
        for row, scalar in zip(sums, scalars, strict=True):
            factor = scalar if isinstance(scalar.type, ir.VectorType) else broadcast(builder, scalar)
            for total, vector in zip(row, vectors, strict=True):
                builder.store(step(builder, factor, vector, builder.load(total)), total)
    return [[builder.load(total) for total in row] for row in sums]

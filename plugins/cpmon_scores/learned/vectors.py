"""Short vectors that compiled code holds in registers, with +, - and * among them and with numbers.

A loop over 32 numbers spends most of its time starting and ending, and passes every result through memory.
No sum is reordered, so each processor gives the same bits.

Against plain numba loops, this LLVM code saves 16% of an `auto` replay with 500 features, and 9% of one with 16
(both are cases of tests/benchmarks/wide.py).
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector: TypeAlias = Any


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"vector({dtype}, {length})")


@register_model(_VectorType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.length))


def _instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return compiled


def _address(context: Any, builder: Any, kind: Any, array: Any, vector: _VectorType) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, context.get_value_type(vector).as_pointer())


def _pick(builder: Any, vector: Any, places: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(places))(list(places)))


@_instruction
def load(_: Any, array: Any, length: Any) -> Any:
    """Return the first items of a contiguous array. Their number must be a constant."""
    kind = _VectorType(array.dtype, length.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], kind), align=1)

    return kind(array, length), emit


@_instruction
def store(_: Any, array: Any, vector: Any) -> Any:
    """Write a vector to the start of a contiguous array of its type."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[1], _address(context, builder, array, values[0], vector), align=1)

    return (types.none(array, vector), emit) if array.dtype == vector.dtype else None


@_instruction
def total(_: Any, vector: Any) -> Any:
    """Return the sum of a vector whose length is a power of 2."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sums = values[0]
        while half := sums.type.count // 2:
            sums = builder.fadd(*(_pick(builder, sums, range(at, at + half)) for at in (0, half)))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return vector.dtype(vector), emit


@_instruction
def gated(_: Any, vector: Any, gate: Any) -> Any:
    """Return the vector where `gate` is above 0, and 0 elsewhere."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        zero = values[0].type(None)
        return builder.select(builder.fcmp_ordered(">", values[1], zero), values[0], zero)

    return vector(vector, gate), emit


def _define(operation: Any, instruction: str) -> None:
    """Give vectors an operator. A number on its right stands for a vector full of it."""

    def result(left: Any, right: Any) -> Any:
        return left if isinstance(left, _VectorType) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (kind, other), (left, right) = signature.args, values
        if other != kind:
            number = context.cast(builder, right, other, kind.dtype)
            right = _pick(builder, builder.insert_element(left, number, ir.IntType(32)(0)), [0] * kind.length)
        return getattr(builder, instruction)(left, right)

    type_callable(operation)(lambda _: result)
    for other in (_VectorType, types.Number):
        lower_builtin(operation, _VectorType, other)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")

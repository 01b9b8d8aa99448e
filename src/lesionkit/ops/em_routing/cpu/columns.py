"""A Numba type for one column of a 4x4 matrix for 16 parent types: four vectors that are treated as one value.

A column of the votes needs one column of the weights, and its accumulators fit in registers; a whole matrix's would
not. Arithmetic operators accept two columns, or a column and a vector or scalar, which is broadcast to all four rows.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from lesionkit.ops._runtime import vectors
from lesionkit.ops._runtime.jit import compile_inline, define_intrinsic
from lesionkit.ops._runtime.vectors import FLOATS, INTS, LANES, emit_fma, emit_load, emit_splat, fma, vector

COLUMN = 4 * LANES  # floats in a column
_column = vectors.SimdType("Column", ir.ArrayType(FLOATS, 4))


def _unpack_rows(builder: Any, value: Any) -> list[Any]:
    if isinstance(value.type, ir.ArrayType):
        return cgutils.unpack_tuple(builder, value)
    return [value if value.type == FLOATS else emit_splat(builder, value)] * 4


@define_intrinsic
def load_column(_: Any, array: Any, index: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return cgutils.pack_array(builder, [emit_load(builder, address, row * LANES) for row in range(4)])

    return vectors.define_at_address(_column(array, types.intp), emit)


@define_intrinsic
def store_column(_: Any, array: Any, index: Any, column: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        for row, entry in enumerate(_unpack_rows(builder, value)):
            vectors.emit_store(builder, address, entry, row * LANES)

    return vectors.define_at_address(types.void(array, types.intp, _column), emit)


def _emit_product(row_stride: int, column_stride: int, builder: Any, address: Any, column: Any) -> Any:
    entries, result = _unpack_rows(builder, column), []
    for row in range(4):
        factors = [vectors.emit_broadcast(builder, address, row * row_stride + k * column_stride) for k in range(4)]
        total = builder.fmul(factors[0], entries[0])
        for k in range(1, 4):
            total = emit_fma(builder, factors[k], entries[k], total)
        result.append(total)
    return cgutils.pack_array(builder, result)


@define_intrinsic
def multiply_column(_: Any, array: Any, index: Any, column: Any) -> Any:
    """Return `M @ column`, where M is the 4x4 matrix of scalars that starts at `index`."""
    return vectors.define_at_address(_column(array, types.intp, _column), partial(_emit_product, 4, 1))


@define_intrinsic
def multiply_transposed(_: Any, array: Any, index: Any, column: Any) -> Any:
    """Return `M.T @ column`, where M is the 4x4 matrix of scalars that starts at `index`."""
    return vectors.define_at_address(_column(array, types.intp, _column), partial(_emit_product, 1, 4))


def _define_rowwise(emit_body: Callable[..., Any], *operands: Any, result: Any = _column) -> Any:
    """Return the signature and code generator of an operation. `emit_body` gets each operand as four vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit_body(builder, *(_unpack_rows(builder, value) for value in values))
        return cgutils.pack_array(builder, value) if result == _column else value

    return result(*(operand if operand in (_column, vector) else types.float32 for operand in operands)), emit


@define_intrinsic
def splat_column(_: Any, value: Any) -> Any:
    return _define_rowwise(lambda builder, rows: rows, value)


@define_intrinsic
def sum_rows(_: Any, column: Any) -> Any:
    """Return the sum of the four rows, as a vector."""
    return _define_rowwise(lambda builder, rows: reduce(builder.fadd, rows), column, result=vector)


@define_intrinsic
def sum_lanes(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Sum the matrix with these four columns over the lanes, and return it as one vector in row-major order."""

    def emit(builder: Any, *columns: Any) -> Any:
        entries = [column[row] for row in range(4) for column in columns]
        evens, odds = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))
        while len(entries) > 1:  # each round packs the sums of adjacent lanes of two vectors into one
            entries = [
                builder.fadd(vectors.emit_shuffle(builder, x, y, evens), vectors.emit_shuffle(builder, x, y, odds))
                for x, y in zip(entries[::2], entries[1::2], strict=True)
            ]
        return entries[0]

    return _define_rowwise(emit, a, b, c, d, result=vector)


def _define_elementwise(emit_row: Callable[..., Any], a: Any, b: Any) -> Any:
    return _define_rowwise(lambda builder, a, b: [emit_row(builder, x, y) for x, y in zip(a, b, strict=True)], a, b)


vectors.define_arithmetic(_column, _define_elementwise)

_SQRT_HALF_BITS = 0x3F3504F3
_LN2 = math.log(2)


@define_intrinsic
def _split_exponent(_: Any, x: Any) -> Any:
    """Return (m, n) such that x = m 2^n and sqrt(1/2) <= m < sqrt(2)."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits, mantissa_bits = builder.bitcast(values[0], INTS), INTS(23)
        n = builder.ashr(builder.sub(bits, INTS(_SQRT_HALF_BITS)), mantissa_bits)
        m = builder.bitcast(builder.sub(bits, builder.shl(n, mantissa_bits)), FLOATS)
        return context.make_tuple(builder, signature.return_type, [m, builder.sitofp(n, FLOATS)])

    return types.UniTuple(vector, 2)(vector), emit


@compile_inline
def log(x: Any) -> Any:
    """Return ln x for a vector of positive values. The result is NaN for NaN and for infinity."""
    m, n = _split_exponent(x)
    s = (m - 1.0) / (m + 1.0)
    t = s * s
    series = fma(fma(fma(fma(t, 2 / 9, 2 / 7), t, 2 / 5), t, 2 / 3), t, 2.0)  # ln m = 2 artanh s
    return fma(n, _LN2, fma(s, series, x - x))

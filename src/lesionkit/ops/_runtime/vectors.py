"""A SIMD type of 16 float32 lanes for Numba kernels.

Numba's auto-vectorizer fails on most of the hot loops here and does not keep accumulators in registers, so the kernels
are vectorized explicitly. LLVM maps a vector to one AVX-512 register, two AVX2 registers or four NEON registers.

`+ - * /` and the lane-wise functions accept vectors and scalars. Loads and stores take a contiguous float32 array of
any rank and a flat element index. They do not check bounds.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, overload, register_model

from lesionkit.ops._runtime.jit import compile_inline, define_intrinsic

LANES = 16
_INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(_INT, LANES)


class SimdType(types.Type):
    """A Numba type whose values have the LLVM type `llvm_type`."""

    def __init__(self, name: str, llvm_type: Any) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: SimdType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


vector = SimdType("Vector", FLOATS)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    """Emit a vector of the given `lanes` of the concatenation of `a` and `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(INTS, lanes))


def emit_splat(builder: Any, value: Any) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT(0))
    return emit_shuffle(builder, first_lane, first_lane, [0] * LANES)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_load(builder: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [_INT(offset)]), FLOATS.as_pointer()), align=4)


def emit_store(builder: Any, address: Any, value: Any, offset: int = 0) -> None:
    builder.store(value, builder.bitcast(builder.gep(address, [_INT(offset)]), FLOATS.as_pointer()), align=4)


def emit_broadcast(builder: Any, address: Any, offset: int = 0) -> Any:
    return emit_splat(builder, builder.load(builder.gep(address, [_INT(offset)])))


def emit_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes. `count` may be negative or above 16."""
    count = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, _INT)))


def define_at_address(signature: Any, emit_body: Callable[..., Any]) -> Any:
    """Define an intrinsic whose first arguments are an array and an index. `emit_body` gets their address instead.

    Return None, which Numba reports as a typing error, unless the array is contiguous float32.
    """
    array_type = signature.args[0]
    if not (isinstance(array_type, types.Array) and array_type.dtype == types.float32 and array_type.layout == "C"):
        return None

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder, values[0])
        return emit_body(builder, builder.gep(array.data, [values[1]]), *values[2:])

    return signature, emit


@define_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load the 16 values that start at `index`."""
    return define_at_address(vector(array, types.intp), emit_load)


@define_intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    return define_at_address(types.void(array, types.intp, vector), emit_store)


@define_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the value at `index` into the L2 cache. `index` may be out of bounds."""

    def emit(builder: Any, address: Any) -> None:
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return define_at_address(types.void(array, types.intp), emit)


@define_intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """Load the value at `index` into every lane."""
    return define_at_address(vector(array, types.intp), emit_broadcast)


@define_intrinsic
def transpose(_: Any, array: Any, index: Any) -> Any:
    """Transpose in place the 16 x 16 values that start at `index`."""

    def emit(builder: Any, address: Any) -> None:
        rows = [emit_load(builder, address, row * LANES) for row in range(LANES)]
        for bit in (1, 2, 4, 8):  # swap this bit of the row index with the same bit of the lane index
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            high = [lane + bit for lane in low]
            rows = [
                emit_shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(LANES)
            ]
        for row, value in enumerate(rows):
            emit_store(builder, address, value, row * LANES)

    return define_at_address(types.void(array, types.intp), emit)


@define_intrinsic
def load_masked(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to `count` values that start at `index`, with zeros in the other lanes. No further memory is read."""

    def emit(builder: Any, address: Any, count: Any) -> Any:
        mask = emit_mask(builder, count)
        return emit_call(builder, "llvm.masked.load.v16f32.p0", FLOATS, address, _INT(4), mask, FLOATS(None))

    return define_at_address(vector(array, types.intp, types.intp), emit)


@define_intrinsic
def store_masked(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Store the first `count` lanes only."""

    def emit(builder: Any, address: Any, value: Any, count: Any) -> None:
        mask = emit_mask(builder, count)
        emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, address, _INT(4), mask)

    return define_at_address(types.void(array, types.intp, vector, types.intp), emit)


@define_intrinsic
def select_first(_: Any, value: Any, count: Any, others: Any) -> Any:
    """Return the first `count` lanes of `value`, followed by the remaining lanes of `others`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(emit_mask(builder, values[1]), values[0], values[2])

    return vector(vector, types.intp, vector), emit


def _define_lanewise(emit_body: Callable[..., Any], *operands: Any, result: Any = vector) -> Any:
    """Return the signature and code generator of a vector operation. Scalar operands are broadcast."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_body(builder, *(value if value.type == FLOATS else emit_splat(builder, value) for value in values))

    return result(*(vector if operand == vector else types.float32 for operand in operands)), emit


@define_intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return _define_lanewise(lambda builder, value: value, scalar)


@define_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`."""
    return _define_lanewise(emit_fma, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@define_intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the lane-wise maximum, or `b` where either is NaN. Pass as `b` the operand whose NaN must propagate."""
    return _define_lanewise(_emit_maximum, a, b)


@define_intrinsic
def select_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `a < b`, and `if_false` in the others, including those with a NaN."""
    operands = a, b, if_true, if_false
    return _define_lanewise(lambda builder, *x: builder.select(builder.fcmp_ordered("<", *x[:2]), *x[2:]), *operands)


def _emit_reduction(emit_pair: Callable[[Any, Any, Any], Any], builder: Any, value: Any) -> Any:
    for half in (8, 4, 2, 1):
        value = emit_pair(builder, value, emit_shuffle(builder, value, value, [lane ^ half for lane in range(LANES)]))
    return builder.extract_element(value, _INT(0))


@define_intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    """Return the sum of the lanes."""
    return _define_lanewise(partial(_emit_reduction, ir.IRBuilder.fadd), a, result=types.float32)


@define_intrinsic
def reduce_max(_: Any, a: Any) -> Any:
    """Return the maximum of the lanes. A NaN may be ignored."""
    return _define_lanewise(partial(_emit_reduction, _emit_maximum), a, result=types.float32)


def define_arithmetic(operand_type: Any, define_operation: Callable[..., Any]) -> None:
    """Overload `+ - * /` and their in-place forms for `operand_type`.

    `define_operation(emit, a, b)` returns the signature and code generator that apply `emit` to each pair of vectors.
    """

    def define_operator(instruction: str, name: str) -> None:
        @define_intrinsic
        def apply_operator(_: Any, a: Any, b: Any) -> Any:
            return define_operation(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]), a, b)

        def resolve_overload(a, b):  # type: ignore[no-untyped-def]  # Numba requires the exact signature of the lambda
            return (lambda a, b: apply_operator(a, b)) if operand_type in (a, b) else None

        for prefix in "", "i":
            overload(getattr(operator, prefix + name), jit_options={"forceinline": True})(resolve_overload)

    for instruction, name in ("fadd", "add"), ("fsub", "sub"), ("fmul", "mul"), ("fdiv", "truediv"):
        define_operator(instruction, name)


define_arithmetic(vector, _define_lanewise)


@compile_inline
def accumulate(array: Any, index: int, value: Any) -> None:
    """Add the vector `value` to the 16 values that start at `index`."""
    store(array, index, load(array, index) + value)


_ROUNDING_BIAS = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in the low mantissa bits
_LN2_HIGH = 0.693359375  # has so few mantissa bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = math.log2(math.e)


@define_intrinsic
def _compute_exp2(_: Any, rounded: Any) -> Any:
    """Return 2^n, given `rounded` = n + `_ROUNDING_BIAS`."""

    def emit(builder: Any, value: Any) -> Any:
        exponent = builder.add(builder.bitcast(value, INTS), INTS(127))
        return builder.bitcast(builder.shl(exponent, INTS(23)), FLOATS)

    return _define_lanewise(emit, rounded)


@compile_inline
def exp(x: Any) -> Any:
    """Return e^x with a relative error below 3e-7, for x <= 88. The result is 0 for x < -87, and NaN for NaN."""
    rounded = fma(x, _LOG2_E, _ROUNDING_BIAS)
    n = rounded - _ROUNDING_BIAS
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))  # x = n ln 2 + r, and |r| <= ln 2 / 2
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return select_less(x, -87.0, 0.0, series * _compute_exp2(rounded))

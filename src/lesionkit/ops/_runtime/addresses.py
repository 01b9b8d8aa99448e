"""Vector loads and stores at a raw address that holds float32 (item size 4) or bfloat16 (item size 2) values."""

from typing import Any

from llvmlite import ir
from numba.core import types

from lesionkit.ops._runtime.jit import define_intrinsic
from lesionkit.ops._runtime.vectors import FLOATS, INTS, LANES, emit_call, emit_mask, vector

_HALVES = ir.VectorType(ir.IntType(16), LANES)
_POINTER = ir.FloatType().as_pointer()  # as in `vectors`: an LLVM module declares each masked intrinsic only once
_ALIGNMENT = ir.IntType(32)(2)


@define_intrinsic
def load_raw(_: Any, address: Any, item_size: Any, count: Any) -> Any:
    """Load up to `count` consecutive values as float32. The remaining lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = builder.inttoptr(values[0], _POINTER), _ALIGNMENT, emit_mask(builder, values[2])
        with builder.if_else(builder.icmp_signed("==", values[1], values[1].type(4))) as (single, half):
            with single:
                floats = emit_call(builder, "llvm.masked.load.v16f32.p0", FLOATS, *source, FLOATS(None))
                single_end = builder.block
            with half:
                bits = emit_call(builder, "llvm.masked.load.v16i16.p0", _HALVES, *source, _HALVES(None))
                upcast = builder.bitcast(builder.shl(builder.zext(bits, INTS), INTS(16)), FLOATS)
                half_end = builder.block
        result = builder.phi(FLOATS)
        result.add_incoming(floats, single_end)
        result.add_incoming(upcast, half_end)
        return result

    return vector(types.intp, types.intp, types.intp), emit


def _emit_bfloat16(builder: Any, value: Any) -> Any:
    """Emit the conversion to bfloat16, rounding to nearest with ties to even, as torch does."""
    bits = builder.bitcast(value, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, INTS(0x7FFF)), is_odd), INTS(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, INTS(0x7FC0), rounded), _HALVES)


@define_intrinsic
def store_raw(_: Any, address: Any, item_size: Any, count: Any, value: Any) -> Any:
    """Store the first `count` lanes of `value`, converted to the dtype that `item_size` selects."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = builder.inttoptr(values[0], _POINTER), _ALIGNMENT, emit_mask(builder, values[2])
        with builder.if_else(builder.icmp_signed("==", values[1], values[1].type(4))) as (single, half):
            with single:
                emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), values[3], *target)
            with half:
                bits = _emit_bfloat16(builder, values[3])
                emit_call(builder, "llvm.masked.store.v16i16.p0", ir.VoidType(), bits, *target)

    return types.void(types.intp, types.intp, types.intp, vector), emit

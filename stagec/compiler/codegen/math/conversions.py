"""Conversions between dtypes.

While it is computed with, a float16 or bfloat16 value is a float32 that the narrow dtype holds
exactly. It has its own 16 bits only on the way from and to memory.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.floats import at_least, at_most, bits_of, is_nan
from stagec.ir.dtypes import DType

_FLOAT16_NORMAL = 2.0**-14
_FLOAT16_INFINITY, _FLOAT16_NAN, _FLOAT16_SIGN = 0x7C00, 0x7E00, 0x8000
# What float32 has more of than float16: bits of the fraction, and bias in the exponent's field.
_EXTRA_BITS = 13
_EXTRA_BIAS = (127 - 15) << 23
# The float32s from 0.5 up are as far apart as the subnormal float16s.
_HALF_BITS = 0x3F000000


def from_storage(x: Val) -> Val:
    """A loaded value in the dtype that it is computed in."""
    if not x.dtype.is_half:
        return x
    if x.dtype is DType.float16 and x.builder.target.has_float16:
        widened = _through_half("arith.bitcast", "arith.extf", x, DType.float32)
    elif x.builder.target.has_bfloat16 and x.lanes % 2 == 0:
        widened = _widen_bfloat16_pairs(x)
    else:
        bits = x.bitcast(DType.uint16).to(DType.uint32)
        bits = bits << 16 if x.dtype is DType.bfloat16 else _widen_float16(bits)
        widened = bits.bitcast(DType.float32)
    widened.stored = x
    return widened


def to_storage(x: Val, dtype: DType) -> Val:
    """A computed value as the `dtype` that is stored, rounded to the nearest."""
    if not dtype.is_half:
        return x
    if x.stored is not None and x.stored.dtype is dtype:
        return x.stored
    target = x.builder.target
    has_instruction = target.has_float16 if dtype is DType.float16 else target.has_bfloat16
    if has_instruction:
        return _through_half("arith.truncf", "arith.bitcast", x, dtype)
    bits = _round_bfloat16(x) >> 16 if dtype is DType.bfloat16 else _narrow_float16(x)
    return bits.to(DType.uint16).bitcast(dtype)


def round_to(x: Val, dtype: DType) -> Val:
    """The float32 `x` rounded to the nearest value of a 16-bit `dtype`; for other dtypes, `x`."""
    if dtype is DType.bfloat16 and not x.builder.target.has_bfloat16:
        return (_round_bfloat16(x) & 0xFFFF0000).bitcast(DType.float32)
    return from_storage(to_storage(x, dtype)) if dtype.is_half else x


def convert(x: Val, source: DType, target: DType) -> Val:
    """`ir.ops.Cast` of a value of the dtype `source`."""
    if source is target:
        return x
    if target.is_half:
        return round_to(_to_float32_for(x, target), target)
    if source.is_float and target.is_integer:
        return _saturate(x, target)
    return x.to(target)


def _saturate(x: Val, target: DType) -> Val:
    if target.bits < DType.int32.bits:
        # A NaN gives way to the lower limit. That is never 0, against which x86 takes two steps.
        number, low = is_nan(x).select(0, x) if target.is_signed else x, target.lowest - 0.5
        return at_most((number > low).select(number, low), target.highest).to(target)
    too_high = x >= float(target.highest + 1)
    fitting = (too_high | is_nan(x)).select(0, at_least(x, target.lowest))
    return too_high.select(target.highest, fitting.to(target))


def _to_float32_for(x: Val, target: DType) -> Val:
    """A float32 that rounds to the same value of the 16-bit `target` as `x` does."""
    # An integer that float32 has to round is beyond the range of float16 anyway.
    is_wide_integer = x.dtype.is_integer and x.dtype.bits >= 32
    if is_wide_integer and target is DType.bfloat16:
        x = _integer_to_odd_float64(x)
    return _to_odd_float32(x) if x.dtype is DType.float64 else x.to(DType.float32)


def _integer_to_odd_float64(x: Val) -> Val:
    """`x` as a float64, with all bits that might not fit folded into the last one that does."""
    if x.dtype.bits < 64:
        return x.to(DType.float64)
    spare = 2**11 - 1
    folded = (x | ((x & spare) + spare)) & ~x.like(spare)
    nearest = x.to(DType.float64)
    return (abs(nearest) < 2.0**53).select(nearest, folded.to(DType.float64))


def _to_odd_float32(x: Val) -> Val:
    """Rounds an inexact float64 to the odd neighbor, so a second rounding sees no false tie."""
    nearest = x.to(DType.float32)
    widened = nearest.to(DType.float64)
    truncated = bits_of(nearest) - (abs(widened) > abs(x)).to(DType.uint32)
    return (truncated | widened.ne(x).to(DType.uint32)).bitcast(DType.float32)


def _bias_to_even(bits: Val, dropped: int) -> Val:
    """Adds to `bits` so that dropping the lowest ones rounds to the nearest, ties to even."""
    return bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)


def _round_bfloat16(x: Val) -> Val:
    """Bits whose upper half is the nearest bfloat16."""
    bits, quiet = bits_of(x), 1 << 22
    return is_nan(x).select(bits | quiet, _bias_to_even(bits, 16))


def _widen_bfloat16_pairs(x: Val) -> Val:
    """A GPU's register holds two, and each is one instruction away from its float32."""
    b = x.builder
    pairs = b.reinterpret(x, DType.uint32)
    words = [pairs.lane(i) for i in range(pairs.lanes)]
    lanes = [bits for word in words for bits in (word << 16, word & 0xFFFF0000)]
    return b.join(lanes).bitcast(DType.float32)


def _widen_float16(bits: Val) -> Val:
    magnitude = bits & (_FLOAT16_SIGN - 1)
    normal = (magnitude << _EXTRA_BITS) + _EXTRA_BIAS
    subnormal = bits_of((magnitude | _HALF_BITS).bitcast(DType.float32) - 0.5)
    finite = (magnitude < 1 << 10).select(subnormal, normal)
    unsigned = (magnitude < _FLOAT16_INFINITY).select(finite, normal + _EXTRA_BIAS)
    return unsigned | ((bits & _FLOAT16_SIGN) << 16)


def _narrow_float16(x: Val) -> Val:
    magnitude = abs(x)
    normal = _bias_to_even(bits_of(magnitude) - _EXTRA_BIAS, _EXTRA_BITS) >> _EXTRA_BITS
    subnormal = bits_of(magnitude + 0.5) - _HALF_BITS
    number = (magnitude < _FLOAT16_NORMAL).select(subnormal, normal.minimum(_FLOAT16_INFINITY))
    return is_nan(x).select(_FLOAT16_NAN, number) | ((bits_of(x) >> 16) & _FLOAT16_SIGN)


def _through_half(to_half: str, from_half: str, x: Val, result: DType) -> Val:
    """Takes `x` to MLIR's `f16` or `bf16`, which no `Val` has for long, and on to `result`."""
    b, name = x.builder, "bf16" if result is DType.bfloat16 else "f16"
    half = b.unit.type(name if x.lanes == 1 else f"vector<{x.lanes}x{name}>")
    value, scope = b.place(to_half, [x], half, {})
    return b.pure(from_half, [Val(b, value, scope, DType.float16, x.lanes)], result, x.lanes)

"""Conversions between dtypes."""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.terms import Term
from stagec.onnx.exporter.scope import Rule, Scope


def _cast(scope: Scope, op: ops.Cast, x: Term) -> Term:
    if x.dtype.is_float and op.dtype.is_integer:
        return _saturate(scope, x.widen(), op.dtype)
    is_long_integer = x.dtype.is_integer and x.dtype.bits >= 32
    if (x.dtype is DType.float64 and op.dtype.is_half) or (
        is_long_integer and op.dtype is DType.bfloat16
    ):
        return _round_once(scope, x.cast(DType.float64), op.dtype)
    return scope.plain_cast(x, op.dtype)


def _saturate(scope: Scope, x: Term, dtype: DType) -> Term:
    """ONNX leaves NaN and the values out of range undefined."""
    too_low, too_high = x.map("less", dtype.lowest), x.map("greater_equal", dtype.highest)
    is_odd = too_low.map("bitwise_or", too_high).map("bitwise_or", x.map("isnan"))
    whole = scope.plain_cast(x.like(0).where(is_odd, x), dtype)
    return whole.like(dtype.lowest).where(too_low, whole.like(dtype.highest).where(too_high, whole))


def _round_once(scope: Scope, x: Term, dtype: DType) -> Term:
    """Runtimes round to float32 on the way, which can make a tie. The nearer side of it wins."""
    single = x.cast(DType.float32)
    near = single.cast(dtype)
    far = (single + (single - near.widen())).cast(dtype)
    far_error, near_error = ((x - side.cast(x.dtype)).map("abs") for side in (far, near))
    return far.where(far_error.map("less", near_error), near)


RULES: dict[type[Op], Rule] = {ops.Cast: _cast}

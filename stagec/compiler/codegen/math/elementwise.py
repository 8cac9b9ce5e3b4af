"""The rule that computes each of `ir.ops.FUNCTIONS`, for scalars and vectors alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import arithmetic, exponential, floats, gaussian, trigonometric
from stagec.compiler.codegen.math.conversions import from_storage, round_to, to_storage
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget


def apply(function: str, *operands: Val) -> Val:
    """`function` of operands that are no 16-bit floats. Scalars are spread over vectors."""
    lanes = max(operand.lanes for operand in operands)
    return RULES[function](*(operand.spread(lanes) for operand in operands))


def apply_rounded(function: str, operands: Sequence[Val], dtype: DType) -> Val:
    """An elementwise function whose result has `dtype`, rounded as that dtype demands."""
    if function == "nextafter":
        return next_after(operands[0], operands[1], dtype)
    result = apply(function, *operands)
    is_exact = function in ("where", "maximum", "minimum", "negative", "abs", "copysign")
    return result if is_exact else round_to(result, dtype)


def next_after(x: Val, y: Val, dtype: DType) -> Val:
    """The neighbor of `x` towards `y` among the values of `dtype`, which may have 16 bits."""
    x, y = x.builder.unify(x, y)
    bits = floats.bits_of(to_storage(x, dtype))
    sign = floats.sign_bit(y).to(bits.dtype) << (dtype.bits - 1)
    grows = (x < y).eq(x > 0)
    stepped = x.eq(0).select(sign | 1, grows.select(bits + 1, bits - 1))
    neighbor = x.eq(y).select(y, from_storage(stepped.bitcast(dtype)))
    return (floats.is_nan(x) | floats.is_nan(y)).select(math.nan, neighbor)


def _maximum(x: Val, y: Val) -> Val:
    """Against a constant zero, as in a ReLU, x86 needs no step of its own to keep NaN."""
    target = x.builder.target
    if x.dtype.is_float and isinstance(target, CpuTarget) and target.triple.startswith("x86"):
        for value, limit in ((x, y), (y, x)):
            if limit.known == 0 and math.copysign(1, limit.known) > 0:
                return (value <= 0).select(0, value)
    return x.maximum(y)


def _sign(x: Val) -> Val:
    sign = (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return floats.is_nan(x).select(x, sign) if x.dtype.is_float else sign


def _shifts_out(count: Val) -> Val:
    """Whether no bit stays. A negative count acts as a huge one."""
    return floats.bits_of(count) >= count.dtype.bits


def _shift_left(x: Val, count: Val) -> Val:
    return _shifts_out(count).select(0, x << (count & (x.dtype.bits - 1)))


def _shift_right(x: Val, count: Val) -> Val:
    last = x.dtype.bits - 1
    if x.dtype.is_signed:
        return x >> _shifts_out(count).select(last, count)
    return _shifts_out(count).select(0, x >> (count & last))


RULES: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": arithmetic.floor_divide,
    "remainder": arithmetic.remainder,
    "pow": arithmetic.power,
    "maximum": _maximum,
    "minimum": Val.minimum,
    "negative": operator.neg,
    "abs": abs,
    "sign": _sign,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "trunc": floats.trunc,
    "round": floats.nearest,
    "sqrt": floats.sqrt,
    "rsqrt": lambda x: 1 / floats.sqrt(x),
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "log": exponential.log,
    "log1p": exponential.log1p,
    "log2": exponential.log2,
    "log10": exponential.log10,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "asinh": exponential.asinh,
    "acosh": exponential.acosh,
    "atanh": exponential.atanh,
    "erf": gaussian.erf,
    "erfc": gaussian.erfc,
    "normal_cdf": gaussian.normal_cdf,
    "atan2": trigonometric.atan2,
    "hypot": arithmetic.hypot,
    "logaddexp": exponential.logaddexp,
    "copysign": floats.copysign,
    "nextafter": lambda x, y: next_after(x, y, x.dtype),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": _shift_left,
    "bitwise_right_shift": _shift_right,
    "equal": Val.eq,
    "not_equal": Val.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "isnan": floats.is_nan,
    "isinf": floats.is_infinite,
    "isfinite": floats.is_finite,
    "signbit": floats.sign_bit,
    "where": Val.select,
}

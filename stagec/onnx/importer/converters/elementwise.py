"""Converters of arithmetic, comparisons, casts and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from stagec import functional as F
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import aligned, as_float, converts, padded_with_none
from stagec.onnx.importer.converters.narrow_numbers import to_narrow_float
from stagec.onnx.importer.narrow_types import NARROW_TYPES
from stagec.onnx.importer.node import OnnxNode, can_fold_sizes
from stagec.onnx.importer.schemas import dtype_of

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": F.abs, "Acos": F.acos, "Acosh": F.acosh, "Asin": F.asin, "Asinh": F.asinh,
    "Atan": F.atan, "Atanh": F.atanh, "BitwiseNot": F.bitwise_invert, "Ceil": F.ceil, "Cos": F.cos,
    "Cosh": F.cosh, "Erf": F.erf, "Exp": F.exp, "Expm1": F.expm1, "Floor": F.floor,
    "IsNaN": F.isnan, "Log": F.log, "Log1p": F.log1p, "Neg": F.negative, "Not": F.logical_not,
    "Reciprocal": F.reciprocal, "Relu": F.relu, "Round": F.round, "Sigmoid": F.sigmoid,
    "Sign": F.sign, "Sin": F.sin, "Sinh": F.sinh, "Sqrt": F.sqrt, "Tan": F.tan, "Tanh": F.tanh,
}  # fmt: skip

#: `Max`, `Min` and `Sum` take any number of operands.
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": F.add, "And": F.logical_and, "BitwiseAnd": F.bitwise_and, "BitwiseOr": F.bitwise_or,
    "BitwiseXor": F.bitwise_xor, "Equal": F.equal, "Greater": F.greater,
    "GreaterOrEqual": F.greater_equal, "Less": F.less, "LessOrEqual": F.less_equal,
    "Max": F.maximum, "Min": F.minimum, "Mul": F.multiply, "Or": F.logical_or, "Sub": F.subtract,
    "Sum": F.add, "Xor": F.logical_xor,
}  # fmt: skip


@converts(*_UNARY)
def unary(node: OnnxNode, x: Tensor) -> Tensor:
    result = _UNARY[node.op_type](x)
    return result if result.dtype.is_bool else convert(result, x.dtype)


@converts(*_BINARY)
def binary(node: OnnxNode, *operands: Tensor) -> Tensor:
    return reduce(_BINARY[node.op_type], aligned(*operands))


@converts("Mean")
def mean(node: OnnxNode, *operands: Tensor) -> Tensor:
    return reduce(F.add, aligned(*operands)) / len(operands)


@converts("Identity")
def identity(node: OnnxNode, x: Tensor | list[Tensor]) -> tuple[Tensor | list[Tensor]]:
    return (x,)


@converts("Cast")
def cast(node: OnnxNode, x: Tensor) -> Tensor:
    if narrow := NARROW_TYPES.get(node["to"]):
        return to_narrow_float(x, narrow, bool(node.get("saturate", 1)))
    return convert(x, dtype_of(node["to"]))


@converts("BitCast")
def bit_cast(node: OnnxNode, x: Tensor) -> Tensor:
    """A bool counts as a uint8 of 0 or 1."""
    dtype, source = dtype_of(node["to"]), convert(x, DType.uint8) if x.dtype.is_bool else x
    return convert(emit(ops.BitCast(DType.uint8 if dtype.is_bool else dtype), source), dtype)


@converts("CastLike")
def cast_like(node: OnnxNode, x: Tensor, like: Tensor) -> Tensor:
    return convert(x, like.dtype)


def _is_negative_and_inexact(a: Tensor, b: Tensor) -> Tensor:
    """Where rounding the quotient of two integers down differs from rounding it towards zero."""
    return F.logical_and((a < 0) ^ (b < 0), a % b != 0)


def truncated_divide(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, which for integers is rounded towards zero."""
    if not a.dtype.is_integer:
        return a / b
    if not a.dtype.is_signed:
        return a // b
    return a // b + F.astype(_is_negative_and_inexact(a, b), a.dtype)


@converts("Div")
def divide(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    is_dynamic_size = a.dtype.is_signed and can_fold_sizes(node, a) and node.known(a) is None
    if is_dynamic_size and (divisor := node.known(b)) is not None and (divisor > 0).all():
        # This form folds into a shorter formula of the dims.
        below_zero = F.floor_divide(F.minimum(a, 0) + (b - 1), b)
        return F.floor_divide(F.maximum(a, 0), b) + below_zero
    return truncated_divide(*aligned(a, b))


@converts("Mod")
def modulo(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    a, b = aligned(a, b)
    if node["fmod"] and a.dtype.is_float:
        return F.copysign(F.abs(a) % F.abs(b), a)
    if node["fmod"] and a.dtype.is_signed:
        return F.where(_is_negative_and_inexact(a, b), a % b - b, a % b)
    return F.remainder(a, b)


@converts("Pow")
def power(node: OnnxNode, base: Tensor, exponent: Tensor) -> Tensor:
    known = node.known(exponent)
    if known is not None and known.size == 1 and known.ndim <= base.ndim and known.item() in (2, 3):
        return F.pow(base, int(known.item()))
    if exponent.dtype is base.dtype:
        dtype = base.dtype
    elif base.dtype.is_integer:
        dtype = DType.int64 if exponent.dtype.is_integer else DType.float64
    else:
        dtype = base.dtype.widened
    return convert(F.pow(*aligned(convert(base, dtype), convert(exponent, dtype))), base.dtype)


@converts("BitShift")
def bit_shift(node: OnnxNode, x: Tensor, amount: Tensor) -> Tensor:
    is_left = one_of(node["direction"], ("LEFT", "RIGHT"), "direction") == "LEFT"
    return (F.bitwise_left_shift if is_left else F.bitwise_right_shift)(*aligned(x, amount))


@converts("IsInf")
def is_inf(node: OnnxNode, x: Tensor) -> Tensor:
    negative, positive = bool(node["detect_negative"]), bool(node["detect_positive"])
    return F.isinf(x) if negative and positive else F.isinf(x) & F.where(x < 0, negative, positive)


@converts("Where")
def where(node: OnnxNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b, condition = aligned(a, b, condition)
    return F.where(condition, a, b)


@converts("Clip")
def clip(node: OnnxNode, x: Tensor, *bounds: Tensor | None) -> Tensor:
    low, high = (None if y is None else F.reshape(y, ()) for y in padded_with_none(bounds, 2))
    low, high = node.get("min", low), node.get("max", high)
    x = x if low is None else F.maximum(x, low)
    return x if high is None else F.minimum(x, high)


def _elu(x: Tensor, alpha: float) -> Tensor:
    return F.where(x < 0, F.expm1(x) * alpha, x)


def _softplus(x: Tensor) -> Tensor:
    return F.logaddexp(x, 0)


#: Each takes the attributes of its op by their names.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, alpha: F.where(x < 0, F.expm1(x / alpha) * alpha, x),
    "Elu": _elu,
    "Gelu": F.gelu,
    "HardSigmoid": lambda x, alpha, beta: F.clip(x * alpha + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "Mish": lambda x: x * F.tanh(_softplus(x)),
    "Selu": lambda x, alpha, gamma: _elu(x, alpha) * gamma,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (F.abs(x) + 1),
    "ThresholdedRelu": lambda x, alpha: F.where(x > alpha, x, 0),
}


@converts(*ACTIVATIONS)
def activation(node: OnnxNode, x: Tensor) -> Tensor:
    return ACTIVATIONS[node.op_type](x, **node.attributes)


@converts("PRelu")
def prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    x, slope = aligned(x, slope)
    return F.where(x < 0, x * slope, x)


@converts("Shrink")
def shrink(node: OnnxNode, x: Tensor) -> Tensor:
    """ONNX's function body casts the attributes to the dtype of `x`, which may not hold them."""
    real, limit, bias = as_float(x), node["lambd"], node["bias"]
    shrunk = F.where(real < -limit, real + bias, F.where(real > limit, real - bias, 0))
    return convert(shrunk, x.dtype)

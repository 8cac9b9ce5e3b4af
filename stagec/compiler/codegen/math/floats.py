"""The layout of floats, and the small operations that the functions are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dtypes import DType


class Layout(NamedTuple):
    """The fields of a binary floating-point format."""

    fraction_bits: int
    bias: int

    @property
    def precision(self) -> int:
        return self.fraction_bits + 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def exponent_mask(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, held in the sum's last bits."""
        return 1.5 * 2.0**self.fraction_bits


_LAYOUTS = {DType.float32: Layout(23, 127), DType.float64: Layout(52, 1023)}
#: A predicate of `arith.cmpf`.
_UNORDERED = "14"
_UNSIGNED = {dtype.bits: dtype for dtype in DType if dtype.kind == "unsigned"}
_SIGNED = {dtype.bits: dtype for dtype in DType if dtype.is_signed}


def layout_of(x: Val) -> Layout:
    return _LAYOUTS[x.dtype]


def bits_of(x: Val) -> Val:
    """The bits of `x` as an unsigned integer."""
    return x.bitcast(_UNSIGNED[x.dtype.bits])


def absolute(x: Val) -> Val:
    return x.unary("math.absf")


def sqrt(x: Val) -> Val:
    return x.unary("math.sqrt")


def copysign(magnitude: Val, sign: Val) -> Val:
    return sign.builder.pure("math.copysign", [magnitude, sign], sign.dtype, sign.lanes)


def flip_sign(x: Val, by: Val) -> Val:
    """`x`, negated where the sign bit of `by` is set. It is cheaper than `copysign`."""
    sign = bits_of(by) & (1 << (by.dtype.bits - 1))
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def sign_bit(x: Val) -> Val:
    return x.bitcast(_SIGNED[x.dtype.bits]) < 0


def is_nan(x: Val) -> Val:
    return x.ne(x)


def either_is_nan(x: Val, y: Val) -> Val:
    x, y = x.builder.unify(x, y)
    return x.builder.pure("arith.cmpf", [x, y], DType.bool, x.lanes, predicate=_UNORDERED)


def is_infinite(x: Val) -> Val:
    return absolute(x).eq(math.inf)


def is_finite(x: Val) -> Val:
    return absolute(x) < math.inf


def at_most(x: Val, limit: Val | float) -> Val:
    """`x`, or `limit` if that is less. It keeps a NaN `x` and is cheaper than `Val.minimum`."""
    return (x > limit).select(limit, x)


def at_least(x: Val, limit: Val | float) -> Val:
    """`x`, or `limit` if that is greater. It keeps a NaN `x` and is cheaper than `Val.maximum`."""
    return (x < limit).select(limit, x)


def polynomial(x: Val, table: Mapping[DType, Sequence[float]]) -> Val:
    """The polynomial that a table of `coefficients` has for the dtype of `x`."""
    return horner(x, table[x.dtype])


def horner(x: Val, coefficients: Sequence[float]) -> Val:
    """The polynomial with these coefficients, constant term first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def odd_series(x: Val, table: Mapping[DType, Sequence[float]]) -> Val:
    """x + x**3 * P(x**2). The sign of a zero is lost."""
    square = x * x
    return x.builder.fma(x * square, polynomial(square, table), x)


def in_float64(function: Callable[..., Val]) -> Callable[..., Val]:
    """Makes a function of float64 values serve float32 as well."""

    @wraps(function)
    def widened(*operands: Val) -> Val:
        return function(*(x.to(DType.float64) for x in operands)).to(operands[0].dtype)

    return widened

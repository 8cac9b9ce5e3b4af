"""Integer functions whose ONNX ops truncate, trap, or are undefined for some operands."""

from __future__ import annotations

from stagec.compiler.passes.patterns import scalar_of
from stagec.ir.dtypes import DType
from stagec.ir.rules import Rules
from stagec.ir.terms import Term
from stagec.onnx.exporter.rules.control import loop
from stagec.onnx.exporter.scope import Scope


def floor_divide(scope: Scope, x: Term, y: Term) -> Term:
    """A division by zero gives 0, and the lowest integer divided by -1 wraps to itself."""
    divisor = _safe_divisor(y)
    quotient = scope.compute("Div", x, divisor)
    if x.dtype.is_signed:
        is_negative = x.map("less", 0).map("bitwise_xor", y.map("less", 0))
        is_inexact = (quotient * divisor).map("not_equal", x)
        quotient -= is_negative.map("bitwise_and", is_inexact).cast(x.dtype)
    # A divisor that was replaced by 1 is 0 or -1, and so is also the right factor.
    return quotient if divisor is y else quotient.where(divisor.map("equal", y), x * y)


def remainder(scope: Scope, x: Term, y: Term) -> Term:
    return scope.compute("Mod", x, _safe_divisor(y))


def _safe_divisor(y: Term) -> Term:
    """`y`, with 1 for the divisors that can trap."""
    if scalar_of(y.value) not in (None, 0, -1):
        return y
    traps = y.map("equal", 0)
    if y.dtype.is_signed:
        traps = traps.map("bitwise_or", y.map("equal", -1))
    return y.like(1).where(traps, y)


def power(scope: Scope, base: Term, exponent: Term) -> Term:
    """Squares and multiplies, since ONNX Runtime's `Pow` rounds through float64."""
    is_negative = exponent.map("less", 0)
    rest = exponent.map("remainder", 2).where(is_negative, exponent)
    ones = base.like(1).broadcast(*Rules().broadcast(base.shape, exponent.shape))

    def test(inner: Scope, product: Term, square: Term, rest: Term) -> Term:
        return rest.map("greater", 0).reduce("max", *range(rest.rank)).reshape()

    def step(inner: Scope, product: Term, square: Term, rest: Term) -> list[Term]:
        is_odd = rest.map("remainder", 2).map("equal", 1)
        halved = inner.compute("Div", rest, rest.like(2))
        return [(product * square).where(is_odd, product), square * square, halved]

    product, *_ = loop(scope, test, step, [ones, base, rest])
    vanishes = is_negative.map("bitwise_and", base.map("abs").map("not_equal", 1))
    return product.like(0).where(vanishes, product)


def shift_left(scope: Scope, x: Term, count: Term) -> Term:
    return _shift(scope, x, count, "LEFT")


def shift_right(scope: Scope, x: Term, count: Term) -> Term:
    """A negative number is inverted for the shift, which then fills it with ones."""
    if not x.dtype.is_signed:
        return _shift(scope, x, count, "RIGHT")
    is_negative = x.map("less", 0)
    shifted = _shift(scope, (x.like(-1) - x).where(is_negative, x), count, "RIGHT")
    return (x.like(-1) - shifted).where(is_negative, shifted)


def _shift(scope: Scope, x: Term, count: Term, direction: str) -> Term:
    """A count that is negative, or as large as the width, leaves no bit."""
    unsigned = DType.uint64 if x.dtype.bits == 64 else DType.uint32
    count = count.cast(unsigned)
    fits = count.map("less", x.dtype.bits)
    shifted = scope.native("BitShift", x.cast(unsigned), count.where(fits, 0), direction=direction)
    return shifted.cast(x.dtype).where(fits, 0)

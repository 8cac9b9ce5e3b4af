"""Quotients and remainders of sizes, simplified as far as their bounds allow."""

from __future__ import annotations

import math

from stagec.errors import ShapeError
from stagec.ir.dims.atoms import Atom, Size, Terms
from stagec.ir.dims.intervals import bounds, stays_below, strict_upper_bound
from stagec.ir.dims.polynomials import (
    add,
    from_atom,
    from_terms,
    lone_atom,
    memoized,
    multiply,
    subtract,
    terms_of,
)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, rounded down as in Python."""
    return _divide(dividend, divisor)[0]


def modulo(dividend: Size, divisor: Size) -> Size:
    """`dividend % divisor`, with the divisor's sign as in Python."""
    return _divide(dividend, divisor)[1]


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend / divisor` rounded up, for a positive divisor."""
    return floor_divide(add(dividend, subtract(divisor, 1)), divisor)


def round_up(size: Size, multiple: int) -> Size:
    """The least multiple of `multiple` that is at least `size`."""
    return multiply(ceil_divide(size, multiple), multiple)


@memoized
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        raise ShapeError(f"the size {dividend} is divided by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, rest = _divide(-dividend, -divisor)
        return quotient, -rest
    whole, rest = _take_multiples(dividend, divisor)
    if rest == 0 or (bounds(rest)[0] >= 0 and stays_below(rest, divisor)):
        return whole, rest
    if isinstance(divisor, int) and (parts := _split_aligned(rest, divisor)) is not None:
        unit, coarse, fine = parts
        quotient, remainder = _divide(coarse, divisor // unit)
        return add(whole, quotient), add(fine, remainder, unit)
    if not isinstance(divisor, int) and terms_of(whole):  # The rest may hold further multiples.
        quotient, remainder = _divide(rest, divisor)
        return add(whole, quotient), remainder
    return add(whole, _quotient_atom(rest, divisor)), _remainder_atom(rest, divisor)


def _take_multiples(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Splits `dividend` into `whole * divisor + rest` by long division."""
    leading, leading_factor = next(iter(terms_of(divisor).items()))
    whole: Terms = {}
    for monomial, factor in terms_of(dividend).items():
        remaining = list(monomial)
        for atom in leading:
            if atom not in remaining:
                break
            remaining.remove(atom)
        else:
            if factor % leading_factor == 0 or not monomial:
                whole[tuple(remaining)] = factor // leading_factor
    quotient = from_terms(whole)
    return quotient, subtract(dividend, multiply(quotient, divisor))


def _split_aligned(size: Size, divisor: int) -> tuple[int, Size, Size] | None:
    """Writes `size` as `unit * coarse + fine`, where `unit` divides `divisor` and bounds `fine`."""
    units = {math.gcd(factor, divisor) for monomial, factor in terms_of(size).items() if monomial}
    for unit in sorted(units - {1, divisor}, reverse=True):
        coarse, fine = _take_multiples(size, unit)
        low, high = bounds(fine)
        if low >= 0 and high < unit:
            return unit, coarse, fine
    return None


def _quotient_atom(dividend: Size, divisor: Size) -> Size:
    shift = terms_of(dividend).get((), 0) if isinstance(divisor, int) else 0
    inner = lone_atom(subtract(dividend, shift))
    (low, high), (least, most) = bounds(dividend), bounds(divisor)
    if least < 0:
        return from_atom(Atom("//", (dividend, divisor), (-math.inf, math.inf)))
    if inner is not None and inner.kind == "//":
        whole, unit = inner.operands  # So quotients of quotients do not nest.
        return floor_divide(add(whole, unit, shift), multiply(unit, divisor))
    least = max(least, 1)
    low = _floor_ratio(low, least if low < 0 else most)
    high = _floor_ratio(high, most if high < 0 else least)
    limit = None
    if (bound := strict_upper_bound(dividend)) is not None and low >= 0:
        whole, rest = _take_multiples(bound, divisor)
        limit = whole if rest == 0 else None
    return from_atom(Atom("//", (dividend, divisor), (low, high), limit=limit))


def _floor_ratio(dividend: float, divisor: float) -> float:
    """`dividend // divisor` for the ends of intervals, which may be infinite."""
    if math.isinf(dividend):
        return dividend
    if math.isinf(divisor):
        return -1 if dividend < 0 else 0
    return dividend // max(divisor, 1)


def _remainder_atom(dividend: Size, divisor: Size) -> Size:
    least, most = bounds(divisor)
    if least < 0:
        return from_atom(Atom("%", (dividend, divisor), (-math.inf, math.inf)))
    return from_atom(Atom("%", (dividend, divisor), (0, max(most - 1, 0)), limit=divisor))

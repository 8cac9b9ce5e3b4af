"""Bounds of sizes, and the `minimum` and `maximum` that simplify by them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from stagec.ir.dims.atoms import Atom, Bounds, Monomial, Size, atoms_of
from stagec.ir.dims.dim import Dim
from stagec.ir.dims.polynomials import (
    add,
    from_atom,
    from_terms,
    memoized,
    multiply,
    subtract,
    terms_of,
)

#: Each split doubles the work of finding bounds.
_MOST_CASE_SPLITS = 6
#: A bound beyond this counts as infinite. The product of two such numbers still fits a float.
_HUGE = 2**500

#: The atom `max(a, 0)` that a size is split at, `max` or `min`, and the two cases.
Split: TypeAlias = "tuple[Monomial, Callable[..., float], Size, Size]"


def bounds(size: Size) -> Bounds:
    """An interval that holds every value of `size`. Its ends may be infinite."""
    if isinstance(size, int):
        return size, size
    if size._bounds is None:
        size._bounds = _bounds_by_cases(size, _MOST_CASE_SPLITS)
    return size._bounds


@memoized
def _bounds_by_cases(size: Size, splits: int) -> Bounds:
    """Adds up the bounds of the terms, and narrows them by up to `splits` nested case splits."""
    if isinstance(size, int):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, factor in size._terms.items():
        term = _within_floats(factor, factor)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
            term = _within_floats(min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    # A clamp has two clips. One gives its lower bound and the other its upper, so both are tried.
    is_clamp = [atom.kind for atom in atoms_of(size)].count("clip") == 2
    found = list(itertools.islice(splits_at_clips(size), 1 + is_clamp)) if splits else []
    for _, choose, *cases in found:
        lows, highs = zip(*(_bounds_by_cases(case, splits - 1) for case in cases), strict=True)
        low, high = max(low, choose(lows)), min(high, choose(highs))
    if splits and not found and (unrounded := _without_rounding(size)) is not None:
        scale, exact, (least, most) = unrounded
        lowest, highest = _bounds_by_cases(exact, splits - 1)
        if not math.isinf(lowest):
            rounded_up = (lowest + least + scale - 1) // scale
            low = max(low, rounded_up)
        if not math.isinf(highest):
            high = min(high, (highest + most) // scale)
    return low, high


def _without_rounding(size: Dim) -> tuple[int, Size, Bounds] | None:
    """Writes `scale * size` as `exact + error`, with the quotients by numbers multiplied out.

    That lets terms cancel, as in `n - n // 2`. It gives the scale, `exact` and the error's bounds.
    """
    quotients = {
        monomial: (monomial[0].operands[0], divisor)
        for monomial in size._terms
        if len(monomial) == 1 and monomial[0].kind == "//"
        if isinstance(divisor := monomial[0].operands[1], int)
    }
    if not quotients:
        return None
    signs = {factor > 0 for monomial, factor in size._terms.items() if monomial}
    if len(signs) == 1:  # Terms of one sign cannot cancel.
        return None
    scale = math.lcm(*[divisor for _, divisor in quotients.values()])
    exact = from_terms({m: scale * n for m, n in size._terms.items() if m not in quotients})
    least = most = 0
    for monomial, (dividend, divisor) in quotients.items():
        factor = size._terms[monomial] * scale // divisor
        exact, error = add(exact, dividend, factor), factor * (1 - divisor)
        least, most = least + min(error, 0), most + max(error, 0)
    return scale, exact, (least, most)


def _within_floats(low: float, high: float) -> Bounds:
    """Widens an interval whose ends are so large that arithmetic with floats would overflow."""
    if low >= -_HUGE and high <= _HUGE:
        return low, high
    return (
        -math.inf if low < -_HUGE else min(low, _HUGE),
        math.inf if high > _HUGE else max(high, -_HUGE),
    )


def splits_at_clips(size: Dim) -> Iterator[Split]:
    """For each term `factor * max(a, 0)`, writes `size` as the `max` or `min` of two others."""
    clipped = [monomial for monomial in size._terms if any(a.kind == "clip" for a in monomial)]
    if len(clipped) > _MOST_CASE_SPLITS:
        return
    for monomial in clipped:
        position = next(i for i, atom in enumerate(monomial) if atom.kind == "clip")
        others = monomial[:position] + monomial[position + 1 :]
        if all(atom.bounds[0] >= 0 for atom in others):
            factor = size._terms[monomial]
            rest = from_terms({**size._terms, monomial: 0})
            extra = multiply(from_terms({others: factor}), monomial[position].operands[0])
            choose = max if factor > 0 else min
            yield monomial[position : position + 1], choose, add(rest, extra), rest


def stays_below(size: Size, limit: Size) -> bool:
    """Whether `size < limit` is certain."""
    if bounds(size)[1] < bounds(limit)[0]:
        return True
    bound = strict_upper_bound(size)
    return bound is not None and bounds(subtract(limit, bound))[0] >= 0


@memoized
def strict_upper_bound(size: Size) -> Size | None:
    """A size that `size` stays below, from the limits of its atoms."""
    total: Size = 1
    for monomial, factor in terms_of(size).items():
        if any(atom.bounds[0] < 0 for atom in monomial):
            return None
        term: Size = factor
        for atom in monomial:
            largest = from_atom(atom) if atom.limit is None else subtract(atom.limit, 1)
            term = multiply(term, largest if factor > 0 else from_atom(atom))
        total = add(total, term)
    return total


def maximum(left: Size, right: Size) -> Size:
    """The larger of two sizes."""
    return add(right, clip(subtract(left, right)))


def minimum(left: Size, right: Size) -> Size:
    """The smaller of two sizes."""
    return subtract(left, clip(subtract(left, right)))


@memoized
def clip(size: Size) -> Size:
    """`max(size, 0)`, with a positive leading coefficient inside the atom."""
    low, high = bounds(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    assert isinstance(size, Dim)
    if next(iter(size._terms.values())) < 0:
        return add(size, clip(-size))
    # Where one case of a `max` or a `min` has a known sign, slices of slices need not nest.
    for _, choose, first, second in splits_at_clips(size):
        for case, other in ((first, second), (second, first)):
            if choose is max and bounds(case)[1] <= 0:
                return clip(other)
            if choose is min and bounds(case)[0] >= 0:
                return add(size, clip(-other))
    return from_atom(Atom("clip", (size,), (0, high)))

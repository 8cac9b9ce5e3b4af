"""What is certain about the order of sizes, and the `minimum` and `maximum` built on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

from stagec.ir.dims.atoms import Atom, Bounds, Monomial, Size
from stagec.ir.dims.dim import Dim
from stagec.ir.dims.polynomials import (
    CACHED_RESULTS,
    add,
    from_atom,
    from_terms,
    lone_atom,
    multiply,
    subtract,
    terms_of,
)

#: Each split doubles the work of finding bounds.
_MOST_CASE_SPLITS = 6
_HUGE = 2**500


def bounds(size: Size) -> Bounds:
    """An interval that holds every value of `size`. Its ends may be infinite."""
    if isinstance(size, int):
        return size, size
    if size._bounds is None:
        size._bounds = _bounds_by_cases(size, _MOST_CASE_SPLITS)
    return size._bounds


@lru_cache(maxsize=CACHED_RESULTS)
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
    if splits and (split := split_clip(size)) is not None:
        _, choose, *cases = split
        lows, highs = zip(*(_bounds_by_cases(case, splits - 1) for case in cases), strict=True)
        low, high = max(low, choose(lows)), min(high, choose(highs))
    return low, high


def _within_floats(low: float, high: float) -> Bounds:
    """A wider interval if an end is so large that Python could not combine it with an infinity."""
    if low >= -_HUGE and high <= _HUGE:
        return low, high
    return (
        -math.inf if low < -_HUGE else min(low, _HUGE),
        math.inf if high > _HUGE else max(high, -_HUGE),
    )


def split_clip(size: Dim) -> tuple[Monomial, Callable[..., float], Size, Size] | None:
    """Writes a size that has a term `factor * max(a, 0)` as the `max` or `min` of two others."""
    clipped = [monomial for monomial in size._terms if any(a.kind == "clip" for a in monomial)]
    if len(clipped) <= _MOST_CASE_SPLITS:
        for monomial in clipped:
            position = next(i for i, atom in enumerate(monomial) if atom.kind == "clip")
            others = monomial[:position] + monomial[position + 1 :]
            if all(atom.bounds[0] >= 0 for atom in others):
                factor = size._terms[monomial]
                rest = from_terms({**size._terms, monomial: 0})
                extra = multiply(from_terms({others: factor}), monomial[position].operands[0])
                return (
                    monomial[position : position + 1],
                    (max if factor > 0 else min),
                    add(rest, extra),
                    rest,
                )
    return None


def stays_below(size: Size, limit: Size) -> bool:
    """Whether `size < limit` is certain."""
    if bounds(size)[1] < bounds(limit)[0]:
        return True
    ceiling = ceiling_of(size)
    return ceiling is not None and bounds(subtract(limit, ceiling))[0] >= 0


@lru_cache(maxsize=CACHED_RESULTS)
def ceiling_of(size: Size) -> Size | None:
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


def clip(size: Size) -> Size:
    """`max(size, 0)`, with a positive leading coefficient inside the atom."""
    low, high = bounds(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    if next(iter(terms_of(size).values())) < 0:
        return add(size, clip(-size))
    cut = terms_of(size).get((), 0)
    inner = lone_atom(subtract(size, cut)) if cut < 0 else None
    if inner is not None and inner.kind == "clip":  # So slices of slices do not nest.
        return clip(add(inner.operands[0], cut))
    return from_atom(Atom("clip", (size,), (0, high)))

"""Sums and products of sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import cast

from stagec.ir.dims.atoms import Atom, Size, Terms
from stagec.ir.dims.comparing import P, R, by_form
from stagec.ir.dims.dim import Dim
from stagec.ir.limits import check_size


def memoized(fn: Callable[P, R]) -> Callable[P, R]:
    """Kernel generators ask for the same few indices again and again, so results are remembered."""
    return by_form(cast("Callable[P, R]", lru_cache(maxsize=4096)(fn)))


def terms_of(size: Size) -> Terms:
    """The coefficient of each monomial, highest degree first."""
    if isinstance(size, Dim):
        return size._terms
    return {(): size} if size else {}


def from_terms(terms: Terms) -> Size:
    """The size with these coefficients."""
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    return Dim.__new__(Dim)._assign(terms)


@memoized
def from_atom(atom: Atom) -> Size:
    """The size that is just `atom`."""
    low, high = atom.bounds
    return int(low) if low == high else from_terms({(atom,): 1})


def lone_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is no more than that."""
    if isinstance(size, Dim) and len(size._terms) == 1:
        ((monomial, factor),) = size._terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def add(left: Size, right: Size, scale: int = 1) -> Size:
    """`left + scale * right`."""
    if isinstance(right, int):
        if isinstance(left, int):
            return left + scale * right
        if not right:
            return left
    return _add(left, right, scale)


@memoized
def _add(left: Size, right: Size, scale: int) -> Size:
    terms = dict(terms_of(left))
    for monomial, factor in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + scale * factor
    return from_terms(terms)


def subtract(left: Size, right: Size) -> Size:
    """`left - right`."""
    return add(left, right, -1)


def multiply(left: Size, right: Size) -> Size:
    """`left * right`."""
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    return _multiply(left, right)


@memoized
def _multiply(left: Size, right: Size) -> Size:
    check_size(terms=len(terms_of(left)) * len(terms_of(right)))  # Before the work is done.
    terms: Terms = {}
    for first, first_factor in terms_of(left).items():
        for second, second_factor in terms_of(right).items():
            monomial = tuple(sorted(first + second)) if first and second else first or second
            terms[monomial] = terms.get(monomial, 0) + first_factor * second_factor
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`; 1 for none."""
    result: Size = 1
    for size in sizes:
        result = multiply(result, size)
    return result

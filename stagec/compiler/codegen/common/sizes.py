"""Ranges of indices, loops that cover several axes, and choices that depend on symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.passes.accesses import variables_in
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import Index, unflatten_index


class Span(NamedTuple):
    """The indices from `start` to `stop` along an axis of `extent`.

    When it is swept with vectors, `start` is a multiple of their width. So is `stop`, unless it is
    the end of the axis or the span `ends_anywhere`.
    """

    extent: Size
    start: Size
    stop: Size
    ends_anywhere: bool = False

    @staticmethod
    def whole(extent: Size) -> Span:
        return Span(extent, 0, extent)

    @property
    def length(self) -> Size:
        return self.stop - self.start


def count_of(shape: Shape, axes: Sequence[int]) -> Size:
    """The elements that `axes` span."""
    return dims.product(shape[axis] for axis in axes)


def with_axes(index: Index, shape: Shape, axes: Sequence[int], position: Size) -> Index:
    """`index` with the entries of `axes` set from a row-major `position` among those axes."""
    sizes = tuple(shape[axis] for axis in axes)
    entries = dict(zip(axes, unflatten_index(position, sizes), strict=True))
    return tuple(entries.get(axis, entry) for axis, entry in enumerate(index))


def index_along(shape: Shape, axes: Sequence[int], position: Size) -> Index:
    """`with_axes`, where the entries of the other axes are 0."""
    return with_axes((0,) * len(shape), shape, axes, position)


def sealed(size: Size) -> Size:
    """`size` as one factor that the algebra does not look into, which would take it long."""
    if isinstance(size, int):
        return size
    return dims.from_atom(dims.Atom("//", (size, 1), dims.bounds(size)))


def excess(size: Size, limit: Size) -> Size:
    """How far `size` is above `limit`, or 0."""
    return dims.maximum(size - limit, 0)


def exceeds(size: Size, limit: Size) -> Size:
    """1 if `size > limit`, and else 0. As a factor, it makes a size depend on that."""
    return dims.minimum(excess(size, limit), 1)


def one_if_zero(*sizes: Size) -> Size:
    """1 if all of `sizes` are zero, and else 0. None of them is negative."""
    if any(dims.bounds(size)[0] > 0 for size in sizes):
        return 0
    return 1 // sum(sizes, 1)


def estimate(size: Size, typical: int) -> int:
    """`size` if each of its dims were `typical`, as far as its bounds allow."""
    guess = dims.substitute(size, dict.fromkeys(dims.symbols(size), typical))
    low, high = dims.bounds(size)
    return int(min(max(int(guess), low, 1), max(high, 1)))


def multiple_of(size: Size, most: int) -> int:
    """The largest divisor of `most` that `size` is certain to be a multiple of."""
    return math.gcd(most, *dims.terms_of(size).values())


def misalignment(offset: Size, width: int) -> Size:
    """A size that is zero only if `offset` is a multiple of `width` for all its loop variables."""
    factors: dict[dims.Monomial, Size] = {}
    for monomial, factor in dims.terms_of(offset).items():
        varying = tuple(atom for atom in monomial if variables_in((dims.from_atom(atom),)))
        fixed = dims.from_terms({tuple(atom for atom in monomial if atom not in varying): factor})
        factors[varying] = factors.get(varying, 0) + fixed
    return sum(dict.fromkeys(size % width for size in factors.values()))


def constant_part(size: Size) -> int:
    """The term of `size` that has no symbol."""
    return dims.terms_of(size).get((), 0)


def power_of_two(count: float, most: int) -> int:
    """The least power of two that reaches `count`, or `most` if that is less."""
    power = 1
    while power < min(count, most):
        power *= 2
    return power


def power_of_two_below(number: float) -> int:
    """The largest power of two that is at most `number`, or 1."""
    return 1 << (max(int(number), 1).bit_length() - 1)

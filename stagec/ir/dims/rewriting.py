"""Finds and replaces the atoms of a size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache

from stagec.errors import ShapeError
from stagec.ir.dims.atoms import Atom, Size
from stagec.ir.dims.dim import Dim
from stagec.ir.dims.division import floor_divide, modulo
from stagec.ir.dims.intervals import bounds, clip
from stagec.ir.dims.polynomials import CACHED_RESULTS, add, from_atom, multiply, product, subtract


def symbols(*sizes: Size) -> dict[str, Atom]:
    """The symbols in `sizes`, by name, in order of appearance."""
    found: dict[str, Atom] = {}
    for size in sizes:
        if isinstance(size, Dim):
            for monomial in size._terms:
                for atom in monomial:
                    found |= {atom.name: atom} if atom.kind == "symbol" else symbols(*atom.operands)
    return found


_REBUILD: dict[str, Callable[..., Size]] = {"//": floor_divide, "%": modulo, "clip": clip}


def _map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, factor in size._terms.items():
        total = add(total, product(map(replace, monomial)), factor)
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the named symbols replaced, simplified again."""

    def replace(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom.name] if atom.name in values else from_atom(atom)
        return _REBUILD[atom.kind](*(substitute(operand, values) for operand in atom.operands))

    return _map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given that of each of its symbols."""
    result = substitute(size, values)
    if isinstance(result, Dim):
        raise ShapeError(f"no argument's shape gives a value to {', '.join(symbols(result))}")
    return result


@lru_cache(maxsize=CACHED_RESULTS)
def expand_remainders(size: Size) -> Size:
    """`size` with each `a % b` written as `a - b * (a // b)`, which lets split parts rejoin."""

    def replace(atom: Atom) -> Size:
        if atom.kind != "%":
            return from_atom(atom)
        dividend, divisor = atom.operands
        whole = multiply(floor_divide(dividend, divisor), divisor)
        return expand_remainders(subtract(dividend, whole))

    return _map_atoms(size, replace)


def always_equal(left: Size, right: Size) -> bool:
    """Whether `left == right` is certain."""
    return left == right or bounds(expand_remainders(subtract(left, right))) == (0, 0)

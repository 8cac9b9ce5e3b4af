"""Replaces the atoms of a size: by other sizes, or by numbers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress

from stagec.errors import ShapeError
from stagec.ir.dims.atoms import Atom, Size, key_of, symbols
from stagec.ir.dims.division import floor_divide, modulo
from stagec.ir.dims.intervals import bounds, clip
from stagec.ir.dims.polynomials import add, from_atom, memoized, multiply, product, subtract

_REBUILD: dict[str, Callable[..., Size]] = {"//": floor_divide, "%": modulo, "clip": clip}
_COMPUTE: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "clip": lambda number: max(number, 0),
}
#: How far above their minimum `probably_equal` tries the dims.
_SAMPLES = (0, 1, 2, 3, 5, 12, 31, 100, 257, 1022, 4099, 65_543, 1_000_003)


def _map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, factor in size._terms.items():
        total = add(total, product(map(replace, monomial)), factor)
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the named symbols replaced, simplified again."""
    rebuilt: dict[Atom, Size] = {}

    def replace(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom.name] if atom.name in values else from_atom(atom)
        if not any(name in values for name in atom.inner):
            return from_atom(atom)
        if atom not in rebuilt:
            rebuilt[atom] = _REBUILD[atom.kind](*[_map_atoms(x, replace) for x in atom.operands])
        return rebuilt[atom]

    return _map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given that of each of its symbols."""
    try:
        return _value(size, values, {})
    except KeyError:
        missing = [name for name in symbols(size) if name not in values]
        raise ShapeError(f"no argument's shape gives a value to {', '.join(missing)}") from None
    except ZeroDivisionError:
        raise ShapeError(f"the size {size} is divided by zero") from None


def _value(size: Size, values: Mapping[str, int], known: dict[str, int]) -> int:
    """`known` has the atoms that have been computed, by key."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size._terms.items():
        for atom in monomial:
            if atom.operands and atom.key not in known:
                operands = [_value(operand, values, known) for operand in atom.operands]
                known[atom.key] = _COMPUTE[atom.kind](*operands)
            term *= known[atom.key] if atom.operands else values[atom.name]
        total += term
    return total


@memoized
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
    if key_of(left) == key_of(right):
        return True
    return bounds(expand_remainders(subtract(left, right))) == (0, 0)


def probably_equal(left: Size, right: Size) -> bool:
    """Whether two sizes are equal for a sample of values of their dims. That is no proof."""
    gap = subtract(left, right)
    if isinstance(gap, int):
        return gap == 0
    # The dims take samples that lie `step` places apart, so they are tried both equal and unequal.
    for start, step in itertools.product(range(len(_SAMPLES)), (0, 1, 5)):
        values = {}
        for position, (name, atom) in enumerate(symbols(gap).items()):
            offset = _SAMPLES[(start + step * position) % len(_SAMPLES)]
            low, high = atom.bounds
            values[name] = int(min(low + offset, high))
        with suppress(ShapeError):  # These values make a divisor zero.
            if evaluate(gap, values):
                return False
    return True

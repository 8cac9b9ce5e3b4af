"""The factors that symbolic sizes are made of."""

from __future__ import annotations

import keyword
from typing import TYPE_CHECKING, Literal, TypeAlias

from stagec.ir.limits import check_size

if TYPE_CHECKING:
    from stagec.ir.dims.dim import Dim

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class Atom:
    """A factor of a polynomial: a symbol, `a // b`, `a % b` or `max(a, 0)`.

    Atoms with one `key` are equal. `limit`, where known, is a size that the atom stays below.
    `length` counts the symbols that it names, and `depth` the operators in each other.
    """

    __slots__ = ("bounds", "depth", "key", "kind", "length", "limit", "name", "operands")

    def __init__(
        self,
        kind: Literal["symbol", "//", "%", "clip"],
        operands: Shape,
        bounds: Bounds,
        name: str = "",
        limit: Size | None = None,
    ) -> None:
        self.kind, self.operands, self.bounds = kind, operands, bounds
        self.name, self.limit = name, limit
        if kind == "symbol":
            self.key = f"{name!r}{bounds}{'' if limit is None else f'<({key_of(limit)})'}"
            self.length, self.depth = 1, 0
        else:
            inner = [atom for size in operands for atom in atoms_of(size)]
            self.length = sum([atom.length for atom in inner])
            self.depth = 1 + max([atom.depth for atom in inner], default=0)
            check_size(self.length, self.depth)
            self.key = f"{kind}({','.join(map(key_of, operands))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __str__(self) -> str:
        if self.kind == "symbol":
            plain = self.name.isascii() and self.name.isidentifier()
            return self.name if plain and not keyword.iskeyword(self.name) else repr(self.name)
        if self.kind == "clip":
            return f"max({self.operands[0]}, 0)"
        left, right = (
            f"({text})" if " " in text or "*" in text else text for text in map(str, self.operands)
        )
        return f"({left} {self.kind} {right})"


def atoms_of(size: Size) -> list[Atom]:
    """The factors of all the terms of `size`."""
    return [] if isinstance(size, int) else [atom for monomial in size._terms for atom in monomial]


def key_of(size: Size) -> str:
    """Text that is equal for equal sizes, and only for them."""
    return str(size) if isinstance(size, int) else size._key

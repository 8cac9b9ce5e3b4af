"""The factors that symbolic sizes are made of."""

from __future__ import annotations

import hashlib
import keyword
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from stagec.ir.limits import check_size

if TYPE_CHECKING:
    from stagec.ir.dims.dim import Dim

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

#: An expression that names symbols more often than this is *long*, and is never written out.
LONGEST_WRITTEN = 16


class Atom:
    """A factor of a polynomial: a symbol, `a // b`, `a % b` or `max(a, 0)`.

    Atoms with one `key` are equal. `limit`, where known, is a size that the atom stays below.
    `depth` says how deeply its operators nest, and `length` how many symbols it would name if it
    were written out. Sizes share their atoms, so the length may double with each derived size.
    Code that walks a size must therefore visit each atom only once.
    """

    __slots__ = ("bounds", "depth", "inner", "key", "kind", "length", "limit", "name", "operands")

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
        #: The symbols in the operands, by name.
        self.inner = symbols(*operands)
        if kind == "symbol":
            below = "" if limit is None else f"<({key_of(limit)})"
            self.key = f"{name!r}{bounds}{below}"
            self.length, self.depth = 1, 0
        else:
            factors = [atom for size in operands for atom in atoms_of(size)]
            self.length = sum([atom.length for atom in factors])
            self.depth = 1 + max([atom.depth for atom in factors], default=0)
            check_size(depth=self.depth)
            text = ",".join(map(key_of, operands))
            if self.is_long:
                text = hashlib.sha256(text.encode()).hexdigest()
            self.key = f"{kind}({text})"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Derives the other slots again, since a pickle from an earlier release may lack some."""
        _, slots = state
        given = [slots[name] for name in ("kind", "operands", "bounds", "name", "limit")]
        Atom.__init__(self, *given)

    @property
    def is_long(self) -> bool:
        return self.length > LONGEST_WRITTEN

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
        if self.is_long:
            return f"f({', '.join(map(str, self.inner.values()))})"
        if self.kind == "clip":
            return f"max({self.operands[0]}, 0)"
        left, right = map(_as_operand, self.operands)
        return f"({left} {self.kind} {right})"


def is_late_name(name: str) -> bool:
    """Whether `name` is that of a size that depends on data: `#` and a number."""
    return name[:1] == "#" and name[1:].isdecimal()


def _as_operand(size: Size) -> str:
    """The text of `size`, in brackets if it is a sum or a product."""
    text = str(size)
    return f"({text})" if " " in text or "*" in text else text


def atoms_of(size: Size) -> list[Atom]:
    """The factors of all the terms of `size`."""
    return [] if isinstance(size, int) else [atom for monomial in size._terms for atom in monomial]


def symbols(*sizes: Size) -> dict[str, Atom]:
    """The symbols in `sizes`, by name, in order of appearance."""
    found: dict[str, Atom] = {}
    for size in sizes:
        for atom in atoms_of(size):
            found |= atom.inner if atom.operands else {atom.name: atom}
    return found


def all_atoms(size: Size) -> list[Atom]:
    """The atoms of `size` at any depth. Each comes once, after those of its operands."""
    found: dict[Atom, None] = {}

    def visit(part: Size) -> None:
        for atom in atoms_of(part):
            if atom not in found:
                for operand in atom.operands:
                    visit(operand)
                found[atom] = None

    visit(size)
    return list(found)


def key_of(size: Size) -> str:
    """Text that is equal for equal sizes, and only for them."""
    return str(size) if isinstance(size, int) else size._key

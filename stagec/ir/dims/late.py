"""Late sizes: symbols whose values come from data, and so are known only while a program runs.

They are named `#0`, `#1` and so on, which no user's dim may be. `stagec.ir.scopes` says where each
can be used.
"""

from __future__ import annotations

import math

from stagec.ir.dims.atoms import Atom, Bounds, Size, is_late_name, symbols
from stagec.ir.dims.dim import Dim


def symbol(name: str, bounds: Bounds = (0, math.inf)) -> Dim:
    """The dim of any name. It stays a `Dim` even if its bounds are equal."""
    return Dim.__new__(Dim)._assign({(Atom("symbol", (), bounds, name),): 1})


def late_dim(number: int, low: float = 0, high: float = math.inf) -> Dim:
    """The late size with this number, which lies from `low` to `high`."""
    return symbol(f"#{number}", (low, high))


def unreserved(name: str) -> str:
    """The name for a user's dim in a file from before late sizes, when it could be `#0` too."""
    return f"dim{name}" if is_late_name(name) else name


def late_symbols(*sizes: Size) -> dict[str, Atom]:
    """The late symbols in `sizes`, by name, in order of appearance."""
    return {name: atom for name, atom in symbols(*sizes).items() if is_late_name(name)}


def late_dims(*sizes: Size) -> list[Dim]:
    """The same as dims."""
    return [symbol(name, atom.bounds) for name, atom in late_symbols(*sizes).items()]


def is_late(*sizes: Size) -> bool:
    """Whether any of `sizes` depends on data."""
    return any(map(is_late_name, symbols(*sizes)))

"""An op's attributes as a node reports them."""

from __future__ import annotations

from typing import Any

from stagec.ir.graph import Graph
from stagec.ir.op import Op

#: Fields that the op code or the fed ports tell already.
IMPLIED = frozenset({"function", "has_mask", "has_length"})


def reported_settings(op: Op) -> dict[str, Any]:
    """The settings of `op`: sequences are lists, and a body is its name."""
    return {name: _reported(x) for name, x in op.attributes.items() if name not in IMPLIED}


def _reported(value: object) -> object:
    if isinstance(value, Graph):
        return value.name
    return list(value) if isinstance(value, tuple) else value

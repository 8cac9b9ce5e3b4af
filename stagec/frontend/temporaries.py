"""Tells when `x[key] = value` writes a tensor that nothing holds, as `x[i][j] = value` does.

A subscript is a value and no view, so that write would be lost without a trace.
"""

from __future__ import annotations

import opcode
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagec.frontend.tensor import Tensor

_STORES = {opcode.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE")}


class _Probe:
    """Counts the references that the interpreter itself has to the target of an assignment."""

    def __setitem__(self, key: object, counts: list[int]) -> None:
        counts.append(self._count(self))

    @staticmethod
    def _count(target: object) -> int:
        return sys.getrefcount(target)


def _references_of_a_temporary() -> int:
    """Counted anew each time, since a debugger holds references only while it is watching."""
    counts: list[int] = []
    _Probe()[0] = counts
    return counts[0]


def derived(tensor: Tensor) -> Tensor:
    """Marks what a subscript or a method gives, which its user may take for a view."""
    tensor._is_derived = True
    return tensor


def is_temporary(target: Tensor) -> bool:
    """Whether `target` is derived, and held only by the assignment whose `__setitem__` asks."""
    if not hasattr(target, "_is_derived") or sys.getrefcount(target) > _references_of_a_temporary():
        return False
    frame = sys._getframe(1).f_back
    # A direct call holds fewer references, and Python may lend that of a local variable uncounted.
    return (
        frame is not None
        and frame.f_code.co_code[frame.f_lasti] in _STORES
        and not any(value is target for value in frame.f_locals.values())
    )

"""The float64 values behind results that are float32 only because no operand was a float tensor.

`F.sqrt(0.1)` is such a result. Where it meets a float64 tensor, its unrounded value takes its
place. That value belongs to what the tensor holds now, so a write to the tensor ends the link.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from stagec.frontend.lazy.values import Cell
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.emit import emit
from stagec.ir.dtypes import DType
from stagec.ir.ops import Cast

#: In a graph, the identity of this op tells the rounding from a cast that the user asked for.
_ROUNDING = Cast(DType.float32)
_OF_CELLS: WeakKeyDictionary[Cell, Tensor] = WeakKeyDictionary()


def rounded(exact: Tensor) -> Tensor:
    """A float64 tensor as a float32 one, from which `unrounded` gives it back."""
    result = emit(_ROUNDING, exact)
    if result._traced_value is None:
        _OF_CELLS[result._as_cell()] = exact
    return result


def unrounded(x: Tensor) -> Tensor | None:
    """The tensor from which `rounded` made `x`, if it did."""
    value = x._traced_value
    if x._view is not None:  # What it holds may be from before a write to its base.
        return None
    if value is None:
        return None if x._cell is None else _OF_CELLS.get(x._cell)
    return traced(value.operands[0], x._scope) if value.op is _ROUNDING else None

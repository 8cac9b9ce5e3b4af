"""The distance between two run-time integers, where the way they were computed fixes it.

This is how `x[pos : pos + n]` has a known size although `pos` is a tensor.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from stagec.frontend.functions.elementwise import subtract
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.op import View
from stagec.ir.ops import Cast, Constant, DimValue, DynamicSlice, Elementwise, Gather, Reshape

#: How many ops back the search goes, which bounds its time on a long chain of arithmetic.
_DEPTH = 10


class _Sum(NamedTuple):
    """`offset` plus each unknown times its factor."""

    offset: Size
    factors: dict[Hashable, Size]

    def plus(self, other: _Sum, scale: Size) -> _Sum:
        factors = dict(self.factors)
        for unknown, factor in other.factors.items():
            factors[unknown] = dims.add(factors.get(unknown, 0), dims.multiply(factor, scale))
        offset = dims.add(self.offset, dims.multiply(other.offset, scale))
        return _Sum(offset, {unknown: factor for unknown, factor in factors.items() if factor != 0})


_ZERO = _Sum(0, {})


def distance(start: Tensor, stop: Tensor) -> Size | None:
    """`stop - start` for integer scalars as a size, or None if it depends on data."""
    if start._view or stop._view:  # What a view has last read may be out of date.
        start, stop = start._present_value(), stop._present_value()
    if start._traced_value is None or stop._traced_value is None or start.is_buffer:
        return None
    gap = _as_sum(stop._traced_value, _DEPTH).plus(_as_sum(start._traced_value, _DEPTH), -1)
    if gap.factors:
        # A start from an enclosing function has another value in this graph; subtracting finds it.
        difference = subtract(stop, start)._traced_value
        gap = gap if difference is None else _as_sum(difference, _DEPTH)
    return None if gap.factors else gap.offset


def _as_sum(value: Value, depth: int) -> _Sum:
    op = value.op
    if isinstance(op, Constant):
        return _Sum(int(op.evaluate().item()), {})
    if isinstance(op, DimValue):
        return _Sum(op.size, {})
    if isinstance(op, Cast | Reshape) and value.operands[0].dtype.is_integer:
        return _as_sum(value.operands[0], depth)
    if isinstance(op, Elementwise) and op.function in ("add", "subtract", "multiply") and depth:
        left, right = (_as_sum(operand, depth - 1) for operand in value.operands)
        if op.function != "multiply":
            return left.plus(right, 1 if op.function == "add" else -1)
        if not right.factors:
            return _ZERO.plus(left, right.offset)
        if not left.factors:
            return _ZERO.plus(right, left.offset)
    return _Sum(0, {_identity(value, depth): 1})


def _identity(value: Value, depth: int) -> Hashable:
    """Equal for values that are computed alike, such as two spellings of `starts[0]`."""
    repeatable = View | Gather | DynamicSlice | Elementwise | Cast | Constant | DimValue
    if not isinstance(value.op, repeatable) or not depth:
        return value
    return value.op, *(
        _identity(operand, min(depth, _DEPTH // 2) - 1) for operand in value.operands
    )

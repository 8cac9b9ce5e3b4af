"""What can be told about a traced integer scalar from the way it was computed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.op import View

#: How many ops back it looks, which bounds its time on a long chain of arithmetic.
_DEPTH = 10


class Sum(NamedTuple):
    """`offset` plus each unknown times its factor."""

    offset: Size
    factors: dict[Hashable, Size]

    def plus(self, other: Sum, scale: Size) -> Sum:
        factors = dict(self.factors)
        for unknown, factor in other.factors.items():
            factors[unknown] = dims.add(factors.get(unknown, 0), dims.multiply(factor, scale))
        offset = dims.add(self.offset, dims.multiply(other.offset, scale))
        return Sum(offset, {unknown: factor for unknown, factor in factors.items() if factor != 0})


_ZERO = Sum(0, {})


def as_sum(value: Value, depth: int = _DEPTH) -> Sum:
    """`value` as a linear sum. Whatever is not linear in other values counts as an unknown."""
    op = value.op
    if isinstance(op, ops.Constant):
        return Sum(int(op.evaluate().item()), {})
    if isinstance(op, ops.DimValue):
        return Sum(op.size, {})
    if isinstance(op, ops.Cast | ops.Reshape) and value.operands[0].dtype.is_integer:
        return as_sum(value.operands[0], depth)
    if isinstance(op, ops.Elementwise) and op.function in ("add", "subtract", "multiply") and depth:
        left, right = (as_sum(operand, depth - 1) for operand in value.operands)
        if op.function != "multiply":
            return left.plus(right, 1 if op.function == "add" else -1)
        if not right.factors:
            return _ZERO.plus(left, right.offset)
        if not left.factors:
            return _ZERO.plus(right, left.offset)
    return Sum(0, {identity(value, depth): 1})


def identity(value: Value, depth: int = _DEPTH) -> Hashable:
    """Equal for values that are computed alike, such as two spellings of `starts[0]`."""
    selections = View | ops.Gather | ops.DynamicSlice
    repeatable = selections | ops.Elementwise | ops.Cast | ops.Constant | ops.DimValue
    if not isinstance(value.op, repeatable) or not depth:
        return value
    remaining = min(depth, _DEPTH // 2) - 1
    return value.op, *(identity(operand, remaining) for operand in value.operands)

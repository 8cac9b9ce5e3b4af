"""Values with operators, in which decompositions and rewrites are written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stagec.ir import dims
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops.elementwise import Cast, Elementwise
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.reductions import Reduce, Reducer
from stagec.ir.ops.sources import Constant, DimValue, Iota
from stagec.ir.ops.views import Broadcast, Permute, Reshape, Slice

Emit: TypeAlias = Callable[[Op, Sequence[Value]], Value]
Operand: TypeAlias = "Term | float | Dim"


def _operator(function: str, *, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        return self.like(other).map(function, self) if reflected else self.map(function, other)

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value, with the means to add further nodes to its graph.

    Nothing is promoted. Two terms must have one dtype, and a number takes the dtype of the term.
    """

    emit: Emit
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.value.shape)

    def make(self, op: Op, *operands: Term) -> Term:
        """A new node in this term's graph."""
        return Term(self.emit, self.emit(op, [operand.value for operand in operands]))

    def apply(self, op: Op, *others: Term) -> Term:
        """A new node whose first operand is this term."""
        return self.make(op, self, *others)

    def like(self, operand: Operand) -> Term:
        """`operand` as a term; a number or a dim gets this term's dtype."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Dim):
            return self.make(DimValue(operand)).cast(self.dtype)
        return self.make(Constant.scalar(operand, self.dtype))

    def positions(self, axis: int) -> Term:
        """0, 1, 2, ... along `axis`, shaped to broadcast against this term."""
        size = self.shape[axis]
        later_axes = self.rank - 1 - axis % self.rank
        return self.make(Iota(size)).reshape(size, *[1] * later_axes)

    def map(self, function: str, *others: Operand) -> Term:
        """An elementwise function of this term and `others`."""
        return self.apply(Elementwise(function), *map(self.like, others))

    def where(self, condition: Term, otherwise: Operand) -> Term:
        """This term where `condition` holds, else `otherwise`."""
        return condition.apply(Elementwise("where"), self, self.like(otherwise))

    def cast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.apply(Cast(dtype))

    def widen(self) -> Term:
        """This term in the dtype that its arithmetic is carried out in."""
        return self.cast(self.dtype.widened)

    def reshape(self, *shape: Size) -> Term:
        return self if shape == self.shape else self.apply(Reshape(shape))

    def permute(self, *axes: int) -> Term:
        return self.apply(Permute(axes))

    def transpose(self) -> Term:
        """This term with its last two axes swapped."""
        return self.permute(*range(self.rank - 2), self.rank - 1, self.rank - 2)

    def part(self, axis: int, start: Size, count: Size, step: int = 1) -> Term:
        """`count` entries of one axis, from `start` on and `step` apart."""
        starts = replace_axis((0,) * self.rank, axis, start)
        steps = tuple(step if other == axis else 1 for other in range(self.rank))
        return self.apply(Slice(starts, replace_axis(self.shape, axis, count), steps))

    def broadcast(self, *shape: Size) -> Term:
        return self if shape == self.shape else self.apply(Broadcast(shape))

    def reduce(self, reducer: Reducer, *axes: int) -> Term:
        """A reduction that leaves its axes in place with size 1."""
        return self.apply(Reduce(reducer, tuple(sorted(axis % self.rank for axis in axes))))

    def mean(self, *axes: int) -> Term:
        return self.reduce("sum", *axes) / dims.product(self.shape[axis] for axis in axes)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")

    def __neg__(self) -> Term:
        return self.map("negative")

    def __abs__(self) -> Term:
        return self.map("abs")

    def __matmul__(self, other: Term) -> Term:
        return self.apply(MatMul(), other)

    def __invert__(self) -> Term:
        return self.map("bitwise_invert")

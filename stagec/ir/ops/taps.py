"""What the ops that interpolate share. A *tap* is one of the elements that a sample mixes."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.indices import Index
from stagec.ir.op import Batching, View
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType

#: Up to this many taps are added one by one, which leaves the kernel elementwise.
FEW_TAPS = 8


class Stored(View):
    """`x` itself, from memory. No kernel that reads the output computes `x`, or rearranges it."""

    mnemonic = "stored"
    batching = Batching.ELEMENTWISE
    keeps_type = True
    is_internal = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def source_index(self, index: Index, source: Shape) -> Index:
        return index


def cubic_weight(distance: Term, coefficient: float) -> Term:
    """The weight of a tap in Keys's cubic convolution. A NaN stays one."""
    near = ((coefficient + 2) * distance - (coefficient + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * coefficient
    return distance.like(0).where(distance >= 2, near.where(distance <= 1, far))


def clamped(x: Term, low: Size, high: Size) -> Term:
    return x.map("maximum", low).map("minimum", high)


def index_into(places: Term, extent: Size) -> Term:
    """The index of the element of an axis that is nearest to each of the whole numbers `places`."""
    return clamped(places.cast(DType.int64), 0, extent - 1)


def tap_of(table: Term, number: int) -> Term:
    """The part of a table that belongs to one tap. The table's first axis counts the taps."""
    return table.part(0, number, 1).reshape(*table.shape[1:])


def sum_of_taps(count: int, weighted: Callable[[int], Term]) -> Term:
    """`weighted(0) + weighted(1) + ...`"""
    return reduce(Term.__add__, map(weighted, range(count)))

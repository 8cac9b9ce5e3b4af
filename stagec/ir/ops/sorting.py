"""Sorting values, and the two steps in which a CPU's threads share the sort of a long row."""

from __future__ import annotations

from typing import Literal, TypeAlias

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Batching, Category, Composite, Op
from stagec.ir.ops.indexing import Gather
from stagec.ir.ops.reductions import ArgSort
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType

#: What a sorted block holds for each element: its value, one int64 with both its key and its
#: position, or an int64 for each of those two.
EntryForm: TypeAlias = Literal["values", "packed", "pairs"]
#: The bits that a packed entry has for the position.
POSITION_BITS = 30


def form_with_positions(dtype: DType, length: Size) -> EntryForm:
    """The form of the entries that find the order of a row."""
    may_fit = dtype.bits <= 32 and dims.bounds(length)[0] <= 1 << POSITION_BITS
    return "packed" if may_fit else "pairs"


class Sort(Composite):
    """The elements of `x` in the order that `ArgSort` gives its last axis."""

    mnemonic = "sort"
    category = Category.REDUCTION
    batching = Batching.LAST_AXES
    keeps_type = True
    descending: bool = False

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        if x.rank == 0:
            raise ShapeError("a scalar has no axis to sort")
        return x

    def decompose(self, x: Term) -> Term:
        return self.gather(x, x.apply(ArgSort(self.descending, x.shape[-1])))

    @staticmethod
    def gather(x: Term, order: Term) -> Term:
        """Each row of `x` in the `order` of its positions."""
        return x.apply(Gather(0), *map(x.positions, range(x.rank - 1)), order)


class BlockSort(Op):
    """A step in finding the first `count` of the sorted rows of `length`, cut at each `block`."""

    is_sequential = True
    category = Category.REDUCTION
    is_internal = True
    descending: bool
    count: Size
    length: Size
    block: Size
    form: EntryForm

    @property
    def blocks(self) -> Size:
        return dims.ceil_divide(self.length, self.block)

    @property
    def kept(self) -> Size:
        """The most entries that are kept of a block."""
        return self.block if self.count == self.length else dims.minimum(self.count, self.block)

    @property
    def row_size(self) -> Size:
        """The elements that hold the kept entries of all the blocks of a row."""
        if self.form == "values":
            return self.length
        return self.blocks * self.kept * (2 if self.form == "pairs" else 1)

    def check_rows(self, rules: Rules, x: TensorType, size: Size) -> None:
        if x.rank == 0 or x.shape[-1] != size or dims.bounds(self.block)[0] < 1:
            raise ShapeError(f"the rows need {size} elements, and blocks that are not empty")
        if self.form == "values" and self.count != self.length:
            raise ShapeError("values are always sorted in full")
        rules.at_least(self.length, self.count, "more elements are asked for than the axis has")


class SortBlocks(BlockSort):
    """The first `count` entries of each `block` of the last axis of `x`, in order.

    That axis has `length` elements. The order is that of `ArgSort`, and ascends unless
    `descending` is set. `form` says what an entry is: "values", "packed" or "pairs".
    """

    mnemonic = "sort_blocks"

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        self.check_rows(rules, x, self.length)
        if self.form == "values":
            return x
        if self.form == "packed" and form_with_positions(x.dtype, self.length) != "packed":
            raise InvalidTypeError(f"the keys and positions of {x} do not fit one int64")
        return TensorType(DType.int64, (*x.shape[:-1], self.row_size))


class MergeBlocks(BlockSort):
    """The first `count` values or positions of each row, from the `entries` of `SortBlocks`.

    Both ops have the same `descending`, `count`, `length`, `block` and `form`.
    """

    mnemonic = "merge_blocks"

    def infer(self, rules: Rules, entries: TensorType) -> TensorType:
        self.check_rows(rules, entries, self.row_size)
        if self.form != "values" and entries.dtype is not DType.int64:
            raise InvalidTypeError("entries with positions are int64")
        return TensorType(entries.dtype, (*entries.shape[:-1], self.count))

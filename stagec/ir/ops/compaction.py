"""Ops that list positions, for masks and for repeats, and the forms in which a CPU runs them."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Category, Composite, Op
from stagec.ir.ops.indexing import Gather
from stagec.ir.ops.reductions import Scan
from stagec.ir.ops.sources import Iota
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_rank, same_dtype
from stagec.ir.types import TensorType

#: More int64 ends than this would fit no memory.
_MOST_RUNS = 2**36


def _check_runs(rules: Rules, ends: TensorType, count: Size) -> TensorType:
    check_rank(ends, 1, "the ends")
    if ends.dtype is not DType.int64:
        raise InvalidTypeError(f"the ends must be int64, not {ends.dtype}")
    rules.at_least(ends.size, dims.minimum(count, 1), "there is no run for the elements to lie in")
    return TensorType(DType.int64, (count,))


class RunNumbers(Composite):
    """For each of `count` elements, the int64 number of the run that it lies in.

    Run `i` stops before the element `ends[i]`, and those ascend. The last one takes the rest.
    """

    mnemonic = "run_numbers"
    category = Category.LAYOUT
    count: Size

    def infer(self, rules: Rules, ends: TensorType) -> TensorType:
        return _check_runs(rules, ends, self.count)

    def decompose(self, ends: Term) -> Term:
        """A binary search for each element."""
        elements, runs = ends.make(Iota(self.count)), ends.shape[0]

        def clamped(number: Term) -> Term:
            return number.map("maximum", 0).map("minimum", runs - 1)

        found = elements.like(0).broadcast(self.count)
        for bit in reversed(range(int(min(dims.bounds(runs)[1], _MOST_RUNS)).bit_length())):
            further = found + (1 << bit)
            found = further.where(ends.apply(Gather(0), clamped(further - 1)) <= elements, found)
        return clamped(found)


class ListRuns(Op):
    """`RunNumbers`, found by a walk along the `ends`."""

    mnemonic = "list_runs"
    category = Category.LAYOUT
    is_sequential = True
    is_internal = True
    count: Size

    def infer(self, rules: Rules, ends: TensorType) -> TensorType:
        return _check_runs(rules, ends, self.count)


class TruePositions(Composite):
    """The int64 positions of the first `count` true elements of the bool vector `mask`, in order.

    If it has fewer, the last position of `mask` stands for the others.
    """

    mnemonic = "true_positions"
    category = Category.LAYOUT
    count: Size

    def infer(self, rules: Rules, mask: TensorType) -> TensorType:
        check_rank(mask, 1, "the mask")
        if not mask.dtype.is_bool:
            raise InvalidTypeError(f"a mask has the dtype bool, not {mask.dtype}")
        rules.at_least(mask.size, self.count, "more positions are asked for than the mask has")
        return TensorType(DType.int64, (self.count,))

    def decompose(self, mask: Term) -> Term:
        return RunNumbers(self.count).decompose(mask.cast(DType.int64).apply(Scan("sum", 0)))


class PackMask(Op):
    """The bool vector `mask` as bits, in a row of int64 words for each `BLOCK` of its elements.

    The last word of a row counts the bits that are set in the others.
    """

    mnemonic = "pack_mask"
    category = Category.LAYOUT
    is_sequential = True
    is_internal = True

    WORDS = 64
    BLOCK = 64 * WORDS

    def infer(self, rules: Rules, mask: TensorType) -> TensorType:
        TruePositions(0).infer(rules, mask)
        return self.type_for(mask.size)

    @classmethod
    def type_for(cls, length: Size) -> TensorType:
        return TensorType(DType.int64, (dims.ceil_divide(length, cls.BLOCK), cls.WORDS + 1))


class SetBits(Op):
    """`TruePositions` of a mask of `length` elements, from the `bits` that `PackMask` gives."""

    mnemonic = "set_bits"
    category = Category.LAYOUT
    is_sequential = True
    is_internal = True
    count: Size
    length: Size

    def infer(self, rules: Rules, bits: TensorType) -> TensorType:
        packed = PackMask.type_for(self.length)
        same_dtype(bits, packed)
        rules.same_shape(bits.shape, packed.shape, "the bits are those of another mask")
        return TruePositions(self.count).infer(rules, TensorType(DType.bool, (self.length,)))

"""The positions at which a mask is true."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Category, Composite
from stagec.ir.ops.indexing import Gather
from stagec.ir.ops.reductions import Scan
from stagec.ir.ops.sources import Iota
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_rank
from stagec.ir.types import TensorType

#: The running counts of a longer mask would fit no memory.
_LONGEST_MASK = 2**36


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
        """A binary search for each position, among the running counts."""
        counts, ranks = mask.cast(DType.int64).apply(Scan("sum", 0)), mask.make(Iota(self.count))
        last = mask.shape[0] - 1

        def clamped(position: Term) -> Term:
            return position.map("maximum", 0).map("minimum", last)

        found = ranks.like(0).broadcast(self.count)
        longest = int(min(dims.bounds(mask.shape[0])[1], _LONGEST_MASK))
        for bit in reversed(range(longest.bit_length())):
            further = found + (1 << bit)
            found = further.where(counts.apply(Gather(0), clamped(further - 1)) <= ranks, found)
        return clamped(found)

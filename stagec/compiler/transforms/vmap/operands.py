"""What a value of one example becomes in the graph of a batch."""

from __future__ import annotations

from dataclasses import dataclass

from stagec.ir.dims import Shape, Size
from stagec.ir.indices import replace_axis
from stagec.ir.terms import Term


@dataclass(frozen=True)
class Operand:
    """A term whose `axis` runs over the examples, or with None, one that they all share.

    A tensor is batched along axis 0. A buffer cannot be rearranged, so it keeps the caller's axis.
    """

    term: Term
    axis: int | None

    @property
    def is_batched(self) -> bool:
        return self.axis is not None

    @property
    def shape(self) -> Shape:
        """The shape that one example sees."""
        return self.term.shape if self.axis is None else replace_axis(self.term.shape, self.axis)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def aligned(self, rank: int) -> Term:
        """The term in a shape that broadcasts against a batch of examples of this rank."""
        if not self.is_batched:
            return self.term
        return self.term.reshape(self.term.shape[0], *[1] * (rank - self.rank), *self.shape)

    def stacked(self, size: Size) -> Term:
        """The term for each of `size` examples: a shared one is repeated."""
        return self.term if self.is_batched else self.term.broadcast(size, *self.shape)


def batched(term: Term) -> Operand:
    """The operand whose examples lie along the first axis of `term`."""
    return Operand(term, 0)


def move_axis(term: Term, source: int, destination: int) -> Term:
    """`term` with one axis moved, and the others in their order."""
    if source == destination:
        return term
    order = [axis for axis in range(term.rank) if axis != source]
    order.insert(destination, source)
    return term.permute(*order)


def select(condition: Term, chosen: Operand, otherwise: Operand) -> Operand:
    """`chosen` for the examples where the bool vector `condition` holds, else `otherwise`."""
    return batched(chosen.term.where(batched(condition).aligned(chosen.rank), otherwise.term))

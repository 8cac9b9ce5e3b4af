"""What attention means on every target: the keys that a query sees, and the steps on its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.kernel.elemental import Elements
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.compiler.codegen.numerics.elementwise import apply_rounded
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

#: A step on the scores, with its other operands.
_Step = tuple[ops.ScoreStep, list[Value]]


class Scoring:
    """The rules of a `StreamedAttention` for the head at `batch`."""

    def __init__(self, elements: Elements, node: Node, batch: Index) -> None:
        assert isinstance(node.op, ops.StreamedAttention)
        self.elements, self.op, self.batch = elements, node.op, batch
        self.dtype = node.output.dtype
        self.query_count, self.key_count = node.output.shape[-2], node.inputs[1].shape[-1]
        #: The keys that may be read.
        self.filled = elements.indexer.value(self.key_count)
        if self.op.has_length:
            self.filled = elements.broadcast_at(node.inputs[3], batch).to(DType.int64)
        extras = iter(node.inputs[3 + self.op.has_length :])
        self._steps = [
            (step, [next(extras) for _ in range(step.op.facts.arity - 1)])
            for step in map(ops.ScoreStep, self.op.steps)
        ]
        #: A score so far below the largest of its row has no weight.
        self.underflow = 1 - math.log(np.finfo(self.dtype.dtype).smallest_subnormal)

    def visible_keys(self, query: Size) -> Val:
        """How many keys `query` sees. The last query sees all that are filled."""
        if not self.op.causal:
            return self.filled
        later_queries = dims.subtract(dims.subtract(self.query_count, query), 1)
        return (self.filled - self.elements.indexer.value(later_queries)).maximum(0)

    def may_hide_blocks(self, block_keys: int) -> bool:
        """Whether there are several blocks, and the last step replaces scores by a mask."""
        ends_in_mask = bool(self._steps) and self._steps[-1][0].op.function == "where"
        return ends_in_mask and dims.bounds(self.key_count)[1] > block_keys

    def adjust(self, product: Val, query: Size, key: Size, mask: Mask | None = None) -> Val:
        """The score that the steps make of the product of a query and a key."""
        return self._apply(self._steps, product, query, key, mask)

    def may_count(
        self, negligible: Val, query: Size, key: Size, lanes: int = 1, mask: Mask | None = None
    ) -> Val:
        """Whether the final mask lets a score through, or puts in one that is not `negligible`."""
        anything = self.elements.builder.constant(math.inf, self.dtype, lanes)
        score = self._apply(self._steps[-1:], anything, query, key, mask)
        return ~((score < negligible) | score.eq(-math.inf))

    def is_empty(self, total: Val) -> Val:
        """Whether a row whose weights add up to `total` gives zeros."""
        return total.eq(0) if self.op.empty_rows_are_zero else self.filled.eq(0)

    def _apply(
        self, steps: Sequence[_Step], score: Val, query: Size, key: Size, mask: Mask | None
    ) -> Val:
        index = (*self.batch, query, key)
        for step, others in steps:
            operands = [self.elements.broadcast_at(x, index, mask) for x in others]
            operands.insert(step.position, score)
            score = apply_rounded(step.op.function, operands, self.dtype)
        return score

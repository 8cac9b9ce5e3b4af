"""What matmuls and attention mean on every target.

A matmul is a batch of matrix products, and an epilogue of elementwise and layout ops follows it.
For attention, `Scoring` knows the keys that a query sees and the steps on its scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, broadcast_index, unflatten_index
from stagec.ir.op import View

#: A step on the scores, with its other operands.
_Step = tuple[ops.ScoreStep, list[Value]]


class ProductShape:
    """A matmul as a `batch` of products of `rows` by `depth` by `columns`."""

    def __init__(self, node: Node) -> None:
        left, right = node.inputs
        self.node, self.is_packed = node, isinstance(node.op, ops.Packed)
        self._matrices = right.shape[: -3 if self.is_packed else -2]
        # Leading axes along which the right operand stays the same are just more rows.
        *leading, self.columns = node.output.shape
        varying = [axis for axis, size in enumerate(self._matrices) if size != 1]
        # `leading` ends with the axis of the rows, and the right operand's axes align before that.
        unmatched = len(leading) - 1 - len(self._matrices)
        split = unmatched + varying[-1] + 1 if varying else 0
        self.batch, self._row_shape = tuple(leading[:split]), tuple(leading[split:])
        self.rows, self.depth = dims.product(self._row_shape), left.shape[-1]

    def index(self, batch: Index, row: Size, column: Size) -> Index:
        """Where the result has a sum."""
        return (*batch, *unflatten_index(row, self._row_shape), column)

    def left_index(self, batch: Index, row: Size, term: Size) -> Index:
        """Where the left operand has a term of a row."""
        leading = self.index(batch, row, 0)[:-1]
        return (*broadcast_index(leading, self.node.inputs[0].shape[:-1]), term)

    def right_matrix(self, batch: Index) -> Index:
        """The entries of the right operand's index that choose its matrix, or its panels."""
        return broadcast_index(self.index(batch, 0, 0)[:-2], self._matrices)


def follow_epilogue(kernel: Graph, value: Value, index: Index) -> tuple[Value, Index]:
    """The value that `kernel` writes, and the element of it that `value[index]` becomes."""
    readers = kernel.readers()
    while readers[value] and not isinstance(readers[value][0].op, ops.BufferStore):
        reader = readers[value][0]
        if isinstance(reader.op, View):
            index = reader.op.result_index(index, value.shape)
        value = reader.output
    return value, index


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
        self.steps = [
            (step, [next(extras) for _ in range(step.op.facts.arity - 1)])
            for step in map(ops.ScoreStep, self.op.steps)
        ]
        #: A score so far below the largest of its row has no weight.
        self.underflow = 1 - math.log(np.finfo(self.dtype.dtype).smallest_subnormal)

    def visible_keys(self, query: Size) -> Val:
        """How many keys `query` sees. The last query sees all that are filled."""
        if not self.op.causal:
            return self.filled
        later_queries = self.query_count - query - 1
        return (self.filled - self.elements.indexer.value(later_queries)).maximum(0)

    def may_hide_blocks(self, block_keys: int) -> bool:
        """Whether there are several blocks, and the last step replaces scores by a mask."""
        ends_in_mask = bool(self.steps) and self.steps[-1][0].op.function == "where"
        return ends_in_mask and dims.bounds(self.key_count)[1] > block_keys

    def adjust(self, product: Val, query: Size, key: Size, mask: Mask | None = None) -> Val:
        """The score that the steps make of the product of a query and a key."""
        return self._apply(self.steps, product, query, key, mask)

    def may_count(
        self, negligible: Val, query: Size, key: Size, lanes: int = 1, mask: Mask | None = None
    ) -> Val:
        """Whether the final mask lets a score through, or puts in one that is not `negligible`."""
        anything = self.elements.builder.constant(math.inf, self.dtype, lanes)
        score = self._apply(self.steps[-1:], anything, query, key, mask)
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

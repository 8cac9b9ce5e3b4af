"""A matmul as a batch of matrix products, and split-K, through which its sums are written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape, follow_epilogue
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import multiple_of
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Scratch
from stagec.compiler.codegen.gpu.matmul.blocks import BlockPanels
from stagec.compiler.codegen.gpu.matmul.operands import Int4Panels, Operand, Panels, distance
from stagec.compiler.passes.accesses import Variables
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, unflatten_index

_QUANTIZED: dict[type, Callable[[GpuKernel, ProductShape], Panels]] = {
    ops.Int4MatMul: Int4Panels,
    ops.BlockMatMul: BlockPanels,
}


class Problem(ProductShape):
    """The operands of `count` products, whose sums have `dtype`."""

    def __init__(self, kernel: GpuKernel, node: Node) -> None:
        super().__init__(node)
        self.kernel, self.count, self.dtype = kernel, dims.product(self.batch), node.output.dtype
        left, right = node.inputs
        is_narrow = left.dtype.is_half and right.dtype in (left.dtype, DType.int8)
        #: A dtype that holds the elements of both operands exactly.
        self.factor_dtype = left.dtype if is_narrow else self.dtype
        #: The columns that a thread finishes together.
        self.store_width = multiple_of(self.columns, VECTOR_BYTES // self.factor_dtype.itemsize)

        def right_index(batch: Index, n: Size, k: Size) -> Index:
            return (*self.right_matrix(batch), k, n)

        self.left = Operand(kernel, self, left, self.left_index, self.rows)
        self.right = Operand(kernel, self, right, right_index, self.columns)
        if self.is_packed:
            self.right = _QUANTIZED.get(type(node.op), Panels)(kernel, self)

    def is_stored_by_columns(self) -> bool:
        """Whether the epilogue puts the next row nearer in memory than the next column."""
        variables = Variables("m")
        row, column = variables.over((self.rows, self.columns))
        index = self.index(variables.over(self.batch), row, column)
        value, index = follow_epilogue(self.kernel.graph, self.node.output, index)
        offset = flatten_index(index, value.shape)
        return distance(offset, row) < distance(offset, column)


class Sums(NamedTuple):
    """Consecutive sums. With a false mask they lie past an edge, and `place` is clamped."""

    place: Index
    vector: Val
    masks: Sequence[Mask | None]


@dataclass(frozen=True)
class SplitK:
    """`count` blocks share the k of each tile. If they are several, their sums go to `partials`."""

    problem: Problem
    count: Size
    partials: Scratch

    def write(self, split: Size, index: Index, sums: Val) -> None:
        kernel, node = self.problem.kernel, self.problem.node

        def keep() -> None:
            offset = flatten_index((split, *index), (self.count, *node.output.shape))
            kernel.indexer.store(kernel.scratch(self.partials), offset, sums, None)

        def finish() -> None:
            kernel.write_from(node, index, sums, None)

        if isinstance(self.count, int):
            (finish if self.count == 1 else keep)()
        else:
            kernel.builder.branch(kernel.value(self.count) > 1, keep, finish)

    def write_all(self, split: Size, vectors: Sequence[Sums]) -> None:
        """Evaluates all the epilogues first, as their loads could not pass a store or a branch."""
        kernel, output = self.problem.kernel, self.problem.node.output
        if self.count == 1:
            for index, sums, _ in vectors:
                kernel.elements.given[output] = sums
                kernel.elements.at(*follow_epilogue(kernel.graph, output, index))
        for index, sums, masks in vectors:
            with kernel.masked(*masks):
                self.write(split, index, sums)

    def emit_reduction(self, gate: Size) -> None:
        """A launch that adds the splits in their order, so that every run gives the same bits."""
        problem, kernel, output = self.problem, self.problem.kernel, self.problem.node.output
        kernel.new_launch(gate)
        width, size = math.gcd(problem.store_width, 4), output.type.size
        with kernel.thread_per_element((size // width,)) as (number,):
            *leading, j = unflatten_index(number, (*output.shape[:-1], problem.columns // width))
            columns = kernel.indexer.vector_variable(problem.columns, j, width)
            first = kernel.scratch(self.partials, number * width)

            def add(split: Val, sums: list[Val]) -> list[Val]:
                partial_sums = kernel.pointer(first, kernel.variable(self.count, split) * size)
                return [sums[0] + partial_sums.load(width)]

            (sums,) = kernel.builder.fold(1, kernel.value(self.count), [first.load(width)], add)
            kernel.write_from(problem.node, (*leading, columns), sums, None)

"""Finds the operands that a kernel reads across their memory, as a transpose does."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.kernel.axes import count_of, index_along, with_axes
from stagec.compiler.codegen.kernel.base import KernelBase
from stagec.compiler.codegen.kernel.reads import Reads
from stagec.compiler.schedule.accesses import stride_of
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.indices import Index
from stagec.ir.op import View


class Crossing(NamedTuple):
    """An operand that is contiguous along the domain's `axis`, and has `stride` along its last."""

    value: Value
    axis: int
    stride: Size


class TileAxes:
    """The domain as matrices. `crossing` is contiguous down them, and the result across them."""

    def __init__(self, reads: Reads, crossing: Crossing) -> None:
        self.reads, self.shape = reads, reads.domain.shape
        after = reads.axes.index(crossing.axis) + 1
        self.row_axes = reads.inner_run(reads.axes[:after])
        self.column_axes = reads.inner_run(reads.axes[after:])
        self._outer = [axis for axis in reads.axes if axis not in self.row_axes + self.column_axes]
        self.matrices, self.rows, self.columns = (
            count_of(self.shape, axes) for axes in (self._outer, self.row_axes, self.column_axes)
        )

    def point(self, matrix: Size, row: Size, column: Size) -> Index:
        """An element's index in the domain."""
        index = index_along(self.shape, self._outer, matrix)
        index = with_axes(index, self.shape, self.row_axes, row)
        return with_axes(index, self.shape, self.column_axes, column)


def find_crossings(kernel: KernelBase, reads: Reads) -> list[Crossing]:
    """The operands to turn around. All are contiguous along the same axis."""
    graph, axes, variables = kernel.graph, reads.axes, reads.domain.index
    if len(axes) < 2 or reads.has_margins:
        return []
    used = [value for node in graph.nodes if not isinstance(node.op, View) for value in node.inputs]
    found = []
    for value in dict.fromkeys([*used, *graph.results]):
        if not reads.follows_domain(value):
            continue
        if address := kernel.elements.address(value, reads.index_of(value)):
            *strides, last = [stride_of(address[1], variables[axis]) for axis in axes]
            if 1 in strides and None not in strides and last not in (None, 0, 1, -1):
                assert last is not None
                found.append(Crossing(value, axes[strides.index(1)], last))
    return [crossing for crossing in found if crossing.axis == found[0].axis]

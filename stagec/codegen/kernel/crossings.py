"""Finds the operands that a kernel reads across their memory, as a transpose does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.codegen.kernel.base import KernelBase
from stagec.codegen.kernel.reads import Reads
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.op import View
from stagec.schedule.accesses import stride_of


class Crossing(NamedTuple):
    """An operand that is contiguous along the domain's `axis`, and has `stride` along its last."""

    value: Value
    axis: int
    stride: Size


def find_crossings(kernel: KernelBase, reads: Reads, axes: Sequence[int]) -> list[Crossing]:
    """The operands to turn around. All are contiguous along the same axis."""
    graph, variables = kernel.graph, reads.domain.index
    # Under these ops, a part of a tile might lie outside its operand.
    if len(axes) < 2 or any(isinstance(n.op, ops.Pad | ops.Concat) for n in graph.nodes):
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

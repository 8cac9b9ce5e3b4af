"""Which values can be computed when the weights are bound, and their layout for matmuls."""

from __future__ import annotations

from typing import NamedTuple

from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget, GpuTarget, Target


def known_at_binding(graph: Graph) -> set[Value]:
    """The weights and constants, and what follows from them without taking more memory."""
    known: set[Value] = set()
    for node in graph.nodes:
        is_derived = node.inputs and known.issuperset(node.inputs) and _is_worth_storing(node)
        if is_derived or isinstance(node.op, ops.Weight | ops.Constant):
            known.add(node.output)
    return known


def _is_worth_storing(node: Node) -> bool:
    storable = View | ops.Pointwise | ops.Cast | ops.Reduce | ops.Concat | ops.Pad
    if not isinstance(node.op, storable) or node.op.symbolic_sizes:
        return False
    if not all(value.type.is_static for value in node.inputs):
        return False
    read = sum(int(value.type.nbytes) for value in node.inputs)
    return int(node.output.type.nbytes) <= read


def panel_width(target: CpuTarget, accumulator: DType) -> int:
    """The columns of one panel of a matmul: two vectors of its sums."""
    return 2 * target.lanes(accumulator)


class PackedWeight(NamedTuple):
    """The right operand of a matmul: the `op` that reads its `panels`, and each column's factor."""

    op: ops.Packed
    panels: Term
    scales: Term | None = None


def packed_matmul(left: Term, right: Term, accumulator: DType, target: Target) -> Term:
    """`left @ right`, for a `right` that binding knows."""
    op, panels, _ = packed_weight(right, accumulator, target)
    return left.apply(op, panels)


def packed_weight(right: Term, accumulator: DType, target: Target) -> PackedWeight:
    """`right` in panels.

    On a GPU a row of a panel is one thread's load, so a warp reads the panel in a single run.
    """
    if isinstance(target, GpuTarget):
        width = target.vector_bytes // right.dtype.itemsize
    else:
        lanes = target.lanes(accumulator)
        # One or three vectors of columns would leave too much of an ordinary panel empty.
        vectors = int(dims.ceil_divide(right.shape[-1], lanes))
        width = vectors * lanes if vectors in (1, 3) else panel_width(target, accumulator)
    op = ops.PackedMatMul(int(right.shape[-1]), accumulator)
    return PackedWeight(op, pack_panels(right, width))


def pack_panels(matrices: Term, width: int) -> Term:
    """`[..., depth, columns]` as `[..., panels, depth, width]`, filled up with zeros."""
    *batch, depth, columns = matrices.shape
    spare = dims.round_up(columns, width) - columns
    padding = ops.Pad((0,) * matrices.rank, (*[0] * (matrices.rank - 1), spare))
    panels = matrices.apply(padding, matrices.like(0))
    panels = panels.reshape(*batch, depth, dims.ceil_divide(columns, width), width)
    return panels.permute(*range(len(batch)), len(batch) + 1, len(batch), len(batch) + 2)

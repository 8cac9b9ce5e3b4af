"""Which values can be computed when the weights are bound, and their layout for matmuls."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.passes.patterns import behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType
from stagec.runtime.target import CpuTarget, GpuTarget, Target

#: The bytes up to which a product of weights, such as a low-rank update, is stored.
_LARGEST_PRODUCT = 64 << 20


class Asserted(Op):
    """Gives its first operand, which binding computes, and fails if its second, a bool, is false.

    `prepare.py` turns it into a check within the same step, so the dialect has no such op.
    """

    @property
    def name(self) -> str:
        return "asserted"

    def infer(self, rules: Rules, stored: TensorType, holds: TensorType) -> TensorType:
        return stored


def known_at_binding(graph: Graph) -> set[Value]:
    """The weights and constants, their products, and what follows without taking more memory."""
    known: set[Value] = set()
    for node in graph.nodes:
        # A sum is small, even if its terms are widened first.
        is_sum = isinstance(node.op, ops.Reduce)
        sources = [behind(x, ops.Cast) if is_sum else x for x in node.inputs]
        is_derived = sources and known.issuperset(sources) and _is_worth_storing(node)
        if is_derived or isinstance(node.op, ops.Weight | ops.Constant | Asserted):
            known.add(node.output)
    return known


def _is_worth_storing(node: Node) -> bool:
    storable = View | ops.Pointwise | ops.Cast | ops.Reduce | ops.Concat | ops.Pad | ops.MatMul
    if not isinstance(node.op, storable) or node.op.symbolic_sizes:
        return False
    if not all(value.type.is_static for value in node.inputs):
        return False
    if isinstance(node.op, ops.MatMul):
        return int(node.output.type.nbytes) <= _LARGEST_PRODUCT
    read = sum(int(value.type.nbytes) for value in node.inputs)
    if isinstance(node.op, ops.Cast):  # A weight that is rounded may be widened again.
        read = max(read, int(behind(node.inputs[0], ops.Cast).type.nbytes))
    return int(node.output.type.nbytes) <= read


def panel_width(target: CpuTarget, accumulator: DType) -> int:
    """The columns of one panel of a matmul: two vectors of its sums."""
    return 2 * target.lanes(accumulator)


def width_for_columns(target: CpuTarget, accumulator: DType, columns: Size) -> int:
    """The same, unless one or three vectors of `columns` would leave much of a panel empty."""
    lanes = target.lanes(accumulator)
    vectors = dims.ceil_divide(columns, lanes)
    return int(vectors) * lanes if vectors in (1, 3) else panel_width(target, accumulator)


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
        width = width_for_columns(target, accumulator, right.shape[-1])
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

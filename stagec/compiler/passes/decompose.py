"""Expands composite ops, and brings the rest into the forms that the kernel generators cover."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from stagec.compiler.passes.channels_last import keep_channels_last
from stagec.compiler.passes.patterns import behind, moved, moves_behind
from stagec.compiler.passes.rewrite import Replacement, Rewriter, rewrite
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Composite, View
from stagec.ir.ops.convolution import Sliding
from stagec.ir.ops.linalg import accumulator_for, can_multiply
from stagec.ir.ops.reductions import identity_of
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.scopes import outer_sizes, taking

#: A kernel may have to read every part of a concat for each element, so wide ones become trees.
_MOST_CONCAT_PARTS = 8
#: A scatter that may combine more updates than this in one place carries its totals in float64.
_MOST_FLOAT32_UPDATES = 256
#: Sorting one index of a scatter takes about as long as widening and narrowing this many elements.
_SORTING_COST = 256
#: Up to this many indices are cheap enough to sort even if the tensor turns out to be small.
_FEW_PICKS = 4096


def decompose(entry: Graph, for_tensor_cores: bool = False) -> Graph:
    """Leaves no composite, no matmul without an accumulator, and no op on statically empty tensors.

    With `for_tensor_cores`, each `MayRound` rounds to float16. Otherwise it does nothing.
    """
    expanded = rewrite(rewrite(entry, partial(_expand, for_tensor_cores)), _legalize)
    winograd = ops.WinogradConv | ops.IntegerWinogradConv
    on_images = Sliding | winograd | ops.DepthwiseConv | ops.PhasedConv
    has_images = any(isinstance(node.op, on_images) for node in entry.all_nodes())
    return keep_channels_last(expanded) if has_images else expanded


def _expand(for_tensor_cores: bool, rewriter: Rewriter, node: Node) -> Replacement:
    match node.op:
        case ops.MayRound() if for_tensor_cores:
            return rewriter.term(node.inputs[0]).cast(DType.float16).cast(node.output.dtype)
        case Composite():
            expansion: Term = node.op.decompose(*rewriter.operands(node))
            return expansion
        case ops.Kernel(body, prefix, ties) | ops.Prepare(body, prefix, ties):
            # A `ModelGraph` may have been fused already. That is decided afresh.
            sizes = tuple(outer_sizes(body))
            graph = taking(rewriter.successors[body], sizes) if sizes else rewriter.successors[body]
            call = ops.Call(graph, prefix, ties, sizes)
            return rewriter.make(call, *rewriter.operands(node))
    return None


def _legalize(rewriter: Rewriter, node: Node) -> Replacement:
    op, operands = node.op, rewriter.operands(node)
    if not operands or op.graphs or len(node.outputs) != 1:
        return None
    x, output = operands[0], node.output

    def filled(number: float) -> Term:
        return x.make(ops.Constant.scalar(number, output.dtype)).broadcast(*output.shape)

    match op:
        case ops.Scatter(_, "add" | "multiply") if (wide := _totals_dtype(node)) is not x.dtype:
            return _scatter_in(wide, op, *operands)
        case ops.Indexed():  # It stays even if it is empty, so that its indices are checked.
            return None
        case _ if 0 in output.shape:
            return filled(0)
        case ops.Reduce(reducer) if 0 in x.shape:
            return filled(identity_of(reducer, x.dtype))
        case ops.Reduce(reducer, axes) if not isinstance(op, ops.PartialReduce):
            long_axes = [axis for axis in axes if x.shape[axis] != 1]
            return x.reduce(reducer, *long_axes) if long_axes else x
        case ops.Pad() if 0 in x.shape:
            return operands[1].broadcast(*output.shape)
        case ops.Concat(axis):
            return _concat([part for part in operands if 0 not in part.shape], axis)
        case ops.MatMul():
            return filled(0) if x.shape[-1] == 0 else _matmul(x, operands[1], output.dtype)
    return None


def _concat(parts: Sequence[Term], axis: int) -> Term:
    while len(parts) > _MOST_CONCAT_PARTS:
        starts = range(0, len(parts), _MOST_CONCAT_PARTS)
        parts = [_concat(parts[start : start + _MOST_CONCAT_PARTS], axis) for start in starts]
    return parts[0].apply(ops.Concat(axis), *parts[1:])


def _matmul(left: Term, right: Term, dtype: DType) -> Term:
    """`left @ right` as a `dtype`, by a matmul that names its accumulator and widens operands."""
    accumulator = accumulator_for(dtype)
    if right.shape[-1] == 1 and dims.always_equal(left.shape[-1], right.shape[-2]):
        # One column would fill a single lane of each register tile.
        row = right.cast(accumulator).reshape(*right.shape[:-2], 1, right.shape[-2])
        return (left.cast(accumulator) * row).reduce("sum", -1).cast(dtype)
    left, right = _unwidened(left, accumulator), _unwidened(right, accumulator)
    return left.apply(ops.MatMul(accumulator), right).cast(dtype)


def _unwidened(factor: Term, accumulator: DType) -> Term:
    """`factor` without the program's own cast to `accumulator`, if a matmul can do that itself.

    The cast may lie behind views and padding, as it does for the windows of a convolution.
    """
    value, moves = moves_behind(factor.value, View, ops.Pad)
    if value.op != ops.Cast(accumulator) or not can_multiply(value.operands[0].dtype, accumulator):
        return factor
    return moved(Term(factor.emit, value.operands[0]), moves)


def _totals_dtype(scatter: Node) -> DType:
    """The dtype in which a scatter's updates to one place combine without drifting."""
    dtype, indices = scatter.output.dtype, scatter.inputs[2:]
    picks = list(Rules().broadcast(*(index.shape for index in indices)))
    for index in indices:
        long_axes = [axis for axis in range(-len(index.shape), 0) if index.shape[axis] != 1]
        if len(long_axes) == 1 and isinstance(behind(index, ops.Reshape).op, ops.Iota):
            picks[long_axes[0]] = 1  # Picks that differ along this axis go to different places.
    most = dims.bounds(dims.product(picks))[1]
    if not dtype.is_float or most <= 1:
        return dtype
    return dtype.widened if most <= _MOST_FLOAT32_UPDATES else DType.float64


def _scatter_in(wide: DType, op: ops.Scatter, x: Term, updates: Term, *indices: Term) -> Term:
    """The scatter `op`, combining its updates in the dtype `wide`.

    If it updates few places, only those are gathered and widened. It then ends in a plain scatter
    into `x`, which a loop can make in place.
    """
    picks = Rules().broadcast(*(index.shape for index in indices))
    most_picks = dims.bounds(dims.product(picks))[1]
    fewest, most = dims.bounds(x.value.type.size)
    assumed_size = most if most_picks <= _FEW_PICKS else fewest
    if most_picks * _SORTING_COST >= assumed_size:
        return x.cast(wide).apply(op, updates.cast(wide), *indices).cast(x.dtype)
    axis, end = op.axis, op.axis + len(indices)
    slots = _first_equal(_places(indices, x.shape[axis:end], picks))
    flat = (*x.shape[:axis], *slots.shape, *x.shape[end:])
    old = x.apply(ops.Gather(axis), *indices)
    totals = old.reshape(*flat).cast(wide).apply(op, updates.reshape(*flat).cast(wide), slots)
    new = totals.apply(ops.Gather(axis), slots).cast(x.dtype).reshape(*old.shape)
    return x.apply(ops.Scatter(axis, "replace"), new, *indices)


def _places(indices: Sequence[Term], extents: Shape, picks: Shape) -> Term:
    """A vector with the row-major position that each pick has in the indexed axes."""
    places = indices[0].make(ops.Constant.scalar(0, DType.int64))
    for index, extent in zip(indices, extents, strict=True):
        places = places * extent + index.cast(DType.int64).map("remainder", extent)
    return places.broadcast(*picks).reshape(dims.product(picks))


def _first_equal(keys: Term) -> Term:
    """For each element of a vector, the position of the first one that equals it."""
    ranks, order = keys.positions(0), keys.apply(ops.ArgSort(False, *keys.shape))
    ordered = keys.apply(ops.Gather(0), order)
    is_first = ordered.map("not_equal", ordered.apply(ops.Gather(0), ranks - 1))
    run_starts = ranks.where(is_first, 0).apply(ops.Scan("max", 0))
    firsts = order.apply(ops.Gather(0), run_starts)
    return ranks.apply(ops.Scatter(0, "replace"), firsts, order)

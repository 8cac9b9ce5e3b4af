"""Chooses the kernels of each sort on a CPU, and cuts long rows into blocks that threads share.

A sort of values then moves the values themselves, with no positions and no gather.
"""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op
from stagec.ir.ops.sorting import POSITION_BITS, EntryForm, form_with_positions
from stagec.ir.ops.terms import Term

_ENOUGH_TASKS = 64
#: Blocks have at least so many elements, or finding where to cut them would outweigh merging them.
_LEAST_BLOCK: dict[EntryForm, int] = {"values": 8192, "packed": 4096, "pairs": 2048}
#: Blocks are this many times longer if only their first few entries are wanted.
_SELECTING_GAIN = 4
#: Blocks begin at a multiple of this, which is a whole number of vectors on every CPU.
_BLOCK_ALIGNMENT = 64


def split_sorts(entry: Graph) -> Graph:
    """Replaces each `Sort`, and each `ArgSort` of few long rows, by `SortBlocks` and a merge."""
    argsorts = cache(_argsorts)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Sort | ops.ArgSort) or 0 in node.output.shape:
            return None
        (x,) = rewriter.operands(node)
        if isinstance(op, ops.ArgSort):
            return _positions(rewriter, x, op)
        argsort = ops.ArgSort(op.descending, x.shape[-1])
        if (argsort, node.inputs[0]) in argsorts(rewriter.old):
            # The positions are needed anyway, and a gather costs less than a second sort.
            return op.gather(x, _positions(rewriter, x, argsort))
        return _in_blocks(x, op.descending, x.shape[-1], "values")

    return rewrite_if_any(entry, ops.Sort | ops.ArgSort, rule)


def _argsorts(graph: Graph) -> set[tuple[Op, Value]]:
    return {(node.op, node.inputs[0]) for node in graph.nodes if isinstance(node.op, ops.ArgSort)}


def _positions(rewriter: Rewriter, x: Term, op: ops.ArgSort) -> Term:
    form, longest = form_with_positions(x.dtype, x.shape[-1]), 1 << POSITION_BITS
    if form == "packed" and dims.bounds(x.shape[-1])[1] > longest:
        reason = "a dynamic axis is too long for argsort or top_k, so give it a fixed size"
        rewriter.make(ops.CheckSizes(longest, False, x.shape[-1], reason, False))
    if _block(x.shape, op.count, form) is None:
        return x.apply(op)
    return _in_blocks(x, op.descending, op.count, form)


def _in_blocks(x: Term, descending: bool, count: Size, form: EntryForm) -> Term:
    length, block = x.shape[-1], _block(x.shape, count, form)
    if block is None:
        return x.apply(ops.SortBlocks(descending, count, length, dims.maximum(length, 1), form))
    entries = x.apply(ops.SortBlocks(descending, count, length, block, form))
    return entries.apply(ops.MergeBlocks(descending, count, length, block, form))


def _block(shape: Shape, count: Size, form: EntryForm) -> Size | None:
    """The length of the blocks that give a sort enough tasks. None if its rows stay whole."""
    *rows, length = shape
    least = _LEAST_BLOCK[form] * (1 if count == length else _SELECTING_GAIN)
    wanted = dims.ceil_divide(_ENOUGH_TASKS, dims.maximum(dims.product(rows), 1))
    if min(dims.bounds(wanted)[1], dims.bounds(length // least)[1]) <= 1:
        return None
    blocks = dims.maximum(dims.minimum(wanted, length // least), 1)
    return dims.round_up(dims.maximum(dims.ceil_divide(length, blocks), 1), _BLOCK_ALIGNMENT)

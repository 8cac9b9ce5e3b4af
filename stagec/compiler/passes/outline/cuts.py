"""Finds where a graph can be cut for free: at the values that its kernels would store anyway.

This predicts what fusion will do, and errs towards fewer cuts. A missed cut only makes blocks
coarser, and a needless one costs nothing unless a block ends there. A value is called *free* if it
is so cheap that each block which reads it can compute its own copy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from stagec.compiler.passes.patterns import (
    CHEAP,
    behind,
    epilogue_ends,
    has_effect,
    is_contraction,
    is_parameter,
    load_deadlines,
    operands_of,
    widens,
)
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Composite, View

STORED = (ops.Weight, ops.Constant)
#: A body has to spare the compiler this many nodes.
LEAST_SAVING = 16
#: Blocks without a contraction would fuse with each other, so only a long run of them is shared.
FEWEST_LIGHT_SITES = 12
#: A matmul reads through these, and takes what lies behind them from memory.
_READ_THROUGH = (ops.Reshape, ops.Cast, ops.Pad)
_PREPARED = (View, ops.Elementwise, ops.Cast, ops.Reduce, ops.Concat, ops.Pad, Composite)
_MASKING = (ops.Elementwise, ops.Cast, ops.Iota, ops.DimValue)
#: This bounds the nodes that are copied for one use of a value, and so keeps the pass linear.
_MOST_NODES = 96


def may_repeat(graph: Graph) -> bool:
    """A quick test: whether the graph is large enough, and has like contractions or weights."""
    if len(graph.nodes) <= LEAST_SAVING:
        return False
    weights = Counter(node.output.type for node in graph.nodes if is_parameter(node.op))
    return _has_like_contractions(graph) or max(weights.values(), default=0) >= FEWEST_LIGHT_SITES


def _has_like_contractions(graph: Graph) -> bool:
    contractions = (node for node in graph.nodes if is_contraction(node.op))
    types = [tuple([value.type._key for value in node.inputs]) for node in contractions]
    return len(set(types)) < len(types)


def is_stored(value: Value) -> bool:
    """Whether `value` is a weight or a constant."""
    return value.node is not None and isinstance(value.node.op, STORED)


def find_roots(graph: Graph) -> dict[Node, bool]:
    """The nodes that end a piece, in order, each with whether it is a cut. No node may be dead.

    Every other node feeds just one of these roots, or is free and may feed many, so it can be
    computed just before its root. A root that is no cut is a result of the graph that follows from
    weights alone, which its readers must still see as such in order to pack it.
    """
    free, results, deadlines = _free_values(graph), set(graph.results), _deadlines(graph)
    stored = _stored_around_contractions(graph, free)
    unfused = _stored_though_cheap(graph) | _read_only_widened(graph, free)
    if not _has_like_contractions(graph):
        stored |= _made_with_weights(graph, free)
    roots: dict[Node, bool] = {}
    # For each value, the positions of the first and the last root that it lies under.
    spans: dict[Value, tuple[int, int]] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        first = last = position
        if len(node.outputs) != 1 or isinstance(node.op, ops.Nested):
            roots[node] = True
        elif (value := node.outputs[0]) in results:
            roots[node] = value not in free or not free[value].is_known
            last = position if roots[node] else spans.get(value, (first, last))[1]
        else:
            first, last = spans[value]
            is_free = value in free and (free[value].is_known or value not in unfused)
            is_fused = is_free or (first == last and value not in stored)
            if not is_fused or last > deadlines.get(value, last):
                roots[node], first, last = True, position, position
        for value in node.inputs:
            span = spans.get(value)
            spans[value] = (min(span[0], first), max(span[1], last)) if span else (first, last)
    return dict(reversed(roots.items()))


def _stored_around_contractions(graph: Graph, free: Mapping[Value, _Copy]) -> set[Value]:
    """What matmuls and convolutions read from memory, and what their epilogues write there."""
    tiled = [node for node in graph.nodes if is_contraction(node.op) and _is_tiled(node)]
    stored = epilogue_ends(graph, [node.output for node in tiled])
    for node in tiled:
        if isinstance(node.op, ops.MatMul | ops.Convolution | ops.TransposedConvolution):
            value = behind(node.inputs[0], *_READ_THROUGH)
            # A matmul without a weight may become attention, which fuses cheap operands.
            right = free.get(behind(node.inputs[1], View, ops.Cast))
            has_weight = right is not None and right.is_known
            is_read = has_weight and not isinstance(value.op, ops.DynamicSlice)
            if is_contraction(value.op) or (is_read and not _is_softmax(value)):
                stored.add(value)
    fused = {node.inputs[0] for node in graph.nodes if _continues_epilogue(node)}
    fused.update(node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.BufferWrite))
    return stored - fused


def _made_with_weights(graph: Graph, free: Mapping[Value, _Copy]) -> set[Value]:
    """Cuts for layers without contractions, which would otherwise fuse. Each costs a store."""
    readers = (node for node in graph.nodes if any(is_parameter(x.op) for x in node.inputs))
    return {value for node in readers for value in node.outputs if value not in free}


def _is_tiled(contraction: Node) -> bool:
    """Whether it stays a matmul. Others become reductions, which fuse with what they read."""
    if isinstance(contraction.op, ops.Convolution | ops.TransposedConvolution):
        return contraction.op.groups == 1
    return contraction.output.shape[-1] != 1


def _continues_epilogue(node: Node) -> bool:
    """Whether a kernel may store the operand permuted, or never, as the scores of attention."""
    op = node.op
    is_peak = isinstance(op, ops.Reduce) and op.reducer == "max"
    return is_peak or isinstance(op, ops.Permute | ops.Softmax)


def _is_softmax(value: Value) -> bool:
    """Whether `value` may be the middle of an attention that is yet to be recognized."""
    value = behind(value, ops.MayRound)
    parts = operands_of(value, "divide") or operands_of(value, "multiply")
    return isinstance(value.op, ops.Softmax) or any(operands_of(part, "exp") for part in parts)


def _stored_though_cheap(graph: Graph) -> set[Value]:
    """The indices that are checked, and the operands of calls, branches and loops."""
    sources = {
        behind(value, View)
        for node in graph.nodes
        if node.op.may_fail
        for value in node.inputs
        if value.dtype.is_integer or isinstance(node.op, ops.Nested)
    }
    return {value for value in sources if not isinstance(value.op, ops.BufferLoad)}


def _read_only_widened(graph: Graph, free: Mapping[Value, _Copy]) -> set[Value]:
    """The widened forms of tensors that nothing reads as they are.

    A cut after the cast lets a first layer, whose input has 16 bits, look like those after it.
    """
    readers = graph.readers()
    casts = (node for node in graph.nodes if widens(node) and node.inputs[0].dtype.is_half)
    alone = (node for node in casts if len(readers[node.inputs[0]]) == 1)
    return {node.output for node in alone if node.inputs[0] not in free}


def _deadlines(graph: Graph) -> dict[Value, int]:
    """For a value that must be made before some write or check: the position of that node."""
    if not any(map(has_effect, graph.nodes)):
        return {}
    deadlines = load_deadlines(graph, lambda reader, _: not is_contraction(reader.op))
    next_effect = len(graph.nodes)
    for position, node in reversed(list(enumerate(graph.nodes))):
        if has_effect(node):
            next_effect = position
        elif node.op.may_fail:  # This may only make a load's deadline earlier.
            deadlines.update(dict.fromkeys(node.outputs, next_effect))
    return deadlines


class _Copy(NamedTuple):
    """What it takes to make a value anew."""

    nodes: int
    #: The instructions for each element. Infinite where a tensor is read.
    cost: float
    #: Whether binding can compute it, from weights and constants alone.
    is_known: bool


def _free_values(graph: Graph) -> dict[Value, _Copy]:
    """The weights and the work on them alone, views, loads, widening casts and cheap masks."""
    found: dict[Value, _Copy] = {}
    for node in graph.nodes:
        copy = _copy_of(node, found)
        if copy is not None and copy.nodes <= _MOST_NODES:
            found[node.output] = copy
    return found


def _copy_of(node: Node, found: Mapping[Value, _Copy]) -> _Copy | None:
    op = node.op
    if isinstance(op, STORED):
        return _Copy(1, 0 if op.type.size == 1 else math.inf, True)
    nodes, is_known = 1, bool(node.inputs)
    cost: float = op.facts.cost if isinstance(op, ops.Elementwise) else 0
    for value in node.inputs:
        if copy := found.get(value):
            nodes += copy.nodes
            cost += copy.cost
            is_known &= copy.is_known
        else:
            cost += 0 if value.type.size == 1 else math.inf
            is_known = False
    if is_known and _is_prepared(node):
        return _Copy(nodes, cost, True)
    is_mask = cost <= CHEAP and isinstance(op, _MASKING)
    if widens(node) or is_mask or isinstance(op, View | ops.BufferLoad):
        return _Copy(nodes, cost, False)
    return None


def _is_prepared(node: Node) -> bool:
    if not isinstance(node.op, _PREPARED) or is_contraction(node.op):
        return False
    type = node.output.type
    read = sum(int(value.type.nbytes) for value in node.inputs)
    return type.is_static and (type.size == 1 or int(type.nbytes) <= read)

"""Finds how far the elementwise work reaches that a matmul's kernel can take in after it."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.activations import Activation

_LONGEST_EPILOGUE = 48


def epilogue_ends(graph: Graph, starts: Iterable[Value]) -> set[Value]:
    """For each of `starts`: the last computed value through which all its uses pass one-to-one."""
    readers, results = graph.readers(), set(graph.results)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    ends = (_epilogue_end(start, graph, readers, positions, results) for start in starts)
    return {end for end in ends if end is not None}


def _epilogue_end(
    value: Value,
    graph: Graph,
    readers: Mapping[Value, Sequence[Node]],
    positions: Mapping[Node, int],
    results: set[Value],
) -> Value | None:
    end = None
    waiting: list[int] = []
    for _ in range(_LONGEST_EPILOGUE):
        if value in results or not all(_is_one_to_one(node, value) for node in readers[value]):
            break
        for position in {positions[node] for node in readers[value]}.difference(waiting):
            heapq.heappush(waiting, position)
        if not waiting:
            break
        value = graph.nodes[heapq.heappop(waiting)].output
        if not waiting and not isinstance(value.op, View):
            end = value
    return end


def _is_one_to_one(reader: Node, value: Value) -> bool:
    if isinstance(reader.op, ops.Pointwise | ops.Cast | ops.MayRound | ops.Relu | Activation):
        return reader.output.shape == value.shape
    return isinstance(reader.op, View) and reader.op.is_rearrangement

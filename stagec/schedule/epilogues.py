"""Finds the work that belongs with its producer, though its reader could take it in as well.

Fusion goes from readers to producers, so by itself it would put a matmul's bias into the norm that
follows, or leave a permute to a matmul that then has to copy its rows.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.schedule.accesses import CONTRACTIONS

_LONGEST_EPILOGUE = 48


def epilogue_ends(graph: Graph) -> set[Value]:
    """For each contraction: the last computed value through which all its uses pass one-to-one."""
    readers, results = graph.readers(), set(graph.results)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    starts = [node.output for node in graph.nodes if isinstance(node.op, CONTRACTIONS)]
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
    if isinstance(reader.op, ops.Elementwise | ops.Cast):
        return reader.output.shape == value.shape
    return isinstance(reader.op, View) and reader.op.is_rearrangement


def best_stored_rearranged(graph: Graph) -> set[Value]:
    """The permuted values that their producer can store so, at no cost: its rows stay whole."""
    readers = graph.readers()
    is_permuted: dict[Value, bool] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, (*CONTRACTIONS, ops.Elementwise)):
            is_permuted[node.output] = False
        elif isinstance(op, ops.Reshape | ops.Permute):
            (source,) = node.inputs
            keeps_rows = isinstance(op, ops.Reshape) or op.axes[-1] == len(op.axes) - 1
            is_own = len(readers[source]) == 1 and source not in graph.results
            if source in is_permuted and keeps_rows and is_own:
                is_permuted[node.output] = is_permuted[source] or isinstance(op, ops.Permute)
    return {value for value, permuted in is_permuted.items() if permuted}

"""Finds the work that belongs with its producer, though its reader could take it in as well.

Fusion goes from readers to producers, so by itself it would put a matmul's bias into the norm that
follows, or leave a permute to a matmul that then has to copy its rows.
"""

from __future__ import annotations

from stagec.compiler.passes.epilogue_ends import epilogue_ends
from stagec.compiler.schedule.accesses import CONTRACTIONS
from stagec.ir import ops
from stagec.ir.graph import Graph, Value


def contraction_ends(graph: Graph) -> set[Value]:
    """The last value of each contraction's epilogue."""
    return epilogue_ends(graph, [n.output for n in graph.nodes if isinstance(n.op, CONTRACTIONS)])


def best_stored_rearranged(graph: Graph) -> set[Value]:
    """The permuted values that their producer can store so, at no cost: its rows stay whole."""
    readers = graph.readers()
    is_permuted: dict[Value, bool] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, (*CONTRACTIONS, ops.Pointwise)):
            is_permuted[node.output] = False
        elif isinstance(op, ops.Reshape | ops.Permute):
            (source,) = node.inputs
            keeps_rows = isinstance(op, ops.Reshape) or op.axes[-1] == len(op.axes) - 1
            is_own = len(readers[source]) == 1 and source not in graph.results
            if source in is_permuted and keeps_rows and is_own:
                is_permuted[node.output] = is_permuted[source] or isinstance(op, ops.Permute)
    return {value for value, permuted in is_permuted.items() if permuted}

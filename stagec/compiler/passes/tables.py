"""Finds the tables that a program would make of its weights and constants in each run.

Those are position biases, masks of windows and the like. They are larger than what they are made
of, so binding stores one only if it is of moderate size and takes some work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.passes.accesses import cost_of
from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.patterns import is_parameter, nodes_behind
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Emit, Term

_MOST_BYTES = 8 << 20
#: A table is stored if each element takes this many instructions, or one of the `_COSTLY` ops.
_LEAST_COST = 4
_COSTLY = ops.Gather | ops.Scatter | ops.Reduce | ops.MatMul | ops.PackedMatMul
_CHEAP = View | ops.Pointwise | ops.Cast | ops.Concat | ops.Pad | ops.Iota
#: Up to this many indices are checked one by one in each run.
_FEW_INDICES = 256


class _Work(NamedTuple):
    """What goes into a value that is the same in every run."""

    cost: int
    #: Whether it is more than arithmetic on positions, which kernels see through.
    is_data: bool


def _fixed_values(graph: Graph, known: set[Value]) -> dict[Value, _Work]:
    """The values that binding could compute. The work of the `known` ones is done already."""
    fixed: dict[Value, _Work] = {}
    for node in graph.nodes:
        if not all(value in fixed for value in node.inputs) or len(node.outputs) != 1:
            continue
        value, earlier = node.output, [fixed[x] for x in node.inputs]
        is_costly = isinstance(node.op, _COSTLY)
        is_data = is_parameter(node.op) or is_costly or any(x.is_data for x in earlier)
        if value in known:
            fixed[value] = _Work(0, is_data)
        elif (is_costly or isinstance(node.op, _CHEAP)) and _is_small(node):
            own = _LEAST_COST if is_costly else cost_of(node)
            fixed[value] = _Work(own + max(x.cost for x in earlier) if earlier else 0, is_data)
    return fixed


def _is_small(node: Node) -> bool:
    types = [value.type for value in (*node.inputs, node.output)]
    is_plain = all(type.is_static and type.size != 0 for type in types)
    return is_plain and not node.op.symbolic_sizes and int(node.output.type.nbytes) <= _MOST_BYTES


def stored_at_binding(graph: Graph) -> set[Value]:
    """What is `known_at_binding`, and the tables."""
    known = known_at_binding(graph)
    fixed, stored = _fixed_values(graph, known), set(known)
    # A matrix that is expanded from small codes was made small on purpose.
    matrices = [x.inputs[1] for x in graph.nodes if isinstance(x.op, ops.MatMul)]
    roots = [x.node for x in matrices if x.node and x in fixed]
    expanding = {node for root in roots for node in nodes_behind(root, lambda _: True)}
    for value, work in fixed.items():
        if isinstance(value.op, View):
            (source,) = value.operands
            is_table = source in stored and int(value.type.size) <= int(source.type.size)
        else:
            is_table = work.cost >= _LEAST_COST and work.is_data
        if is_table and value.node not in expanding:
            stored.add(value)
    return stored


def condense_checks(entry: Graph) -> Graph:
    """Checks only the least and the greatest of many indices that are the same in every run."""
    fixed: dict[Graph, dict[Value, _Work]] = {}

    def rule(rewriter: Rewriter, node: Node) -> list[Term] | None:
        if not _checks_many(node):
            return None
        graph = rewriter.old
        if graph not in fixed:
            fixed[graph] = _fixed_values(graph, known_at_binding(graph))
        if node.inputs[0] not in fixed[graph]:
            return None
        (indices,) = rewriter.operands(node)
        flat = indices.reshape(indices.value.type.size)
        ends = flat.reduce("min", 0).apply(ops.Concat(0), flat.reduce("max", 0))
        return rewriter.make(node.op, ends)

    return rewrite(entry, rule) if any(map(_checks_many, entry.all_nodes())) else entry


def _checks_many(node: Node) -> bool:
    count = node.inputs[0].type.size if isinstance(node.op, ops.CheckIndices) else 0
    return isinstance(count, int) and count > _FEW_INDICES


def with_safe_indices(op: ops.Indexed, operands: Sequence[Value], emit: Emit) -> list[Value]:
    """The operands, with indices clamped into range: binding comes before the runs' checks."""
    safe = list(operands)
    for allowed in op.index_ranges(*(value.type for value in operands)):
        indices, extent = Term(emit, operands[allowed.operand]), int(allowed.extent)
        low, high = max(-extent, indices.dtype.lowest), min(extent - 1, indices.dtype.highest)
        safe[allowed.operand] = indices.map("maximum", low).map("minimum", high).value
    return safe

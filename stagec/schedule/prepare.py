"""Moves work on weights alone to binding, and packs the weights of matmuls there."""

from __future__ import annotations

from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.terms import Term
from stagec.passes.rewrite import Rewriter, rewrite
from stagec.passes.sink_weights import sink_weights
from stagec.target import CpuTarget


def prepare_weights(entry: Graph, target: CpuTarget) -> Graph:
    """Packs each weight on the right of a matmul, and wraps all work on weights in `Prepare`."""
    packed = rewrite(sink_weights(entry), _Packer(target).pack)
    return rewrite(packed, _Hoister(packed).hoist)


def panel_width(target: CpuTarget, value: Value) -> int:
    """The columns of one panel of a matmul that gives `value`: two vectors."""
    return 2 * target.lanes(value.dtype)


def _is_stored(value: Value) -> bool:
    is_table = isinstance(value.op, ops.Constant) and value.type.size != 1
    return is_table or isinstance(value.op, ops.Weight)


def _known_at_binding(graph: Graph) -> set[Value]:
    """The weights and constants, and what follows from them without taking more memory."""
    known: set[Value] = set()
    for node in graph.nodes:
        is_derived = node.inputs and known.issuperset(node.inputs) and _is_worth_storing(node)
        if is_derived or isinstance(node.op, ops.Weight | ops.Constant):
            known.add(node.output)
    return known


def _is_worth_storing(node: Node) -> bool:
    storable = View | ops.Elementwise | ops.Cast | ops.Reduce | ops.Concat | ops.Pad
    if not isinstance(node.op, storable) or node.op.symbolic_sizes:
        return False
    if not all(value.type.is_static for value in node.inputs):
        return False
    read = sum(int(value.type.nbytes) for value in node.inputs)
    return int(node.output.type.nbytes) <= read


class _Packer:
    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.known: dict[Graph, set[Value]] = {}

    def pack(self, rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, ops.MatMul):
            return None
        if rewriter.old not in self.known:
            self.known[rewriter.old] = _known_at_binding(rewriter.old)
        right = self._narrow(rewriter, node.inputs[1])
        if right is None:
            return None
        *batch, depth, columns = right.shape
        width = panel_width(self.target, node.output)
        spare = dims.subtract(dims.round_up(columns, width), columns)
        padding = ops.Pad((0,) * right.rank, (*[0] * (right.rank - 1), spare))
        panels = right.apply(padding, right.like(0))
        panels = panels.reshape(*batch, depth, dims.ceil_divide(columns, width), width)
        panels = panels.permute(*range(len(batch)), len(batch) + 1, len(batch), len(batch) + 2)
        return rewriter.term(node.inputs[0]).apply(ops.PackedMatMul(int(columns)), panels)

    def _narrow(self, rewriter: Rewriter, value: Value) -> Term | None:
        """`value` if binding knows it. A 16-bit float stays one, for the kernel to widen."""
        views: list[Op] = []
        wide = value.dtype
        while value not in self.known[rewriter.old]:
            if value.node is None:
                return None
            if isinstance(value.op, View) and _is_worth_storing(value.node):
                views.append(value.op)
            elif value.op != ops.Cast(wide) or value.operands[0].dtype.widened is not wide:
                return None
            (value,) = value.operands
        term = rewriter.term(value)
        for view in reversed(views):
            term = term.apply(view)
        return term


class _Hoister:
    """Replaces each value that binding can compute, and a run needs, by a `Prepare`."""

    def __init__(self, entry: Graph) -> None:
        self.hoisted: set[Value] = set()
        self.recipes: dict[str, Graph] = {}
        for graph in entry.reachable():
            known, computed = _known_at_binding(graph), set()
            for node in graph.nodes:
                if isinstance(node.op, ops.PackedMatMul):
                    self.hoisted.add(node.inputs[1])
                if known.isdisjoint(node.outputs):
                    self.hoisted.update(value for value in node.inputs if value in computed)
                elif node.inputs and (not isinstance(node.op, View) or node.inputs[0] in computed):
                    computed.add(node.output)
            self.hoisted.update(value for value in graph.results if value in computed)

    def hoist(self, rewriter: Rewriter, node: Node) -> list[Term] | None:
        if self.hoisted.isdisjoint(node.outputs) or not node.inputs or node.op.graphs:
            return None
        cone = _cone(node)
        if cone is None:
            return None
        recipe = Graph("prepare")
        renamed: dict[Value, Value] = {}
        sources = []
        for member in cone:
            if _is_stored(member.output):
                sources.append(rewriter.term(member.output))
                renamed[member.output] = recipe.add_parameter(member.output.type)
            else:
                inputs = [renamed[value] for value in member.inputs]
                renamed[member.output] = recipe.add(member.op, inputs, member.location).output
        recipe.results = (renamed[node.output],)
        return rewriter.make(ops.Prepare(self.recipes.setdefault(recipe.digest, recipe)), *sources)


def _cone(root: Node) -> list[Node] | None:
    """`root` after all the nodes that it depends on; None if it depends on more than weights."""
    ordered: dict[Node, None] = {}
    stack = [root]
    while stack:
        waiting = [value.node for value in stack[-1].inputs if value.node not in ordered]
        if not waiting:
            ordered[stack.pop()] = None
        for node in waiting:
            if node is None or node.op.graphs or node.op.symbolic_sizes:
                return None
            stack.append(node)
    return list(ordered)

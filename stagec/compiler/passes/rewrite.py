"""Applies a pass: it rebuilds each graph node by node, folding and merging what it adds.

A pass supplies a rule. The rule looks at a node of the old graph, and builds its replacement from
`Rewriter.term` of the operands. This file updates the uses, drops dead nodes, and passes the
location and the origin of a node on to its replacement.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import UnionType
from typing import TypeAlias

from stagec.compiler.passes.folding import fold
from stagec.compiler.passes.names import name_of
from stagec.compiler.passes.patterns import has_effect
from stagec.ir.caching import computed_once
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Composite, Op
from stagec.ir.ops import Reshape
from stagec.ir.ops.terms import Term

#: What takes the place of the outputs of a node of the old graph, or None to keep the node.
Replacement: TypeAlias = Term | Sequence[Term] | None
Rule: TypeAlias = Callable[["Rewriter", Node], Replacement]


class Rewriter:
    """Builds the new form of one graph. What it adds is folded, and reused if it is there.

    `successors` has the new form of each graph that this one runs.
    """

    def __init__(
        self, old: Graph, successors: dict[Graph, Graph], folds: bool = True, shares: bool = True
    ) -> None:
        self.old, self.successors = old, successors
        self._folds, self._shares = folds, shares
        self.new = old.empty_copy()
        self._renamed = dict(zip(old.parameters, self.new.parameters, strict=True))
        self._existing: dict[Hashable, Node] = {}
        self._write_counts: dict[Value, int] = {}
        #: The node of the old graph that is being replaced, and the name that its rule has given.
        self._current: Node
        self._given_name: str | None = None
        #: The new nodes that repeat an old one unchanged.
        self._copies: list[Node] = []

    @computed_once
    def _readers(self) -> Mapping[Value, Sequence[Node]]:
        return self.old.readers()

    def term(self, value: Value) -> Term:
        """What a value of the old graph has become."""
        return Term(self.emit, self._renamed[value])

    def operands(self, node: Node) -> list[Term]:
        return [self.term(value) for value in node.inputs]

    def use_count(self, value: Value) -> int:
        """How often a value of the old graph is an operand or a result."""
        return len(self._readers[value]) + self.old.results.count(value)

    def name_replacement(self, name: str) -> None:
        """Has profiles call the current node's replacement `name`: it may cover several ops."""
        self._given_name = name

    def make(self, op: Op, *operands: Term) -> list[Term]:
        """Adds a node with any number of outputs."""
        outputs = self._add(op, [operand.value for operand in operands])
        return [Term(self.emit, output) for output in outputs]

    def emit(self, op: Op, inputs: Sequence[Value]) -> Value:
        """Adds a node with one output."""
        (output,) = self._add(op, inputs)
        return output

    def _add(self, op: Op, inputs: Sequence[Value], kept: Node | None = None) -> Sequence[Value]:
        """`kept` is the node of the old graph that this one repeats, with the same types."""
        # A buffer counts as another value after each write, so reads never merge across one.
        key = op.key, *inputs, *[self._write_counts.get(value, 0) for value in inputs]
        if key in self._existing and self._shares:
            return self._existing[key].outputs
        node = (Node if kept is None else kept.repeated)(op, inputs, self._current.location)
        if kept is None:
            node.origin = self._origin_of(op)
        simpler = fold(node, self.emit) if self._folds else None
        if simpler is not None:
            return [self._retyped(simpler.value, node.output)]
        self.new.nodes.append(node)
        self._existing[key] = node
        if kept is not None and op is kept.op:
            self._copies.append(node)
        for position in op.written_operands:
            self._write_counts[inputs[position]] = self._write_counts.get(inputs[position], 0) + 1
        return node.outputs

    def _origin_of(self, op: Op) -> str | None:
        """The origin of a new node. A composite that was recognized stands for itself."""
        is_recognized = isinstance(op, Composite) and not isinstance(self._current.op, Composite)
        return self._given_name or (None if is_recognized else name_of(self._current))

    def _retyped(self, value: Value, model: Value) -> Value:
        """`value`, reshaped if its sizes are written unlike those of `model` that they equal."""
        if value.shape == model.shape:
            return value
        return self.new.add(Reshape(model.shape), [value], self._current.location).output

    def run(self, rule: Rule) -> Graph:
        for node in self.old.nodes:
            self._current, self._given_name = node, None
            replacement = rule(self, node)
            if replacement is None:
                op = node.op.with_graphs(self.successors)
                outputs = self._add(op, [self._renamed[value] for value in node.inputs], node)
            else:
                terms = [replacement] if isinstance(replacement, Term) else replacement
                outputs = [term.value for term in terms]
            for old, new in zip(node.outputs, outputs, strict=True):
                self._renamed[old] = self._retyped(new, old)
        self.new.results = tuple(self._renamed[value] for value in self.old.results)
        self.new.nodes = live_nodes(self.new)
        # Giving back an unchanged graph lets its callers stay unchanged too.
        is_copy = len(self.old.nodes) == len(self._copies) and self.new.nodes == self._copies
        return self.old if is_copy else self.new


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that a result, a write or a check depends on."""
    needed = set(graph.results)
    live = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or has_effect(node):
            live.append(node)
            needed.update(node.inputs)
    return live[::-1]


def copy_node(node: Node, graph: Graph, renamed: dict[Value, Value], op: Op | None = None) -> Node:
    """Adds `node` to `graph`, on its `renamed` operands, and enters its new outputs there.

    `op` may be the node's op with the graphs that it runs replaced.
    """
    copy = node.repeated(op or node.op, [renamed[value] for value in node.inputs], node.location)
    graph.nodes.append(copy)
    renamed.update(zip(node.outputs, copy.outputs, strict=True))
    return copy


def rewrite(entry: Graph, rule: Rule, *, folds: bool = True, shares: bool = True) -> Graph:
    """Applies `rule` to every node of `entry` and of the graphs that it runs."""
    successors: dict[Graph, Graph] = {}
    for graph in entry.reachable():
        successors[graph] = Rewriter(graph, successors, folds, shares).run(rule)
    return successors[entry]


def rewrite_if_any(entry: Graph, kind: type[Op] | UnionType, rule: Rule) -> Graph:
    """`rewrite` with a rule for ops of one `kind`. A program that has none is not rebuilt."""
    has_any = any(isinstance(node.op, kind) for node in entry.all_nodes())
    return rewrite(entry, rule) if has_any else entry


def simplify(entry: Graph, *, folds: bool = True, shares: bool = True) -> Graph:
    """Folds constants and identities, merges equal nodes, and removes dead ones."""
    return rewrite(entry, lambda rewriter, node: None, folds=folds, shares=shares)

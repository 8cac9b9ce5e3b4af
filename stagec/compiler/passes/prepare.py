"""Moves work on weights alone to binding, and packs the weights of matmuls there."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from stagec.compiler.passes.packing import is_worth_storing, known_at_binding, packed_matmul
from stagec.compiler.passes.patterns import is_parameter, nodes_behind
from stagec.compiler.passes.quantize import (
    Asserted,
    find_quantized,
    is_worth_quantizing,
    quantized_matmuls,
)
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import Quantization
from stagec.runtime.target import Target


def prepare_weights(
    entry: Graph, target: Target, quantization: Quantization | None = None
) -> Graph:
    """Packs each weight on the right of a matmul, and wraps all work on weights in `Prepare`."""
    quantized: set[Value] = set()
    if quantization is not None:
        entry, quantized = find_quantized(entry, quantization)
    packed = rewrite(entry, _Packer(target, quantization, quantized).pack)
    return _hoist(packed)


class _Packer:
    def __init__(
        self, target: Target, quantization: Quantization | None, quantized: set[Value]
    ) -> None:
        self.target, self.quantization, self.quantized = target, quantization, quantized
        self.known, self.readers = cache(known_at_binding), cache(Graph.readers)
        self.products: dict[Node, Term] = {}

    def pack(self, rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, ops.MatMul):
            return None
        right = self._narrow(rewriter, node.inputs[1])
        if right is None:
            return None
        left = rewriter.term(node.inputs[0])
        if self.quantization is None or not self._is_quantized(node):
            return packed_matmul(left, right, self.target)
        if node not in self.products:
            rights = self._quantized_siblings(rewriter, node)
            products = quantized_matmuls(left, [*rights.values()], self.quantization, self.target)
            self.products.update(zip(rights, products, strict=True))
        return self.products[node]

    def _is_quantized(self, matmul: Node) -> bool:
        right = matmul.inputs[1]
        return right in self.quantized and is_worth_quantizing(right)

    def _quantized_siblings(self, rewriter: Rewriter, node: Node) -> dict[Node, Term]:
        """The right operand of each quantized matmul that has the left operand of `node`."""
        found = {}
        for other in self.readers(rewriter.old)[node.inputs[0]]:
            is_sibling = isinstance(other.op, ops.MatMul) and other.inputs[0] is node.inputs[0]
            if is_sibling and self._is_quantized(other):
                found[other] = self._narrow(rewriter, other.inputs[1])
        return {other: right for other, right in found.items() if right is not None}

    def _narrow(self, rewriter: Rewriter, value: Value) -> Term | None:
        """`value` if binding knows it. A 16-bit float stays one, for the kernel to widen."""
        views: list[Op] = []
        wide = value.dtype
        while value not in self.known(rewriter.old):
            if value.node is None:
                return None
            if isinstance(value.op, View) and is_worth_storing(value.node):
                views.append(value.op)
            elif value.op != ops.Cast(wide) or value.operands[0].dtype.widened is not wide:
                return None
            (value,) = value.operands
        term = rewriter.term(value)
        for view in reversed(views):
            term = term.apply(view)
        return term


def _hoist(entry: Graph) -> Graph:
    """Replaces each value that binding can compute, and a run needs, by a `Prepare`."""
    hoisted = {value for graph in entry.reachable() for value in _worth_hoisting(graph)}
    recipes: dict[str, Graph] = {}

    def rule(rewriter: Rewriter, node: Node) -> list[Term] | None:
        if hoisted.isdisjoint(node.outputs) or not node.inputs:
            return None
        recipe, sources = _recipe_for(node)
        op = ops.Prepare(recipes.setdefault(recipe.digest, recipe))
        return rewriter.make(op, *map(rewriter.term, sources))

    return rewrite(entry, rule)


def _worth_hoisting(graph: Graph) -> Iterator[Value]:
    """The packed weights, and the last values of any other work on weights but mere views."""
    known, computed = known_at_binding(graph), set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Packed):
            yield from node.inputs[1:]
        if known.isdisjoint(node.outputs):
            yield from computed.intersection(node.inputs)
        elif node.inputs and (not isinstance(node.op, View) or node.inputs[0] in computed):
            computed.add(node.output)
    yield from computed.intersection(graph.results)


def _recipe_for(root: Node) -> tuple[Graph, list[Value]]:
    """The graph that computes `root`, and the weights and constants that are its parameters."""
    recipe, sources = Graph("prepare"), []
    renamed: dict[Value, Value] = {}
    for node in nodes_behind(root, lambda _: True):
        inputs = [renamed[value] for value in node.inputs]
        if is_parameter(node.op):
            sources.append(node.output)
            renamed[node.output] = recipe.add_parameter(node.output.type)
        elif isinstance(node.op, Asserted):
            renamed[node.output], holds = inputs
            # As an index into an axis of one element, only 0 is in range.
            fails = recipe.add(ops.Elementwise("bitwise_invert"), [holds]).output
            index = recipe.add(ops.Cast(DType.uint8), [fails]).output
            recipe.add(ops.CheckIndices(1, 1, False), [index], node.location)
        else:
            renamed[node.output] = recipe.add(node.op, inputs, node.location).output
    recipe.results = (renamed[root.output],)
    return recipe, sources

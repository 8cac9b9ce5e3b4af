"""Moves work on weights alone to binding, and packs the weights of matmuls there."""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes.packing import is_worth_storing, known_at_binding, packed_matmul
from stagec.compiler.passes.patterns import is_parameter
from stagec.compiler.passes.quantize import (
    Provided,
    find_quantized,
    is_worth_quantizing,
    quantized_matmuls,
)
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.errors import UnsupportedError
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import Quantization
from stagec.runtime.target import GpuTarget, Target


def prepare_weights(
    entry: Graph, target: Target, quantization: Quantization | None = None
) -> Graph:
    """Packs each weight on the right of a matmul, and wraps all work on weights in `Prepare`."""
    quantized: set[Value] = set()
    if quantization is not None:
        entry, quantized = find_quantized(entry, quantization)
    packed = rewrite(entry, _Packer(target, quantization, quantized).pack)
    return rewrite(packed, _Hoister(packed).hoist)


def _check_layout(int4_matmul: Node, target: Target) -> None:
    """A parsed module may hold words that were laid out for the other kind of device."""
    if (int4_matmul.inputs[1].shape[-1] == 1) != isinstance(target, GpuTarget):
        raise UnsupportedError(
            "these int4 weights are laid out for another device; "
            "compile the module as it was before the step `prepare`",
            int4_matmul.location,
        )


class _Packer:
    def __init__(
        self, target: Target, quantization: Quantization | None, quantized: set[Value]
    ) -> None:
        self.target, self.quantization, self.quantized = target, quantization, quantized
        self.known, self.readers = cache(known_at_binding), cache(Graph.readers)
        self.products: dict[Node, Term] = {}

    def pack(self, rewriter: Rewriter, node: Node) -> Term | None:
        if isinstance(node.op, ops.Int4MatMul):
            _check_layout(node, self.target)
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


class _Hoister:
    """Replaces each value that binding can compute, and a run needs, by a `Prepare`."""

    def __init__(self, entry: Graph) -> None:
        self.hoisted: set[Value] = set()
        self.recipes: dict[str, Graph] = {}
        for graph in entry.reachable():
            known, computed = known_at_binding(graph), set()
            for node in graph.nodes:
                if isinstance(node.op, ops.Packed):
                    self.hoisted.update(node.inputs[1:])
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
            if is_parameter(member.op):
                sources.append(rewriter.term(member.output))
                renamed[member.output] = recipe.add_parameter(member.output.type)
            elif isinstance(member.op, Provided):
                stored, holds = (renamed[value] for value in member.inputs)
                # As an index into an axis of one element, only 0 is in range.
                fails = recipe.add(ops.Elementwise("bitwise_invert"), [holds]).output
                index = recipe.add(ops.Cast(DType.uint8), [fails]).output
                recipe.add(ops.CheckIndices(1, 1, False), [index], member.location)
                renamed[member.output] = stored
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

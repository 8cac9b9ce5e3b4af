"""Lets a matmul read one matrix of a stack of weights packed, as in a scan over layers.

`x @ stack[i]` has no weight that binding could pack, but its equal `(x @ stack)[i]` has. So a
product takes the second form while weights are packed, and afterwards the choice moves back to the
packed stack. `codegen/cpu/slabs.py` then reads the chosen panels where they lie. A GPU copies
them first, which pays only if they are quantized.
"""

from __future__ import annotations

from collections import Counter
from functools import cache

from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.patterns import behind, is_contraction
from stagec.compiler.passes.rewrite import Rewriter, rewrite, rewrite_if_any
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.scopes import has_late_sizes
from stagec.ir.types import TensorType
from stagec.ir.weights import visible_weights

#: What may stand between the choice of a matrix and its matmul.
_MOVES = ops.Reshape, ops.Permute, ops.Slice, ops.Cast


class _Chosen(Op):
    """`products[index]`. It lasts only within the step `prepare`, so the dialect has no such op."""

    @property
    def name(self) -> str:
        return "chosen"

    def infer(self, rules: Rules, products: TensorType, index: TensorType) -> TensorType:
        return TensorType(products.dtype, products.shape[1:])


def is_slab(value: Value) -> bool:
    """Whether `value` is one entry of the first axis of a tensor, at a run-time index."""
    is_entry = value.op in (ops.Gather(0), ops.DynamicSlice((0,), (1,)))
    return is_entry and [index.shape for index in value.operands[1:]] == [()]


def multiply_whole_stacks(entry: Graph) -> Graph:
    """Turns each `x @ stack[i]` into `(x @ stack)[i]`, which `choose_before_products` undoes."""
    known = cache(known_at_binding)

    def is_matrix(value: Value, graph: Graph) -> bool:
        slab = behind(value, *_MOVES)
        return is_slab(slab) and len(slab.shape) >= 2 and slab.operands[0] in known(graph)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, ops.MatMul) or node.inputs[0] in known(rewriter.old):
            return None
        left, right = node.inputs
        if not is_matrix(right, rewriter.old) or not _can_pack(right, node):
            return None
        stack = _whole_stack(rewriter, right)
        matrices = stack.reshape(stack.shape[0], *[1] * (len(left.shape) - 2), *right.shape)
        index = rewriter.term(behind(right, *_MOVES).operands[1])
        return rewriter.term(left).apply(node.op, matrices).apply(_Chosen(), index)

    graphs = list(entry.reachable())
    if not any(is_matrix(x, g) for g in graphs for node in g.nodes for x in node.outputs):
        return entry
    calls = [(node, g) for g in graphs for node in g.nodes if type(node.op) is ops.Call]
    given = {node for node, graph in calls if any(is_matrix(x, graph) for x in node.inputs)}
    return rewrite(_inline_lone_calls(entry, given), rule)


def _inline_lone_calls(entry: Graph, calls: set[Node]) -> Graph:
    """Inlines those of `calls` whose bodies have no other site, and no weights of their own."""
    sites = Counter(graph for node in entry.all_nodes() for graph in node.op.graphs)
    weights = visible_weights(entry)

    def rule(rewriter: Rewriter, node: Node) -> list[Term] | None:
        if node not in calls:
            return None
        (body,) = node.op.graphs
        if sites[body] > 1 or weights[body] or has_late_sizes(body):
            return None
        operands = [x.value for x in rewriter.operands(node)]
        results = rewriter.new.inline(rewriter.successors[body], operands)
        return [Term(rewriter.emit, value) for value in results]

    return rewrite(entry, rule) if calls else entry


def _can_pack(right: Value, matmul: Node) -> bool:
    """Whether the whole stack would be packed: it has floats, and no cast makes it larger."""
    stack = behind(right, *_MOVES).operands[0]
    if len(right.shape) != 2 or right.dtype.widened is not matmul.output.dtype:
        return False
    value = right
    while isinstance(value.op, _MOVES):
        is_narrow = value.dtype.is_float and value.dtype.bits <= stack.dtype.bits
        if value.op.symbolic_sizes or not is_narrow:
            return False
        value = value.operands[0]
    return right.dtype.is_float and 0 not in stack.shape


def _whole_stack(rewriter: Rewriter, value: Value) -> Term:
    """What `value` would be for each index, along a new first axis."""
    if is_slab(value):
        stack = rewriter.term(value.operands[0])
        return stack.reshape(stack.shape[0], *value.shape)
    stack = _whole_stack(rewriter, value.operands[0])
    match value.op:
        case ops.Permute(axes):
            return stack.permute(0, *(axis + 1 for axis in axes))
        case ops.Slice(starts, shape, steps):
            return stack.apply(ops.Slice((0, *starts), (stack.shape[0], *shape), (1, *steps)))
    return stack.cast(value.dtype).reshape(stack.shape[0], *value.shape)


def choose_before_products(entry: Graph) -> Graph:
    """Makes each choice among products a choice among the packed weights that they read."""

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, _Chosen):
            return None
        products, index = node.inputs
        rank, count = len(products.shape), products.shape[0]

        def slab(value: Value) -> Term:
            return rewriter.term(value).apply(ops.Gather(0), rewriter.term(index))

        def chosen(value: Value) -> Term:
            op, operands = value.op, value.operands
            if len(value.shape) < rank:
                return rewriter.term(value)
            if value.shape[0] != count:
                return rewriter.term(value).reshape(*value.shape[1:])
            if op is not None and is_contraction(op):
                return chosen(operands[0]).apply(op, *map(slab, operands[1:]))
            if isinstance(op, ops.Pointwise | ops.Cast):
                return rewriter.make(op, *map(chosen, operands))[0]
            if isinstance(op, ops.Slice):
                cut = ops.Slice(op.starts[1:], op.shape[1:], op.steps[1:])
                return chosen(operands[0]).apply(cut)
            return slab(value)

        return chosen(products)

    return rewrite_if_any(entry, _Chosen, rule)

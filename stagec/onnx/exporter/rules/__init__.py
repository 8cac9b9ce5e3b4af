"""The rule that writes each op in ONNX."""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.op import Composite, Op
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.assertions import check_indices
from stagec.onnx.exporter.rules import control, elementwise, layers, layout, reductions, sources
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope

RULES: dict[type[Op], Rule] = {
    **control.RULES,
    **elementwise.RULES,
    **layers.RULES,
    **layout.RULES,
    **reductions.RULES,
    **sources.RULES,
}


def translate(scope: Scope, node: Node) -> list[Term]:
    """The outputs of `node`. A composite without a rule of its own is decomposed."""
    op, operands = node.op, [Term(scope.emit, value) for value in node.inputs]
    if _is_empty(node):
        zero = scope.make(ops.Constant.scalar(0, node.output.dtype))
        return [zero.broadcast(*node.output.shape)]
    check_indices(scope, node)
    if type(op) in RULES:
        result = RULES[type(op)](scope, op, *operands)
        return [result] if isinstance(result, Term) else result
    if isinstance(op, Composite):
        return [op.decompose(*operands)]
    raise NoFormError("ONNX has nothing like it")


def _is_empty(node: Node) -> bool:
    """Whether `node` computes no element. Many ONNX ops refuse that, or misread its zero size."""
    if isinstance(node.op, ops.Broadcast | ops.Cast | ops.Nested) or not node.inputs:
        return False
    return len(node.outputs) == 1 and 0 in node.output.shape

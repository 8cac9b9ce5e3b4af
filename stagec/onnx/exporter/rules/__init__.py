"""The rules that write each op of the IR in ONNX, in a file for each family of ops.

A rule is a function `rule(scope, op, *operands)` that is listed in the `RULES` of its file. It adds
ONNX nodes with `scope.native` or `scope.compute`, and may apply any other stagec op to its terms.

A new primitive op needs a rule. A new composite op needs none, as it is written by its
decomposition. Give it one only if ONNX has an operator that computes the same.
"""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.op import Composite, Op
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.assertions import check_indices
from stagec.onnx.exporter.rules import (
    channel_norms,
    control,
    elementwise,
    layers,
    layout,
    reductions,
    resampling,
    sources,
)
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope

RULES: dict[type[Op], Rule] = {
    **channel_norms.RULES,
    **control.RULES,
    **elementwise.RULES,
    **layers.RULES,
    **layout.RULES,
    **reductions.RULES,
    **resampling.RULES,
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
    raise NoFormError("the exporter has no rule for this op")


def _is_empty(node: Node) -> bool:
    """Whether `node` computes no element. Many ONNX ops refuse that, or misread its zero size."""
    if isinstance(node.op, ops.Broadcast | ops.Cast | ops.Nested) or not node.inputs:
        return False
    return len(node.outputs) == 1 and 0 in node.output.shape

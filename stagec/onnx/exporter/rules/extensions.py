"""Extension ops, which ONNX can hold only as their expansions."""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.op import Op
from stagec.ir.terms import Term
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope


def _expanded(scope: Scope, op: ops.Foreign, *operands: Term) -> list[Term]:
    if not isinstance(op, ops.Extension) or not op.definition.gives("expand"):
        raise NoFormError(f"the extension op {op.family!r} has no expansion into ordinary ops")
    return scope.run(op.definition.expansion([x.value.type for x in operands]), operands)


RULES: dict[type[Op], Rule] = {ops.Extension: _expanded, ops.ExtensionMap: _expanded}

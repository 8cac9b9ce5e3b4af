"""Rules for group and instance norms."""

from __future__ import annotations

from stagec.ir import dims, ops
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero


def _instance_norm(scope: Scope, op: ops.InstanceNorm, x: Term, *affine: Term) -> Term:
    if not _has_operator(scope, x):
        return op.decompose(x, *affine)
    scale, bias = (y.broadcast(x.shape[1]) for y in (*affine, *map(x.like, (1, 0)[len(affine) :])))
    epsilon = float(op.eps)
    return scope.compute("InstanceNormalization", x, scale, bias, shape=x.shape, epsilon=epsilon)


def _group_norm(scope: Scope, op: ops.GroupNorm, x: Term, *affine: Term) -> Term:
    """An instance norm of the groups, as PyTorch writes it. Every opset and runtime has that."""
    if not _has_operator(scope, x):
        return op.decompose(x, *affine)
    batch, channels, *image = x.shape
    rows = x.widen().reshape(batch, op.groups, dims.product([channels // op.groups, *image]))
    return op.weighted(rows.apply(ops.InstanceNorm(op.eps)).reshape(*x.shape), *affine).cast(
        x.dtype
    )


def _has_operator(scope: Scope, x: Term) -> bool:
    fits = x.rank > 2 and not may_be_zero(*x.shape[1:])
    return fits and scope.supports("InstanceNormalization", x.dtype.widened)


RULES: dict[type[Op], Rule] = {ops.GroupNorm: _group_norm, ops.InstanceNorm: _instance_norm}

"""Attention: ONNX's own op in the plain cases, and otherwise a softmax between two matmuls."""

from __future__ import annotations

import math

from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.terms import Term
from stagec.onnx.exporter.rules.layout import shape_of
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero


def _attention(scope: Scope, op: ops.Attention, q: Term, k: Term, v: Term, *optional: Term) -> Term:
    """ONNX aligns a causal mask with the first key, and takes the square root of the scale."""
    is_equal = (
        not optional
        and q.shape[0] == k.shape[0]
        and (not op.causal or q.shape[2] == k.shape[2])
        and (op.scale is None or op.scale > 0)
        and not may_be_zero(*q.shape, *v.shape)
    )
    if not is_equal or not scope.has("Attention", q.dtype.widened):
        return op.decompose(q, k, v, *optional)
    shape = shape_of(op, q, k, v)
    scale = None if op.scale is None else float(op.scale)
    return scope.compute("Attention", q, k, v, shape=shape, is_causal=int(op.causal), scale=scale)


def _streamed(
    scope: Scope, op: ops.StreamedAttention, q: Term, keys: Term, v: Term, *rest: Term
) -> Term:
    scores, extras = q @ keys, list(rest[op.has_length :])
    for step in map(ops.ScoreStep, op.steps):
        others = step.op.facts.arity - 1
        operands, extras = extras[:others], extras[others:]
        operands.insert(step.position, scores)
        scores = scope.make(step.op, *operands)
    queries, capacity = scores.shape[-2:]
    if op.has_length:
        length = rest[0].cast(DType.int64).reshape(*rest[0].shape, 1, 1)
        # The unfilled part of a cache may hold NaN, which a share of zero would not hide.
        v = v.where(v.positions(-2).map("less", length), 0)
        ends = length + (scores.positions(-2) - dims.subtract(queries, 1)) if op.causal else length
        scores = scores.where(scores.positions(-1).map("less", ends), -math.inf)
    elif op.causal:
        last = scores.positions(-2) + dims.subtract(capacity, queries)
        scores = scores.where(scores.positions(-1).map("less_equal", last), -math.inf)
    mixed = scores.apply(ops.Softmax(scores.rank - 1)) @ v
    if not op.empty_rows_are_zero:
        return mixed
    return mixed.like(0).where(scores.map("equal", -math.inf).reduce("min", -1), mixed)


RULES: dict[type[Op], Rule] = {ops.Attention: _attention, ops.StreamedAttention: _streamed}

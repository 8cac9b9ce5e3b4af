"""Rules for matmul, activations, norms, convolution, pooling and attention.

Most of these ops are composites. Each becomes ONNX's own operator where that computes the same, and
is decomposed otherwise.
"""

from __future__ import annotations

import math
from typing import Any

from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.convolution import Sliding
from stagec.ir.ops.statistics import Norm
from stagec.ir.ops.terms import Term
from stagec.ir.ops.transposed_convolution import zero_extended
from stagec.onnx.exporter.rules.layout import shape_of
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero


def _matmul(scope: Scope, op: ops.MatMul, left: Term, right: Term) -> Term:
    if op.accumulator is not None:
        left, right = left.cast(op.accumulator), right.cast(op.accumulator)
    shape = shape_of(op, left, right)
    if left.shape[-1] == 0:
        return left.like(0).broadcast(*shape)
    return scope.compute("MatMul", left, right, shape=shape)


def _small_weight(scope: Scope, op: ops.SmallWeight, x: Term) -> Term:
    return x


def _relu(scope: Scope, op: ops.Relu, x: Term) -> Term:
    has_relu = scope.supports("Relu", x.dtype.widened)
    return scope.compute("Relu", x) if has_relu else x.map("maximum", 0)


def _leaky_relu(scope: Scope, op: ops.LeakyRelu, x: Term) -> Term:
    """ONNX holds the slope as a float32, which is too coarse for a float64."""
    if x.dtype.widened is not DType.float32:
        return op.decompose(x)
    return scope.compute("LeakyRelu", x, alpha=float(op.negative_slope))


def _sigmoid(scope: Scope, op: ops.Sigmoid, x: Term) -> Term:
    """ONNX Runtime's `Sigmoid` rounds small results to 0, so `Exp` gives those."""
    wide = x.widen()
    upper = scope.compute("Sigmoid", abs(wide))
    return (upper * wide.map("minimum", 0).map("exp")).cast(x.dtype)


def _silu(scope: Scope, op: ops.Silu, x: Term) -> Term:
    wide = x.widen()
    return (wide * wide.apply(ops.Sigmoid())).cast(x.dtype)


def _gelu(scope: Scope, op: ops.Gelu, x: Term) -> Term:
    wide = x.widen()
    if scope.supports("Gelu", wide.dtype):
        return scope.compute("Gelu", x, approximate=op.approximate)
    if op.approximate == "none" and scope.supports("Erf", wide.dtype):
        return (wide * ((wide / math.sqrt(2)).map("erf") + 1) * 0.5).cast(x.dtype)
    return op.decompose(x)


def _softmax(scope: Scope, op: ops.Softmax, x: Term) -> Term:
    """Before opset 13, the op merges its axis with all later ones."""
    if scope.opset < 13 and op.axis != x.rank - 1:
        return op.decompose(x)
    op_type = "LogSoftmax" if isinstance(op, ops.LogSoftmax) else "Softmax"
    return scope.compute(op_type, x, axis=op.axis)


def _norm(scope: Scope, op: Norm, x: Term, *affine: Term) -> Term:
    is_layer_norm = isinstance(op, ops.LayerNorm)
    op_type, most_affine = ("LayerNormalization", 2) if is_layer_norm else ("RMSNormalization", 1)
    row = x.shape[-op.axis_count :]
    fits = len(affine) <= most_affine and all(term.rank <= len(row) for term in affine)
    if not fits or may_be_zero(*row) or not scope.supports(op_type, x.dtype.widened):
        return op.decompose(x, *affine)
    factors = [term.broadcast(*row) for term in affine or [x.like(1)]]
    return scope.compute(op_type, x, *factors, axis=-op.axis_count, epsilon=float(op.eps))


def _sliding(
    op: Sliding, x: Term, window: tuple[int, ...], fill: float
) -> tuple[Term, dict[str, Any]]:
    """The images and the attributes of the op. A dynamic or wide padding becomes a `Pad`."""
    attributes: dict[str, Any] = {"kernel_shape": window, "strides": op.stride}
    if max(op.dilation) > 1:
        attributes["dilations"] = op.dilation
    pads = op.before + op.after
    if all(isinstance(pad, int) and pad < size for pad, size in zip(pads, window * 2, strict=True)):
        return x, attributes | {"pads": pads}
    return x.apply(ops.Pad((0, 0, *op.before), (0, 0, *op.after)), x.like(fill)), attributes


def _conv(scope: Scope, op: ops.Convolution, x: Term, weight: Term) -> Term:
    if not scope.supports("Conv", x.dtype.widened) or may_be_zero(x.shape[1]) or 0 in x.shape:
        return op.decompose(x, weight)
    images, attributes = _sliding(op, x, tuple(map(int, weight.shape[2:])), 0)
    shape = shape_of(op, x, weight)
    return scope.compute("Conv", images, weight, shape=shape, group=op.groups, **attributes)


def _conv_transpose(scope: Scope, op: ops.TransposedConvolution, x: Term, weight: Term) -> Term:
    """What the attributes cannot cut off or add is left to `Slice` and `Pad`."""
    is_empty = may_be_zero(x.shape[1]) or 0 in x.shape or 0 in weight.shape
    if not scope.supports("ConvTranspose", x.dtype.widened) or is_empty:
        return op.decompose(x, weight)
    least = (*[0] * op.axis_count, *(1 - step for step in op.stride))
    cuts = zip(op.before + op.after, least, strict=True)
    if not all(isinstance(cut, int) and cut >= limit for cut, limit in cuts):
        nothing = (0,) * op.axis_count
        y = _conv_transpose(scope, op.replace(before=nothing, after=nothing), x, weight)
        sizes = shape_of(op, x, weight)[2:]
        for axis, (start, size) in enumerate(zip(op.before, sizes, strict=True), start=2):
            y = zero_extended(y, axis, start, size)
        return y
    return scope.compute(
        "ConvTranspose",
        x,
        weight,
        shape=shape_of(op, x, weight),
        kernel_shape=tuple(map(int, weight.shape[2:])),
        strides=op.stride,
        dilations=op.dilation,
        pads=tuple(max(int(cut), 0) for cut in op.before + op.after),
        output_padding=tuple(max(-int(cut), 0) for cut in op.after),
        group=op.groups,
    )


def _pool(scope: Scope, op: ops.Pool, x: Term) -> Term:
    lacks_dilation = op.reducer == "sum" and max(op.dilation) > 1 and scope.opset < 19
    if x.dtype.widened is not DType.float32 or lacks_dilation or 0 in x.shape:
        return op.decompose(x)
    fill, shape = -math.inf if op.reducer == "max" else 0, shape_of(op, x)
    images, attributes = _sliding(op, x.widen(), op.window, fill)
    if op.reducer == "sum":
        mean = scope.native("AveragePool", images, shape=shape, count_include_pad=1, **attributes)
        return (mean * math.prod(op.window)).cast(x.dtype)
    # `MaxPool` may drop a NaN, and may give the lowest finite float for -inf. A second pool finds
    # both, from a class for each element: 0 for -inf, 2 for NaN, and otherwise 1.
    classes = images.like(2).where(images.map("isnan"), (images > fill).cast(images.dtype))
    peak = scope.native("MaxPool", images, shape=shape, **attributes)
    top_class = scope.native("MaxPool", classes, shape=shape, **attributes)
    peak = peak.like(fill).where(top_class < 1, peak)
    return peak.like(math.nan).where(top_class > 1, peak).cast(x.dtype)


def _attention(scope: Scope, op: ops.Attention, q: Term, k: Term, v: Term, *optional: Term) -> Term:
    """ONNX's op aligns a causal mask with the first key, and ours with the last.

    It also takes the square root of the scale, which therefore has to be positive.
    """
    is_the_same_op = (
        not optional
        and q.shape[0] == k.shape[0]
        and (not op.causal or q.shape[2] == k.shape[2])
        and (op.scale is None or op.scale > 0)
        and not may_be_zero(*q.shape, *v.shape)
    )
    if not is_the_same_op or not scope.supports("Attention", q.dtype.widened):
        return op.decompose(q, k, v, *optional)
    shape = shape_of(op, q, k, v)
    scale = None if op.scale is None else float(op.scale)
    return scope.compute("Attention", q, k, v, shape=shape, is_causal=int(op.causal), scale=scale)


def _streamed_attention(
    scope: Scope, op: ops.StreamedAttention, q: Term, keys: Term, v: Term, *rest: Term
) -> Term:
    """A softmax between two matmuls. This is what the other forms of attention decompose into."""
    scores, extras = q @ keys, list(rest[op.has_length :])
    for step in map(ops.ScoreStep, op.steps):
        others = step.op.facts.arity - 1
        operands, extras = extras[:others], extras[others:]
        operands.insert(step.position, scores)
        scores = scope.make(step.op, *operands)
    queries, capacity = scores.shape[-2:]
    if op.has_length:
        length = rest[0].cast(DType.int64).reshape(*rest[0].shape, 1, 1)
        # The unfilled part of a cache may hold NaN, which a probability of zero would not hide.
        v = v.where(v.positions(-2) < length, 0)
        ends = length + (scores.positions(-2) - dims.subtract(queries, 1)) if op.causal else length
        scores = scores.where(scores.positions(-1) < ends, -math.inf)
    elif op.causal:
        last = scores.positions(-2) + dims.subtract(capacity, queries)
        scores = scores.where(scores.positions(-1) <= last, -math.inf)
    mixed = scores.apply(ops.Softmax(scores.rank - 1)) @ v
    if not op.empty_rows_are_zero:
        return mixed
    is_empty_row = scores.map("equal", -math.inf).reduce("min", -1)
    return mixed.like(0).where(is_empty_row, mixed)


RULES: dict[type[Op], Rule] = {
    ops.MatMul: _matmul,
    ops.SmallWeight: _small_weight,
    ops.Relu: _relu,
    ops.LeakyRelu: _leaky_relu,
    ops.Sigmoid: _sigmoid,
    ops.Silu: _silu,
    ops.Gelu: _gelu,
    ops.Softmax: _softmax,
    ops.LogSoftmax: _softmax,
    ops.LayerNorm: _norm,
    ops.RmsNorm: _norm,
    **dict.fromkeys(ops.CONVOLUTIONS.values(), _conv),
    **dict.fromkeys(ops.TRANSPOSED_CONVOLUTIONS.values(), _conv_transpose),
    **dict.fromkeys(ops.POOLS.values(), _pool),
    ops.Attention: _attention,
    ops.StreamedAttention: _streamed_attention,
}

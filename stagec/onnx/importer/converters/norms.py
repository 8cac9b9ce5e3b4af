"""Converters of normalizations."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.onnx.importer.converters.common import converts, per_channel
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of


@converts("LayerNormalization")
def layer_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    y = F.layer_norm(x, scale, bias, node["epsilon"], axis=node["axis"])
    if node.output_count == 1:
        return y
    axes = tuple(range(as_axis(node["axis"], x.ndim), x.ndim))
    wide = convert(x, dtype_of(node["stash_type"]))
    inverse_std = F.rsqrt(F.var(wide, axes, keepdims=True) + node["epsilon"])
    return y, F.mean(wide, axes, keepdims=True), inverse_std


@converts("RMSNormalization")
def rms_norm(node: OnnxNode, x: Tensor, scale: Tensor) -> Tensor:
    return convert(F.rms_norm(x, scale, node["epsilon"], axis=node["axis"]), scale.dtype)


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return F.instance_norm(x, weight=scale, bias=bias, eps=node["epsilon"])


@converts("GroupNormalization")
def group_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21, `scale` and `bias` have an entry for each group, not for each channel."""
    groups = node["num_groups"]
    if node.opset < 21:
        shape = groups, x.shape[1] // groups
        scale, bias = (F.broadcast_to(y[:, None], shape).reshape(-1) for y in (scale, bias))
    return F.group_norm(x, groups, scale, bias, node["epsilon"])


@converts("MeanVarianceNormalization")
def mean_variance_norm(node: OnnxNode, x: Tensor) -> Tensor:
    axes = tuple(node["axes"] or range(x.ndim))
    centered = x - F.mean(x, axes, keepdims=True)
    deviation = F.sqrt(F.mean(F.square(centered), axes, keepdims=True))
    return F.divide(centered, deviation + node.get("epsilon", 1e-9))


@converts("BatchNormalization")
def batch_norm(node: OnnxNode, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Before opset 14, a node is in training mode if it has more outputs than one."""
    is_spatial = node.get("spatial", 1)
    scale, bias, mean, variance = (convert(values, x.dtype) for values in inputs)
    running: list[Tensor] = []
    if node.get("training_mode", node.wants(1)):
        axes = (0, *range(2, x.ndim)) if is_spatial else 0
        momentum = node["momentum"]
        mean, variance = F.mean(x, axes), F.var(x, axes)
        pairs = zip(inputs[2:], (mean, variance), strict=True)
        running = [convert(old * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
    inverse_std = F.rsqrt(variance + node["epsilon"])
    saved, factor = (mean, inverse_std), scale * inverse_std
    if is_spatial:
        mean, factor, bias = (per_channel(values, x) for values in (mean, factor, bias))
    return (x - mean) * factor + bias, *running, *saved


@converts("LpNormalization")
def lp_norm(node: OnnxNode, x: Tensor) -> Tensor:
    if node["p"] not in (1, 2):
        raise InvalidModelError(f"its p must be 1 or 2, not {node['p']}")
    is_euclidean = node["p"] == 2
    total = F.sum(F.square(x) if is_euclidean else F.abs(x), node["axis"], keepdims=True)
    norm = F.sqrt(total) if is_euclidean else total
    return F.where(norm == 0, 0, x / norm)


@converts("LRN")
def local_response_norm(node: OnnxNode, x: Tensor) -> Tensor:
    size = node["size"]
    squares = F.pad(F.square(x), {1: ((size - 1) // 2, size // 2)})
    totals = F.sum(emit(ops.Windows((1,), (size,), (1,), (1,)), squares), -1)
    return F.divide(x, (totals * (node["alpha"] / size) + node["bias"]) ** node["beta"])

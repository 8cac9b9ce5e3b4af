"""Normalizations."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.functional.arguments import as_axis
from stagec.functional.promotion import convert
from stagec.ir import ops
from stagec.onnx.converters.table import Table
from stagec.onnx.errors import InvalidModelError
from stagec.onnx.node import OnnxNode
from stagec.onnx.tensors import dtype_of

converts = Table()


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return F.reshape(values, (values.size, *[1] * (x.ndim - 2)))


@converts("LayerNormalization")
def layer_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    y = F.layer_norm(x, scale, bias, node["epsilon"], axis=node["axis"])
    if node.output_count == 1:
        return y
    stash, axes = dtype_of(node["stash_type"]), tuple(range(as_axis(node["axis"], x.ndim), x.ndim))
    wide = convert(x, stash)
    spread = F.rsqrt(F.var(wide, axes, keepdims=True) + node["epsilon"])
    return y, F.mean(wide, axes, keepdims=True), spread


@converts("RMSNormalization")
def rms_norm(node: OnnxNode, x: Tensor, scale: Tensor) -> Tensor:
    return convert(F.rms_norm(x, scale, node["epsilon"], axis=node["axis"]), scale.dtype)


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, per_channel(scale, x), per_channel(bias, x), node["epsilon"], axis=2)


@converts("BatchNormalization")
def batch_norm(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, ...]:
    wide = convert(x, x.dtype.widened)
    running: list[Tensor] = []
    if node["training_mode"]:
        axes, kept = (0, *range(2, x.ndim)), node["momentum"]
        pairs = (mean, F.mean(wide, axes)), (variance, F.var(wide, axes))
        running = [convert(old * kept + new * (1 - kept), old.dtype) for old, new in pairs]
        mean, variance = (new for _, new in pairs)
    scale, bias, mean, variance = (
        per_channel(convert(values, wide.dtype), x) for values in (scale, bias, mean, variance)
    )
    y = (wide - mean) * (scale * F.rsqrt(variance + node["epsilon"])) + bias
    return convert(y, x.dtype), *running


@converts("LpNormalization")
def lp_norm(node: OnnxNode, x: Tensor) -> Tensor:
    wide = convert(x, x.dtype.widened)
    if node["p"] not in (1, 2):
        raise InvalidModelError(f"its p must be 1 or 2, not {node['p']}")
    is_euclidean = node["p"] == 2
    total = F.sum(F.square(wide) if is_euclidean else F.abs(wide), node["axis"], keepdims=True)
    norm = F.sqrt(total) if is_euclidean else total
    return convert(F.where(norm == 0, 0, wide / norm), x.dtype)


@converts("LRN")
def local_response(node: OnnxNode, x: Tensor) -> Tensor:
    size, wide = node["size"], convert(x, x.dtype.widened)
    squares = F.pad(F.square(wide), {1: ((size - 1) // 2, size // 2)})
    totals = F.sum(emit(ops.Windows((1,), (size,), (1,), (1,)), squares), -1)
    return convert(wide / (totals * (node["alpha"] / size) + node["bias"]) ** node["beta"], x.dtype)

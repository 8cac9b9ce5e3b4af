"""Converters of the norms that ONNX Runtime joins with the sum before them."""

from __future__ import annotations

from functools import reduce
from typing import Any

from stagec import functional as F
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import aligned, converts
from stagec.onnx.importer.converters.microsoft.signatures import by_signature
from stagec.onnx.importer.node import OnnxNode


def _total(*terms: Tensor | None) -> Tensor:
    """The sum of those that are there, in float32 if they are 16-bit floats."""
    return reduce(F.add, aligned(*(F.astype(x, x.dtype.widened) for x in terms if x is not None)))


def _inverse_root_mean_square(x: Tensor, epsilon: float, axis: int = -1) -> Tensor:
    axes = tuple(range(as_axis(axis, x.ndim), x.ndim))
    return F.rsqrt(F.mean(F.square(x), axes, keepdims=True) + epsilon)


@by_signature
def simplified_layer_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y = F.astype(F.rms_norm(x, scale, epsilon, axis=axis), scale.dtype)
    if not node.wants(1):
        return y
    return y, _inverse_root_mean_square(F.astype(x, x.dtype.widened), epsilon, axis)


@converts("SkipLayerNormalization")
@by_signature
def skip_layer_norm(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _total(x, bias, skip)
    mean = F.mean(total, -1, keepdims=True)
    inverse = _inverse_root_mean_square(total - mean, epsilon)
    y = F.layer_norm(total, gamma, beta, epsilon)
    return F.astype(y, x.dtype), mean, inverse, F.astype(total, x.dtype)


@converts("SkipSimplifiedLayerNormalization")
@by_signature
def skip_rms_norm(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _total(x, bias, skip)
    inverse = _inverse_root_mean_square(total, epsilon)
    y = F.rms_norm(total, gamma, epsilon)
    return F.astype(y, x.dtype), F.zeros_like(inverse), inverse, F.astype(total, x.dtype)


@converts("EmbedLayerNormalization")
@by_signature
def embed_layer_norm(
    node: OnnxNode,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Any = None,
    positions: Any = None,
    segments: Tensor | None = None,
    gamma: Any = None,
    beta: Any = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Its second output counts the tokens of each row that the mask keeps."""
    batch, length = ids.shape
    lookups = [
        (words, ids),
        (positions, F.arange(length) if position_ids is None else position_ids),
    ]
    if segment_ids is not None:
        lookups.append((segments, segment_ids))
    rows = (F.take(table, F.astype(at, F.uint64), axis=0) for table, at in lookups)
    total = _total(*rows)
    counts = F.zeros((batch,)) if mask is None else F.count_nonzero(mask == 1, axis=1)
    y = F.layer_norm(total, gamma, beta, epsilon)
    return F.astype(y, words.dtype), F.astype(counts, F.int32), F.astype(total, words.dtype)

"""Converters of `Attention`, `QAttention` and `MultiHeadAttention`, whose masks are added."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Size
from stagec.onnx.importer.converters.attention import merged_heads, split_heads
from stagec.onnx.importer.converters.common import aligned, converts, fitted
from stagec.onnx.importer.converters.microsoft.quantized import matmul_to_float
from stagec.onnx.importer.converters.microsoft.signatures import by_signature, refuse
from stagec.onnx.importer.node import OnnxNode

#: What these ops add to the score of a masked key, unless the node says otherwise.
_MASKED = -10000.0


def _kept_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Which keys each query may see, as `[batch, 1, queries or 1, keys]`.

    A vector has the end of each row's keys, which the starts may follow.
    """
    if mask.ndim > 3:
        raise UnsupportedError(f"its mask has {mask.ndim} axes, and at most 3 are supported")
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    rows, positions = F.arange(batch)[:, None, None, None], F.arange(keys)
    length = F.asarray(mask.shape[0])
    starts = F.where(length == F.asarray(2 * batch), F.take(mask, rows + length - batch), 0)
    return (positions >= starts) & (positions < F.take(mask, rows))


def _attention(
    node: OnnxNode,
    operands: list[Tensor],
    pasts: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result for queries, keys and values that are split into heads, and the longer cache."""
    q, k, v = operands
    added = k.shape[2]
    if pasts:
        k, v = (F.concat([past, x], axis=2) for past, x in zip(pasts, (k, v), strict=True))
    if mask is not None:
        kept = _kept_keys(mask, q.shape[0], k.shape[2])
        penalty = convert(F.where(kept, 0.0, node.get("mask_filter_value", _MASKED)), F.float32)
        bias = penalty if bias is None else F.add(*aligned(bias, penalty))
    bias = None if bias is None else fitted(bias, (*q.shape[:3], k.shape[2]))
    count, total, is_causal = q.shape[2], k.shape[2], bool(node["unidirectional"])
    if is_causal and count != added:
        # The first query lines up with the first new key, but the last one sees all keys.
        queries = F.arange(count)[:, None]
        seen = (F.arange(total) <= queries + (total - added)) | (queries == count - 1)
        bias, is_causal = seen if bias is None else F.where(seen, bias, -F.inf), False
    y = F.attention(q, k, v, bias, is_causal, node["scale"] or None)
    return merged_heads(y), k, v


def _projected(
    node: OnnxNode, joined: Tensor, past: Tensor | None, mask: Tensor | None, bias: Tensor | None
) -> Any:
    """Attention whose queries, keys and values stand side by side, as do those of its cache."""
    width, _, _ = node["qkv_hidden_sizes"] or [joined.shape[-1] // 3] * 3
    parts = joined[..., :width], joined[..., width : 2 * width], joined[..., 2 * width :]
    operands = [split_heads(x, node["num_heads"]) for x in parts]
    y, k, v = _attention(node, operands, [] if past is None else [past[0], past[1]], mask, bias)
    return (y, F.stack([k, v])) if node.wants(1) else y


@converts("Attention")
@by_signature
def attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Any:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    joined = x @ weights
    return _projected(node, joined if bias is None else joined + bias, past, mask, attention_bias)


@converts("QAttention")
@by_signature
def quantized_attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Any:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    joined = matmul_to_float(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _projected(node, joined, past, mask, None)


@converts("MultiHeadAttention")
@by_signature
def multi_head_attention(
    node: OnnxNode,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values that come split into heads are those of an encoder, and have their bias."""
    if key is None or value is None:
        raise UnsupportedError("queries, keys and values in one packed input are not supported")
    operands = [query, key, value]
    if bias is not None:
        width = query.shape[-1]
        parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
        operands = [x + y if x.ndim == 3 else x for x, y in zip(operands, parts, strict=True)]
    pasts = [x for x in (past_key, past_value) if x is not None]
    return _attention(
        node, [split_heads(x, num_heads) for x in operands], pasts, mask, attention_bias
    )

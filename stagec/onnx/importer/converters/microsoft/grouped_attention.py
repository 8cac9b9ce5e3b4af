"""The converter of `GroupQueryAttention`, whose cache is filled to another length in each row."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.onnx.importer.converters.attention import merged_heads, split_heads
from stagec.onnx.importer.converters.common import converts, fitted
from stagec.onnx.importer.converters.microsoft.rotary import counted_from, rotated
from stagec.onnx.importer.converters.microsoft.signatures import by_signature, refuse
from stagec.onnx.importer.node import OnnxNode


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Size) -> Tensor:
    """A cache of `capacity` whose rows hold `past` up to their `starts`, then `new`, then zeros."""
    batch, heads, count, width = new.shape
    offsets = F.arange(capacity)[:, None] - starts[:, None, None, None]
    nearest = F.broadcast_to(F.clip(offsets, 0, count - 1), (batch, heads, capacity, width))
    cache = F.where(offsets < count, F.take_along_axis(new, nearest, axis=2), 0)
    if past is None:
        return cache
    longer = F.pad(past, {2: (0, capacity - past.shape[2])})
    return F.where(offsets < 0, fitted(longer, cache.shape), cache)


def _unusual_attention(
    operands: list[Tensor], mask: Tensor, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Attention whose scores are capped, or whose softmax has one more score for each head."""
    q, k, v = (convert(x, x.dtype.widened) for x in operands)
    k, v = (F.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    scores = (F.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sinks is None:
        return convert(F.softmax(scores, -1) @ v, operands[0].dtype)
    extra = F.broadcast_to(convert(sinks, q.dtype)[:, None, None], (*scores.shape[:3], 1))
    weights = F.softmax(F.concat([extra, scores], axis=-1), -1)[..., 1:]
    return convert(weights @ v, operands[0].dtype)


@converts("GroupQueryAttention")
@by_signature
def group_query_attention(
    node: OnnxNode,
    query: Tensor,
    key: Tensor | None = None,
    value: Any = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Any = None,
    total_length: Any = None,
    cos: Any = None,
    sin: Any = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    qk_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    """A first prompt, which is as long as the total, starts at 0 in each row and is padded behind.

    Of its `position_ids`, only the first counts. Later tokens end at their row's `last_positions`.
    A padding token sees the keys that its row's last real token sees.
    """
    refuse(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    refuse(bidirectional_form=not causal, quantized_cache={k_quant_type, v_quant_type} != {"NONE"})
    if key is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = (
            packed[:, :num_heads],
            packed[:, num_heads:-kv_num_heads],
            packed[:, -kv_num_heads:],
        )
    else:
        q = split_heads(query, num_heads)
        k, v = (split_heads(x, kv_num_heads) for x in (key, value))
    batch, _, count, _ = q.shape
    total = node.size(total_length, "total length")
    ends = fitted(F.reshape(F.astype(last_positions, F.int64), (-1,)), (batch,)) + 1
    capacity = total if past_key is None else dims.maximum(total, past_key.shape[2])
    is_first = F.asarray(total) == F.asarray(count)
    starts = F.astype(F.where(is_first, 0, ends - count), F.uint64)
    starts = F.take(F.arange(capacity - count + 1), starts)  # This refuses a row that does not fit.
    positions = own_positions = starts[:, None] + F.arange(count)
    if position_ids is not None:
        positions = F.where(is_first, counted_from(position_ids[0, 0], q), position_ids)
    if do_rotary:
        q = rotated(q, positions, cos, sin, rotary_interleaved)
    if past_key is not None and past_value is not None and dims.bounds(k.shape[2])[1] == 0:
        # A layer with no keys of its own reads the cache that another layer has filled.
        is_filled = F.arange(capacity)[:, None] < ends[:, None, None, None]
        pasts = (F.pad(x, {2: (0, capacity - x.shape[2])}) for x in (past_key, past_value))
        k, v = (F.where(is_filled, x, 0) for x in pasts)
    else:
        k = rotated(k, positions, cos, sin, rotary_interleaved) if do_rotary else k
        k, v = (_appended(*pair, starts, capacity) for pair in ((past_key, k), (past_value, v)))

    if head_sink is None and smooth_softmax == 1:
        head_sink = F.zeros((num_heads,))
    is_usual = not softcap and head_sink is None
    seen = F.arange(capacity) < ends[:, None, None, None]
    if local_window_size >= 0 or not is_usual:
        ages = F.minimum(own_positions, ends[:, None] - 1)[:, None, :, None] - F.arange(capacity)
        seen = (ages >= 0) & (ages < local_window_size) if local_window_size >= 0 else ages >= 0
    bias: Tensor | float = 0.0
    if attention_bias is not None:
        bias = F.pad(attention_bias, {3: (0, capacity - attention_bias.shape[3])})
        bias = fitted(bias, (*q.shape[:3], capacity))
    mask = F.where(seen, bias, -F.inf)
    if is_usual:
        y = F.attention(q, k, v, mask, True, scale or None, kv_length=starts + count)
    else:
        y = _unusual_attention([q, k, v], mask, scale, softcap, head_sink)
    return merged_heads(y), k, v

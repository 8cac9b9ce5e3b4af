"""The converter of `Attention`, and what it shares with ONNX Runtime's own attention ops."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Size
from stagec.onnx.importer.converters.common import (
    along_axis,
    converts,
    padded_with_none,
)
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode

#: The attributes of `Attention` that `F.attention` lacks, with the values that turn them off.
_RARE_SETTINGS = {
    "softcap": 0,
    "softmax_precision": None,
    "left_window_size": -1,
    "right_window_size": -1,
}


def split_heads(x: Tensor, heads: Size | None) -> Tensor:
    """`[batch, seq, width]` as `[batch, heads, seq, head_dim]`, unless it has four axes already."""
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    if not heads:
        raise InvalidModelError("operands of rank 3 need their number of heads")
    return F.swapaxes(F.reshape(x, (batch, length, heads, width // heads)), 1, 2)


def merged_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return F.reshape(F.swapaxes(x, 1, 2), (batch, length, heads * width))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
    added: Size,
) -> Tensor:
    """`F.attention`, but `is_causal` aligns the first query with the first of `added` keys."""
    count, total = q.shape[2], k.shape[2]
    if is_causal and count != added:
        visible = F.arange(total) <= F.arange(count)[:, None] + (total - added)
        hidden = False if mask is None or mask.dtype.is_bool else -F.inf
        mask, is_causal = visible if mask is None else F.where(visible, mask, hidden), False
    return F.attention(q, k, v, mask, is_causal, scale)


@converts("Attention")
def attention(node: OnnxNode, *inputs: Any) -> Any:
    """The usual forms are `F.attention`. Any other is traced through ONNX's function body."""
    q, k, v, mask, past_k, past_v, lengths = padded_with_none(inputs, 7)
    queries = split_heads(q, node["q_num_heads"])
    keys, values = (split_heads(x, node["kv_num_heads"]) for x in (k, v))
    added = keys.shape[2]
    if past_k is not None:
        keys, values = F.concat([past_k, keys], axis=2), F.concat([past_v, values], axis=2)
    is_plain = lengths is None and q.dtype is v.dtype and not node.wants(3)
    is_usual = all(node.get(name, usual) == usual for name, usual in _RARE_SETTINGS.items())
    is_mask_usual = mask is None or _covers_all_keys(mask, keys.shape[2])
    if not (is_plain and is_usual and is_mask_usual):
        if lengths is not None and not node.wants(3):
            inputs = q, _zeroed_past(lengths, k), _zeroed_past(lengths, v), *inputs[3:]
        return node.expand(*inputs)
    y = attend(queries, keys, values, mask, node["scale"], bool(node["is_causal"]), added)
    return merged_heads(y) if q.ndim == 3 else y, keys, values


def _zeroed_past(lengths: Tensor, cache: Tensor) -> Tensor:
    """`cache` with zeros past each row's length. A NaN there would pass through a mask."""
    ends = along_axis(lengths, 0, cache)
    return F.where(F.arange(cache.shape[-2])[:, None] < ends, cache, 0)


def _covers_all_keys(mask: Tensor, count: Size) -> bool:
    """Whether `F.attention` takes the mask. In ONNX, one that is too short hides the last keys.

    A mask of dynamic length is taken to cover them all, which each run then checks.
    """
    if mask.dtype.is_integer or not mask.ndim:
        return False
    return mask.shape[-1] == count or not isinstance(mask.shape[-1], int)

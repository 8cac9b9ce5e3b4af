"""Converters of matrix products and of attention."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Size
from stagec.onnx.importer.converters.common import (
    along_axis,
    as_float,
    converts,
    fitted,
    padded_with_none,
)
from stagec.onnx.importer.converters.dequantized import matmul_of
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode


@converts("MatMul")
def matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return matmul_of(node, a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"its second operand must be a matrix, not {b.type}")
    left = a.mT if node["transA"] and a.ndim > 1 else a
    right = b.T if node["transB"] else b
    total = _scaled(matmul_of(node, left, right), node["alpha"])
    if c is not None and node["beta"]:
        total = total + _scaled(fitted(c, total.shape), node["beta"])
    return convert(total, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else as_float(x) * factor


@converts("Einsum")
def einsum(node: OnnxNode, *operands: Tensor) -> Tensor:
    return convert(F.einsum(node["equation"].replace(" ", ""), *operands), operands[0].dtype)


#: The attributes of `Attention` that `F.attention` lacks, with the values that turn them off.
_RARE_SETTINGS = {
    "softcap": 0,
    "softmax_precision": None,
    "left_window_size": -1,
    "right_window_size": -1,
}


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    if not heads:
        raise InvalidModelError("operands of rank 3 need q_num_heads and kv_num_heads")
    return F.swapaxes(F.reshape(x, (batch, length, heads, width // heads)), 1, 2)


@converts("Attention")
def attention(node: OnnxNode, *inputs: Any) -> Any:
    """The usual forms are `F.attention`. Any other is traced through ONNX's function body."""
    q, k, v, mask, past_k, past_v, lengths = padded_with_none(inputs, 7)
    queries = _split_heads(q, node["q_num_heads"])
    keys, values = (_split_heads(x, node["kv_num_heads"]) for x in (k, v))
    added, past = keys.shape[2], 0 if past_k is None else past_k.shape[2]
    if past_k is not None:
        keys, values = F.concat([past_k, keys], axis=2), F.concat([past_v, values], axis=2)
    is_plain = lengths is None and q.dtype is v.dtype and not node.wants(3)
    is_usual = all(node.get(name, usual) == usual for name, usual in _RARE_SETTINGS.items())
    is_mask_usual = mask is None or _covers_all_keys(mask, keys.shape[2])
    if not (is_plain and is_usual and is_mask_usual):
        if lengths is not None and not node.wants(3):
            inputs = q, _zeroed_past(lengths, k), _zeroed_past(lengths, v), *inputs[3:]
        return node.expand(*inputs)
    is_causal, count = bool(node["is_causal"]), queries.shape[2]
    if is_causal and count != added:  # ONNX aligns the first query with the first new key.
        visible = F.arange(keys.shape[2]) <= F.arange(count)[:, None] + past
        hidden = False if mask is None or mask.dtype.is_bool else -F.inf
        mask = visible if mask is None else F.where(visible, mask, hidden)
        is_causal = False
    y = F.attention(queries, keys, values, mask, is_causal, node["scale"])
    if q.ndim == 3:
        y = F.reshape(F.swapaxes(y, 1, 2), (*q.shape[:2], y.shape[1] * y.shape[3]))
    return y, keys, values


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

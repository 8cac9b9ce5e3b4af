"""The converter of rotary position embeddings, which attention ops may also apply themselves."""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.attention import merged_heads, split_heads
from stagec.onnx.importer.converters.common import converts, fitted
from stagec.onnx.importer.converters.microsoft.signatures import by_signature, refuse
from stagec.onnx.importer.node import OnnxNode


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int) -> Tensor:
    """Turns pairs of features of `[batch, heads, seq, head_dim]` by the angles of their positions.

    `positions` is `[batch, seq]`. The tables have a column for each pair, and the features beyond
    those pairs stay as they are.
    """
    batch, heads, length, _ = x.shape
    pairs, dtype = cos.shape[1], x.dtype.widened
    rows = F.astype(fitted(positions, (batch, length)), F.uint64)[:, None]  # So none wraps around.
    cos, sin = (convert(F.take(table, rows, axis=0), dtype) for table in (cos, sin))
    axis, layout = (-1, (pairs, 2)) if is_interleaved else (-2, (2, pairs))
    paired = F.reshape(convert(x[..., : 2 * pairs], dtype), (batch, heads, length, *layout))
    real, imaginary = F.unstack(paired, axis=axis)
    turned = F.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=axis)
    y = convert(F.reshape(turned, (batch, heads, length, 2 * pairs)), x.dtype)
    return y if x.shape[3] == 2 * pairs else F.concat([y, x[..., 2 * pairs :]], axis=-1)


def counted_from(positions: Tensor, x: Tensor) -> Tensor:
    """The position of each token of `x`. A single number is that of each row's first token."""
    if positions.ndim == 2:
        return positions
    return F.reshape(positions, (1, 1)) + F.arange(x.shape[2])


@converts("RotaryEmbedding")
@by_signature
def rotary_embedding(
    node: OnnxNode,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim:
        cos, sin = (table[:, : rotary_embedding_dim // 2] for table in (cos, sin))
    heads = split_heads(x, num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[1]))
    y = rotated(heads, counted_from(positions, heads), cos, sin, interleaved)
    return merged_heads(y) if x.ndim == 3 else y

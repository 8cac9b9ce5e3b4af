"""Attention, activations and norms from simple operations, to compare with those of `F`."""

import math

from stagec import Tensor, nn
from stagec import functional as F


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Each query attends to the keys that `mask` keeps. Heads may share keys and values."""
    group = int(queries.shape[1]) // int(keys.shape[1])
    if group > 1:
        keys, values = F.repeat(keys, group, axis=1), F.repeat(values, group, axis=1)
    scores = queries @ keys.mT / math.sqrt(queries.shape[-1])
    return F.softmax(F.where(mask, scores, -math.inf)) @ values


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + F.erf(x / math.sqrt(2)))


def silu(x: Tensor) -> Tensor:
    return x / (1 + F.exp(-x))


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = nn.Parameter([width])
        self.bias = nn.Parameter([width])
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        centered = x - F.mean(x, axis=-1, keepdims=True)
        variance = F.mean(centered * centered, axis=-1, keepdims=True)
        return centered / F.sqrt(variance + self.eps) * self.weight + self.bias


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, *, dtype: str = "float32") -> None:
        self.weight = nn.Parameter([width], dtype)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return x * F.rsqrt(F.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight

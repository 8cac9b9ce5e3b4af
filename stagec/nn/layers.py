"""Linear, embedding and convolution layers, with PyTorch's arguments, names and layouts."""

from __future__ import annotations

from collections.abc import Sequence

from stagec import functional as F
from stagec.errors import InvalidValueError, UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DTypeLike
from stagec.nn.checks import count, pair
from stagec.nn.module import Module
from stagec.nn.parameter import Parameter


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape `[out_features, in_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        self.weight = Parameter([out_features, in_features], dtype)
        self.bias = Parameter([out_features], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        product = F.matmul(x, self.weight.T)
        return product if self.bias is None else product + self.bias


class Embedding(Module):
    """Looks up rows of `weight`.

    As in PyTorch, a negative id is out of range, and `padding_idx` matters only to training.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = count(num_embeddings, "num_embeddings")
        self.embedding_dim = count(embedding_dim, "embedding_dim")
        self.padding_idx = padding_idx
        self.weight = Parameter([num_embeddings, embedding_dim], dtype)

    def forward(self, indices: Tensor) -> Tensor:
        ids = F.asarray(indices)
        # Read as unsigned, a negative id is out of range, and does not count from the end.
        return F.take(self.weight, F.astype(ids, F.uint64) if ids.dtype.is_signed else ids, axis=0)


class Conv2d(Module):
    """A convolution of NCHW images with an OIHW `weight`. `padding` may be "valid" or "same"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_channels = count(in_channels, "in_channels")
        self.out_channels = count(out_channels, "out_channels")
        self.kernel_size = pair(kernel_size, "kernel_size", 1)
        self.stride = pair(stride, "stride", 1)
        self.padding = padding if padding in ("valid", "same") else pair(padding, "padding", 0)
        self.dilation = pair(dilation, "dilation", 1)
        self.groups = count(groups, "groups", 1)
        if in_channels % groups or out_channels % groups:
            raise InvalidValueError(
                f"{groups} groups do not divide both {in_channels} and {out_channels} channels"
            )
        if padding == "same" and self.stride != (1, 1):
            raise InvalidValueError(f'padding="same" needs a stride of 1, not {stride}')
        if padding_mode != "zeros":
            raise UnsupportedError(f'padding_mode must be "zeros", not {padding_mode!r}')
        self.weight = Parameter([out_channels, in_channels // groups, *self.kernel_size], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return self.forward(F.expand_dims(x, axis=0))[0]
        padding = (0, 0) if isinstance(self.padding, str) else self.padding
        if self.padding == "same":
            rows, columns = (
                step * (size - 1)
                for step, size in zip(self.dilation, self.kernel_size, strict=True)
            )
            padding = (rows // 2, columns // 2)
            if rows % 2 or columns % 2:
                x = F.pad(x, [(0, 0), (0, 0), (0, rows % 2), (0, columns % 2)])
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

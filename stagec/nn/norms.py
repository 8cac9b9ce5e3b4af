"""Normalization layers, with PyTorch's arguments and names."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType, DTypeLike, promote
from stagec.ir.types import format_shape
from stagec.nn.checks import count
from stagec.nn.module import Module
from stagec.nn.parameter import Parameter


class LayerNorm(Module):
    """Normalizes the trailing axes to mean 0 and variance 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = _trailing_shape(normalized_shape)
        self.eps = eps
        self.weight = Parameter(shape, dtype) if elementwise_affine else None
        self.bias = Parameter(shape, dtype) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(F.layer_norm, x, self.normalized_shape, self.eps, self.weight, self.bias)


class RMSNorm(Module):
    """Divides the trailing axes by their root mean square, then scales them.

    As in PyTorch, `eps` defaults to the machine epsilon of the dtype that is computed in.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = _trailing_shape(normalized_shape)
        self.eps = eps
        self.weight = Parameter(shape, dtype) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        computed_in = promote(x.dtype, DType.float32)
        eps = float(np.finfo(computed_in.dtype).eps) if self.eps is None else self.eps
        return _normalize(F.rms_norm, x, self.normalized_shape, eps, self.weight)


class BatchNorm2d(Module):
    """Normalizes the channels of NCHW images by their stored statistics, as in inference.

    Without `track_running_stats` it uses those of the batch. `momentum` matters only to training.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features = count(num_features, "num_features")
        self.eps, self.momentum = eps, momentum
        self.weight = Parameter(num_features, dtype) if affine else None
        self.bias = Parameter(num_features, dtype) if affine else None
        self.running_mean = Parameter(num_features, dtype) if track_running_stats else None
        self.running_var = Parameter(num_features, dtype) if track_running_stats else None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or _differs(x.shape[1], self.num_features):
            raise ShapeError(f"BatchNorm2d needs [N, {self.num_features}, H, W], not {x.type}")
        wide = promote(x.dtype, DType.float32)

        def per_channel(values: Tensor) -> Tensor:
            return values.astype(wide).reshape(self.num_features, 1, 1)

        values = x.astype(wide)
        if self.running_mean is None or self.running_var is None:
            mean, variance = F.mean(values, axis=(0, 2, 3)), F.var(values, axis=(0, 2, 3))
        else:
            mean, variance = self.running_mean, self.running_var
        scale = F.rsqrt(per_channel(variance) + self.eps)
        if self.weight is not None:
            scale = scale * per_channel(self.weight)
        result = (values - per_channel(mean)) * scale
        if self.bias is not None:
            result = result + per_channel(self.bias)
        return result.astype(x.dtype) if x.dtype.is_float else result


def _trailing_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    entries = sizes if isinstance(sizes, Sequence) else [sizes]
    if not entries:
        raise ShapeError("normalized_shape needs at least one axis")
    return tuple(count(size, "each size in normalized_shape") for size in entries)


def _differs(size: dims.Size, wanted: int) -> bool:
    return isinstance(size, int) and size != wanted


def _normalize(
    norm: Callable[..., Tensor],
    x: Tensor,
    shape: tuple[int, ...],
    eps: float,
    *weights: Tensor | None,
) -> Tensor:
    """Applies a norm of the last axis to the trailing axes of `x`, which must have `shape`."""
    leading, trailing = x.shape[: -len(shape)], x.shape[-len(shape) :]
    if len(trailing) != len(shape) or any(map(_differs, trailing, shape)):
        raise ShapeError(f"the input {x.type} does not end in the shape {format_shape(shape)}")
    if len(shape) == 1 and isinstance(trailing[0], int):
        return norm(x, *weights, eps=eps)
    rows = x.reshape(*leading, dims.product(shape))
    flat = [None if weight is None else weight.reshape(-1) for weight in weights]
    return norm(rows, *flat, eps=eps).reshape(*leading, *shape)

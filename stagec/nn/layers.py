"""Linear layers, embeddings and norms, with PyTorch's arguments, names and layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import ClassVar

import numpy as np

from stagec import functional as F
from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions.images import for_each_axis
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType, DTypeLike, promote
from stagec.ir.types import format_shape
from stagec.nn.module import Module, Parameter


class Linear(Module):
    """`x @ weight.T + bias`.

    `weight` is `[out_features, in_features]`, and `bias` is `[out_features]` or None.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = as_count(in_features, "in_features")
        self.out_features = as_count(out_features, "out_features")
        self.weight = Parameter([out_features, in_features], dtype)
        self.bias = Parameter([out_features], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        product = F.matmul(x, self.weight.T)
        return product if self.bias is None else product + self.bias


class Embedding(Module):
    """Looks up rows of `weight`, which is `[num_embeddings, embedding_dim]`.

    As in PyTorch, a negative id raises `IndexError`, and `padding_idx` matters only to training.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = as_count(num_embeddings, "num_embeddings")
        self.embedding_dim = as_count(embedding_dim, "embedding_dim")
        self.padding_idx = padding_idx
        self.weight = Parameter([num_embeddings, embedding_dim], dtype)

    def forward(self, indices: Tensor) -> Tensor:
        ids = F.asarray(indices)
        # Read as unsigned, a negative id is out of range, and does not count from the end.
        return F.take(self.weight, F.astype(ids, F.uint64) if ids.dtype.is_signed else ids, axis=0)


class LayerNorm(Module):
    """Normalizes the trailing axes to mean 0 and variance 1, then scales and shifts them.

    Those axes, `weight` and `bias` have `normalized_shape`. With `elementwise_affine=False` there
    is neither weight.
    """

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
    """Divides the trailing axes by their root mean square, then scales them by `weight`.

    Those axes and `weight` have `normalized_shape`. As in PyTorch, `eps=None` is the machine
    epsilon of float32, or of float64 for such input.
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


class _BatchNorm(Module):
    #: Each form that the input may have, as one letter for each spatial axis.
    _spatial_axes: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features = as_count(num_features, "num_features")
        self.eps, self.momentum = eps, momentum
        self.weight = Parameter(num_features, dtype) if affine else None
        self.bias = Parameter(num_features, dtype) if affine and bias else None
        self.running_mean = Parameter(num_features, dtype) if track_running_stats else None
        self.running_var = Parameter(num_features, dtype) if track_running_stats else None

    def forward(self, x: Tensor) -> Tensor:
        forms = [["N", str(self.num_features), *axes] for axes in self._spatial_axes]
        if x.ndim not in map(len, forms) or _differs(x.shape[1], self.num_features):
            needed = " or ".join(f"[{', '.join(form)}]" for form in forms)
            raise ShapeError(f"{type(self).__name__} needs {needed}, not {x.type}")
        wide = promote(x.dtype, DType.float32)

        def per_channel(values: Tensor) -> Tensor:
            return values.astype(wide).reshape(self.num_features, *[1] * (x.ndim - 2))

        values = x.astype(wide)
        if self.running_mean is None or self.running_var is None:
            axes = (0, *range(2, x.ndim))
            mean, variance = F.mean(values, axis=axes), F.var(values, axis=axes)
        else:
            mean, variance = self.running_mean, self.running_var
        scale = F.rsqrt(per_channel(variance) + self.eps)
        if self.weight is not None:
            scale = scale * per_channel(self.weight)
        result = (values - per_channel(mean)) * scale
        if self.bias is not None:
            result = result + per_channel(self.bias)
        return result.astype(x.dtype) if x.dtype.is_float else result


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` of `[batch, channels]` or `[batch, channels, length]`."""

    _spatial_axes = ("", "L")


class BatchNorm2d(_BatchNorm):
    """Normalizes the channels of NCHW images by their stored statistics, as in inference.

    If it is `affine`, it has a `weight`, and unless `bias=False` a `bias`. The statistics are its
    weights `running_mean` and `running_var`. With `track_running_stats=False` it uses those of the
    batch instead. `momentum` matters only to training.
    """

    _spatial_axes = ("HW",)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` of NCDHW volumes."""

    _spatial_axes = ("DHW",)


def _trailing_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    entries = sizes if isinstance(sizes, Sequence) else [sizes]
    if not entries:
        raise ShapeError("normalized_shape needs at least one axis")
    return tuple(as_count(size, "each size in normalized_shape") for size in entries)


def _differs(size: dims.Size, wanted: int) -> bool:
    return isinstance(size, int) and size != wanted


def _normalize(
    norm: Callable[..., Tensor],
    x: Tensor,
    shape: tuple[int, ...],
    eps: float,
    *weights: Tensor | None,
) -> Tensor:
    """Applies a norm to the trailing axes of `x`, which must have `shape`."""
    leading, trailing = x.shape[: -len(shape)], x.shape[-len(shape) :]
    if len(trailing) != len(shape) or any(map(_differs, trailing, shape)):
        raise ShapeError(f"the input {x.type} does not end in the shape {format_shape(shape)}")
    if not all(isinstance(size, int) for size in trailing):
        x = x.reshape(*leading, *shape)  # The call then checks the dims.
    return norm(x, *weights, eps=eps, axis=-len(shape))


def as_count(value: object, role: str, least: int = 0) -> int:
    """`value` as an int, if it is one of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidValueError(f"{role} must be an int of at least {least}, not {value!r}")
    return int(value)


def as_counts(value: object, axes: int, role: str, least: int) -> tuple[int, ...]:
    """A setting for each of so many spatial `axes`, given once for all of them or once for each."""
    return tuple(as_count(entry, role, least) for entry in for_each_axis(value, axes, role))

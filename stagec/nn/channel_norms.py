"""Group and instance norms, with PyTorch's arguments and names."""

from __future__ import annotations

from typing import ClassVar

from stagec import functional as F
from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DTypeLike
from stagec.nn.layers import as_count
from stagec.nn.module import Module, Parameter


class GroupNorm(Module):
    """Normalizes `num_groups` groups of the channels of `[N, C, ...]`: see `F.group_norm`.

    If it is `affine`, it has a `weight`, and unless `bias=False` a `bias`. Both are
    `[num_channels]`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_groups = as_count(num_groups, "num_groups", 1)
        self.num_channels = as_count(num_channels, "num_channels")
        if num_channels % num_groups:
            raise InvalidValueError(f"{num_groups} groups do not divide {num_channels} channels")
        self.eps, self.affine = eps, affine
        self.weight = Parameter(num_channels, dtype) if affine else None
        self.bias = Parameter(num_channels, dtype) if affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(Module):
    #: The names of the axes after the channels.
    _image_axes: ClassVar[str]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features = as_count(num_features, "num_features")
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(num_features, dtype) if affine else None
        self.bias = Parameter(num_features, dtype) if affine and bias else None
        self.running_mean = Parameter(num_features, dtype) if track_running_stats else None
        self.running_var = Parameter(num_features, dtype) if track_running_stats else None

    def forward(self, x: Tensor) -> Tensor:
        rank = 2 + len(self._image_axes)
        if x.ndim not in (rank - 1, rank):
            axes = ", ".join(f"C{self._image_axes}")
            raise ShapeError(f"{type(self).__name__} needs [N, {axes}] or [{axes}], not {x.type}")
        y = F.instance_norm(
            x if x.ndim == rank else x[None],
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            use_input_stats=not self.track_running_stats,
            eps=self.eps,
        )
        return y if x.ndim == rank else y.reshape(x.shape)


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of `[N, C, L]` or `[C, L]` by itself: see `F.instance_norm`.

    If it is `affine`, it has a `weight`, and unless `bias=False` a `bias`. With
    `track_running_stats` it uses its stored `running_mean` and `running_var`, as in inference. All
    four are `[num_features]`. `momentum` matters only to training.
    """

    _image_axes = "L"


class InstanceNorm2d(_InstanceNorm):
    """Like `InstanceNorm1d`, for images of `[N, C, H, W]` or `[C, H, W]`."""

    _image_axes = "HW"


class InstanceNorm3d(_InstanceNorm):
    """Like `InstanceNorm1d`, for volumes of `[N, C, D, H, W]` or `[C, D, H, W]`."""

    _image_axes = "DHW"

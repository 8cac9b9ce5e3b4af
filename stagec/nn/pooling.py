"""Pools over one to three axes, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from stagec import functional as F
from stagec.errors import ShapeError, UnsupportedError
from stagec.frontend.functions.images import Ints, for_each_axis
from stagec.frontend.tensor import Tensor
from stagec.nn.layers import as_count, as_counts
from stagec.nn.weightless import Weightless


class _Pool(Weightless):
    _axis_count: ClassVar[int]
    _function: Callable[..., Tensor]

    def __init__(
        self, kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool
    ) -> None:
        count = self._axis_count
        self.kernel_size = as_counts(kernel_size, count, "kernel_size", 1)
        self.stride = self.kernel_size if stride is None else as_counts(stride, count, "stride", 1)
        self.padding = as_counts(padding, count, "padding", 0)
        self.ceil_mode = ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise UnsupportedError(f"{type(self).__name__} cannot return indices")
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = as_counts(dilation, self._axis_count, "dilation", 1)

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return self._function(x, *window, self.dilation, self.ceil_mode)


class MaxPool1d(_MaxPool):
    """`MaxPool2d` over one axis: see `F.max_pool1d`."""

    _axis_count, _function = 1, staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPool):
    """`F.max_pool2d` of NCHW images. `return_indices=True` raises `UnsupportedError`."""

    _axis_count, _function = 2, staticmethod(F.max_pool2d)


class MaxPool3d(_MaxPool):
    """`MaxPool2d` over three axes: see `F.max_pool3d`."""

    _axis_count, _function = 3, staticmethod(F.max_pool3d)


class AvgPool1d(_Pool):
    """`AvgPool2d` over one axis: see `F.avg_pool1d`. As in PyTorch, it has no divisor to set."""

    _axis_count = 1

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return F.avg_pool1d(x, *window, self.count_include_pad)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return self._function(x, *window, self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPool):
    """`F.avg_pool2d` of NCHW images, which is the mean of each window."""

    _axis_count, _function = 2, staticmethod(F.avg_pool2d)


class AvgPool3d(_AvgPool):
    """`AvgPool2d` over three axes: see `F.avg_pool3d`."""

    _axis_count, _function = 3, staticmethod(F.avg_pool3d)


class _AdaptiveAvgPool(Weightless):
    #: One letter for each spatial axis.
    _spatial_axes: ClassVar[str]

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        sizes = for_each_axis(output_size, len(self._spatial_axes), "output_size")
        self.output_size = tuple(
            None if size is None else as_count(size, "output_size", 1) for size in sizes
        )

    def forward(self, x: Tensor) -> Tensor:
        axes = range(x.ndim - len(self._spatial_axes), x.ndim)
        if axes.start not in (1, 2):
            image = ", ".join("C" + self._spatial_axes)
            raise ShapeError(f"{type(self).__name__} needs [N, {image}] or [{image}], not {x.type}")
        if set(self.output_size) == {1}:
            return F.mean(x, axis=tuple(axes), keepdims=True)
        for axis, parts in zip(axes, self.output_size, strict=True):
            x = x if parts is None else _average_parts(x, axis, parts)
        return x


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` over the last axis of `[batch, channels, length]`."""

    _spatial_axes = "L"


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages NCHW images down to `output_size`, which is one size or a pair.

    None keeps the size of an axis.
    """

    _spatial_axes = "HW"


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` over the three axes of NCDHW volumes."""

    _spatial_axes = "DHW"


def _average_parts(x: Tensor, axis: int, parts: int) -> Tensor:
    """The means of `parts` stretches of an axis, which overlap unless they divide it evenly."""
    size = x.shape[axis]
    if isinstance(size, int) and size % parts == 0:
        shape = (*x.shape[:axis], parts, size // parts, *x.shape[axis + 1 :])
        return F.mean(x.reshape(*shape), axis=axis + 1)
    before = (slice(None),) * axis
    stretches = [
        slice(i * size // parts, ((i + 1) * size + parts - 1) // parts) for i in range(parts)
    ]
    means = [F.mean(x[(*before, stretch)], axis=axis, keepdims=True) for stretch in stretches]
    return F.concat(means, axis=axis)

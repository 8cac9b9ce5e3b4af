"""Convolutions over one to three axes, and their transposes, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

from stagec import functional as F
from stagec.errors import InvalidValueError
from stagec.frontend.functions.arguments import as_sizes, one_of
from stagec.frontend.functions.images import Ints, batched, check_range
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DTypeLike
from stagec.ir.types import SizeLike
from stagec.nn.layers import as_count, as_counts
from stagec.nn.module import Module, Parameter

#: What `F.pad` calls each `padding_mode` that is not "zeros".
_PAD_MODES: dict[str, Literal["edge", "reflect", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class _Filters(Module):
    """The settings that convolutions share with their transposes."""

    _axis_count: ClassVar[int]
    _function: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints,
        dilation: Ints,
        groups: int,
    ) -> None:
        self.in_channels = as_count(in_channels, "in_channels")
        self.out_channels = as_count(out_channels, "out_channels")
        self.kernel_size = as_counts(kernel_size, self._axis_count, "kernel_size", 1)
        self.stride = as_counts(stride, self._axis_count, "stride", 1)
        self.dilation = as_counts(dilation, self._axis_count, "dilation", 1)
        self.groups = as_count(groups, "groups", 1)
        if in_channels % groups or out_channels % groups:
            raise InvalidValueError(
                f"{groups} groups do not divide both {in_channels} and {out_channels} channels"
            )

    def _reaches(self) -> list[int]:
        """How far the last tap of a filter lies from its first, along each axis."""
        return [(n - 1) * gap for n, gap in zip(self.kernel_size, self.dilation, strict=True)]


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding: Any = (
            one_of(padding, ("same", "valid"), "padding")
            if isinstance(padding, str)
            else as_counts(padding, self._axis_count, "padding", 0)
        )
        if padding == "same" and max(self.stride) > 1:
            raise InvalidValueError(f'padding="same" needs a stride of 1, not {stride}')
        self.padding_mode = one_of(padding_mode, ("zeros", *_PAD_MODES), "padding_mode")
        self.weight = Parameter([out_channels, in_channels // groups, *self.kernel_size], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            x, padding = self._padded(F.asarray(x)), 0
        settings = self.stride, padding, self.dilation, self.groups
        return self._function(x, self.weight, self.bias, *settings)

    def _padded(self, x: Tensor) -> Tensor:
        """`x`, padded with its own elements."""
        batched(x, self._axis_count)  # It refuses other ranks.
        if self.padding == "same":
            widths = [(reach // 2, reach - reach // 2) for reach in self._reaches()]
        else:
            widths = [(width, width) for width in self.padding]
        return F.pad(x, dict(enumerate(widths, -len(widths))), _PAD_MODES[self.padding_mode])


class Conv1d(_Convolution):
    """`Conv2d` over one axis: see `F.conv1d`."""

    _axis_count, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Convolution):
    """A convolution of NCHW images: see `F.conv2d`.

    `weight` is `[out_channels, in_channels / groups, height, width]`, and `bias` is
    `[out_channels]` or None. `padding` may be "valid", or "same" with a stride of 1. `padding_mode`
    is "zeros", "reflect", "replicate" or "circular".
    """

    _axis_count, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Convolution):
    """`Conv2d` over three axes: see `F.conv3d`."""

    _axis_count, _function = 3, staticmethod(F.conv3d)


class _TransposedConvolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = as_counts(padding, self._axis_count, "padding", 0)
        self.output_padding = as_counts(output_padding, self._axis_count, "output_padding", 0)
        self.padding_mode = one_of(padding_mode, ("zeros",), "padding_mode")
        self.weight = Parameter([in_channels, out_channels // groups, *self.kernel_size], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None

    def forward(self, x: Tensor, output_size: Sequence[SizeLike] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._extra_for(x, output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return self._function(x, self.weight, self.bias, *settings)

    def _extra_for(self, x: Tensor, output_size: Sequence[SizeLike]) -> Shape:
        """The `output_padding` that gives the output of `x` this size."""
        count, sizes = self._axis_count, as_sizes(output_size)
        extents = batched(F.asarray(x), count).shape[2:]
        if len(sizes) not in (count, x.ndim):
            raise InvalidValueError(
                f"output_size must have {count} or {x.ndim} entries, not {output_size!r}"
            )
        extras = []
        for size, extent, step, reach, pad in zip(
            sizes[-count:], extents, self.stride, self._reaches(), self.padding, strict=True
        ):
            least = (extent - 1) * step + reach + 1 - 2 * pad
            check_range(size, least, least + step - 1, f"for an axis of {extent}, output_size")
            extras.append(size - least)
        return tuple(extras)


class ConvTranspose1d(_TransposedConvolution):
    """`ConvTranspose2d` over one axis: see `F.conv_transpose1d`."""

    _axis_count, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution of NCHW images: see `F.conv_transpose2d`.

    `weight` is `[in_channels, out_channels / groups, height, width]`, and `bias` is
    `[out_channels]` or None. A call may ask for an `output_size`, which is the height and width or
    the whole shape. That takes the place of `output_padding`. The only `padding_mode` is "zeros".
    """

    _axis_count, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_TransposedConvolution):
    """`ConvTranspose2d` over three axes: see `F.conv_transpose3d`."""

    _axis_count, _function = 3, staticmethod(F.conv_transpose3d)

"""Activations, pools and other layers without weights, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Literal

from stagec import functional as F
from stagec.errors import InvalidValueError, ShapeError, UnsupportedError
from stagec.frontend.functions.buffers import update
from stagec.frontend.tensor import Tensor
from stagec.nn.layers import as_count, as_pair
from stagec.nn.module import Module


class Weightless(Module):
    """A layer that is never a site of a shared body, so that it fuses with its neighbours."""


class Identity(Weightless):
    """Gives its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return x


class Dropout(Identity):
    """Gives its input, as in inference. `p` and `inplace` matter only to training."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not isinstance(p, Real) or not 0 <= p <= 1:
            raise InvalidValueError(f"p must be a probability from 0 to 1, not {p!r}")
        self.p = p


class ReLU(Weightless):
    """`max(x, 0)`. With `inplace`, it is written into `x`, as by `+=`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return _written(x, F.relu(x)) if self.inplace else F.relu(x)


class SiLU(Weightless):
    """`x * sigmoid(x)`. With `inplace`, it is written into `x`, as by `+=`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return _written(x, F.silu(x)) if self.inplace else F.silu(x)


def _written(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`, unless that is a NumPy array, which F never writes."""
    return update(x, result) if isinstance(x, Tensor) else result


class GELU(Weightless):
    """`F.gelu`, exact or in its "tanh" form."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise InvalidValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)


class Flatten(Weightless):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return F.flatten(x, self.start_dim, self.end_dim)


class _Pool2d(Weightless):
    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None,
        padding: int | Sequence[int],
        ceil_mode: bool,
    ) -> None:
        self.kernel_size = as_pair(kernel_size, "kernel_size", 1)
        self.stride = self.kernel_size if stride is None else as_pair(stride, "stride", 1)
        self.padding = as_pair(padding, "padding", 0)
        self.ceil_mode = ceil_mode


class MaxPool2d(_Pool2d):
    """`F.max_pool2d` of NCHW images. `return_indices=True` raises `UnsupportedError`."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise UnsupportedError("MaxPool2d cannot return indices")
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = as_pair(dilation, "dilation", 1)

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool2d(x, *window, self.dilation, self.ceil_mode)


class AvgPool2d(_Pool2d):
    """`F.avg_pool2d` of NCHW images, which is the mean of each window."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return F.avg_pool2d(x, *window, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool2d(Weightless):
    """Averages NCHW images down to `output_size`, which is one size or a pair.

    None keeps the size of an axis.
    """

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
        if len(sizes) != 2:
            raise InvalidValueError(f"output_size must be one size or two, not {output_size!r}")
        self.output_size = tuple(
            None if size is None else as_count(size, "output_size", 1) for size in sizes
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise ShapeError(f"AdaptiveAvgPool2d needs [N, C, H, W] or [C, H, W], not {x.type}")
        if self.output_size == (1, 1):
            return F.mean(x, axis=(-2, -1), keepdims=True)
        for axis, parts in zip((x.ndim - 2, x.ndim - 1), self.output_size, strict=True):
            x = x if parts is None else _average_parts(x, axis, parts)
        return x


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

"""The view ops on tensors and checked sizes. None of them adds a node that would do nothing."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.functional.promotion import unchanged
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Broadcast, Concat, Iota, Permute, Reshape, Slice
from stagec.ir.types import as_shape


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(shape)
    return unchanged(x) if shape == x.shape else emit(Reshape(shape), x)


def flattened(x: Tensor) -> Tensor:
    return reshaped(x, (x.size,))


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` without `axes`, which have size 1."""
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    return unchanged(x) if list(axes) == list(range(x.ndim)) else emit(Permute(tuple(axes)), x)


def moved(x: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> Tensor:
    """`x` with each source axis at its destination, and the others in their order."""
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return permuted(x, order)


def stretched(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(shape)
    return unchanged(x) if shape == x.shape else emit(Broadcast(shape), x)


def sliced(x: Tensor, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Tensor:
    if sizes == x.shape and starts == (0,) * x.ndim and steps == (1,) * x.ndim:
        return unchanged(x)
    return emit(Slice(starts, sizes, steps), x)


def narrowed(x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    """`size` elements along `axis`, from `start` on."""
    starts = replace_axis((0,) * x.ndim, axis, start)
    steps = tuple(step if other == axis else 1 for other in range(x.ndim))
    return sliced(x, starts, replace_axis(x.shape, axis, size), steps)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return unchanged(parts[0]) if len(parts) == 1 else emit(Concat(axis), *parts)


def positions(size: Size, trailing_axes: int = 0) -> Tensor:
    """The int64 numbers below `size`, followed by axes of size 1."""
    return reshaped(emit(Iota(size)), as_shape((size, *[1] * trailing_axes)))

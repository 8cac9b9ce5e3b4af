"""Picking and placing elements by run-time indices. Negative ones count from the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import ShapeLike, as_axis, as_sizes, as_tuple, one_of
from stagec.frontend.functions.casts import assignable, convert, to_tensor
from stagec.frontend.functions.windows import Window, as_start, read_windows
from stagec.frontend.operands import TensorLike, as_operand
from stagec.frontend.promotion import working_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Gather, Scatter
from stagec.ir.ops.indexing import Combiner
from stagec.ir.rules import Rules

__all__ = ["dynamic_slice", "scatter", "take", "take_along_axis"]

_COMBINERS: dict[str | None, Combiner] = {
    None: "replace",
    "add": "add",
    "multiply": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def as_index(indices: object) -> Tensor:
    """Indices as a tensor. An empty list holds integers."""
    tensor = to_tensor(indices)
    is_empty_list = isinstance(indices, list | tuple | range) and tensor.size == 0
    return convert(tensor, DType.int64) if is_empty_list else tensor


def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or elements of the flattened `x` for None.

    A negative index counts from the end. One that is out of range raises `IndexError`.
    """
    tensor = views.flattened(to_tensor(x)) if axis is None else to_tensor(x)
    axis = as_axis(0 if axis is None else axis, tensor.ndim)
    return emit(Gather(axis), tensor, as_index(indices))


def _along_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[list[Tensor], Shape]:
    """An index for every axis of `x`, which is `indices` for `axis`, and their common shape."""
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices {indices.type} need the rank of the tensor {x.type}")
    shape = Rules().broadcast(replace_axis(x.shape, axis, 1), indices.shape)
    every_axis = [
        indices if a == axis else views.positions(size, x.ndim - 1 - a)
        for a, size in enumerate(x.shape)
    ]
    return every_axis, shape


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int = -1) -> Tensor:
    """For each position of `indices`, the element of `x` with that index along `axis`."""
    tensor = to_tensor(x)
    every_axis, _ = _along_axis(tensor, as_index(indices), as_axis(axis, tensor.ndim))
    return emit(Gather(0), tensor, *every_axis)


def scatter(
    x: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    axis: int = 0,
    reduce: Literal["add", "multiply", "max", "min"] | None = None,
) -> Tensor:
    """A copy of `x` with `updates` in the places that `take_along_axis` would read.

    With `reduce`, which is "add", "multiply", "max" or "min", they are combined with what is there.
    Without it, the last update of a place stays.
    """
    tensor = to_tensor(x)
    combiner = _COMBINERS[one_of(reduce, list(_COMBINERS), "reduce")]
    every_axis, shape = _along_axis(tensor, as_index(indices), as_axis(axis, tensor.ndim))
    given, dtype = as_operand(updates, tensor.dtype), tensor.dtype
    if dtype.is_half and reduce in ("add", "multiply"):
        dtype = working_dtype([tensor, given], dtype)
    values = views.stretched(assignable(given, dtype), shape)
    result = emit(Scatter(0, combiner), convert(tensor, dtype), values, *every_axis)
    return convert(result, tensor.dtype)


def dynamic_slice(x: TensorLike, starts: Sequence[TensorLike] | Tensor, sizes: ShapeLike) -> Tensor:
    """The window of `sizes` that begins at `starts`, which may be run-time scalars.

    A negative start counts from the end. A window that leaves its axis raises `IndexError`.
    """
    tensor, lengths = to_tensor(x), as_sizes(sizes)
    corner = tuple(starts) if isinstance(starts, Tensor) and starts.ndim else as_tuple(starts)
    if not len(corner) == len(lengths) == tensor.ndim:
        raise ShapeError(
            f"{tensor.type} needs {tensor.ndim} starts and sizes, "
            f"not {len(corner)} and {len(lengths)}"
        )
    return read_windows(tensor, list(map(Window, map(as_start, corner, tensor.shape), lengths)))

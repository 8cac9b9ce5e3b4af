"""Sorting. Every sort is stable, and NaN is greater than any number."""

from __future__ import annotations

from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.indexing import take_along_axis
from stagec.frontend.functions.promotion import TensorLike, to_tensor
from stagec.frontend.functions.views import moved
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, resolve_size
from stagec.ir.dims import Size
from stagec.ir.ops import ArgSort
from stagec.ir.types import SizeLike


def _order(x: Tensor, axis: int, descending: bool, count: Size | None = None) -> Tensor:
    axis, last = as_axis(axis, x.ndim), x.ndim - 1
    op = ArgSort(bool(descending), x.shape[axis] if count is None else count)
    return moved(emit(op, moved(x, [axis], [last])), [last], [axis])


def argsort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The int64 positions that sort `x` along `axis`."""
    return _order(to_tensor(x), axis, descending)


def sort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` sorted along `axis`."""
    tensor = to_tensor(x)
    return take_along_axis(tensor, _order(tensor, axis, descending), axis)


def top_k(x: TensorLike, k: SizeLike, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their int64 positions."""
    tensor = to_tensor(x)
    indices = _order(tensor, axis, descending=True, count=resolve_size(k))
    return take_along_axis(tensor, indices, axis), indices

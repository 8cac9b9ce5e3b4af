"""Functions that choose elements, find their positions, and sort them."""

from __future__ import annotations

from typing import Literal

from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.functions.elementwise import maximum, minimum
from stagec.frontend.functions.indexing import take_along_axis
from stagec.frontend.functions.predicates import comparison_dtype, isnan, truth
from stagec.frontend.operands import TensorLike
from stagec.frontend.promotion import as_operands, result_dtype, rounded, working_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.control import while_loop
from stagec.frontend.tracing.emit import constant, emit, resolve_size
from stagec.frontend.tracing.recordings import replayed
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import ArgExtremum, ArgSort, Elementwise, Gather, Sort
from stagec.ir.types import SizeLike

__all__ = ["argmax", "argmin", "argsort", "searchsorted", "sort", "top_k", "where"]


@replayed
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    chosen, operands = truth(condition), as_operands(x1, x2)
    dtype = result_dtype(operands)
    # A choice between Python floats is made in float64, so that it keeps its unrounded value.
    is_default = dtype is DType.float32 and working_dtype([chosen, *operands], dtype) is not dtype
    sides = [convert(x, DType.float64 if is_default else dtype) for x in operands]
    result = emit(Elementwise("where"), chosen, *sides)
    return rounded(result) if is_default else result


def _position(
    reducer: Literal["max", "min"], x: Tensor, axis: int | None, keepdims: bool
) -> Tensor:
    if axis is None:
        found = emit(ArgExtremum(reducer, 0), views.flattened(x))
        return views.reshaped(found, (1,) * x.ndim if keepdims else ())
    axis = as_axis(axis, x.ndim)
    found = emit(ArgExtremum(reducer, axis), x)
    return found if keepdims else views.without_axes(found, [axis])


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 position of the first NaN, or else of the first largest element.

    Without `axis`, it is a position in the flattened `x`.
    """
    return _position("max", to_tensor(x), axis, keepdims)


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Like `argmax`, for the first NaN or else the first smallest element."""
    return _position("min", to_tensor(x), axis, keepdims)


def _sorts_before(x1: Tensor, x2: Tensor) -> Tensor:
    """`x1 < x2`, with NaN greater than any number."""
    return ~((x1 >= x2) | isnan(x1)) if x1.dtype.is_float else x1 < x2


def searchsorted(
    x1: TensorLike,
    x2: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    *,
    sorter: TensorLike | None = None,
) -> Tensor:
    """The int64 position at which each of `x2` belongs in the ascending vector `x1`.

    With `side="left"` that is before its equals, and with `"right"` after them. If `x1` is not
    sorted, `sorter` gives the positions that sort it.
    """
    is_left = one_of(side, ("left", "right"), "side") == "left"
    operands = as_operands(x1, x2)
    table, values = (convert(x, comparison_dtype(operands)) for x in operands)
    if table.ndim != 1:
        raise ShapeError(f"searchsorted looks in a vector, not in {table.type}")
    if sorter is not None:
        table = emit(Gather(0), table, views.reshaped(to_tensor(sorter), table.shape))

    def halve(low: Tensor, length: Tensor | Size) -> Tensor:
        """One step of a binary search for answers in `[low, low + length]`. Gives the new `low`."""
        middle = low + (length + 1) // 2
        # The clamp changes nothing, but it spares the index a check, so all steps fuse.
        entry = emit(Gather(0), table, minimum(maximum(middle - 1, 0), table.size - 1))
        is_past = _sorts_before(entry, values) if is_left else ~_sorts_before(values, entry)
        return where(is_past, middle, low)

    low, length = views.stretched(constant(0, DType.int64), values.shape), table.size
    if isinstance(length, int):
        for halvings in range(length.bit_length()):
            low = halve(low, length >> halvings)
        return low
    final: tuple[Tensor, Tensor] = while_loop(
        lambda state: state[1] > 0, lambda state: (halve(*state), state[1] // 2), (low, length)
    )
    return final[0]


def _order(x: Tensor, axis: int, descending: bool, count: Size | None = None) -> Tensor:
    """The first `count` of the positions that sort `x`. The op itself sorts the last axis."""
    axis, last = as_axis(axis, x.ndim), x.ndim - 1
    op = ArgSort(bool(descending), x.shape[axis] if count is None else count)
    order = emit(op, views.moved(x, [axis], [last]))
    return views.moved(order, [last], [axis])


def argsort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The int64 positions that sort `x` along `axis`. Like `sort`, it is always stable."""
    return _order(to_tensor(x), axis, descending)


def sort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` sorted along `axis`, with NaN greater than any number.

    The sort is always stable, also when it is descending.
    """
    tensor = to_tensor(x)
    axis, last = as_axis(axis, tensor.ndim), tensor.ndim - 1
    rows = emit(Sort(bool(descending)), views.moved(tensor, [axis], [last]))
    return views.moved(rows, [last], [axis])


def top_k(x: TensorLike, k: SizeLike, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The pair of the `k` largest elements along `axis`, largest first, and their positions."""
    tensor = to_tensor(x)
    indices = _order(tensor, axis, descending=True, count=resolve_size(k))
    return take_along_axis(tensor, indices, axis), indices

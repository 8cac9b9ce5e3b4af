"""`x[key]` and `x[key] = value`, as in NumPy."""

from __future__ import annotations

from typing import Any

from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.recordings import replayed
from stagec.frontend.tracing.trace import emit
from stagec.functional import views
from stagec.functional.promotion import TensorLike, assignable
from stagec.functional.searching import where
from stagec.functional.subscripting.selection import Selection, axes_taken, is_mask, parse
from stagec.functional.subscripting.windows import Window, read_windows, write_windows
from stagec.ir.dims import Shape
from stagec.ir.ops import Gather, Scatter
from stagec.ir.rules import Rules


@replayed
def get_item(x: Tensor, key: object) -> Tensor:
    """`x[key]`, as a value that later writes to `x` leave alone."""
    selection = Selection.of(parse(key, x.ndim), x.shape)
    view = _view_for_indices(x, selection)
    if not selection.indices:
        return view
    return emit(Gather(selection.index_position), view, *selection.indices.values())


def _view_for_indices(x: Tensor, selection: Selection) -> Tensor:
    """The windows of `x`, with the axes that index tensors apply to side by side."""
    part = read_windows(x, selection.windows)
    checked = [selection.mask_sizes.get(axis, size) for axis, size in enumerate(part.shape)]
    view = views.reshaped(views.stretched(part, checked), selection.view_shape)
    return views.moved(view, list(selection.indices), selection.gathered_axes)


def set_item(x: Tensor, key: object, value: TensorLike) -> None:
    """`x[key] = value`, for a buffer or a concrete tensor."""
    entries, values = parse(key, x.ndim), assignable(value, x.dtype)
    mask = _lone_mask(entries, x.shape, values.ndim)
    if mask is not None:
        whole = [Window(0, size) for size in x.shape]
        write_windows(x, whole, views.reshaped(where(mask, values, x), x.shape))
        return
    selection = Selection.of(entries, x.shape, values.shape)
    values = _fitted(values, selection.shape)
    if selection.indices:
        view, op = _view_for_indices(x, selection), Scatter(selection.index_position, "replace")
        updated = emit(op, view, values, *selection.indices.values())
        values = views.moved(updated, selection.gathered_axes, list(selection.indices))
    write_windows(x, selection.windows, views.reshaped(values, selection.window_shape))


def _fitted(values: Tensor, shape: Shape) -> Tensor:
    """`values` stretched to `shape`. Surplus leading axes of size 1 are dropped, as in NumPy."""
    surplus = max(values.ndim - len(shape), 0)
    if surplus and values.shape[:surplus] == (1,) * surplus:
        values = views.reshaped(values, values.shape[surplus:])
    return views.stretched(values, shape)


def _lone_mask(entries: list[Any], shape: Shape, value_rank: int) -> Tensor | None:
    """The subscript as a condition for `where`, if it is a traced mask among full slices.

    The value must lack the mask's axis, whose size is known only when the program runs.
    """
    selective = [
        position
        for position, entry in enumerate(entries)
        if entry is not ... and not (isinstance(entry, slice) and _is_full(entry))
    ]
    if len(selective) != 1:
        return None
    mask = entries[selective[0]]
    later_axes = sum(map(axes_taken, entries[selective[0] + 1 :]))
    if not is_mask(mask) or mask._traced_value is None or value_rank > later_axes:
        return None
    masked = shape[len(shape) - later_axes - mask.ndim : len(shape) - later_axes]
    Rules().same_shape(mask.shape, masked, "the mask does not fit the axes that it selects from")
    return views.reshaped(mask, (*mask.shape, *[1] * later_axes))


def _is_full(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None

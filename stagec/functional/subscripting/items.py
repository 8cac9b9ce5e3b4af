"""`x[key]` and `x[key] = value`, as in NumPy."""

from __future__ import annotations

from typing import Any

from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.recordings import replayed_view
from stagec.frontend.tracing.trace import emit
from stagec.frontend.views import Step, ViewOp
from stagec.functional import views
from stagec.functional.promotion import TensorLike, assignable
from stagec.functional.searching import where
from stagec.functional.subscripting.regions import Region, store, store_whole
from stagec.functional.subscripting.selection import Selection, axes_taken, is_mask, parse
from stagec.functional.subscripting.windows import Window, cuts_for
from stagec.ir.dims import Shape
from stagec.ir.ops import Broadcast, Gather, Reshape
from stagec.ir.rules import Rules


@replayed_view
def get_item(x: Tensor, key: object) -> Tensor:
    """`x[key]`: a view, unless it has index tensors or picks one element."""
    entries = parse(key, x.ndim)
    selection = Selection.of(entries, x.shape)
    ops, starts = _ops_of(selection)
    if selection.indices:
        part = views.followed(x, views.steps_of(x.shape, ops, starts))
        part = views.moved(part, list(selection.indices), selection.gathered_axes)
        return emit(Gather(selection.index_position), part, *selection.indices.values())
    if not selection.view_shape and not any(entry is ... for entry in entries):
        return views.element(x, *ops, starts=starts)
    return views.view(x, *ops, starts=starts)


def _ops_of(selection: Selection) -> tuple[list[ViewOp], list[Tensor]]:
    """The ops that lead to the tensor which the index tensors apply to, and their starts."""
    cuts, starts = cuts_for(selection.windows)
    sizes = enumerate(selection.window_shape)
    checked = tuple([selection.mask_sizes.get(axis, size) for axis, size in sizes])
    return [*cuts, Broadcast(checked), Reshape(tuple(selection.view_shape))], starts


def set_item(x: Tensor, key: object, value: TensorLike) -> None:
    """`x[key] = value`."""
    entries, values = parse(key, x.ndim), assignable(value, x.dtype)
    mask = _lone_mask(entries, x.shape, values.ndim)
    if mask is not None:
        store_whole(x, views.reshaped(where(mask, values, x), x.shape), by_subscript=True)
        return
    selection = Selection.of(entries, x.shape, values.shape)
    if not selection.indices:
        if not _is_there(values, x, selection):
            fitted = views.reshaped(_fitted(values, selection.shape), selection.window_shape)
            store(x, Region(selection.windows, fitted))
        return
    first, rank = selection.index_position, len(selection.index_shape)
    values = views.moved(_fitted(values, selection.shape), range(first, first + rank), range(rank))
    axes = enumerate(selection.view_shape)
    region = Region([selection.indices.get(axis, Window(0, size)) for axis, size in axes], values)
    store(x, region, views.steps_of(x.shape, *_ops_of(selection)))


def _is_there(values: Tensor, x: Tensor, selection: Selection) -> bool:
    """Whether `values` is that very part of memory, as at the end of `x[key] += y`."""
    view = values._view
    if view is None or view.base is not x._base or view.is_read_only:
        return False
    if current_scope() is not None and not view.base.is_buffer:
        return False
    steps = (*x._steps, *views.steps_of(x.shape, *_ops_of(selection)))
    return list(map(_identity, steps)) == list(map(_identity, view.steps))


def _identity(step: Step) -> object:
    return step.op, [start._traced_value for start in step.starts]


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

"""`x[key]` and `x[key] = value`, as in NumPy."""

from __future__ import annotations

from functools import lru_cache
from types import EllipsisType, NoneType
from typing import Any

from stagec.frontend.functions import views
from stagec.frontend.functions.promotion import TensorLike, assignable
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.subscripting.regions import Region, store, store_whole
from stagec.frontend.functions.subscripting.selection import Selection, axes_taken, is_mask, parse
from stagec.frontend.functions.subscripting.windows import Window, cuts_for
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed_view
from stagec.frontend.views import Step
from stagec.ir.dims import Shape
from stagec.ir.ops import Broadcast, Gather, Reshape
from stagec.ir.rules import Rules

_PLAIN = frozenset({int, NoneType, EllipsisType})


@replayed_view
def get_item(x: Tensor, key: object) -> Tensor:
    """`x[key]`: a view, unless it has index tensors or picks one element."""
    spelling = _spelling(key)
    if spelling is None or current_scope() is not None:
        selection, steps, is_element = _plan(x.shape, key)
    else:
        selection, steps, is_element = _plan_spelled(x.shape, spelling)
    if selection.indices:
        part = views.followed(x, steps)
        part = views.moved(part, list(selection.indices), selection.gathered_axes)
        return emit(Gather(selection.index_position), part, *selection.indices.values())
    return views.element(x, steps) if is_element else views.view_by(x, steps)


def _plan(shape: Shape, key: object) -> tuple[Selection, list[Step], bool]:
    """What `key` selects, the steps before any index tensor, and whether it is one element."""
    entries = parse(key, len(shape))
    selection = Selection.of(entries, shape)
    is_element = not selection.view_shape and not any(entry is ... for entry in entries)
    return selection, _steps_of(selection, shape), is_element


@lru_cache(maxsize=1024)
def _plan_spelled(shape: Shape, spelling: tuple[Any, ...]) -> tuple[Selection, list[Step], bool]:
    return _plan(shape, tuple(slice(*part) if type(part) is tuple else part for part in spelling))


def _spelling(key: object) -> tuple[Any, ...] | None:
    """A subscript of plain ints and slices, in a form that can be hashed."""
    spelling: list[object] = []
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            entry = entry.start, entry.stop, entry.step
            if not _PLAIN.issuperset(map(type, entry)):
                return None
        elif type(entry) not in _PLAIN:
            return None
        spelling.append(entry)
    return tuple(spelling)


def _steps_of(selection: Selection, shape: Shape) -> list[Step]:
    """The steps that lead to the tensor which the index tensors apply to."""
    cuts, starts = cuts_for(selection.windows)
    sizes = enumerate(selection.window_shape)
    checked = tuple([selection.mask_sizes.get(axis, size) for axis, size in sizes])
    ops = [*cuts, Broadcast(checked), Reshape(tuple(selection.view_shape))]
    return views.steps_of(shape, ops, starts)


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
    store(x, region, _steps_of(selection, x.shape))


def _is_there(values: Tensor, x: Tensor, selection: Selection) -> bool:
    """Whether `values` is that very part of memory, as at the end of `x[key] += y`."""
    view = values._view
    if view is None or view.base is not x._base or view.is_read_only:
        return False
    if current_scope() is not None and not view.base.is_buffer:
        return False
    steps = x._way_through(_steps_of(selection, x.shape))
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

"""`x[key]` and `x[key] = value`, as in NumPy.

`parse` checks the entries of a subscript, and `Selection` works out what they select. `get_item`
reads that, and `set_item` writes it.
"""

from __future__ import annotations

from functools import lru_cache
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, OutOfRangeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import assignable, to_tensor
from stagec.frontend.functions.indexing import as_index
from stagec.frontend.functions.masks import selected, true_positions
from stagec.frontend.functions.regions import Region, store, store_whole
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.windows import (
    Window,
    cuts_for,
    element_window,
    slice_window,
)
from stagec.frontend.operands import TensorLike, WeakExpression, dtype_of, is_symbolic
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope, tracing
from stagec.frontend.tracing.eager import sized_by
from stagec.frontend.tracing.emit import as_tensor, emit
from stagec.frontend.tracing.recordings import replayed_view
from stagec.frontend.views import Step
from stagec.ir import dims
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.ops import Broadcast, Gather, Reshape
from stagec.ir.rules import Rules
from stagec.ir.types import format_shape
from stagec.runtime.arrays.host import is_array

#: The plan for a subscript is cached if its entries and the ends of its slices have these types.
_PLAIN = frozenset({int, NoneType, EllipsisType})


class SubscriptError(InvalidTypeError, IndexError):
    """A subscript is of a kind, or has a number of entries, that the tensor does not take."""


def is_mask(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.dtype.is_bool


def is_scalar(entry: object) -> bool:
    """Whether a parsed entry selects one position, and so removes its axis."""
    if isinstance(entry, Tensor):
        return entry.ndim == 0 and not entry.dtype.is_bool
    return isinstance(entry, int | Dim)


def axes_taken(entry: Any) -> int:
    """How many axes of the tensor a parsed entry applies to. An ellipsis counts for none."""
    if entry is None or entry is ...:
        return 0
    return entry.ndim if is_mask(entry) else 1


def _parse_entry(entry: object) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice | Dim):
        return entry
    if isinstance(entry, bool | np.bool_):
        return as_tensor(entry)
    if isinstance(entry, int | np.integer):
        return int(entry)
    if isinstance(entry, WeakExpression) and dtype_of(entry).is_integer:
        return to_tensor(entry)
    if isinstance(entry, list | tuple | range) or is_array(entry):
        index = as_index(entry)
        if not index.dtype.is_float:
            return index
    raise SubscriptError(
        f"a subscript holds ints, dims, slices, None, ... and integer or bool tensors, "
        f"not {entry!r:.80}"
    )


def parse(key: object, rank: int) -> list[Any]:
    """The entries of a subscript, with a full slice for each axis that it leaves out.

    An ellipsis stays in front of its slices, since even one of no axes separates index tensors.
    """
    entries = [_parse_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise SubscriptError("a subscript holds at most one ellipsis")
    taken = sum(map(axes_taken, entries))
    if taken > rank:
        raise SubscriptError(f"{taken} indices are too many for a tensor of rank {rank}")
    gap = ellipses[0] + 1 if ellipses else len(entries)
    return [*entries[:gap], *[slice(None)] * (rank - taken), *entries[gap:]]


class Selection:
    """A subscript, applied in three steps.

    `windows` cuts each axis of the tensor. Dropping and adding axes of size 1 gives `view_shape`.
    Then `indices`, by axis of that view, pick elements, whose axes go to `index_position`.
    """

    def __init__(self, entries: list[Any], shape: Shape, written: Shape | None = None) -> None:
        """`written` is the shape of a value being stored, from which `[pos:]` takes its length."""
        self.windows: list[Window] = []
        self.view_shape: list[Size] = []
        self.indices: dict[int, Tensor] = {}
        self.index_position = 0
        #: The size that a mask demands of an axis of the tensor, which the call checks for a dim.
        self.mask_sizes: dict[int, Size] = {}
        # As in NumPy, the picked axes stay in place if their entries are adjacent, else go first.
        advanced = [i for i, e in enumerate(entries) if isinstance(e, Tensor) or is_scalar(e)]
        are_adjacent = bool(advanced) and advanced[-1] - advanced[0] == len(advanced) - 1
        for position, entry in enumerate(entries):
            if are_adjacent and position == advanced[0]:
                self.index_position = len(self.view_shape)
            extents = shape[len(self.windows) :]
            if isinstance(entry, slice):
                self._keep(slice_window(entry, extents[0], _size_in(written, entries, position)))
            elif entry is None:
                self.view_shape.append(1)
            elif is_scalar(entry):
                self.windows.append(element_window(entry, extents[0]))
            elif is_mask(entry):
                self._pick_by_mask(entry, extents[: entry.ndim])
            elif entry is not ...:
                self._pick(entry, extents[0])

    @property
    def window_shape(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @property
    def index_shape(self) -> Shape:
        """The shape that the index tensors broadcast to."""
        return Rules().broadcast((), *(index.shape for index in self.indices.values()))

    @property
    def shape(self) -> Shape:
        """The shape of what is selected."""
        kept = [size for axis, size in enumerate(self.view_shape) if axis not in self.indices]
        return (*kept[: self.index_position], *self.index_shape, *kept[self.index_position :])

    def _keep(self, window: Window) -> None:
        self.windows.append(window)
        self.view_shape.append(window.size)

    def _pick(self, index: Tensor, extent: Size) -> None:
        self.indices[len(self.view_shape)] = index
        self._keep(Window(0, extent))

    def _pick_by_mask(self, mask: Tensor, extents: Shape) -> None:
        """The axes that a mask applies to become one, and its true positions index that."""
        _check_mask(mask, extents)
        self.mask_sizes.update(enumerate(mask.shape, len(self.windows)))
        self.windows += [Window(0, extent) for extent in extents]
        self.indices[len(self.view_shape)] = true_positions(mask)
        self.view_shape.append(mask.size)


def _check_mask(mask: Tensor, extents: Shape) -> None:
    pairs = zip(extents, mask.shape, strict=True)
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise OutOfRangeError(
            f"a mask of shape {format_shape(mask.shape)} does not fit axes of sizes "
            f"{format_shape(extents)}"
        )


def _size_in(written: Shape | None, entries: list[Any], position: int) -> Size | None:
    """The size that a stored value has along the axis of the slice at `position`, if it has one."""
    if written is None or any(isinstance(e, Tensor) and not is_scalar(e) for e in entries):
        return None
    from_end = sum(entry is None or isinstance(entry, slice) for entry in entries[position:])
    return written[-from_end] if from_end <= len(written) else None


@replayed_view
def get_item(x: Tensor, key: object) -> Tensor:
    """`x[key]`: a view, unless it has index tensors or picks one element."""
    plain_key = _hashable_key(key)
    if plain_key is None and current_scope() is None and not isinstance(key, tuple):
        (key, *_) = parse(key, x.ndim)
        if isinstance(key, Tensor) and is_mask(key):
            _check_mask(key, x.shape[: key.ndim])
            return selected(x, key)[0]
    if plain_key is None or current_scope() is not None:
        selection, steps, is_element = _plan(x.shape, key)
    else:
        selection, steps, is_element = _cached_plan(x.shape, plain_key)
    if selection.indices:
        # A gather indexes adjacent axes, and puts the axes of its indices in their place.
        first, axes = selection.index_position, list(selection.indices)
        part = views.moved(views.followed(x, steps), axes, range(first, first + len(axes)))
        return emit(Gather(first), part, *selection.indices.values())
    if is_element:
        return views.element(x, steps)
    view = views.view_by(x, steps)
    return view if plain_key is not None else sized_by(key, view, x.shape)


def _plan(shape: Shape, key: object) -> tuple[Selection, list[Step], bool]:
    """What `key` selects, the steps before any index tensor, and whether it is one element."""
    entries = parse(key, len(shape))
    selection = Selection(entries, shape)
    is_element = not selection.view_shape and not any(entry is ... for entry in entries)
    return selection, _steps_of(selection, shape), is_element


@lru_cache(maxsize=1024)
def _cached_plan(shape: Shape, plain_key: tuple[Any, ...]) -> tuple[Selection, list[Step], bool]:
    return _plan(shape, tuple(slice(*part) if type(part) is tuple else part for part in plain_key))


def _hashable_key(key: object) -> tuple[Any, ...] | None:
    """A subscript of plain ints and slices, in a form that can be hashed."""
    plain_key: list[object] = []
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            entry = entry.start, entry.stop, entry.step
            if not _PLAIN.issuperset(map(type, entry)):
                return None
        elif type(entry) not in _PLAIN:
            return None
        plain_key.append(entry)
    return tuple(plain_key)


def _steps_of(selection: Selection, shape: Shape) -> list[Step]:
    """The steps that lead to the tensor which the index tensors apply to."""
    cuts, starts = cuts_for(selection.windows)
    sizes = enumerate(selection.window_shape)
    checked = tuple([selection.mask_sizes.get(axis, size) for axis, size in sizes])
    ops = [*cuts, Broadcast(checked), Reshape(tuple(selection.view_shape))]
    return views.steps_of(shape, ops, starts)


@dims.by_form
def assign_item(x: Tensor, key: object, value: TensorLike) -> None:
    """The statement `x[key] = value`. If nothing in it is traced, even a capture runs it now."""
    scope = current_scope()
    is_known = x._is_concrete and not is_symbolic((key, value))
    happens_now = is_known and not (scope and scope.is_conditional)
    with tracing(None if happens_now else scope):
        set_item(x, key, value)


def set_item(x: Tensor, key: object, value: TensorLike) -> None:
    """Emits the ops that write `value` to `x[key]`."""
    entries, values = parse(key, x.ndim), assignable(value, x.dtype)
    mask = lone_mask(entries, x.shape, values.ndim)
    if mask is not None:
        store_whole(x, views.reshaped(where(mask, values, x), x.shape), by_subscript=True)
        return
    selection = Selection(entries, x.shape, values.shape)
    if selection.indices or not _is_same_memory(values, x, selection):
        store(x, *region_of(x, selection, values))


def region_of(x: Tensor, selection: Selection, values: Tensor) -> tuple[Region, list[Step]]:
    """The region that `values` fill, and the steps from `x` to the tensor that it lies in."""
    if not selection.indices:
        fitted = views.reshaped(_fitted(values, selection.shape), selection.window_shape)
        return Region(selection.windows, fitted), []
    first, rank = selection.index_position, len(selection.index_shape)
    values = views.moved(_fitted(values, selection.shape), range(first, first + rank), range(rank))
    axes = enumerate(selection.view_shape)
    region = Region([selection.indices.get(axis, Window(0, size)) for axis, size in axes], values)
    return region, _steps_of(selection, x.shape)


def _is_same_memory(values: Tensor, x: Tensor, selection: Selection) -> bool:
    """Whether `values` is that very part of memory, as at the end of `x[key] += y`."""
    view = values._view
    if view is None or view.base is not x._base or view.is_read_only:
        return False
    if current_scope() is not None and not view.base.is_buffer:
        return False
    steps = views.steps_from_base(x, _steps_of(selection, x.shape))
    return list(map(_identity, steps)) == list(map(_identity, view.steps))


def _identity(step: Step) -> object:
    """A key that is equal for steps that do the same. `==` on their starts would give tensors."""
    return step.op, [start._traced_value for start in step.starts]


def _fitted(values: Tensor, shape: Shape) -> Tensor:
    """`values` stretched to `shape`. Surplus leading axes of size 1 are dropped, as in NumPy."""
    surplus = max(values.ndim - len(shape), 0)
    if surplus and values.shape[:surplus] == (1,) * surplus:
        values = views.reshaped(values, values.shape[surplus:])
    return views.stretched(values, shape)


def lone_mask(entries: list[Any], shape: Shape, value_rank: int) -> Tensor | None:
    """The subscript as a condition for `where`, if it is a traced mask among full slices.

    The value must lack the mask's axis, whose size is known only when the program runs.
    """
    selective = [i for i, e in enumerate(entries) if e is not ... and not _is_full_slice(e)]
    if len(selective) != 1:
        return None
    mask = entries[selective[0]]
    later_axes = sum(map(axes_taken, entries[selective[0] + 1 :]))
    if not is_mask(mask) or mask._is_concrete or value_rank > later_axes:
        return None
    end = len(shape) - later_axes
    masked = shape[end - mask.ndim : end]
    Rules().same_shape(mask.shape, masked, "the mask does not fit the axes that it selects from")
    return views.reshaped(mask, (*mask.shape, *[1] * later_axes))


def _is_full_slice(entry: object) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None

"""Writes to a tensor or to a view of it.

A write names a `Region` of the view. `_before` maps that region back through each step of the view,
last step first, until it is a region of the base. Only those elements are then stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.errors import InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.windows import Window, read_windows, write_windows
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.emit import assign, emit, emit_all
from stagec.frontend.views import Step, matching_axes
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.ops import (
    Broadcast,
    BufferScatter,
    DynamicSlice,
    Elementwise,
    Gather,
    Permute,
    Scatter,
    Slice,
)
from stagec.ir.ops.indexing import Combiner

#: Along one axis, a window or an index tensor.
Entry = Window | Tensor


class Region(NamedTuple):
    """Elements of a tensor, by an entry for each axis, and the values that they get.

    The values have the axes that the index tensors broadcast to, and then one for each window.
    """

    entries: Sequence[Entry]
    values: Tensor

    @property
    def window_axes(self) -> list[int]:
        return [axis for axis, entry in enumerate(self.entries) if isinstance(entry, Window)]

    @property
    def index_rank(self) -> int:
        return self.values.ndim - len(self.window_axes)

    def partial_axes(self, shape: Shape) -> list[int]:
        """The axes that the region may not cover in full."""
        return [axis for axis, size in enumerate(shape) if not _is_whole(self.entries[axis], size)]

    def with_indices(self, axes: Sequence[int], shape: Shape) -> Region:
        """The same region, with index tensors in place of the windows of `axes`."""
        windows, rank = self.window_axes, self.index_rank
        listed = [axis for axis in windows if axis in axes]
        entries = list(self.entries)
        for axis, entry in enumerate(entries):
            if isinstance(entry, Tensor):
                entries[axis] = views.reshaped(entry, (*entry.shape, *[1] * len(listed)))
            elif axis in listed:
                spaced = (entry.size, *[1] * (len(listed) - 1 - listed.index(axis)))
                entries[axis] = views.reshaped(_positions(entry, shape[axis]), spaced)
        sources = [rank + windows.index(axis) for axis in listed]
        return Region(entries, views.moved(self.values, sources, range(rank, rank + len(listed))))


def _whole(values: Tensor) -> Region:
    return Region([Window(0, size) for size in values.shape], values)


def store_whole(x: Tensor, values: Tensor, by_subscript: bool) -> None:
    """`x[...] = values`, for values of the dtype and the sizes of `x`."""
    store(x, _whole(views.stretched(values, x.shape)), by_subscript=by_subscript)


def store(x: Tensor, region: Region, steps: Sequence[Step] = (), by_subscript: bool = True) -> None:
    """Writes a region of `x`, or of the view that further `steps` make of `x`."""
    if x._view is not None and x._view.is_read_only:
        raise InvalidValueError(
            "a broadcast is read-only, since its elements repeat; write to a copy, Tensor(x)"
        )
    base, chain = x._base, [*x._steps, *steps]
    shape = chain[-1].shape if chain else base.shape
    if _is_empty(shape, chain):
        return
    if _loses_indices(region, shape, chain):
        region = _whole(_updated(views.followed(x, steps), region))
    region = _before_all(chain, region)
    scope = current_scope()
    if scope is not None and not base.is_buffer:
        assign(base, read(_updated(base, region), scope), scope, by_subscript)
    elif len(region.window_axes) < base.ndim:
        axis, operands = _as_scatter(region, base.shape)
        emit_all(BufferScatter(axis), base, *operands)
    else:
        write_windows(base, [e for e in region.entries if isinstance(e, Window)], region.values)


def updated_copy(x: Tensor, region: Region, steps: Sequence[Step], combiner: Combiner) -> Tensor:
    """What `x` would hold if `store` combined the values with what is there. `x` stays as it is."""
    shape = steps[-1].shape if steps else x.shape
    if _is_empty(shape, steps):
        return views.unchanged(x)
    if _loses_indices(region, shape, steps):
        region, combiner = _whole(_updated(views.followed(x, steps), region, combiner)), "replace"
    return _updated(x, _before_all(steps, region), combiner)


def combined(old: Tensor, new: Tensor, combiner: Combiner) -> Tensor:
    """What a scatter makes of elements that it updates once each."""
    return new if combiner == "replace" else emit(Elementwise(combiner), old, new)


def _is_empty(shape: Shape, steps: Sequence[Step]) -> bool:
    return 0 in shape and any(0 in step.source for step in steps)


def _loses_indices(region: Region, shape: Shape, steps: Sequence[Step]) -> bool:
    """A tensor of one element may have no axis to index, yet the index must still be checked."""
    return bool(region.partial_axes(shape)) and any(dims.product(s.source) == 1 for s in steps)


def _updated(x: Tensor, region: Region, combiner: Combiner = "replace") -> Tensor:
    """What `x` holds after the write."""
    if not region.partial_axes(x.shape):
        return combined(x, region.values, combiner)
    axis, operands = _as_scatter(region, x.shape)
    return emit(Scatter(axis, combiner), x, *operands)


def _as_scatter(region: Region, shape: Shape) -> tuple[int, list[Tensor]]:
    """The first indexed axis of a scatter, and its updates and indices."""
    partial = region.partial_axes(shape)
    first = partial[0]
    listed = region.with_indices(range(first, partial[-1] + 1), shape)
    rank = listed.index_rank
    updates = views.moved(listed.values, range(rank), range(first, first + rank))
    return first, [updates, *(entry for entry in listed.entries if isinstance(entry, Tensor))]


def _is_whole(entry: Entry, extent: Size) -> bool:
    is_fixed = isinstance(entry, Window) and not isinstance(entry.start, Tensor)
    return is_fixed and entry == (0, extent, 1)


def _positions(window: Window, extent: Size) -> Tensor:
    return read_windows(views.positions(extent), [window])


def _before_all(steps: Sequence[Step], region: Region) -> Region:
    for step in reversed(steps):
        region = _before(step, region)
    return region


def _before(step: Step, region: Region) -> Region:
    """The same elements, as a region of the step's operand."""
    match step.op:
        case Slice(starts, sizes, steps):
            return _before_cut(list(map(Window, starts, sizes, steps)), step, region)
        case DynamicSlice(axes):
            moving = dict(zip(axes, step.starts, strict=True))
            windows = [Window(moving.get(axis, 0), size) for axis, size in enumerate(step.shape)]
            return _before_cut(windows, step, region)
        case Permute(axes):
            rank, own = region.index_rank, region.window_axes
            order = sorted(range(len(own)), key=lambda number: axes[own[number]])
            values = views.permuted(region.values, [*range(rank), *(rank + n for n in order)])
            return Region([region.entries[axes.index(a)] for a in range(len(axes))], values)
        case Broadcast():  # It only checks that dims have the sizes of a mask.
            entries = list(region.entries)
            for axis, (old, new) in enumerate(zip(step.source, step.shape, strict=True)):
                if old != new and isinstance(entry := entries[axis], Tensor):
                    checked = views.stretched(views.positions(old), (new,))
                    entries[axis] = emit(Gather(0), checked, entry)
            return Region(entries, region.values)
    return _before_reshape(step, region)


def _before_cut(windows: Sequence[Window], step: Step, region: Region) -> Region:
    """`_before` for a step that takes `windows` of its operand."""
    nested = [
        _nested(outer, entry, extent)
        for outer, entry, extent in zip(windows, region.entries, step.source, strict=True)
    ]
    region = region.with_indices([a for a, entry in enumerate(nested) if entry is None], step.shape)
    entries = list(region.entries)
    for axis, (entry, outer, extent) in enumerate(zip(entries, windows, step.source, strict=True)):
        if isinstance(entry, Window):
            entries[axis] = nested[axis] or entry
        elif not _is_whole(outer, extent):
            entries[axis] = emit(Gather(0), _positions(outer, extent), entry)
    return Region(entries, region.values)


def _nested(outer: Window, inner: Entry, extent: Size) -> Window | None:
    """`inner`, a part of `outer`, as a window of the whole axis. None if it may leave `outer`."""
    if isinstance(inner, Tensor):
        return None
    if _is_whole(outer, extent):
        return inner
    if _is_whole(inner, outer.size):
        return outer
    if isinstance(outer.start, Tensor) or isinstance(inner.start, Tensor):
        return None
    last = dims.add(inner.start, dims.subtract(inner.size, 1), inner.step)
    if inner.size != 0 and not (
        _lies_within(inner.start, outer.size) and _lies_within(last, outer.size)
    ):
        return None
    start = dims.add(outer.start, inner.start, outer.step)
    return Window(start, inner.size, outer.step * inner.step if inner.size != 1 else 1)


def _lies_within(position: Size, extent: Size) -> bool:
    """Whether `position` certainly lies on an axis of `extent`."""
    room_after = dims.subtract(extent, position + 1)
    return dims.bounds(position)[0] >= 0 and dims.bounds(room_after)[0] >= 0


def _before_reshape(step: Step, region: Region) -> Region:
    """`_before` for a reshape.

    An axis that the reshape leaves alone has the same entry as before. Where the reshape merges or
    splits axes that are written only in part, the new indices are turned into flat positions, and
    those into indices of the old axes.
    """
    old, new, partial = step.source, step.shape, set(region.partial_axes(step.shape))
    runs = matching_axes(old, new)
    if any(new[axis] == 1 for axis in partial) or not all(sources for sources, _ in runs):
        runs = [(list(range(len(old))), list(range(len(new))))]
    kept, regrouped = {}, []
    for sources, targets in runs:
        if len(sources) == len(targets) == 1 and old[sources[0]] == new[targets[0]]:
            kept[sources[0]] = targets[0]
        elif partial.intersection(targets):
            regrouped.append((sources, targets))
    region = region.with_indices([axis for _, targets in regrouped for axis in targets], new)

    entries: list[Entry] = [Window(0, size) for size in old]
    for source, target in kept.items():
        entries[source] = region.entries[target]
    for sources, targets in regrouped:
        sizes = [new[axis] for axis in targets]
        numbers = views.reshaped(views.positions(dims.product(sizes)), sizes)
        indices = [entry for axis in targets if isinstance(entry := region.entries[axis], Tensor)]
        number = emit(Gather(0), numbers, *indices)  # Unlike arithmetic, this checks the indices.
        for axis in reversed(sources[1:]):
            extent = dims.maximum(old[axis], 1)
            number, entries[axis] = number // extent, number % extent
        entries[sources[0]] = number
    sizes = [entry.size for entry in entries if isinstance(entry, Window)]
    picks = region.values.shape[: region.index_rank]
    return Region(entries, views.reshaped(region.values, (*picks, *sizes)))

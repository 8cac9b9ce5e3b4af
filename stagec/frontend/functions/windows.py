"""Windows: the part of an axis that an int or a slice selects.

A window may begin at a traced position. `distance` finds the size of `x[pos : pos + n]` from the
way its ends were computed. Any other slice with a traced end is clamped, and has a late size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from stagec.frontend.functions.arguments import as_int
from stagec.frontend.functions.views import followed, steps_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all, read_size, resolve_size
from stagec.frontend.tracing.sums import as_sum
from stagec.frontend.views import ViewOp
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE

#: No axis in memory is this long, and such a step times a stride may not fit in 64 bits.
_ENDLESS_STEP = 2**40

Position: TypeAlias = "Size | Tensor"


class Window(NamedTuple):
    """`size` elements of an axis from `start` on, `step` apart. A traced start has a step of 1."""

    start: Position
    size: Size
    step: int = 1


def as_position(value: object) -> Position:
    """A position on an axis: a size, or a traced integer scalar."""
    if isinstance(value, Tensor) and not value._is_concrete:
        if value.ndim or not value.dtype.is_integer:
            raise InvalidTypeError(f"a position on an axis is an integer scalar, not {value.type}")
        return value
    return resolve_size(value) if isinstance(value, Dim) else as_int(value, "a position on an axis")


def as_start(value: object, extent: Size) -> Position:
    """The start of a window. A traced one is left to count from the end when the program runs."""
    position = as_position(value)
    return position if isinstance(position, Tensor) else _from_front(position, extent)


def _from_front(position: Size, extent: Size) -> Size:
    """`position + extent` where it is negative, else `position`."""
    is_negative = dims.minimum(dims.maximum(-position, 0), 1)  # 1 or 0, as a size.
    return dims.add(position, dims.multiply(is_negative, extent))


def element_window(index: object, extent: Size) -> Window:
    """The window of one element."""
    start = as_start(index, extent)
    if isinstance(start, int) and isinstance(extent, int) and not 0 <= start < extent:
        raise OutOfRangeError(f"index {index} is out of range for an axis of size {extent}")
    return Window(start, 1)


def slice_window(key: slice, extent: Size, written: Size | None = None) -> Window:
    """The window of a slice. `[start:]` with a traced start has the size `written`, if given."""
    step = 1 if key.step is None else as_int(key.step, "a slice's step")
    if step == 0:
        raise InvalidValueError("a slice's step cannot be zero")
    step = max(-MAX_SIZE, min(step, MAX_SIZE))
    start, stop = (None if end is None else as_position(end) for end in (key.start, key.stop))
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return _clamped_window(start, stop, step, extent)
    if isinstance(start, Tensor) and step == 1:
        size = distance(start, stop) if isinstance(stop, Tensor) else None
        if size is not None:
            return Window(start, dims.maximum(size, 0))
        if stop is None and written is not None:
            return Window(start, written)
    return _late_window(start, stop, step, extent)


def _late_window(start: Position | None, stop: Position | None, step: int, extent: Size) -> Window:
    """The window of a slice with a traced end, clamped to the axis as in NumPy."""
    low, high = (0, extent) if step > 0 else (-1, dims.subtract(extent, 1))

    def position(end: Position | None, default: Size) -> Position:
        if not isinstance(end, Tensor):
            fixed = default if end is None else _from_front(_within_int64(end), extent)
            return dims.minimum(dims.maximum(fixed, low), high)
        index = (end.clip(0, MAX_SIZE) if end.dtype is DType.uint64 else end).astype(DType.int64)
        return (index + (index < 0) * extent).clip(low, high)

    first, last = (
        position(start, low if step > 0 else high),
        position(stop, high if step > 0 else low),
    )
    span = last - first if step > 0 else first - last
    assert isinstance(span, Tensor)
    if abs(step) >= _ENDLESS_STEP:
        span, step = span.clip(0, 1), 1
    count = span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)
    most = dims.bounds(dims.ceil_divide(extent, abs(step)))[1]
    size = read_size(count.clip(0, None), "a slice is too long", most)
    if isinstance(first, Tensor):
        first = read_size(first.clip(0, None), "a slice starts too late", dims.bounds(extent)[1])
    return Window(0 if size == 0 else first, size, step)


def _within_int64(end: Size) -> Size:
    return max(-MAX_SIZE, min(end, MAX_SIZE)) if isinstance(end, int) else end


def _clamped_window(start: Size | None, stop: Size | None, step: int, extent: Size) -> Window:
    """The window of a slice whose ends are sizes, clamped to the axis as in NumPy."""
    low, high = (0, extent) if step > 0 else (-1, dims.subtract(extent, 1))

    def position(end: Size | None, default: Size) -> Size:
        if end is None:
            return default
        least, most = dims.bounds(end)
        if least >= MAX_SIZE or most <= -MAX_SIZE:
            return high if least > 0 else low
        # An end of at least `extent - 1` is negative only where the axis is empty.
        if least >= 0 or dims.bounds(dims.subtract(end, extent))[0] >= -1:
            return end
        return _from_front(end, extent)

    # Each end is clamped on one side only. Beyond the other side, the window is empty anyway.
    if step > 0:
        first = dims.maximum(position(start, low), low)
        span = dims.subtract(dims.minimum(position(stop, high), high), first)
    else:
        first = dims.minimum(position(start, high), high)
        span = dims.subtract(first, dims.maximum(position(stop, low), low))
    if abs(step) >= _ENDLESS_STEP and not isinstance(span, int):
        span, step = dims.minimum(span, 1), 1
    size = dims.ceil_divide(dims.maximum(span, 0), abs(step))
    may_have_several = dims.bounds(size)[1] > 1
    return Window(0 if size == 0 else first, size, step if may_have_several else 1)


def _split(windows: Sequence[Window]) -> tuple[Shape, tuple[int, ...], dict[int, Tensor]]:
    """The starts that are sizes (0 in place of the others), the steps, and the traced starts."""
    traced = {axis: w.start for axis, w in enumerate(windows) if isinstance(w.start, Tensor)}
    starts = tuple(0 if isinstance(w.start, Tensor) else w.start for w in windows)
    return starts, tuple(window.step for window in windows), traced


def cuts_for(windows: Sequence[Window]) -> tuple[list[ViewOp], list[Tensor]]:
    """The ops that take one window of each axis, and the traced starts that they need."""
    starts, steps, traced = _split(windows)
    sizes = tuple(window.size for window in windows)
    cuts: list[ViewOp] = [ops.Slice(starts, sizes, steps)]
    if traced:
        cuts.insert(0, ops.DynamicSlice(tuple(traced), tuple(sizes[axis] for axis in traced)))
    return cuts, list(traced.values())


def read_windows(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The elements of `x` in one window for each axis."""
    return followed(x, steps_of(x.shape, *cuts_for(windows)))


def write_windows(buffer: Tensor, windows: Sequence[Window], x: Tensor) -> None:
    """Writes `x`, which has the windows' sizes, into `buffer`."""
    starts, steps, traced = _split(windows)
    emit_all(ops.BufferStore(starts, steps, tuple(traced)), buffer, x, *traced.values())


def distance(start: Tensor, stop: Tensor) -> Size | None:
    """`stop - start` for integer scalars as a size, or None if it depends on data."""
    if start._view or stop._view:  # What a view has last read may be out of date.
        start, stop = start._present_value(), stop._present_value()
    if start._traced_value is None or stop._traced_value is None or start.is_buffer:
        return None
    gap = as_sum(stop._traced_value).plus(as_sum(start._traced_value), -1)
    if gap.factors:
        # A start from an enclosing function has another value in this graph; subtracting finds it.
        difference = (stop - start)._traced_value
        gap = gap if difference is None else as_sum(difference)
    if gap.factors and gap.factors.keys() <= start._scope.capture.number_parameters:
        raise InvalidTypeError("a length needs the value of a number")  # `jit` then passes that.
    return None if gap.factors else gap.offset

"""Windows: the part of an axis that an int or a slice selects. They are read and written whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from stagec.frontend.functions.arguments import as_int
from stagec.frontend.functions.subscripting.distances import distance
from stagec.frontend.functions.views import followed, steps_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all, resolve_size
from stagec.frontend.views import ViewOp
from stagec.ir import dims
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.limits import MAX_SIZE
from stagec.ir.ops import BufferStore, DynamicSlice, Slice

#: No axis in memory is this long, and such a step times a stride may not fit in 64 bits.
_ENDLESS_STEP = 2**40


class Window(NamedTuple):
    """`size` elements of an axis from `start` on, `step` apart. A traced start has a step of 1."""

    start: Size | Tensor
    size: Size
    step: int = 1


def as_position(value: object) -> Size | Tensor:
    """A position on an axis: a size, or a traced integer scalar."""
    if isinstance(value, Tensor) and value._traced_value is not None:
        if value.ndim or not value.dtype.is_integer:
            raise InvalidTypeError(f"a position on an axis is an integer scalar, not {value.type}")
        return value
    return resolve_size(value) if isinstance(value, Dim) else as_int(value, "a position on an axis")


def as_start(value: object, extent: Size) -> Size | Tensor:
    """The start of a window. A traced one is left to count from the end when the program runs."""
    position = as_position(value)
    return position if isinstance(position, Tensor) else _from_front(position, extent)


def _from_front(position: Size, extent: Size) -> Size:
    """`position + extent` where it is negative, else `position`."""
    is_negative = dims.minimum(dims.maximum(-position, 0), 1)
    return dims.add(position, dims.multiply(is_negative, extent))


def element_window(index: object, extent: Size) -> Window:
    """The window of one element."""
    start = as_start(index, extent)
    if isinstance(start, int) and isinstance(extent, int) and not 0 <= start < extent:
        raise OutOfRangeError(f"index {index} is out of range for an axis of size {extent}")
    return Window(start, 1)


def slice_window(key: slice, extent: Size) -> Window | None:
    """The window of a slice. None for `[start:]` with a traced start, whose size is open."""
    step = 1 if key.step is None else as_int(key.step, "a slice's step")
    if step == 0:
        raise InvalidValueError("a slice's step cannot be zero")
    start, stop = (None if end is None else as_position(end) for end in (key.start, key.stop))
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return _clamped_window(start, stop, max(-MAX_SIZE, min(step, MAX_SIZE)), extent)
    if step != 1:
        raise InvalidValueError(f"a slice with a traced end needs a step of 1, not {step}")
    if stop is None:
        return None
    size = distance(start, stop) if isinstance(start, Tensor) and isinstance(stop, Tensor) else None
    if start is None or size is None:
        raise unknown_length()
    return Window(start, dims.maximum(size, 0))


def unknown_length() -> InvalidTypeError:
    """The error for a slice whose size would depend on data."""
    return InvalidTypeError(
        "the length of this slice depends on the value of a tensor; write it as "
        "`[start : start + n]`, with n an int or a dim, or use F.dynamic_slice or a mask"
    )


def _clamped_window(start: Size | None, stop: Size | None, step: int, extent: Size) -> Window:
    """The window of a slice whose ends are sizes, held inside the axis as NumPy holds them."""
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

    # Each end is held on its own side only: past the other, the window is empty anyway.
    if step > 0:
        first = dims.maximum(position(start, low), low)
        span = dims.subtract(dims.minimum(position(stop, high), high), first)
    else:
        first = dims.minimum(position(start, high), high)
        span = dims.subtract(first, dims.maximum(position(stop, low), low))
    if abs(step) >= _ENDLESS_STEP and not isinstance(span, int):
        span, step = dims.minimum(span, 1), 1
    size = dims.ceil_divide(dims.maximum(span, 0), abs(step))
    return Window(0 if size == 0 else first, size, step if dims.bounds(size)[1] > 1 else 1)


def _split(windows: Sequence[Window]) -> tuple[Shape, tuple[int, ...], dict[int, Tensor]]:
    """The starts that are sizes (0 in place of the others), the steps, and the traced starts."""
    traced = {axis: w.start for axis, w in enumerate(windows) if isinstance(w.start, Tensor)}
    starts = tuple(0 if isinstance(w.start, Tensor) else w.start for w in windows)
    return starts, tuple(window.step for window in windows), traced


def cuts_for(windows: Sequence[Window]) -> tuple[list[ViewOp], list[Tensor]]:
    """The ops that take one window of each axis, and the traced starts that they need."""
    starts, steps, traced = _split(windows)
    sizes = tuple(window.size for window in windows)
    moving = [DynamicSlice(tuple(traced), tuple(sizes[axis] for axis in traced))] if traced else []
    return [*moving, Slice(starts, sizes, steps)], list(traced.values())


def read_windows(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The elements of `x` in one window for each axis."""
    return followed(x, steps_of(x.shape, *cuts_for(windows)))


def write_windows(buffer: Tensor, windows: Sequence[Window], x: Tensor) -> None:
    """Writes `x`, which has the windows' sizes, into `buffer`."""
    starts, steps, traced = _split(windows)
    emit_all(BufferStore(starts, steps, tuple(traced)), buffer, x, *traced.values())

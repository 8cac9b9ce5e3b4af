"""Windows: the part of an axis that an int or a slice selects.

A window may begin at a traced position, but its size must be known. `distance` finds the size of
`x[pos : pos + n]` from the way its ends were computed.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from stagec.frontend.functions.arguments import as_int
from stagec.frontend.functions.views import followed, steps_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all, resolve_size
from stagec.frontend.views import ViewOp
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.graph import Value
from stagec.ir.limits import MAX_SIZE
from stagec.ir.op import View

#: No axis in memory is this long, and such a step times a stride may not fit in 64 bits.
_ENDLESS_STEP = 2**40
#: How many ops back `distance` looks, which bounds its time on a long chain of arithmetic.
_DEPTH = 10


class Window(NamedTuple):
    """`size` elements of an axis from `start` on, `step` apart. A traced start has a step of 1."""

    start: Size | Tensor
    size: Size
    step: int = 1


def as_position(value: object) -> Size | Tensor:
    """A position on an axis: a size, or a traced integer scalar."""
    if isinstance(value, Tensor) and not value._is_concrete:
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
    is_negative = dims.minimum(dims.maximum(-position, 0), 1)  # 1 or 0, as a size.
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


class _Sum(NamedTuple):
    """`offset` plus each unknown times its factor."""

    offset: Size
    factors: dict[Hashable, Size]

    def plus(self, other: _Sum, scale: Size) -> _Sum:
        factors = dict(self.factors)
        for unknown, factor in other.factors.items():
            factors[unknown] = dims.add(factors.get(unknown, 0), dims.multiply(factor, scale))
        offset = dims.add(self.offset, dims.multiply(other.offset, scale))
        return _Sum(offset, {unknown: factor for unknown, factor in factors.items() if factor != 0})


_ZERO = _Sum(0, {})


def distance(start: Tensor, stop: Tensor) -> Size | None:
    """`stop - start` for integer scalars as a size, or None if it depends on data."""
    if start._view or stop._view:  # What a view has last read may be out of date.
        start, stop = start._present_value(), stop._present_value()
    if start._traced_value is None or stop._traced_value is None or start.is_buffer:
        return None
    gap = _as_sum(stop._traced_value, _DEPTH).plus(_as_sum(start._traced_value, _DEPTH), -1)
    if gap.factors:
        # A start from an enclosing function has another value in this graph; subtracting finds it.
        difference = (stop - start)._traced_value
        gap = gap if difference is None else _as_sum(difference, _DEPTH)
    return None if gap.factors else gap.offset


def _as_sum(value: Value, depth: int) -> _Sum:
    """`value` as a linear sum. Whatever is not linear in other values counts as an unknown."""
    op = value.op
    if isinstance(op, ops.Constant):
        return _Sum(int(op.evaluate().item()), {})
    if isinstance(op, ops.DimValue):
        return _Sum(op.size, {})
    if isinstance(op, ops.Cast | ops.Reshape) and value.operands[0].dtype.is_integer:
        return _as_sum(value.operands[0], depth)
    if isinstance(op, ops.Elementwise) and op.function in ("add", "subtract", "multiply") and depth:
        left, right = (_as_sum(operand, depth - 1) for operand in value.operands)
        if op.function != "multiply":
            return left.plus(right, 1 if op.function == "add" else -1)
        if not right.factors:
            return _ZERO.plus(left, right.offset)
        if not left.factors:
            return _ZERO.plus(right, left.offset)
    return _Sum(0, {_identity(value, depth): 1})


def _identity(value: Value, depth: int) -> Hashable:
    """Equal for values that are computed alike, such as two spellings of `starts[0]`."""
    selections = View | ops.Gather | ops.DynamicSlice
    repeatable = selections | ops.Elementwise | ops.Cast | ops.Constant | ops.DimValue
    if not isinstance(value.op, repeatable) or not depth:
        return value
    remaining = min(depth, _DEPTH // 2) - 1
    return value.op, *(_identity(operand, remaining) for operand in value.operands)

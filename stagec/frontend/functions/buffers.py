"""Writing in place, to buffers and to any other tensor."""

from __future__ import annotations

from stagec.errors import (
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    StagecError,
    user_location,
)
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import assignable, convert
from stagec.frontend.functions.regions import Region, store, store_whole
from stagec.frontend.functions.subscripts import is_scalar, parse, set_item
from stagec.frontend.functions.windows import Window, as_start, slice_window
from stagec.frontend.operands import TensorLike, kind_rank
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.emit import can_assign, invalidate
from stagec.ir import dims
from stagec.ir.dims import Size

__all__ = ["buffer_load", "buffer_store", "buffer_store_slice"]


def _checked(buffer: object) -> Tensor:
    if not isinstance(buffer, Tensor):
        raise InvalidTypeError(
            f"a buffer is a BufferType argument or a Tensor, not a {type(buffer).__name__}"
        )
    return buffer


def buffer_load(buffer: Tensor) -> Tensor:
    """A copy of what `buffer` holds at this point of the program."""
    return views.unchanged(_checked(buffer))


def buffer_store(buffer: Tensor, x: TensorLike) -> None:
    """Writes `x`, broadcast if need be, over all of `buffer`, like `buffer[...] = x`."""
    set_item(_checked(buffer), ..., x)


def buffer_store_slice(buffer: Tensor, x: TensorLike, indices: object) -> None:
    """`buffer[indices] = x`, where a list counts as a tuple.

    If `x` has the buffer's rank, a scalar entry is the start of a window of `x`'s size, as in
    `buffer_store_slice(cache, keys, (0, 0, pos, 0))`.
    """
    values = assignable(x, _checked(buffer).dtype)
    key = tuple(indices) if isinstance(indices, list) else indices
    entries = [entry for entry in parse(key, buffer.ndim) if entry is not ...]
    is_plain = all(isinstance(entry, slice) or is_scalar(entry) for entry in entries)
    if values.ndim != buffer.ndim or not is_plain:
        set_item(buffer, key, values)
        return
    windows = [
        slice_window(entry, extent) or Window(entry.start, size)
        if isinstance(entry, slice)
        else Window(as_start(entry, extent), size)
        for entry, extent, size in zip(entries, buffer.shape, values.shape, strict=True)
    ]
    store(buffer, Region(windows, views.stretched(values, [window.size for window in windows])))


@dims.by_form
def update(x: Tensor, result: Tensor) -> Tensor:
    """Writes the `result` of an operator such as `+=` into `x`. Python binds what this returns.

    A result of another shape or kind is an error, as in NumPy, unless the capture has computed `x`
    itself. Then `result` takes its place, and any later read of the old tensor raises.
    """
    if x._is_number and not x.shape and not x.is_buffer:
        return result
    base, scope = x._base, current_scope()
    if error := _refusal(x, result):
        if scope is None or not can_assign(base, scope):
            raise error
        reason = f"at {user_location()}, {error.message}"
        invalidate(x, reason, scope, result._value_in(scope))
        return result
    result = convert(result, x.dtype)
    if scope is None and not x._steps and not x.is_shared:
        base._hold(result._as_lazy())
    else:
        store_whole(x, result, by_subscript=False)
    return x


def _refusal(x: Tensor, result: Tensor) -> StagecError | None:
    """Why NumPy would not write `result` into `x`."""
    way_out = "write x = x + y in place of x += y"
    if x._view is not None and x._view.is_read_only:
        return InvalidValueError(f"a broadcast is read-only, since its elements repeat; {way_out}")
    if x.ndim != result.ndim or any(map(_cannot_hold, x.shape, result.shape)):
        return ShapeError(f"the result {result.type} does not fit into {x.type}; {way_out}")
    loses_sign = (x.dtype.kind, result.dtype.kind) == ("unsigned", "signed") and not x.is_buffer
    if kind_rank(result.dtype) > kind_rank(x.dtype) or loses_sign:
        return InvalidTypeError(f"{result.dtype} cannot be written into {x.dtype}; {way_out}")
    return None


def _cannot_hold(old: Size, new: Size) -> bool:
    """Whether an axis has certainly changed its size. Other differences are left to the call."""
    are_fixed = isinstance(old, int) and isinstance(new, int)
    return old != new and (old == 1 or are_fixed)

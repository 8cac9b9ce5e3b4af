"""Reading and writing buffers. Outside a capture, these write a concrete tensor in place."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.frontend.tensor import Tensor
from stagec.functional import views
from stagec.functional.promotion import TensorLike, assignable, unchanged
from stagec.functional.subscripting.items import set_item
from stagec.functional.subscripting.selection import is_scalar, parse
from stagec.functional.subscripting.windows import Window, as_start, slice_window, write_windows


def _checked(buffer: object) -> Tensor:
    if not isinstance(buffer, Tensor):
        raise InvalidTypeError(
            f"a buffer is a BufferType argument or a Tensor, not a {type(buffer).__name__}"
        )
    return buffer


def buffer_load(buffer: Tensor) -> Tensor:
    """What `buffer` holds at this point of the program."""
    return unchanged(_checked(buffer))


def buffer_store(buffer: Tensor, x: TensorLike) -> None:
    """`buffer[...] = x`."""
    set_item(_checked(buffer), ..., x)


def buffer_store_slice(buffer: Tensor, x: TensorLike, indices: object) -> None:
    """`buffer[indices] = x`, where a list counts as a tuple.

    Where `x` has the buffer's rank, a scalar entry is the start of a window of `x`'s size.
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
    write_windows(buffer, windows, views.stretched(values, [window.size for window in windows]))

"""`pad`, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, as_tuple, one_of
from stagec.frontend.functions.casts import assignable, to_tensor
from stagec.frontend.functions.elementwise import apply
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, resolve_size
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Gather, Pad

__all__ = ["pad"]


def pad(
    x: TensorLike,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    constant_values: Any = 0,
) -> Tensor:
    """`x` with elements added before and after each axis, as in NumPy.

    `pad_width` and `constant_values` are one value, one `(before, after)`, or a pair for each axis.
    `pad_width` may also map axis numbers to their widths. The mode "constant" adds
    `constant_values`, "edge" repeats the outermost element, "reflect" mirrors the axis about that
    element, and "wrap" continues from the other end.
    """
    tensor = views.unchanged(to_tensor(x))
    one_of(mode, ("constant", "edge", "reflect", "wrap"), "mode")
    if isinstance(pad_width, Mapping):
        by_axis = {as_axis(axis, tensor.ndim): widths for axis, widths in pad_width.items()}
        pad_width = [as_tuple(by_axis.get(axis, 0)) for axis in range(tensor.ndim)]
    pairs = _pairs(pad_width, tensor.ndim, "pad_width")
    before, after = (tuple(resolve_size(pair[side]) for pair in pairs) for side in (0, 1))
    if any(dims.bounds(width)[1] < 0 for width in before + after):
        raise InvalidValueError(f"pad_width cannot be negative: {pad_width}")
    if mode == "constant":
        return _pad_with_constants(tensor, before, after, constant_values)
    for axis, widths in enumerate(zip(before, after, strict=True)):
        if widths != (0, 0):
            tensor = _pad_with_own_elements(tensor, axis, *widths, mode)
    return tensor


def _pairs(given: object, rank: int, role: str) -> list[tuple[Any, Any]]:
    """`given`, broadcast to a `(before, after)` for each axis."""
    rows = as_tuple(given)
    if not any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in rows):
        rows = (rows,) if rows else ()
    rows = tuple(map(as_tuple, rows * rank if len(rows) == 1 else rows))
    if len(rows) != rank or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"{role} must give a (before, after) for each of {rank} axes: {given!r}")
    return [(row[0], row[-1]) for row in rows]


def _pad_with_constants(x: Tensor, before: Shape, after: Shape, values: object) -> Tensor:
    def padded(x: Tensor, before: Shape, after: Shape, value: object) -> Tensor:
        if all(width == 0 for width in before + after):
            return x
        return emit(Pad(before, after), x, assignable(value, x.dtype))

    fills = _pairs(values, x.ndim, "constant_values")
    if all(fill is fills[0][0] for pair in fills for fill in pair):
        return padded(x, before, after, fills[0][0]) if fills else x
    nothing = (0,) * x.ndim
    for axis, (first, last) in enumerate(fills):
        x = padded(x, replace_axis(nothing, axis, before[axis]), nothing, first)
        x = padded(x, nothing, replace_axis(nothing, axis, after[axis]), last)
    return x


def _pad_with_own_elements(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    size = x.shape[axis]
    if size == 0:
        raise ShapeError(f"axis {axis} of {x.type} is empty, so mode {mode!r} cannot extend it")
    # One copy of the axis gives this many elements, since a reflection leaves out the edge.
    room = dims.subtract(size, int(mode == "reflect"))
    if mode == "edge":
        first, last = (
            views.stretched(views.narrowed(x, axis, start, 1), replace_axis(x.shape, axis, width))
            for start, width in ((0, before), (size - 1, after))
        )
    elif any(dims.bounds(dims.subtract(room, width))[0] < 0 for width in (before, after)):
        first, last = (
            _continued(x, axis, -before, before, mode),
            _continued(x, axis, size, after, mode),
        )
    elif mode == "reflect":
        first = views.narrowed(x, axis, before, before, -1)
        last = views.narrowed(x, axis, size - 2, after, -1)
    else:
        first = views.narrowed(x, axis, size - before, before)
        last = views.narrowed(x, axis, 0, after)
    return views.joined([part for part in (first, x, last) if part.shape[axis] != 0], axis)


def _continued(x: Tensor, axis: int, start: Size, count: Size, mode: str) -> Tensor:
    """Elements of the endlessly reflected or wrapped axis, which take computed indices."""
    size = x.shape[axis]
    period = dims.maximum(size if mode == "wrap" else 2 * size - 2, 1)
    phase = (views.positions(count) + start) % period
    indices = phase if mode == "wrap" else apply("minimum", phase, period - phase)
    return emit(Gather(axis), x, indices)

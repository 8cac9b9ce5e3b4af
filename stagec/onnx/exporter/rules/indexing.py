"""Ops with run-time indices."""

from __future__ import annotations

import math
from typing import Any

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.rules import Rules
from stagec.ir.terms import Term
from stagec.onnx.exporter.rules.layout import shape_of
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope

#: Each combiner as a reduction of `ScatterElements`, with the first opset that has it.
_REDUCTIONS = {
    "add": ("add", 16),
    "multiply": ("mul", 16),
    "maximum": ("max", 18),
    "minimum": ("min", 18),
}


def _gather(scope: Scope, op: ops.Gather, x: Term, *indices: Term) -> Term:
    shape, axis, count = shape_of(op, x, *indices), op.axis, len(indices)
    if count == 1:
        index = indices[0] if indices[0].dtype is DType.int32 else indices[0].cast(DType.int64)
        return scope.native("Gather", x, index, shape=shape, axis=axis)
    extents = x.shape[axis : axis + count]
    merged = x.reshape(*x.shape[:axis], dims.product(extents), *x.shape[axis + count :])
    return merged.apply(op, _merged_index(scope, extents, indices))


def _merged_index(scope: Scope, extents: tuple[Size, ...], indices: tuple[Term, ...]) -> Term:
    """One index for several axes. A lookup of each makes it positive, and checks its range."""
    if len(indices) == 1:
        return indices[0].cast(DType.int64)
    first, *others = (
        scope.make(ops.Iota(extent)).apply(ops.Gather(0), index)
        for extent, index in zip(extents, indices, strict=True)
    )
    for extent, index in zip(extents[1:], others, strict=True):
        first = first * extent + index
    return first


def _scatter(scope: Scope, op: ops.Scatter, x: Term, updates: Term, *indices: Term) -> Term:
    """ONNX Runtime keeps the order of repeated indices in `ScatterElements`, not `ScatterND`."""
    attributes: dict[str, Any] = {"axis": op.axis}
    if op.combiner != "replace":
        attributes["reduction"], first_opset = _REDUCTIONS[op.combiner]
        if scope.opset < first_opset:
            raise NoFormError(f"a scatter that combines by {op.combiner} needs opset {first_opset}")
    if 0 in updates.shape:
        return x
    end = op.axis + len(indices)
    outer, extents, inner = x.shape[: op.axis], x.shape[op.axis : end], x.shape[end:]
    count = dims.product(Rules().broadcast(*(index.shape for index in indices)))
    places = _merged_index(scope, extents, indices).reshape(count, *[1] * len(inner))
    result = scope.native(
        "ScatterElements",
        scope.carried("ScatterElements", x).reshape(*outer, dims.product(extents), *inner),
        places.broadcast(*outer, count, *inner),
        scope.carried("ScatterElements", updates).reshape(*outer, count, *inner),
        shape=(*outer, dims.product(extents), *inner),
        **attributes,
    )
    result = result.reshape(*x.shape).cast(x.dtype)
    if op.combiner in ("maximum", "minimum") and x.dtype.is_float:
        marking = ops.Scatter(op.axis, "maximum")
        has_nan = x.map("isnan").apply(marking, updates.map("isnan"), *indices)
        return x.like(math.nan).where(has_nan, result)
    return result


def _dynamic_slice(scope: Scope, op: ops.DynamicSlice, x: Term, *starts: Term) -> Term:
    """A gather, unlike `Slice`, refuses a window that passes the end, and has a known shape."""
    shape, moved = shape_of(op, x, *starts), {}
    for axis, start in zip(op.axes, starts, strict=True):
        start = start.cast(DType.int64)
        moved[axis] = (start + x.shape[axis]).where(start.map("less", 0), start)
    if all(start.value.type.size == 1 for start in starts):
        for axis, start in moved.items():
            x = x.apply(ops.Gather(axis), scope.make(ops.Iota(shape[axis])) + start.reshape())
        return x
    grid = [
        scope.make(ops.Iota(size)).reshape(size, *[1] * (x.rank - 1 - axis)) + moved.get(axis, 0)
        for axis, size in enumerate(shape)
    ]
    return x.apply(ops.Gather(0), *grid)


RULES: dict[type[Op], Rule] = {
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.DynamicSlice: _dynamic_slice,
}

"""Rules for the ops that move elements, by fixed positions or by indices."""

from __future__ import annotations

import math
from typing import Any

from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero, vector


def shape_of(op: Op, *operands: Term) -> Shape:
    """The shape that `op` gives."""
    result = op.infer(Rules(), *(operand.value.type for operand in operands))
    assert isinstance(result, TensorType)
    return result.shape


def _reshape(scope: Scope, op: ops.Reshape, x: Term) -> Term:
    """Before opset 14, a zero in the new shape always copies the operand's size of that axis."""
    shape, allows_zero = op.shape, None
    # The axes on which a zero would copy the wrong size.
    risky = [i for i, n in enumerate(shape) if may_be_zero(n) and x.shape[i : i + 1] != (n,)]
    if risky and scope.opset >= 14:
        allows_zero = 1
    elif len(risky) == 1 and not may_be_zero(*replace_axis(shape, risky[0])):
        shape = replace_axis(shape, risky[0], -1)
    elif risky:
        x = _as_column(scope, x, len(shape))
    return scope.native("Reshape", x, vector(scope, shape), shape=op.shape, allowzero=allows_zero)


def _as_column(scope: Scope, x: Term, rank: int) -> Term:
    """`x` as `[count, 1, ...]`. If it is empty that is `[0, 0, ...]`, so any copied size is 0."""
    count, others = x.value.type.size, rank - 1
    column = x.reshape(count, *[1] * others)
    starts, ends, axes = [0] * others, [count] * others, range(1, rank)
    shape = (count, *[dims.minimum(count, 1)] * others)
    limits = (vector(scope, sizes) for sizes in (starts, ends, axes))
    return scope.native("Slice", column, *limits, shape=shape)


def _permute(scope: Scope, op: ops.Permute, x: Term) -> Term:
    return scope.native("Transpose", x, shape=shape_of(op, x), perm=op.axes) if op.axes else x


def _broadcast(scope: Scope, op: ops.Broadcast, x: Term) -> Term:
    given = (1,) * (len(op.shape) - x.rank) + x.shape
    factors = [size if own == 1 else 1 for own, size in zip(given, op.shape, strict=True)]
    inputs = scope.cast_for("Expand", x), vector(scope, factors)
    return scope.native("Expand", *inputs, shape=op.shape).cast(x.dtype)


def _slice(scope: Scope, op: ops.Slice, x: Term) -> Term:
    """Cuts forwards and then reverses, because a backward end of -1 would count from the end."""
    # Each entry has the start, the end, the axis and the step of a `Slice`.
    cuts: list[tuple[Size, ...]] = []
    reversals: list[tuple[Size, ...]] = []
    for axis, (start, size, step) in enumerate(zip(op.starts, op.shape, op.steps, strict=True)):
        if step < 0:
            start, step = dims.add(start, dims.subtract(size, 1), step), -step
            reversals.append((-1, int(DType.int64.lowest), axis, -1))
        if (start, size, step) != (0, x.shape[axis], 1):
            cuts.append((start, dims.add(start, size, step), axis, step))
    for axes in filter(None, (cuts, reversals)):
        limits = (vector(scope, column) for column in zip(*axes, strict=True))
        x = scope.native("Slice", x, *limits, shape=op.shape)
    return x


def _windows(scope: Scope, op: ops.Windows, x: Term) -> Term:
    counts = shape_of(op, x)
    for axis, size, stride, gap in zip(op.axes, op.window, op.strides, op.dilations, strict=True):
        starts = scope.make(ops.Iota(counts[axis])).reshape(counts[axis], 1) * stride
        x = x.apply(ops.Gather(axis), starts + scope.make(ops.Iota(size)) * gap)
        x = x.permute(*(other for other in range(x.rank) if other != axis + 1), axis + 1)
    return x


def _pad(scope: Scope, op: ops.Pad, x: Term, fill: Term) -> Term:
    if 0 in x.shape:
        return fill.broadcast(*shape_of(op, x, fill))
    if not x.rank:
        return x
    pads = vector(scope, op.before + op.after)
    inputs = scope.cast_for("Pad", x), pads, scope.cast_for("Pad", fill)
    return scope.native("Pad", *inputs, shape=shape_of(op, x, fill)).cast(x.dtype)


def _concat(scope: Scope, op: ops.Concat, *parts: Term) -> Term:
    return scope.native("Concat", *parts, shape=shape_of(op, *parts), axis=op.axis)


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
        scope.cast_for("ScatterElements", x).reshape(*outer, dims.product(extents), *inner),
        places.broadcast(*outer, count, *inner),
        scope.cast_for("ScatterElements", updates).reshape(*outer, count, *inner),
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
        moved[axis] = (start + x.shape[axis]).where(start < 0, start)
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
    ops.Reshape: _reshape,
    ops.Permute: _permute,
    ops.Broadcast: _broadcast,
    ops.Slice: _slice,
    ops.Windows: _windows,
    ops.Pad: _pad,
    ops.Concat: _concat,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.DynamicSlice: _dynamic_slice,
}

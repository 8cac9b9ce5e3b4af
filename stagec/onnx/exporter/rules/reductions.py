"""Ops that combine or order the elements along an axis."""

from __future__ import annotations

import math

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops.reductions import FOLDS, identity_of
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType
from stagec.onnx.exporter.rules.control import loop
from stagec.onnx.exporter.rules.layout import cut, extend, shape_of
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero, vector

#: Runtimes add in order, so a sum that may have more terms is carried out in float64.
_LONGEST_SINGLE_SUM = 4096


def _count(x: Term, axes: tuple[int, ...]) -> Size:
    return dims.product(x.shape[axis] for axis in axes)


def _for_summing(x: Term, axes: tuple[int, ...]) -> Term:
    is_long = dims.bounds(_count(x, axes))[1] > _LONGEST_SINGLE_SUM
    return x.cast(DType.float64) if is_long and x.dtype.is_float else x.widen()


def _ordered(scope: Scope, op_type: str, x: Term) -> Term:
    """`x` in a dtype that the op takes, with the same order."""
    carried = scope.cast_for(op_type, x)
    return carried + DType.int64.lowest if x.dtype is DType.uint64 else carried


def _native(scope: Scope, op_type: str, x: Term, axes: tuple[int, ...]) -> Term:
    shape = shape_of(ops.Reduce("max", axes), x)
    if scope.opset >= (13 if op_type == "ReduceSum" else 18):
        return scope.native(op_type, x, vector(scope, axes), shape=shape)
    return scope.native(op_type, x, shape=shape, axes=axes)


def _reduce(scope: Scope, op: ops.Reduce, x: Term) -> Term:
    if not op.axes:
        return x
    if 0 in x.shape:
        return x.like(identity_of(op.reducer, x.dtype)).broadcast(*shape_of(op, x))
    if op.reducer in ("max", "min"):
        return _extreme(scope, op, x)
    if x.dtype.is_integer:
        return _wrapping(op, x)
    op_type = f"Reduce{op.reducer.title()}"
    wide = _for_summing(x, op.axes) if op.reducer == "sum" else x.widen()
    return _native(scope, op_type, wide, op.axes).cast(x.dtype)


def _extreme(scope: Scope, op: ops.Reduce, x: Term) -> Term:
    op_type = f"Reduce{op.reducer.title()}"
    result = _native(scope, op_type, _ordered(scope, op_type, x), op.axes)
    if x.dtype is DType.uint64:
        result -= DType.int64.lowest
    elif x.dtype.is_float:
        result = result.like(math.nan).where(x.map("isnan").reduce("max", *op.axes), result)
    elif result.dtype is not x.dtype and may_be_zero(_count(x, op.axes)):
        # Without elements, the op gives the identity of the dtype that carries them.
        result = result.map(FOLDS[op.reducer], identity_of(op.reducer, x.dtype))
    return result.cast(x.dtype)


def _wrapping(op: ops.Reduce, x: Term) -> Term:
    """ONNX Runtime reduces integers through float64, which rounds and saturates."""
    others = tuple(axis for axis in range(x.rank) if axis not in op.axes)
    count = _count(x, op.axes)
    rows = x.permute(*others, *op.axes).reshape(_count(x, others), count)
    if op.reducer == "sum":
        totals = rows @ x.like(1).broadcast(count, 1)
    else:
        running = extend(rows, 1, dims.add(count, 1), 1).apply(ops.Scan("prod", 1))
        totals = cut(running, 1, count, 1)
    return totals.reshape(*shape_of(op, x))


def _partial_reduce(scope: Scope, op: ops.PartialReduce, x: Term) -> Term:
    shape = shape_of(op, x)
    parts = shape[op.axis]
    padded = extend(x, op.axis, dims.multiply(parts, op.block), identity_of(op.reducer, x.dtype))
    blocks = padded.reshape(*replace_axis(x.shape, op.axis, parts, op.block))
    axes = (axis + (axis >= op.axis) for axis in op.axes)
    return blocks.reduce(op.reducer, *axes).reshape(*shape)


def _mean(scope: Scope, op: ops.Mean, x: Term) -> Term:
    if not op.axes or may_be_zero(_count(x, op.axes)):
        return op.decompose(x)
    return _native(scope, "ReduceMean", _for_summing(x, op.axes), op.axes).cast(x.dtype)


def _scan(scope: Scope, op: ops.Scan, x: Term) -> Term:
    op_type = f"Cum{op.reducer.title()}"
    wide = _for_summing(x, (op.axis,)) if op.reducer == "sum" else x.widen()
    if not scope.supports(op_type, DType.float32):
        return _scan_by_doubling(scope, op, wide).cast(x.dtype)
    axis = scope.make(ops.DimValue(op.axis))
    return scope.native(op_type, scope.cast_for(op_type, wide), axis).cast(x.dtype)


def _scan_by_doubling(scope: Scope, op: ops.Scan, x: Term) -> Term:
    """After each turn, an element holds the fold of twice as many that end at it."""
    size = x.shape[op.axis]

    def step(inner: Scope, folded: Term, reach: Term) -> list[Term]:
        sources = folded.positions(op.axis) - reach
        earlier = folded.apply(ops.Gather(op.axis), sources.map("maximum", 0).reshape(size))
        joined = earlier.map(FOLDS[op.reducer], folded)
        return [folded.where(sources.map("less", 0), joined), reach * 2]

    def test(inner: Scope, folded: Term, reach: Term) -> Term:
        return reach.map("less", size)

    return loop(scope, test, step, [x, scope.make(ops.DimValue(1))])[0]


def _arg_extremum(scope: Scope, op: ops.ArgExtremum, x: Term) -> Term:
    op_type = f"Arg{op.reducer.title()}"
    keys, shape = _ordered(scope, op_type, x), shape_of(op, x)
    found = scope.native(op_type, keys, dtype=DType.int64, shape=shape, axis=op.axis)
    if not x.dtype.is_float:
        return found
    is_nan = x.map("isnan")
    return is_nan.apply(ops.ArgExtremum("max", op.axis)).where(is_nan.reduce("max", op.axis), found)


def _argsort(scope: Scope, op: ops.ArgSort, x: Term) -> Term:
    """`TopK` is stable, but gives NaN no place. So floats become keys that have none."""
    if x.dtype is DType.float64:
        is_nan, size = x.map("isnan"), x.shape[-1]
        by_value = _top(scope, op.replace(count=size), x.like(math.inf).where(is_nan, x))
        order = _top(scope, op, _take(scope, is_nan.cast(DType.int32), by_value))
        return _take(scope, by_value, order)
    if x.dtype.is_float:
        finite = x.cast(DType.float64).map("minimum", 1e300)
        return _top(scope, op, finite.like(math.inf).where(x.map("isnan"), finite))
    return _top(scope, op, _ordered(scope, "TopK", x))


def _top(scope: Scope, op: ops.ArgSort, keys: Term) -> Term:
    _, name = scope.add_node(
        "TopK", [keys, vector(scope, [op.count])], 2, largest=int(op.descending)
    )
    return scope.term(name, TensorType(DType.int64, shape_of(op, keys)))


def _take(scope: Scope, x: Term, positions: Term) -> Term:
    return scope.native("GatherElements", x, positions, shape=positions.shape, axis=-1)


RULES: dict[type[Op], Rule] = {
    ops.Reduce: _reduce,
    ops.Extremum: _reduce,
    ops.PartialReduce: _partial_reduce,
    ops.Mean: _mean,
    ops.Scan: _scan,
    ops.ArgExtremum: _arg_extremum,
    ops.ArgSort: _argsort,
}

"""Rules for the ops that reduce, scan or sort along an axis."""

from __future__ import annotations

import math

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.reductions import FOLDS, identity_of
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType
from stagec.onnx.exporter.rules.control import loop
from stagec.onnx.exporter.rules.layout import shape_of
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import may_be_zero, size_of, vector

#: Runtimes add in order, so a sum that may have more terms is carried out in float64.
_LONGEST_SINGLE_SUM = 4096


def _count(x: Term, axes: tuple[int, ...]) -> Size:
    return dims.product(x.shape[axis] for axis in axes)


def _for_summing(x: Term, axes: tuple[int, ...]) -> Term:
    is_long = dims.bounds(_count(x, axes))[1] > _LONGEST_SINGLE_SUM
    return x.cast(DType.float64) if is_long and x.dtype.is_float else x.widen()


def _ordered(scope: Scope, op_type: str, x: Term) -> Term:
    """`x` in a dtype that the op takes, with the same order."""
    keys = scope.cast_for(op_type, x)
    return keys + DType.int64.lowest if x.dtype is DType.uint64 else keys


def _native_reduce(scope: Scope, op_type: str, x: Term, axes: tuple[int, ...]) -> Term:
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
        return _max_or_min(scope, op, x)
    if x.dtype.is_integer:
        return _reduce_integers(op, x)
    op_type = f"Reduce{op.reducer.title()}"
    wide = _for_summing(x, op.axes) if op.reducer == "sum" else x.widen()
    return _native_reduce(scope, op_type, wide, op.axes).cast(x.dtype)


def _max_or_min(scope: Scope, op: ops.Reduce, x: Term) -> Term:
    op_type = f"Reduce{op.reducer.title()}"
    result = _native_reduce(scope, op_type, _ordered(scope, op_type, x), op.axes)
    if x.dtype is DType.uint64:
        result -= DType.int64.lowest
    elif x.dtype.is_float:
        result = result.like(math.nan).where(x.map("isnan").reduce("max", *op.axes), result)
    elif result.dtype is not x.dtype and may_be_zero(_count(x, op.axes)):
        # Without elements, the op gives the identity of the wider dtype.
        result = result.map(FOLDS[op.reducer], identity_of(op.reducer, x.dtype))
    return result.cast(x.dtype)


def _reduce_integers(op: ops.Reduce, x: Term) -> Term:
    """ONNX Runtime reduces integers through float64, which rounds and saturates."""
    others = tuple(axis for axis in range(x.rank) if axis not in op.axes)
    count = _count(x, op.axes)
    rows = x.permute(*others, *op.axes).reshape(_count(x, others), count)
    if op.reducer == "sum":
        totals = rows @ x.like(1).broadcast(count, 1)
    else:
        # A further 1 in each row gives even an empty one a last running product.
        padded = rows.apply(ops.Pad((0, 0), (0, 1)), rows.like(1))
        last_column = ops.Slice((0, count), (rows.shape[0], 1), (1, 1))
        totals = padded.apply(ops.Scan("prod", 1)).apply(last_column)
    return totals.reshape(*shape_of(op, x))


def _mean(scope: Scope, op: ops.Mean, x: Term) -> Term:
    if not op.axes or may_be_zero(_count(x, op.axes)):
        return op.decompose(x)
    return _native_reduce(scope, "ReduceMean", _for_summing(x, op.axes), op.axes).cast(x.dtype)


def _scan(scope: Scope, op: ops.Scan, x: Term) -> Term:
    op_type = f"Cum{op.reducer.title()}"
    wide = _for_summing(x, (op.axis,)) if op.reducer == "sum" else x.widen()
    if not scope.supports(op_type, DType.float32):
        return _scan_by_doubling(scope, op, wide).cast(x.dtype)
    axis = scope.make(ops.DimValue(op.axis))
    return scope.native(op_type, scope.cast_for(op_type, wide), axis).cast(x.dtype)


def _scan_by_doubling(scope: Scope, op: ops.Scan, x: Term) -> Term:
    """The Hillis-Steele scan: each iteration doubles how many elements each result combines."""
    size = x.shape[op.axis]

    def step(inner: Scope, folded: Term, reach: Term) -> list[Term]:
        sources = folded.positions(op.axis) - reach
        earlier = folded.apply(ops.Gather(op.axis), sources.map("maximum", 0).reshape(size))
        joined = earlier.map(FOLDS[op.reducer], folded)
        return [folded.where(sources < 0, joined), reach * 2]

    def test(inner: Scope, folded: Term, reach: Term) -> Term:
        return reach < size

    return loop(scope, test, step, [x, scope.make(ops.DimValue(1))])[0]


def _arg_extremum(scope: Scope, op: ops.ArgExtremum, x: Term) -> Term:
    op_type = f"Arg{op.reducer.title()}"
    keys, shape = _ordered(scope, op_type, x), shape_of(op, x)
    found = scope.native(op_type, keys, dtype=DType.int64, shape=shape, axis=op.axis)
    if not x.dtype.is_float:
        return found
    is_nan = x.map("isnan")
    first_nan = is_nan.apply(ops.ArgExtremum("max", op.axis))
    return first_nan.where(is_nan.reduce("max", op.axis), found)


def _argsort(scope: Scope, op: ops.ArgSort, x: Term) -> Term:
    """`TopK` is stable, but gives NaN no place. So floats become keys that have none."""
    if x.dtype is DType.float64:  # No key is left over for NaN, so a second sort moves it.
        is_nan, size = x.map("isnan"), x.shape[-1]
        by_value = _top_k(scope, op.replace(count=size), x.like(math.inf).where(is_nan, x))
        order = _top_k(scope, op, _take(scope, is_nan.cast(DType.int32), by_value))
        return _take(scope, by_value, order)
    if x.dtype.is_float:
        finite = x.cast(DType.float64).map("minimum", 1e300)
        return _top_k(scope, op, finite.like(math.inf).where(x.map("isnan"), finite))
    return _top_k(scope, op, _ordered(scope, "TopK", x))


def _top_k(scope: Scope, op: ops.ArgSort, keys: Term) -> Term:
    count = size_of(scope, op.count)
    _, name = scope.add_node("TopK", [keys, count], 2, largest=int(op.descending))
    return scope.term(name, TensorType(DType.int64, shape_of(op, keys)))


def _take(scope: Scope, x: Term, positions: Term) -> Term:
    return scope.native("GatherElements", x, positions, shape=positions.shape, axis=-1)


RULES: dict[type[Op], Rule] = {
    ops.Reduce: _reduce,
    ops.Extremum: _reduce,
    ops.Mean: _mean,
    ops.Scan: _scan,
    ops.ArgExtremum: _arg_extremum,
    ops.ArgSort: _argsort,
}

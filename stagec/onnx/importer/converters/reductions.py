"""Converters of reductions, cumulative sums and softmaxes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.ops.reductions import Reducer
from stagec.onnx.importer.converters.common import as_float, axes_of, converts
from stagec.onnx.importer.converters.elementwise import truncated_divide
from stagec.onnx.importer.converters.layout import as_matrix
from stagec.onnx.importer.node import OnnxNode

_Axes = tuple[int, ...]


def _reduce(reducer: Reducer, x: Tensor, axes: _Axes) -> Tensor:
    """Unlike `F.max`, it takes an empty axis, and unlike `F.sum`, it keeps the dtype."""
    return emit(ops.Reduce(reducer, axes), x) if axes else x


def _mean(x: Tensor, axes: _Axes) -> Tensor:
    if x.dtype.is_float:
        return F.mean(x, axes, keepdims=True)
    count = F.asarray(dims.product(x.shape[axis] for axis in axes), dtype=DType.int64)
    return truncated_divide(_reduce("sum", convert(x, DType.int64), axes), count)


def _log_sum_exp(x: Tensor, axes: _Axes) -> Tensor:
    peak = _reduce("max", x, axes)
    shift = F.where(F.isfinite(peak), peak, 0)
    return F.log(_reduce("sum", F.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[[Tensor, _Axes], Tensor]] = {
    "ReduceSum": partial(_reduce, "sum"),
    "ReduceProd": partial(_reduce, "prod"),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMin": partial(_reduce, "min"),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: _reduce("sum", F.abs(x), axes),
    "ReduceL2": lambda x, axes: F.sqrt(_reduce("sum", F.square(as_float(x)), axes)),
    "ReduceSumSquare": lambda x, axes: _reduce("sum", F.square(x), axes),
    "ReduceLogSum": lambda x, axes: F.log(_reduce("sum", as_float(x), axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(as_float(x), axes),
}


@converts(*_REDUCTIONS)
def reduction(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    given = axes_of(node, axes) or (() if node["noop_with_empty_axes"] else range(x.ndim))
    chosen = tuple(sorted({as_axis(axis, x.ndim) for axis in given}))
    result = convert(_REDUCTIONS[node.op_type](x, chosen), x.dtype)
    return result if node["keepdims"] else views.without_axes(result, chosen)


@converts("ArgMax", "ArgMin")
def arg_extremum(node: OnnxNode, x: Tensor) -> Tensor:
    find = F.argmax if node.op_type == "ArgMax" else F.argmin
    axis, keepdims = as_axis(node["axis"], x.ndim), bool(node["keepdims"])
    if not node["select_last_index"]:
        return find(x, axis, keepdims=keepdims)
    return -find(F.flip(x, axis), axis, keepdims=keepdims) + (x.shape[axis] - 1)


@converts("CumSum", "CumProd")
def cumulative(node: OnnxNode, x: Tensor, along: Tensor) -> Tensor:
    scan = F.cumulative_sum if node.op_type == "CumSum" else F.cumulative_prod
    axis = as_axis(node.number(along, "axis"), x.ndim)
    ordered = F.flip(x, axis) if node["reverse"] else x
    totals = scan(ordered, axis=axis, dtype=x.dtype, include_initial=bool(node["exclusive"]))
    totals = views.narrowed(totals, axis, 0, x.shape[axis])
    return F.flip(totals, axis) if node["reverse"] else totals


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = views.positions(x.shape[axis], x.ndim - 1 - axis)
    return F.astype(places == F.argmax(x, axis, keepdims=True), x.dtype)


_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": F.softmax,
    "LogSoftmax": F.log_softmax,
    "Hardmax": _hardmax,
}


@converts(*_SOFTMAXES)
def softmax(node: OnnxNode, x: Tensor) -> Tensor:
    """Before opset 13, it runs over all the axes from `axis` on."""
    function, axis = _SOFTMAXES[node.op_type], as_axis(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return F.reshape(function(as_matrix(x, axis), 1), x.shape)

"""Converters of the ops that make a tensor from attributes and sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.windows import distance
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode, can_fold_sizes, elements_of
from stagec.onnx.importer.schemas import dtype_of

_PLAIN_VALUES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@converts("Constant")
def constant(node: OnnxNode) -> Tensor:
    attributes = node.attributes
    if len(attributes) != 1:
        raise InvalidModelError(f"it needs one value, not {len(attributes)}")
    ((name, value),) = attributes.items()
    if name in _PLAIN_VALUES:
        return emit(ops.Constant.of(np.asarray(value, _PLAIN_VALUES[name])))
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"stagec has no tensor for a {name}")
    return value


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    value = node.get("value", np.zeros((), np.float32))
    return F.broadcast_to(F.reshape(value, ()), node.sizes(shape, "shape"))


@converts("Shape")
def shape(node: OnnxNode, x: Tensor) -> Tensor:
    sizes = x.shape[node["start"] : node["end"]]
    if all(isinstance(size, int) for size in sizes):
        return emit(ops.Constant.of(np.array(sizes, np.int64)))
    return F.stack([F.asarray(size, dtype=DType.int64) for size in sizes])


@converts("Size")
def size(node: OnnxNode, x: Tensor) -> Tensor:
    return convert(x.size, DType.int64)


@converts("Range")
def range_(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, wide = F.reshape(start, ()), F.reshape(limit, ()), start.dtype.widened
    known = node.known(delta)
    if known is not None and not known.item():
        raise InvalidModelError("its delta is zero")
    step: Any = convert(F.reshape(delta, ()), wide) if known is None else known.item()
    values = convert(views.positions(_range_length(node, first, last, step)), wide) * step
    return convert(values + convert(first, wide), start.dtype)


def _range_length(node: OnnxNode, start: Tensor, limit: Tensor, step: Any) -> Size:
    if start.dtype.is_float:
        ratio = (convert(limit, DType.float64) - convert(start, DType.float64)) / step
        length = F.astype(F.ceil(ratio), DType.int64)
    elif isinstance(step, Tensor):
        length = -((convert(start, DType.int64) - limit) // step)
    else:
        span: Any = None if can_fold_sizes(node, start) else distance(start, limit)
        if span is None:
            (span,) = elements_of(node, limit - start, "length")
        length = ((span if step > 0 else -span) + (abs(step) - 1)) // abs(step)
    if isinstance(step, Tensor):
        return read_size(F.where(step == 0, -1, F.maximum(length, 0)), "a Range's delta is zero")
    count = elements_of(node, length, "length")[0] if isinstance(length, Tensor) else length
    return read_size(F.maximum(count, 0)) if isinstance(count, Tensor) else dims.maximum(count, 0)


@converts("EyeLike")
def eye_like(node: OnnxNode, x: Tensor) -> Tensor:
    rows, columns = x.shape
    dtype = x.dtype if node["dtype"] is None else dtype_of(node["dtype"])
    return F.eye(rows, columns, k=node["k"], dtype=dtype)


@converts("OneHot")
def one_hot(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count = node.size(convert(depth, DType.int64), "depth")
    axis, whole = as_axis(node["axis"], indices.ndim + 1), convert(indices, DType.int64)
    places = F.expand_dims(F.where(whole < 0, whole + count, whole), axis)
    return F.where(places == views.positions(count, indices.ndim - axis), values[1], values[0])

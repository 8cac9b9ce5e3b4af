"""Pools over any number of spatial axes."""

from __future__ import annotations

import math
from typing import Any, Literal

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.ir import dims, ops
from stagec.onnx.importer.converters.table import Table
from stagec.onnx.importer.converters.windows import Sliding, auto_pad, on_plane
from stagec.onnx.importer.node import OnnxNode

converts = Table()


def _rounded_up(node: OnnxNode, x: Tensor, sliding: Sliding) -> Sliding:
    """With `ceil_mode`, a last, partial window counts unless it would begin in the padding."""
    if not node["ceil_mode"] or auto_pad(node) != "NOTSET":
        return sliding
    after = []
    for size, span, step, first, last in zip(
        x.shape[2:], sliding.spans, sliding.strides, sliding.before, sliding.after, strict=True
    ):
        width = dims.minimum(last + step - 1, span - 1)
        unused = (size + first + width - span) % step if isinstance(size, int) else 0
        after.append(dims.maximum(width - unused, 0))
    return sliding._replace(after=tuple(after))


def _pool(x: Tensor, sliding: Sliding, reducer: Literal["max", "sum"]) -> Tensor:
    if len(sliding.window) <= 2:
        window, strides, dilations, before, after = sliding.planar()
        return on_plane(ops.Pool2d(strides, dilations, before, after, reducer, window), x)
    patches = sliding.windows(x, x.dtype.lowest if reducer == "max" else 0)
    axes = tuple(range(x.ndim, patches.ndim))
    return views.without_axes(emit(ops.Reduce(reducer, axes), patches), axes)


@converts("MaxPool")
def max_pool(node: OnnxNode, x: Tensor) -> Any:
    sliding = _rounded_up(node, x, Sliding.of(node, x, node["kernel_shape"]))
    peaks = _pool(x, sliding, "max")
    if not node.wants(1):
        return peaks
    order = [0, 1, *range(2, x.ndim)[:: -1 if node["storage_order"] else 1]]
    places = F.permute_dims(F.reshape(F.arange(x.size), [x.shape[axis] for axis in order]), order)
    shape = (*peaks.shape, math.prod(sliding.window))
    values = F.reshape(sliding.windows(x, x.dtype.lowest), shape)
    places = F.reshape(sliding.windows(places, -1), shape)
    wins = ((values == peaks[..., None]) | (values != values)) & (places >= 0)
    return peaks, F.take_along_axis(places, F.argmax(wins, -1, keepdims=True), -1)[..., 0]


@converts("AveragePool", since=1)
def average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    written = Sliding.of(node, x, node["kernel_shape"])
    sliding = _rounded_up(node, x, written)
    sizes, counting = x.shape[2:], sliding
    if node["count_include_pad"]:
        # What `ceil_mode` adds is not counted.
        sizes = tuple(map(dims.add, sizes, map(dims.add, written.before, written.after)))
        beyond = map(dims.subtract, sliding.after, written.after)
        after = tuple(dims.maximum(width, 0) for width in beyond)
        counting = sliding._replace(before=(0,) * len(sizes), after=after)
    totals = _pool(x, sliding, "sum")
    if all(width == 0 for width in counting.before + counting.after):
        return totals / math.prod(sliding.window)
    counts = _pool(F.ones((1, 1, *sizes), dtype=x.dtype), counting, "sum")
    return totals / counts[(..., *map(slice, totals.shape[2:]))]


@converts("LpPool")
def lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    sliding = _rounded_up(node, x, Sliding.of(node, x, node["kernel_shape"]))
    return F.pow(_pool(F.abs(x) ** node["p"], sliding, "sum"), 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    fold = F.max if node.op_type == "GlobalMaxPool" else F.mean
    return fold(x, tuple(range(2, x.ndim)), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    total = F.sum(F.abs(x) ** node["p"], tuple(range(2, x.ndim)), keepdims=True)
    return F.pow(total, 1 / node["p"])


@converts("MaxUnpool")
def max_unpool(node: OnnxNode, x: Tensor, places: Tensor, shape: Tensor | None = None) -> Tensor:
    window, strides, _, before, after = Sliding.as_written(node, node["kernel_shape"])
    columns = zip(x.shape[2:], window, strides, before, after, strict=True)
    image = [(size - 1) * step + span - first - last for size, span, step, first, last in columns]
    sizes = [*x.shape[:2], *image] if shape is None else node.sizes(shape, "output_shape")
    blank = F.zeros((dims.product(sizes),), dtype=x.dtype)
    return F.reshape(emit(ops.Scatter(0, "replace"), blank, x, places), sizes)

"""Convolutions over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.functional import views
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.onnx.converters.norms import per_channel
from stagec.onnx.converters.table import Table
from stagec.onnx.converters.windows import Sliding, auto_pad, on_plane
from stagec.onnx.node import OnnxNode

converts = Table()


def convolve(x: Tensor, weight: Tensor, sliding: Sliding, groups: int) -> Tensor:
    rank = len(sliding.window)
    if rank <= 2 and x.dtype.is_float:
        _, strides, dilations, before, after = sliding.planar()
        return on_plane(ops.Conv2d(strides, dilations, before, after, groups), x, weight)
    patches = sliding.windows(x, 0)
    batch, _, *positions = patches.shape[: 2 + rank]
    filters, terms = weight.shape[0], dims.product(weight.shape[1:])
    grouped = F.reshape(patches, (batch, groups, weight.shape[1], *patches.shape[2:]))
    order = (0, 1, 2, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank))
    columns = F.reshape(
        F.permute_dims(grouped, order), (batch, groups, terms, dims.product(positions))
    )
    product = F.reshape(weight, (groups, filters // groups, terms)) @ columns
    return F.reshape(product, (batch, filters, *positions))


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


@converts("Conv")
def conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sliding = Sliding.of(node, x, weight.shape[2:])
    return _with_bias(convolve(x, weight, sliding, node["group"]), bias)


@converts("ConvTranspose")
def conv_transpose(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each input times the whole filter, and then for each output the sum of what falls on it."""
    sliding, groups = Sliding.as_written(node, weight.shape[2:]), node["group"]
    (batch, channels, *sizes), (_, width, *window) = x.shape, weight.shape
    extra, rank = node["output_padding"] or [0] * len(window), len(window)
    sliding = _trimming(node, x, sliding, extra)
    rows = F.reshape(x, (batch, groups, channels // groups, dims.product(sizes))).mT
    matrices = F.reshape(F.moveaxis(weight, 1, -1), (groups, channels // groups, -1))
    products = rows * matrices if channels == groups else rows @ matrices
    products = F.reshape(products, (batch, groups, *sizes, *window, width))
    sources, taps, exists = zip(
        *(_terms(sliding, axis, sizes[axis], extra[axis]) for axis in range(rank)), strict=True
    )
    terms = emit(ops.Gather(2), products, *sources, *taps)
    terms = F.where(reduce(F.logical_and, exists)[..., None], terms, 0)
    y = F.moveaxis(F.sum(terms, tuple(range(2 + rank, 2 + 2 * rank))), -1, 2)
    return _with_bias(F.reshape(y, (batch, groups * width, *y.shape[3:])), bias)


def _terms(sliding: Sliding, axis: int, size: Size, extra: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis, the input and the tap of each term of each output, and whether it exists.

    They broadcast to `[*outputs, *terms]`. A term has `source * stride + tap * gap == place`.
    """
    window, stride, gap, before, after = (field[axis] for field in sliding)
    count = (size - 1) * stride + sliding.spans[axis] + extra - before - after
    rank, common = len(sliding.window), math.gcd(stride, gap)
    period = stride // common
    places = views.positions(count, 2 * rank - 1 - axis) + before
    first = places // common * pow(gap // common, -1, period) % period
    taps = first + views.positions(dims.ceil_divide(window, period), rank - 1 - axis) * period
    sources = (places - taps * gap) // stride
    exists = (places % common == 0) & (taps < window) & (sources >= 0) & (sources < size)
    return F.where(exists, sources, 0), F.where(exists, taps, 0), exists


def _trimming(node: OnnxNode, x: Tensor, sliding: Sliding, extra: Sequence[int]) -> Sliding:
    """`sliding` with what is cut from each side of the full output as its padding."""
    mode, wanted = auto_pad(node), node["output_shape"]
    if not wanted and not mode.startswith("SAME"):
        return sliding
    sizes, rank = x.shape[2:], x.ndim - 2
    outputs = wanted[-rank:] if wanted else list(map(dims.multiply, sizes, sliding.strides))
    columns = zip(sizes, sliding.strides, sliding.spans, extra, outputs, strict=True)
    totals = [
        (size - 1) * stride + span + more - output for size, stride, span, more, output in columns
    ]
    trimmed = sliding.padded_by([dims.maximum(total, 0) for total in totals], mode == "SAME_UPPER")
    missing = (dims.minimum(total, 0) for total in totals)
    return trimmed._replace(after=tuple(map(dims.add, trimmed.after, missing)))


@converts("Col2Im")
def fold_windows(node: OnnxNode, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    """Adds each element of each window to its place in the padded image."""
    sizes = node.sizes(image, "image_shape")
    sliding = Sliding.as_written(node, node.sizes(block, "block_shape"))
    whole = [sum(parts) for parts in zip(sizes, sliding.before, sliding.after, strict=True)]
    columns = zip(whole, sliding.spans, sliding.strides, strict=True)
    counts, rank = [(size - span) // step + 1 for size, span, step in columns], len(sizes)
    places = [
        views.positions(sliding.window[axis], 2 * rank - 1 - axis) * sliding.dilations[axis]
        + views.positions(counts[axis], rank - 1 - axis) * sliding.strides[axis]
        for axis in range(rank)
    ]
    planes = x.shape[0], x.shape[1] // dims.product(sliding.window)
    windows = F.reshape(x, (*planes, *sliding.window, *counts))
    blank = F.zeros((*planes, *whole), dtype=x.dtype)
    total = emit(ops.Scatter(2, "add"), blank, windows, *places)
    return views.sliced(total, (0, 0, *sliding.before), (*planes, *sizes), (1,) * total.ndim)

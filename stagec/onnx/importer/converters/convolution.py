"""Convolutions over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.ir import dims, ops
from stagec.onnx.importer.converters.layout import padded
from stagec.onnx.importer.converters.norms import per_channel
from stagec.onnx.importer.converters.table import Table
from stagec.onnx.importer.converters.windows import Sliding, auto_pad, on_plane
from stagec.onnx.importer.node import OnnxNode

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
    """Each input times the whole filter, and then for each output the sum of what falls on it.

    Only products are padded, since a zero times an infinite factor would be NaN.
    """
    sliding, groups = Sliding.as_written(node, weight.shape[2:]), node["group"]
    (batch, channels, *sizes), (_, width, *window) = x.shape, weight.shape
    extra, rank = node["output_padding"] or [0] * len(window), len(window)
    sliding = _trimming(node, x, sliding, extra)
    rows = F.reshape(x, (batch, groups, channels // groups, dims.product(sizes))).mT
    matrices = F.reshape(F.moveaxis(weight, 1, -1), (groups, channels // groups, -1))
    products = rows * matrices if channels == groups else rows @ matrices
    products = F.reshape(products, (batch, groups, *sizes, *window, width))
    for axis, (stride, gap) in enumerate(zip(sliding.strides, sliding.dilations, strict=True)):
        products = _by_output(products, 2 + axis, 2 + rank, stride, gap)
    y = F.moveaxis(F.sum(products, tuple(range(-rank, 0))), -1, 2)
    y = F.reshape(y, (batch, groups * width, *y.shape[3:]))
    columns = zip(sizes, sliding.strides, sliding.spans, extra, sliding.after, strict=True)
    ends = [(size - 1) * stride + span + more - cut for size, stride, span, more, cut in columns]
    before = [0, 0, *(-cut for cut in sliding.before)]
    return _with_bias(padded(y, before, [0, 0, *map(dims.subtract, ends, y.shape[2:])]), bias)


def _by_output(products: Tensor, axis: int, taps: int, stride: int, gap: int) -> Tensor:
    """Turns the inputs on `axis` into outputs, and the axis `taps` into a last one of their terms.

    Output `i * stride + r` has the terms `products[i - k * gap, k * stride + r]`.
    """
    if stride > 1 and gap > 1:
        spread = F.pad(F.expand_dims(products, taps + 1), {taps + 1: (0, gap - 1)})
        products, gap = F.flatten(spread, taps, taps + 1), 1
    window = int(products.shape[taps])
    count = -(-window // stride)
    reach = (count - 1) * gap
    terms = F.pad(products, {axis: (reach, reach), taps: (0, count * stride - window)})
    terms = F.reshape(terms, (*terms.shape[:taps], count, stride, *terms.shape[taps + 1 :]))
    terms = emit(ops.Windows((axis,), (count,), (1,), (gap,)), terms)
    pairs = F.moveaxis(F.flip(terms, taps), taps, -1)
    diagonal = F.flatten(pairs, -2)[..., :: count + 1]
    return F.flatten(F.moveaxis(diagonal, taps, axis + 1), axis, axis + 1)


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

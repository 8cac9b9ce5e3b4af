"""Convolutions over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.functional import views
from stagec.functional.arguments import one_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.indices import replace_axis
from stagec.onnx.converters.layout import padded
from stagec.onnx.converters.norms import per_channel
from stagec.onnx.converters.table import Table
from stagec.onnx.converters.windows import AUTO_PADS, Sliding, on_plane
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


@converts("Conv", since=1)
def conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sliding = Sliding.of(node, x, weight.shape[2:])
    return _with_bias(convolve(x, weight, sliding, node["group"]), bias)


@converts("ConvTranspose")
def conv_transpose(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution with mirrored filters, over the input with zeros between its elements."""
    sliding, groups = Sliding.as_written(node, weight.shape[2:]), node["group"]
    rank = len(sliding.window)
    extra = node["output_padding"] or [0] * rank
    sliding = _trimming(node, x, sliding, extra)
    before: list[Size] = [0, 0]
    after: list[Size] = [0, 0]
    for axis, (span, stride) in enumerate(zip(sliding.spans, sliding.strides, strict=True)):
        x = _spread(x, 2 + axis, stride)
        before.append(span - 1 - sliding.before[axis])
        after.append(span - stride - sliding.after[axis] + extra[axis])
    inputs, outputs, *window = weight.shape
    grouped = F.reshape(weight, (groups, inputs // groups, outputs, *window))
    filters = F.reshape(F.swapaxes(grouped, 1, 2), (groups * outputs, inputs // groups, *window))
    plain = sliding._replace(strides=(1,) * rank, before=(0,) * rank, after=(0,) * rank)
    mirrored = F.flip(filters, tuple(range(2, 2 + rank)))
    return _with_bias(convolve(padded(x, before, after), mirrored, plain, groups), bias)


def _trimming(node: OnnxNode, x: Tensor, sliding: Sliding, extra: Sequence[int]) -> Sliding:
    """`sliding` with what is cut from each side of the full output as its padding."""
    mode, wanted = one_of(node["auto_pad"], AUTO_PADS, "auto_pad"), node["output_shape"]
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


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """`x` with `stride - 1` zeros after each element along `axis`."""
    if stride == 1:
        return x
    wide = F.pad(F.expand_dims(x, axis + 1), {axis + 1: (0, stride - 1)})
    return F.reshape(wide, replace_axis(x.shape, axis, x.shape[axis] * stride))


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

"""Converters of convolutions and pools, over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.onnx.importer.converters.common import converts, per_channel
from stagec.onnx.importer.converters.dequantized import conv_of
from stagec.onnx.importer.converters.terms import traced_by_terms
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode, fixed_size

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def auto_pad(node: OnnxNode) -> str:
    """Some exporters write the default as an empty string."""
    return one_of(node["auto_pad"] or "NOTSET", _AUTO_PADS, "auto_pad")


class SlidingWindow(NamedTuple):
    """How the window of a convolution or a pool slides. Each field has an entry for each axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @staticmethod
    def as_written(node: OnnxNode, window: Sequence[Size]) -> SlidingWindow:
        """The window of a node, with its explicit `pads`."""
        rank = len(window)
        strides, dilations = (tuple(node[name] or [1] * rank) for name in ("strides", "dilations"))
        pads = tuple(node["pads"] or [0] * 2 * rank)
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise InvalidModelError(f"its strides, dilations and pads must fit {rank} spatial axes")
        if min(*strides, *dilations) < 1:
            raise InvalidModelError("its strides and dilations must be positive")
        sizes = tuple([fixed_size(node, size, "window") for size in window])
        return SlidingWindow(sizes, strides, dilations, pads[:rank], pads[rank:])

    @staticmethod
    def of(node: OnnxNode, x: Tensor, window: Sequence[Size]) -> SlidingWindow:
        """The window of a node, with the padding that `auto_pad` asks for."""
        if x.ndim != 2 + len(window) or not window:
            raise ShapeError(f"{x.type} does not have the {len(window)} spatial axes of the window")
        sliding = SlidingWindow.as_written(node, window)
        mode = auto_pad(node)
        if mode == "NOTSET":
            return sliding
        totals = [
            0 if mode == "VALID" else dims.maximum((-size) % step + span - step, 0)
            for size, step, span in zip(x.shape[2:], sliding.strides, sliding.spans, strict=True)
        ]
        return sliding.padded_by(totals, is_upper=mode == "SAME_UPPER")

    def fitted(self, weight: Tensor) -> Tensor:
        """Filters, with the numbers that this window has for their dynamic sizes."""
        return views.stretched(weight, (*weight.shape[:2], *self.window))

    def padded_by(self, totals: Sequence[Size], is_upper: bool) -> SlidingWindow:
        """With half of each total on each side. An odd element goes last if `is_upper`."""
        small = tuple(dims.floor_divide(total, 2) for total in totals)
        large = tuple(map(dims.subtract, totals, small))
        before, after = (small, large) if is_upper else (large, small)
        return self._replace(before=before, after=after)

    @property
    def movement(self) -> tuple[tuple[int, ...], tuple[int, ...], Shape, Shape]:
        """The attributes that every sliding op begins with."""
        return self.strides, self.dilations, self.before, self.after

    def convolution(self, groups: int) -> ops.Convolution | None:
        """The op that slides filters so, if there is one for this many axes."""
        kind = ops.CONVOLUTIONS.get(len(self.window))
        return kind(*self.movement, groups) if kind else None

    @property
    def spans(self) -> list[int]:
        """How far a window reaches with its dilation."""
        return [(n - 1) * gap + 1 for n, gap in zip(self.window, self.dilations, strict=True)]

    def transposed_sizes(self, sizes: Sequence[Size], extra: Sequence[int]) -> list[Size]:
        """The sizes of an image that has this many windows, and `extra` further elements."""
        columns = zip(sizes, self.strides, self.spans, extra, strict=True)
        return [(size - 1) * stride + span + more for size, stride, span, more in columns]

    def windows(self, x: Tensor, fill: float) -> Tensor:
        """All the windows of `x`, in the shape `[batch, channels, *positions, *window]`."""
        widths = [(0, 0), (0, 0), *zip(self.before, self.after, strict=True)]
        op = ops.Windows(tuple(range(2, x.ndim)), self.window, self.strides, self.dilations)
        return emit(op, F.pad(x, widths, constant_values=fill))


def convolve_by_matmul(x: Tensor, weight: Tensor, sliding: SlidingWindow, groups: int) -> Tensor:
    """A convolution of any rank, with the windows as columns, which is known as im2col."""
    rank, patches = len(sliding.window), sliding.windows(x, 0)
    batch, _, *positions = patches.shape[: 2 + rank]
    filters, terms = weight.shape[0], dims.product(weight.shape[1:])
    grouped = F.reshape(patches, (batch, groups, weight.shape[1], *patches.shape[2:]))
    order = (0, 1, 2, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank))
    columns = F.permute_dims(grouped, order)
    columns = F.reshape(columns, (batch, groups, terms, dims.product(positions)))
    product = F.reshape(weight, (groups, filters // groups, terms)) @ columns
    return F.reshape(product, (batch, filters, *positions))


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


@converts("Conv")
def conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sliding = SlidingWindow.of(node, x, weight.shape[2:])
    weight = sliding.fitted(weight)
    if x.dtype.is_float and (op := sliding.convolution(node["group"])):
        return _with_bias(conv_of(node, op, x, weight), bias)
    return _with_bias(convolve_by_matmul(x, weight, sliding, node["group"]), bias)


@converts("ConvTranspose")
def conv_transpose(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sliding = SlidingWindow.as_written(node, weight.shape[2:])
    weight, rank = sliding.fitted(weight), len(sliding.window)
    extra = node["output_padding"] or [0] * rank
    if len(extra) != rank or x.ndim != rank + 2:
        raise InvalidModelError(f"its input and output_padding must fit {rank} spatial axes")
    sliding = _with_output_cropping(node, x, sliding, extra)
    sliding = sliding._replace(after=tuple(map(dims.subtract, sliding.after, extra)))
    kind = ops.TRANSPOSED_CONVOLUTIONS.get(rank, ops.TransposedConvolution)
    op = kind(*sliding.movement, node["group"])
    if rank in ops.TRANSPOSED_CONVOLUTIONS:
        return _with_bias(emit(op, x, weight), bias)
    return _with_bias(traced_by_terms(op.decompose, x, weight), bias)  # The dialect lacks this op.


def _with_output_cropping(
    node: OnnxNode, x: Tensor, sliding: SlidingWindow, extra: Sequence[int]
) -> SlidingWindow:
    """`sliding` with what is cut from each side of the full output as its padding."""
    mode, wanted = auto_pad(node), node["output_shape"]
    if not wanted and not mode.startswith("SAME"):
        return sliding
    sizes, rank = x.shape[2:], x.ndim - 2
    outputs = wanted[-rank:] if wanted else list(map(dims.multiply, sizes, sliding.strides))
    full = sliding.transposed_sizes(sizes, extra)
    totals = [size - output for size, output in zip(full, outputs, strict=True)]
    trimmed = sliding.padded_by([dims.maximum(total, 0) for total in totals], mode == "SAME_UPPER")
    missing = (dims.minimum(total, 0) for total in totals)
    return trimmed._replace(after=tuple(map(dims.add, trimmed.after, missing)))


@converts("Col2Im")
def col2im(node: OnnxNode, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    """Adds each element of each window to its place in the padded image."""
    sizes = node.sizes(image, "image_shape")
    sliding = SlidingWindow.as_written(node, node.sizes(block, "block_shape"))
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


def _with_ceil_mode(node: OnnxNode, x: Tensor, sliding: SlidingWindow) -> SlidingWindow:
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


def _pool(x: Tensor, sliding: SlidingWindow, reducer: Literal["max", "sum"]) -> Tensor:
    if pool := ops.POOLS.get(len(sliding.window)):
        return emit(pool(*sliding.movement, reducer, sliding.window), x)
    patches = sliding.windows(x, x.dtype.lowest if reducer == "max" else 0)
    axes = tuple(range(x.ndim, patches.ndim))
    return views.without_axes(emit(ops.Reduce(reducer, axes), patches), axes)


@converts("MaxPool")
def max_pool(node: OnnxNode, x: Tensor) -> Any:
    sliding = _with_ceil_mode(node, x, SlidingWindow.of(node, x, node["kernel_shape"]))
    peaks = _pool(x, sliding, "max")
    if not node.wants(1):
        return peaks
    # The second output has the flat position of each maximum.
    spatial = range(2, x.ndim)
    order = [0, 1, *(reversed(spatial) if node["storage_order"] else spatial)]
    places = F.permute_dims(F.reshape(F.arange(x.size), [x.shape[axis] for axis in order]), order)
    shape = (*peaks.shape, math.prod(sliding.window))
    values = F.reshape(sliding.windows(x, x.dtype.lowest), shape)
    places = F.reshape(sliding.windows(places, -1), shape)
    is_nan, is_inside = values != values, places >= 0
    wins = ((values == peaks[..., None]) | is_nan) & is_inside
    return peaks, F.take_along_axis(places, F.argmax(wins, -1, keepdims=True), -1)[..., 0]


@converts("AveragePool")
def average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    written = SlidingWindow.of(node, x, node["kernel_shape"])
    sliding = _with_ceil_mode(node, x, written)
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
    sliding = _with_ceil_mode(node, x, SlidingWindow.of(node, x, node["kernel_shape"]))
    return F.pow(_pool(F.abs(x) ** node["p"], sliding, "sum"), 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    axes = tuple(range(2, x.ndim))
    if node.op_type == "GlobalLpPool":
        return F.pow(F.sum(F.abs(x) ** node["p"], axes, keepdims=True), 1 / node["p"])
    return (F.max if node.op_type == "GlobalMaxPool" else F.mean)(x, axes, keepdims=True)


@converts("MaxUnpool")
def max_unpool(node: OnnxNode, x: Tensor, places: Tensor, shape: Tensor | None = None) -> Tensor:
    window, strides, _, before, after = SlidingWindow.as_written(node, node["kernel_shape"])
    columns = zip(x.shape[2:], window, strides, before, after, strict=True)
    image = [(size - 1) * step + span - first - last for size, span, step, first, last in columns]
    sizes = [*x.shape[:2], *image] if shape is None else node.sizes(shape, "output_shape")
    blank = F.zeros((dims.product(sizes),), dtype=x.dtype)
    return F.reshape(emit(ops.Scatter(0, "replace"), blank, x, places), sizes)

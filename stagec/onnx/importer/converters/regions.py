"""Converters of the ops that read an image in regions, or at offsets, which are data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.masks import true_positions
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts, padded_with_none, per_channel
from stagec.onnx.importer.converters.convolution import SlidingWindow
from stagec.onnx.importer.node import OnnxNode


class _Tap(NamedTuple):
    """An element that a sample reads along one axis."""

    place: Tensor
    weight: Tensor
    is_inside: Tensor


def _taps(at: Tensor, size: Size) -> list[_Tap]:
    """The two elements around each position."""
    low = F.floor(at)
    return [
        _Tap(F.clip(F.astype(x, DType.int64), 0, size - 1), weight, (x >= 0) & (x < size))
        for x, weight in ((low, 1 - (at - low)), (low + 1, at - low))
    ]


def _weighted_corners(
    image: Tensor, leading: Sequence[Tensor], axes: Sequence[Sequence[_Tap]]
) -> Iterator[Tensor]:
    """Each choice of a tap on every axis, weighted, from an image whose channels are last.

    A weight of 0 would not hide an infinite element, so one outside the image is replaced.
    """
    for corner in itertools.product(*axes):
        indices, weights, insides = zip(*corner, strict=True)
        element = emit(ops.Gather(0), image, *leading, *indices)
        weighted = element * reduce(F.multiply, weights)[..., None]
        yield F.where(reduce(F.logical_and, insides)[..., None], weighted, 0)


def _bin_taps(start: Tensor, width: Tensor, bins: int, samples: Size, size: Size) -> list[_Tap]:
    """The taps of `[regions, bins, samples]` along one axis. Each bin has this `width`."""
    start, width = start[:, None, None], width[:, None, None]
    bin, sample = (convert(n, start.dtype) for n in (views.positions(bins, 1), F.arange(samples)))
    at = start + bin * width + (sample + 0.5) * width / samples
    return _taps(F.where((at >= -1) & (at <= size), F.clip(at, 0, size - 1), size), size)


@converts("RoiAlign")
def roi_align(node: OnnxNode, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    """As ONNX has it, the "max" of a sample is that of its four weighted taps.

    Without a `sampling_ratio`, a bin has a sample for each pixel. A loop then takes the regions
    that have equally many together.
    """
    modes, bins = ("output_half_pixel", "half_pixel"), (node["output_height"], node["output_width"])
    mode = one_of(node.get("coordinate_transformation_mode", modes[0]), modes, "the mode")
    is_mean = one_of(node["mode"], ("avg", "max"), "mode") == "avg"
    ends = convert(regions, x.dtype) * node["spatial_scale"] - (0.5 if mode == "half_pixel" else 0)
    starts, extents = F.flip(ends[:, :2], axis=1), F.flip(ends[:, 2:] - ends[:, :2], axis=1)
    extents = extents if mode == "half_pixel" else F.maximum(extents, 1)
    widths = extents / F.asarray(bins, dtype=x.dtype)
    pixels, images = F.moveaxis(x, 1, -1), views.flattened(images)

    def pooled(chosen: Any, samples: Sequence[Size]) -> Tensor:
        rows, columns = (
            _bin_taps(starts[chosen, i], widths[chosen, i], bins[i], samples[i], x.shape[2 + i])
            for i in range(2)
        )
        axes = [
            [_Tap(*(part[..., None, None] for part in tap)) for tap in rows],
            [_Tap(*(part[:, None, None] for part in tap)) for tap in columns],
        ]
        terms = _weighted_corners(pixels, [images[chosen][:, None, None, None, None]], axes)
        combine, pool = (F.add, F.mean) if is_mean else (F.maximum, F.max)
        return pool(reduce(combine, terms), (2, 4))

    if node["sampling_ratio"] > 0:
        return F.moveaxis(pooled(slice(None), [node["sampling_ratio"]] * 2), -1, 1)
    counts, pixels = F.astype(F.ceil(widths), DType.int64), emit(ops.Stored(), pixels)

    def pool_alike(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        is_left, y = state
        own = counts[F.argmax(is_left)]
        is_alike = F.all(counts == own, 1)
        chosen = true_positions(is_alike)
        samples = [read_size(own[i] - 1) + 1 for i in range(2)]
        return is_left & ~is_alike, emit(ops.Scatter(), y, pooled(chosen, samples), chosen)

    start = F.all(counts > 0, 1), F.zeros((regions.shape[0], *bins, x.shape[1]), dtype=x.dtype)
    return F.moveaxis(F.while_loop(lambda state: F.any(state[0]), pool_alike, start)[1], -1, 1)


def _bin_pixels(first: Tensor, last: Tensor, bins: int, size: Size) -> tuple[Tensor, Tensor]:
    """The `[regions, bins, pixels]` along one axis, and which bins have any.

    A narrow bin repeats its last pixel, up to the width of the widest.
    """
    first, numbers = first[:, None], convert(views.positions(bins), first.dtype)
    width = F.maximum(last[:, None] - first + 1, 1) / bins
    start, stop = (
        F.astype(F.clip(first + edge, 0, size), DType.int64)
        for edge in (F.floor(numbers * width), F.ceil((numbers + 1) * width))
    )
    widest = emit(ops.Reduce("max", (0, 1)), stop - start)[0, 0]
    steps = views.positions(read_size(F.maximum(widest, 1) - 1) + 1)
    places = F.minimum(start[..., None] + steps, stop[..., None] - 1)
    return F.clip(places, 0, size - 1), start < stop


@converts("MaxRoiPool")
def max_roi_pool(node: OnnxNode, x: Tensor, regions: Tensor) -> Tensor:
    scaled = regions[:, 1:] * node["spatial_scale"]
    whole = F.trunc(scaled)
    ends = whole + F.trunc(2 * (scaled - whole))  # A half is rounded away from zero.
    (rows, has_rows), (columns, has_columns) = (
        _bin_pixels(ends[:, 1 - i], ends[:, 3 - i], bins, x.shape[2 + i])
        for i, bins in enumerate(node["pooled_shape"])
    )
    images = F.astype(regions[:, 0], DType.int64)[:, None, None, None, None]
    pixels = F.moveaxis(x, 1, -1)[images, rows[..., None, None], columns[:, None, None]]
    is_filled = has_rows[:, :, None, None] & has_columns[:, None, :, None]
    return F.moveaxis(F.where(is_filled, F.max(pixels, (2, 4)), 0), -1, 1)


@converts("DeformConv")
def deform_conv(node: OnnxNode, x: Tensor, weight: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    """Samples each window into a row, and multiplies those by the filters."""
    bias, mask = padded_with_none(rest, 2)
    (batch, channels, *sizes), (filters, depth, *window) = x.shape, weight.shape
    sliding, rank = SlidingWindow.as_written(node, window), len(sizes)
    groups, parts, taps = node["group"], node["offset_group"], dims.product(window)
    columns = zip(sizes, sliding.before, sliding.after, sliding.spans, sliding.strides, strict=True)
    outputs = [(n + first + last - span) // step + 1 for n, first, last, span, step in columns]

    def by_sample(values: Tensor, *trailing: int) -> Tensor:
        """As `[batch, *outputs, *window, parts, *trailing]`."""
        split = F.reshape(values, (batch, parts, *window, *trailing, *outputs))
        ends = range(split.ndim - rank, split.ndim)
        return F.permute_dims(split, (0, *ends, *range(2, 2 + rank), 1, *range(2 + rank, ends[0])))

    shifts, axes = by_sample(offsets, rank), []
    for i, size in enumerate(sizes):
        starts = views.positions(outputs[i], 2 * rank - i) * sliding.strides[i] - sliding.before[i]
        places = starts + views.positions(window[i], rank - i) * sliding.dilations[i]
        axes.append(_taps(convert(places, x.dtype) + shifts[..., i], size))
    image = F.moveaxis(F.reshape(x, (batch, parts, channels // parts, *sizes)), 2, -1)
    leading = views.positions(batch, 2 * rank + 1), views.positions(parts)
    samples = reduce(F.add, _weighted_corners(emit(ops.Stored(), image), leading, axes))
    samples = samples if mask is None else samples * by_sample(mask)[..., None]
    count = batch * dims.product(outputs)
    rows = F.moveaxis(F.reshape(emit(ops.Stored(), samples), (count, taps, groups, depth)), 2, 0)
    matrices = F.reshape(weight, (groups, filters // groups, depth, taps)).mT
    matrices = F.reshape(matrices, (groups, filters // groups, taps * depth)).mT
    products = F.reshape(rows, (groups, count, taps * depth)) @ matrices
    y = F.moveaxis(F.reshape(F.moveaxis(products, 0, 1), (batch, *outputs, filters)), -1, 1)
    return y if bias is None else y + per_channel(bias, y)

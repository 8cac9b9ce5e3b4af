"""Sampling an image at positions that are data."""

from __future__ import annotations

import itertools
from functools import reduce

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.functional import views
from stagec.functional.arguments import one_of
from stagec.functional.promotion import convert
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.converters.resize import blending_dtype, cubic
from stagec.onnx.converters.table import Table
from stagec.onnx.node import OnnxNode

converts = Table()

_MODES = ("nearest", "linear", "bilinear", "cubic", "bicubic")
#: Each spatial axis multiplies the number of taps.
_MOST_AXES = 6


def _held(node: OnnxNode, at: Tensor, size: Size) -> Tensor:
    """Positions, moved into the image as `padding_mode` says."""
    mode = one_of(node["padding_mode"], ("zeros", "border", "reflection"), "padding_mode")
    last = F.asarray(size - 1, dtype=at.dtype)
    if mode == "reflection":
        low, span = (0.0, last) if node["align_corners"] else (-0.5, last + 1)
        at = F.where(span > 0, span - F.abs((at - low) % (2 * span) - span) + low, 0)
    return at if mode == "zeros" else F.clip(at, 0, last)


def _taps(node: OnnxNode, grid: Tensor, size: Size) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of each tap along one axis. A tap outside the image weighs 0."""
    mode = one_of(node["mode"], _MODES, "mode")
    at = (grid + 1) / 2 * (size - 1) if node["align_corners"] else ((grid + 1) * size - 1) / 2
    if mode == "nearest":
        taps = [(F.round(_held(node, at, size)), F.ones_like(at))]
    elif mode.endswith("linear"):
        at = _held(node, at, size)
        taps = [(F.floor(at) + i, 1 - F.abs(F.floor(at) + i - at)) for i in (0, 1)]
    else:
        places = [F.floor(at) + i for i in range(-1, 3)]
        taps = [(_held(node, place, size), cubic(F.abs(place - at), -0.75)) for place in places]
    return [
        (
            F.clip(F.astype(place, DType.int64), 0, size - 1),
            F.where((place >= 0) & (place < size), weight, 0),
        )
        for place, weight in taps
    ]


@converts("GridSample")
def grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    if x.ndim > _MOST_AXES:
        raise UnsupportedError(f"it samples an image of over {_MOST_AXES} axes")
    wide = blending_dtype(x)
    image, grid = F.moveaxis(convert(x, wide), 1, -1), convert(grid, wide)
    rows = views.positions(x.shape[0], x.ndim - 2)
    axes = [_taps(node, grid[..., -1 - i], size) for i, size in enumerate(x.shape[2:])]
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        terms.append(
            emit(ops.Gather(0), image, rows, *indices) * reduce(F.multiply, weights)[..., None]
        )
    return convert(F.moveaxis(reduce(F.add, terms), -1, 1), x.dtype)


def _region_taps(
    node: OnnxNode, ends: Tensor, bins: int, size: Size
) -> list[tuple[Tensor, Tensor]]:
    """The two taps of `[regions, bins, samples]` along one axis, from `[regions, 2]` ends."""
    modes, samples = ("output_half_pixel", "half_pixel"), node["sampling_ratio"]
    mode = one_of(node.get("coordinate_transformation_mode", modes[0]), modes, "the mode")
    ends = ends * node["spatial_scale"] - (0.5 if mode == "half_pixel" else 0)
    start, extent = ends[:, 0, None, None], (ends[:, 1] - ends[:, 0])[:, None, None]
    width = (extent if mode == "half_pixel" else F.maximum(extent, 1)) / bins
    bin, sample = (convert(n, ends.dtype) for n in (views.positions(bins, 1), F.arange(samples)))
    at = start + bin * width + (sample + 0.5) * width / samples
    is_near, at = (at >= -1) & (at <= size), F.clip(at, 0, size - 1)
    low, share = F.astype(at, DType.int64), at - F.floor(at)
    return [
        (F.clip(low + i, 0, size - 1), F.where(is_near, weight, 0))
        for i, weight in enumerate([1 - share, share])
    ]


@converts("RoiAlign", since=10)
def pool_regions(node: OnnxNode, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    """As ONNX has it, the "max" of a sample is that of its four weighted taps."""
    if node["sampling_ratio"] <= 0:
        raise UnsupportedError("without a sampling_ratio, its number of samples depends on data")
    (_, _, height, width), wide = x.shape, x.dtype.widened
    image, regions = F.moveaxis(convert(x, wide), 1, -1), convert(regions, wide)
    rows = _region_taps(node, regions[:, 1::2], node["output_height"], height)
    columns = _region_taps(node, regions[:, ::2], node["output_width"], width)
    owners, terms = F.reshape(images, (images.size, 1, 1, 1, 1)), []
    for (row, down), (column, across) in itertools.product(rows, columns):
        taps = emit(ops.Gather(0), image, owners, row[..., None, None], column[:, None, None])
        terms.append(taps * (down[..., None, None] * across[:, None, None])[..., None])
    is_mean = one_of(node["mode"], ("avg", "max"), "mode") == "avg"
    join, fold = (F.add, F.mean) if is_mean else (F.maximum, F.max)
    return convert(F.moveaxis(fold(reduce(join, terms), (2, 4)), -1, 1), x.dtype)

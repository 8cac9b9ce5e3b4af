"""Sampling an image at positions that are data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.promotion import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.resize import blending_dtype, cubic
from stagec.onnx.importer.converters.table import Table
from stagec.onnx.importer.node import OnnxNode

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


class _Tap(NamedTuple):
    """An element that a sample reads along one axis."""

    place: Tensor
    weight: Tensor
    is_inside: Tensor


def _tap(place: Tensor, weight: Tensor, size: Size) -> _Tap:
    index = F.clip(F.astype(place, DType.int64), 0, size - 1)
    return _Tap(index, weight, (place >= 0) & (place < size))


def _corners(image: Tensor, owners: Tensor, axes: Sequence[Sequence[_Tap]]) -> Iterator[Tensor]:
    """Each choice of a tap on every axis, weighed, from an image whose channels are last.

    A weight of 0 would not hide an infinite element, so one outside the image is replaced.
    """
    for corner in itertools.product(*axes):
        indices, weights, insides = zip(*corner, strict=True)
        element = emit(ops.Gather(0), image, owners, *indices)
        weighed = element * reduce(F.multiply, weights)[..., None]
        yield F.where(reduce(F.logical_and, insides)[..., None], weighed, 0)


def _grid_taps(node: OnnxNode, grid: Tensor, size: Size) -> list[_Tap]:
    mode = one_of(node["mode"], _MODES, "mode")
    at = (grid + 1) / 2 * (size - 1) if node["align_corners"] else ((grid + 1) * size - 1) / 2
    if mode == "nearest":
        return [_tap(F.round(_held(node, at, size)), F.ones_like(at), size)]
    if mode.endswith("linear"):
        at = _held(node, at, size)
        return [_tap(F.floor(at) + i, 1 - F.abs(F.floor(at) + i - at), size) for i in (0, 1)]
    places = [F.floor(at) + i for i in range(-1, 3)]
    return [_tap(_held(node, x, size), cubic(F.abs(x - at), -0.75), size) for x in places]


@converts("GridSample")
def grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    if x.ndim > _MOST_AXES:
        raise UnsupportedError(f"it samples an image of over {_MOST_AXES} axes")
    wide = blending_dtype(x)
    image, grid = F.moveaxis(convert(x, wide), 1, -1), convert(grid, wide)
    rows = views.positions(x.shape[0], x.ndim - 2)
    axes = [_grid_taps(node, grid[..., -1 - i], size) for i, size in enumerate(x.shape[2:])]
    return convert(F.moveaxis(reduce(F.add, _corners(image, rows, axes)), -1, 1), x.dtype)


@converts("AffineGrid")
def affine_grid(node: OnnxNode, theta: Tensor, size: Tensor) -> Tensor:
    """ONNX's function body counts the positions with floats, so it needs fixed sizes."""
    sizes = node.sizes(size, "size")[2:]
    matrices = F.reshape(theta, (theta.shape[0], *[1] * len(sizes), len(sizes), len(sizes) + 1))
    grid = matrices[..., -1]
    for column, count in enumerate(reversed(sizes)):
        doubled = convert(views.positions(count, column + 1) * 2 - (count - 1), theta.dtype)
        span = dims.maximum(count - 1, 1) if node["align_corners"] else count
        grid = grid + matrices[..., column] * (doubled / span)
    return grid


def _region_taps(node: OnnxNode, ends: Tensor, bins: int, size: Size) -> list[_Tap]:
    """The two taps of `[regions, bins, samples]` along one axis, from `[regions, 2]` ends."""
    modes, samples = ("output_half_pixel", "half_pixel"), node["sampling_ratio"]
    mode = one_of(node.get("coordinate_transformation_mode", modes[0]), modes, "the mode")
    ends = ends * node["spatial_scale"] - (0.5 if mode == "half_pixel" else 0)
    start, extent = ends[:, 0, None, None], (ends[:, 1] - ends[:, 0])[:, None, None]
    width = (extent if mode == "half_pixel" else F.maximum(extent, 1)) / bins
    bin, sample = (convert(n, ends.dtype) for n in (views.positions(bins, 1), F.arange(samples)))
    at = start + bin * width + (sample + 0.5) * width / samples
    at = F.where((at >= -1) & (at <= size), F.clip(at, 0, size - 1), size)
    low = F.floor(at)
    return [_tap(low, 1 - (at - low), size), _tap(low + 1, at - low, size)]


@converts("RoiAlign")
def pool_regions(node: OnnxNode, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    """As ONNX has it, the "max" of a sample is that of its four weighted taps."""
    if node["sampling_ratio"] <= 0:
        raise UnsupportedError("without a sampling_ratio, its number of samples depends on data")
    _, _, height, width = x.shape
    regions = convert(regions, x.dtype)
    rows = _region_taps(node, regions[:, 1::2], node["output_height"], height)
    columns = _region_taps(node, regions[:, ::2], node["output_width"], width)
    axes = [
        [_Tap(*(part[..., None, None] for part in tap)) for tap in rows],
        [_Tap(*(part[:, None, None] for part in tap)) for tap in columns],
    ]
    terms = _corners(F.moveaxis(x, 1, -1), F.reshape(images, (images.size, 1, 1, 1, 1)), axes)
    is_mean = one_of(node["mode"], ("avg", "max"), "mode") == "avg"
    join, fold = (F.add, F.mean) if is_mean else (F.maximum, F.max)
    return F.moveaxis(fold(reduce(join, terms), (2, 4)), -1, 1)

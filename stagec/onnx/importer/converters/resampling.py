"""Converters of the ops that resize an image, or sample it at positions that are data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, get_args

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.resampling import resized
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.samplers import Coordinates, ResizedAxis, Rounding
from stagec.onnx.importer.converters.common import as_float, converts, padded_with_none
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.size_arithmetic import floor_of_product


def _by_scales(x: Tensor, numbers: Sequence[int], scales: Sequence[float]) -> list[ResizedAxis]:
    axes = []
    for number, scale in zip(numbers, scales, strict=True):
        if not 0 < scale < math.inf:
            raise InvalidModelError(f"its scales must be positive and finite, not {scale}")
        old = x.shape[number]
        axes.append(ResizedAxis(number, old, floor_of_product(old, np.float32(scale)), scale))
    return axes


def _axes(
    node: OnnxNode, x: Tensor, scales: Tensor | None, sizes: Tensor | None
) -> list[ResizedAxis]:
    numbers = [as_axis(axis, x.ndim) for axis in node["axes"] or range(x.ndim)]
    if sizes is None or sizes.size == 0:
        if scales is None:
            raise InvalidModelError("it needs scales or sizes")
        return _by_scales(x, numbers, node.numbers(scales, "scales"))
    policies = ("stretch", "not_larger", "not_smaller")
    policy = one_of(node.get("keep_aspect_ratio_policy", "stretch"), policies, "the policy")
    olds, news = [x.shape[axis] for axis in numbers], node.sizes(sizes, "sizes")
    if policy == "stretch":
        return [ResizedAxis(*column, None) for column in zip(numbers, olds, news, strict=True)]
    if not all(isinstance(size, int) for size in olds + news):
        raise UnsupportedError("it keeps the aspect ratio of dynamic sizes; fix them with dims=")
    ratios = (np.float32(int(new) / int(old)) for new, old in zip(news, olds, strict=True))
    scale = (min if policy == "not_larger" else max)(ratios)
    return [
        ResizedAxis(number, old, int(float(scale * int(old)) + 0.5), float(scale))
        for number, old in zip(numbers, olds, strict=True)
    ]


def _attributes(node: OnnxNode, axes: Sequence[ResizedAxis]) -> dict[str, Any]:
    """Those of the op. Before opset 11, an axis that shrinks rounds up, and any other down."""
    rounding = node["nearest_mode"] or "ceil_if_shrinking"
    return {
        "axes": tuple(axis.number for axis in axes),
        "sizes": tuple(axis.new for axis in axes),
        "scales": tuple(float(axis.scale) for axis in axes if axis.scale is not None),
        "mode": one_of(node["mode"], ("nearest", "linear", "cubic"), "mode"),
        "rounding": one_of(rounding, get_args(Rounding), "nearest_mode"),
        "cubic_coefficient": float(node.get("cubic_coeff_a", ops.Resize.cubic_coefficient)),
        "antialias": bool(node["antialias"]),
        "excludes_outside": bool(node["exclude_outside"]),
    }


def _resample(node: OnnxNode, x: Tensor, axes: Sequence[ResizedAxis]) -> Tensor:
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    if mode not in get_args(Coordinates):
        raise InvalidModelError(f"{mode!r} is no coordinate_transformation_mode")
    changed = [axis for axis in axes if axis.old != axis.new or axis.scale not in (None, 1)]
    return resized(ops.Resize(coordinates=mode, **_attributes(node, changed)), x)


@converts("Resize")
def resize(node: OnnxNode, x: Tensor, *inputs: Tensor) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, *inputs)
    region, scales, sizes = padded_with_none(inputs, 3)
    axes = _axes(node, x, scales, sizes)
    if node["coordinate_transformation_mode"] != "tf_crop_and_resize":
        return _resample(node, x, axes)
    if region is None:
        region = F.repeat(F.asarray([0.0, 1.0]), len(axes))
    op = ops.CropAndResize(fill=float(node["extrapolation_value"]), **_attributes(node, axes))
    return resized(op, x, F.reshape(region, (2, len(axes))))


@converts("Upsample")
def upsample(node: OnnxNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """The older form of `Resize`."""
    factors = node["scales"] if scales is None else node.numbers(scales, "scales")
    return _resample(node, x, _by_scales(x, range(x.ndim), factors))


@converts("GridSample")
def grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    modes = ("nearest", "linear", "bilinear", "cubic", "bicubic")
    mode: Any = one_of(node["mode"], modes, "mode").removeprefix("bi")
    padding: Any = one_of(node["padding_mode"], ("zeros", "border", "reflection"), "padding_mode")
    image = as_float(x)
    op = ops.GridSample(mode, padding, bool(node["align_corners"]))
    return convert(emit(op, image, convert(grid, image.dtype)), x.dtype)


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


class _Tap(NamedTuple):
    """An element that a sample reads along one axis."""

    place: Tensor
    weight: Tensor
    is_inside: Tensor


def _tap(place: Tensor, weight: Tensor, size: Size) -> _Tap:
    index = F.clip(F.astype(place, DType.int64), 0, size - 1)
    return _Tap(index, weight, (place >= 0) & (place < size))


def _weighted_corners(
    image: Tensor, batch_indices: Tensor, axes: Sequence[Sequence[_Tap]]
) -> Iterator[Tensor]:
    """Each choice of a tap on every axis, weighted, from an image whose channels are last.

    A weight of 0 would not hide an infinite element, so one outside the image is replaced.
    """
    for corner in itertools.product(*axes):
        indices, weights, insides = zip(*corner, strict=True)
        element = emit(ops.Gather(0), image, batch_indices, *indices)
        weighted = element * reduce(F.multiply, weights)[..., None]
        yield F.where(reduce(F.logical_and, insides)[..., None], weighted, 0)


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
def roi_align(node: OnnxNode, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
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
    terms = _weighted_corners(F.moveaxis(x, 1, -1), images.reshape(images.size, 1, 1, 1, 1), axes)
    is_mean = one_of(node["mode"], ("avg", "max"), "mode") == "avg"
    combine, pool = (F.add, F.mean) if is_mean else (F.maximum, F.max)
    return F.moveaxis(pool(reduce(combine, terms), (2, 4)), -1, 1)

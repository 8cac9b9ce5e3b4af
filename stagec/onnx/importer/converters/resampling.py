"""Converters of the ops that resize an image, or sample it at positions that are data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import along_axis, as_float, converts, padded_with_none
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.size_arithmetic import floor_of_product

#: A position that lies this close to a half counts as one, as in ONNX Runtime.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: F.where(x - F.floor(x) <= 0.5 + _TIE, F.floor(x), F.ceil(x)),
    "round_prefer_ceil": lambda x: F.where(x - F.floor(x) < 0.5 - _TIE, F.floor(x), F.ceil(x)),
    "floor": F.floor,
    "ceil": F.ceil,
}
#: Up to this many taps are added one by one, which leaves the op elementwise.
_FEW_TAPS = 4


class _Axis(NamedTuple):
    """One axis goes from `old` to `new` elements. Without a `scale`, their ratio is the scale."""

    number: int
    old: Size
    new: Size
    scale: float | None
    #: The part of the axis that is kept, for "tf_crop_and_resize".
    region: tuple[Any, Any] = (0.0, 1.0)


def _by_scales(x: Tensor, numbers: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    axes = []
    for number, scale in zip(numbers, scales, strict=True):
        if not 0 < scale < math.inf:
            raise InvalidModelError(f"its scales must be positive and finite, not {scale}")
        old = x.shape[number]
        axes.append(_Axis(number, old, floor_of_product(old, np.float32(scale)), scale))
    return axes


def _axes(node: OnnxNode, x: Tensor, scales: Tensor | None, sizes: Tensor | None) -> list[_Axis]:
    numbers = [as_axis(axis, x.ndim) for axis in node["axes"] or range(x.ndim)]
    if sizes is None or sizes.size == 0:
        if scales is None:
            raise InvalidModelError("it needs scales or sizes")
        return _by_scales(x, numbers, node.numbers(scales, "scales"))
    policies = ("stretch", "not_larger", "not_smaller")
    policy = one_of(node.get("keep_aspect_ratio_policy", "stretch"), policies, "the policy")
    olds, news = [x.shape[axis] for axis in numbers], node.sizes(sizes, "sizes")
    if policy == "stretch":
        return [_Axis(*column, None) for column in zip(numbers, olds, news, strict=True)]
    if not all(isinstance(size, int) for size in olds + news):
        raise UnsupportedError("it keeps the aspect ratio of dynamic sizes; fix them with dims=")
    ratios = (np.float32(int(new) / int(old)) for new, old in zip(news, olds, strict=True))
    scale = (min if policy == "not_larger" else max)(ratios)
    return [
        _Axis(number, old, int(float(scale * int(old)) + 0.5), float(scale))
        for number, old in zip(numbers, olds, strict=True)
    ]


def _source_positions(mode: str, axis: _Axis, dtype: DType) -> Tensor:
    """Where in the input each element of the output lies.

    A scale of 1/3 is stored a little too large, and only the rounding of float32 takes 1 back to 3.
    So the steps, and their order, are those that runtimes take.
    """
    at = F.astype(views.positions(axis.new), dtype)
    old, new = F.asarray(axis.old, dtype=dtype), F.asarray(axis.new, dtype=dtype)
    scale = new / old if axis.scale is None else axis.scale
    match mode:
        case "half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (old * scale))
            exact = (convert(at, DType.float64) + 0.5) / scale
            return convert(offset + exact - 0.5, dtype)
        case "pytorch_half_pixel":
            return F.where(new > 1, (at + 0.5) / scale - 0.5, 0)
        case "align_corners":
            return F.where(new > 1, at * (old - 1) / (new - 1), 0)
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = (convert(side, dtype) for side in axis.region)
            along = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            return F.where(new > 1, along, (start + end) / 2 * (old - 1))
    raise InvalidModelError(f"{mode!r} is no coordinate_transformation_mode")


def _cubic_weight(distance: Tensor, a: float) -> Tensor:
    """The weight of a tap in Keys's cubic convolution."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return F.where(distance <= 1, near, F.where(distance < 2, far, 0))


def _pick(x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    inside = F.clip(F.astype(places, DType.int64), 0, axis.old - 1)
    return F.take(x, inside, axis=axis.number)


def _nearest(node: OnnxNode, axis: _Axis, sources: Tensor) -> Tensor:
    """Before opset 11, an axis that shrinks rounds up, and any other down."""
    if rounding := node["nearest_mode"]:
        return _ROUNDINGS[one_of(rounding, [*_ROUNDINGS], "nearest_mode")](sources)
    shrinks = F.less(axis.new, axis.old) if axis.scale is None else axis.scale < 1
    return F.where(shrinks, F.ceil(sources), F.floor(sources))


def _interpolate(node: OnnxNode, x: Tensor, axis: _Axis, sources: Tensor) -> Tensor:
    is_cubic, shrink = node["mode"] == "cubic", 1.0
    if node["antialias"]:
        if axis.scale is None and not (isinstance(axis.old, int) and isinstance(axis.new, int)):
            raise UnsupportedError("it smooths by a ratio of dynamic sizes; fix them with dims=")
        shrink = min(axis.scale or int(axis.new) / int(axis.old), 1)
    reach = math.ceil((1 + is_cubic) / shrink)
    places = F.floor(sources)[:, None] + (F.arange(2 * reach) + (1 - reach))
    distances = F.abs(places - sources[:, None]) * shrink
    if is_cubic:
        weights = _cubic_weight(distances, node["cubic_coeff_a"])
    else:
        weights = F.maximum(1 - distances, 0)
    if node["exclude_outside"]:
        weights = F.where((places >= 0) & (places < axis.old), weights, 0)
    if node["exclude_outside"] or shrink < 1:
        weights = weights / F.sum(weights, 1, keepdims=True)
    trailing = [1] * (x.ndim - 1 - axis.number)
    weights = F.reshape(convert(weights, x.dtype), (*weights.shape, *trailing))

    def weighted(taps: int | slice) -> Tensor:
        """A tap without weight adds nothing, even if it is infinite."""
        weight = weights[:, taps]
        return F.where(weight == 0, 0, _pick(x, axis, places[:, taps]) * weight)

    if 2 * reach > _FEW_TAPS:
        return F.sum(weighted(slice(None)), axis.number + 1)
    return reduce(F.add, map(weighted, range(2 * reach)))


def _resample(node: OnnxNode, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    is_nearest = one_of(node["mode"], ("nearest", "linear", "cubic"), "mode") == "nearest"
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    is_crop = mode == "tf_crop_and_resize"
    dtype = DType.float64 if x.dtype is DType.float64 and not is_nearest else DType.float32
    y = x if is_nearest else as_float(x)
    outside = []
    changes = reduce(F.logical_or, (F.not_equal(axis.old, axis.new) for axis in axes))
    for axis in axes:
        if axis.old == axis.new and axis.scale in (None, 1) and not is_crop:
            continue
        sources = _source_positions(mode, axis, dtype)
        if not is_crop:
            # A node that changes no size copies its input. With `antialias`, each such axis does.
            is_resized = F.not_equal(axis.old, axis.new) if node["antialias"] else changes
            sources = F.where(is_resized, sources, F.arange(axis.new))
        if is_nearest:
            y = _pick(y, axis, _nearest(node, axis, sources))
        else:
            y = _interpolate(node, y, axis, sources)
        beyond = (sources < 0) | (sources > axis.old - 1)
        outside.append(along_axis(beyond, axis.number, x))
    if is_crop:
        y = F.where(reduce(F.logical_or, outside), node["extrapolation_value"], y)
    return convert(y if x.dtype.is_float or is_nearest else F.round(y), x.dtype)


@converts("Resize")
def resize(node: OnnxNode, x: Tensor, *inputs: Tensor) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, *inputs)
    region, scales, sizes = padded_with_none(inputs, 3)
    axes = _axes(node, x, scales, sizes)
    if node["coordinate_transformation_mode"] == "tf_crop_and_resize" and region is not None:
        ends = F.reshape(region, (2, len(axes)))
        axes = [axis._replace(region=(ends[0, i], ends[1, i])) for i, axis in enumerate(axes)]
    return _resample(node, x, axes)


@converts("Upsample")
def upsample(node: OnnxNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """The older form of `Resize`."""
    factors = node["scales"] if scales is None else node.numbers(scales, "scales")
    return _resample(node, x, _by_scales(x, range(x.ndim), factors))


_MODES = ("nearest", "linear", "bilinear", "cubic", "bicubic")
#: Each spatial axis multiplies the number of taps.
_MOST_AXES = 6


def _with_padding_mode(node: OnnxNode, at: Tensor, size: Size) -> Tensor:
    """Positions, moved into the image as `padding_mode` says."""
    mode = one_of(node["padding_mode"], ("zeros", "border", "reflection"), "padding_mode")
    last = F.asarray(size - 1, dtype=at.dtype)
    if mode == "reflection":
        low, span = (0.0, last) if node["align_corners"] else (-0.5, last + 1)
        reflected = span - F.abs((at - low) % (2 * span) - span)
        at = F.where(span > 0, reflected + low, 0)
    return at if mode == "zeros" else F.clip(at, 0, last)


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


def _grid_taps(node: OnnxNode, grid: Tensor, size: Size) -> list[_Tap]:
    mode = one_of(node["mode"], _MODES, "mode")
    # The grid runs from -1 to 1, over the centers or over the edges of the outermost elements.
    at = (grid + 1) / 2 * (size - 1) if node["align_corners"] else ((grid + 1) * size - 1) / 2
    if mode == "nearest":
        return [_tap(F.round(_with_padding_mode(node, at, size)), F.ones_like(at), size)]
    if mode.endswith("linear"):
        at = _with_padding_mode(node, at, size)
        return [_tap(F.floor(at) + i, 1 - F.abs(F.floor(at) + i - at), size) for i in (0, 1)]
    places = [F.floor(at) + i for i in range(-1, 3)]
    return [
        _tap(_with_padding_mode(node, place, size), _cubic_weight(F.abs(place - at), -0.75), size)
        for place in places
    ]


@converts("GridSample")
def grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    if x.ndim > _MOST_AXES:
        raise UnsupportedError(f"it samples an image of over {_MOST_AXES} axes")
    image = F.moveaxis(as_float(x), 1, -1)
    grid = convert(grid, image.dtype)
    rows = views.positions(x.shape[0], x.ndim - 2)
    axes = [_grid_taps(node, grid[..., -1 - i], size) for i, size in enumerate(x.shape[2:])]
    return convert(F.moveaxis(reduce(F.add, _weighted_corners(image, rows, axes)), -1, 1), x.dtype)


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

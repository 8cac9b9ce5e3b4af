"""Resizing, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.functional import views
from stagec.functional.arguments import as_axis, one_of
from stagec.functional.promotion import convert
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.converters.table import Table
from stagec.onnx.errors import InvalidModelError
from stagec.onnx.node import OnnxNode

converts = Table()

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: F.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: F.floor(x + 0.5),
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


def _float(size: Size) -> Tensor:
    return F.asarray(size, dtype=DType.float64)


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(1000)
    ratio = ratio if np.float32(float(ratio)) == scale else Fraction(scale)
    return dims.floor_divide(dims.multiply(size, ratio.numerator), ratio.denominator)


def _axes(node: OnnxNode, x: Tensor, scales: Tensor | None, sizes: Tensor | None) -> list[_Axis]:
    numbers = [as_axis(axis, x.ndim) for axis in node.get("axes", range(x.ndim))]
    olds = [x.shape[axis] for axis in numbers]
    if sizes is None or sizes.size == 0:
        if scales is None:
            raise InvalidModelError("it needs scales or sizes")
        columns = zip(numbers, olds, node.numbers(scales, "scales"), strict=True)
        return [_Axis(axis, old, _scaled(old, scale), scale) for axis, old, scale in columns]
    policies = ("stretch", "not_larger", "not_smaller")
    policy = one_of(node.get("keep_aspect_ratio_policy", "stretch"), policies, "the policy")
    news = node.sizes(sizes, "sizes")
    if policy == "stretch":
        return [_Axis(*column, None) for column in zip(numbers, olds, news, strict=True)]
    if not all(isinstance(size, int) for size in olds + news):
        raise UnsupportedError("it keeps the aspect ratio of dynamic sizes; fix them with dims=")
    ratios = (int(new) / int(old) for new, old in zip(news, olds, strict=True))
    scale = (min if policy == "not_larger" else max)(ratios)
    return [
        _Axis(a, n, int(scale * int(n) + 0.5), scale) for a, n in zip(numbers, olds, strict=True)
    ]


def _sources(mode: str, axis: _Axis) -> Tensor:
    """Where in the input each element of the output lies."""
    at = F.astype(views.positions(axis.new), DType.float64)
    old, new = _float(axis.old), _float(axis.new)
    # A division last keeps a position exact where it is whole or halfway.
    up, down = (new, old) if axis.scale is None else (_float(1) * axis.scale, _float(1))
    width, (start, end) = old * up / down, axis.region
    match mode:
        case "half_pixel":
            return (at + 0.5) * down / up - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / width) + (at + 0.5) * down / up - 0.5
        case "pytorch_half_pixel":
            return F.where(new > 1, (at + 0.5) * down / up - 0.5, 0)
        case "align_corners":
            return F.where(new > 1, at * (old - 1) / (new - 1), 0)
        case "asymmetric":
            return at * down / up
        case "tf_half_pixel_for_nn":
            return (at + 0.5) * down / up
        case "tf_crop_and_resize":
            along = F.where(new > 1, at * (end - start) / (new - 1), (end - start) / 2)
            return F.multiply(along + start, old - 1)
    raise InvalidModelError(f"{mode!r} is no coordinate_transformation_mode")


def blending_dtype(image: Tensor) -> DType:
    """The dtype in which taps are weighed and added."""
    return image.dtype.widened if image.dtype.is_float else DType.float64


def cubic(distance: Tensor, a: float) -> Tensor:
    """The weight of a tap in Keys's cubic convolution."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return F.where(distance <= 1, near, F.where(distance < 2, far, 0))


def _pick(x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    inside = F.clip(F.astype(places, DType.int64), 0, axis.old - 1)
    return F.take(x, inside, axis=axis.number)


def _interpolate(node: OnnxNode, x: Tensor, axis: _Axis, sources: Tensor) -> Tensor:
    is_cubic, shrink = node["mode"] == "cubic", 1.0
    if node["antialias"]:
        if axis.scale is None and not (isinstance(axis.old, int) and isinstance(axis.new, int)):
            raise UnsupportedError("it smooths by a ratio of dynamic sizes; fix them with dims=")
        shrink = min(axis.scale or int(axis.new) / int(axis.old), 1)
    reach = math.ceil((1 + is_cubic) / shrink)
    places = F.floor(sources)[:, None] + (F.arange(2 * reach) + (1 - reach))
    distances = F.abs(places - sources[:, None]) * shrink
    weights = cubic(distances, node["cubic_coeff_a"]) if is_cubic else F.maximum(1 - distances, 0)
    if node["exclude_outside"]:
        weights = F.where((places >= 0) & (places < axis.old), weights, 0)
    if node["exclude_outside"] or shrink < 1:
        weights = weights / F.sum(weights, 1, keepdims=True)
    trailing = [1] * (x.ndim - 1 - axis.number)
    weights = F.reshape(convert(weights, x.dtype), (*weights.shape, *trailing))
    if 2 * reach > _FEW_TAPS:
        return F.sum(_pick(x, axis, places) * weights, axis.number + 1)
    return reduce(F.add, (_pick(x, axis, places[:, i]) * weights[:, i] for i in range(2 * reach)))


@converts("Resize")
def resize(
    node: OnnxNode,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    is_nearest = one_of(node["mode"], ("nearest", "linear", "cubic"), "mode") == "nearest"
    mode, axes = node["coordinate_transformation_mode"], _axes(node, x, scales, sizes)
    is_crop = mode == "tf_crop_and_resize"
    if is_crop and region is not None:
        ends = F.reshape(F.astype(region, DType.float64), (2, len(axes)))
        axes = [axis._replace(region=(ends[0, i], ends[1, i])) for i, axis in enumerate(axes)]
    wide = blending_dtype(x)
    y, outside = x if is_nearest else convert(x, wide), []
    for axis in axes:
        if axis.old == axis.new and axis.scale in (None, 1) and not is_crop:
            continue
        sources = _sources(mode, axis)
        if is_nearest:
            y = _pick(y, axis, _ROUNDINGS[node["nearest_mode"]](sources))
        else:
            y = _interpolate(node, y, axis, sources)
        beyond = (sources < 0) | (sources > axis.old - 1)
        outside.append(F.reshape(beyond, (axis.new, *[1] * (x.ndim - 1 - axis.number))))
    if is_crop:
        y = F.where(reduce(F.logical_or, outside), node["extrapolation_value"], y)
    return convert(y if x.dtype.is_float or is_nearest else F.round(y), x.dtype)


@converts("Upsample", since=7)
def upsample(node: OnnxNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """What `Resize` replaced."""
    is_nearest = one_of(node["mode"], ("nearest", "linear"), "mode") == "nearest"
    factors = node["scales"] if scales is None else node.numbers(scales, "scales")
    for number, (old, scale) in enumerate(zip(x.shape, factors, strict=True)):
        if scale != 1:
            axis = _Axis(number, old, _scaled(old, scale), scale)
            sources = _sources("asymmetric", axis)
            x = _pick(x, axis, sources) if is_nearest else _interpolate(node, x, axis, sources)
    return x

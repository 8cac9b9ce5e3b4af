"""Converters of the ops that resize an image, or sample it at positions that are data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.resampling import resized
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.samplers import Coordinates, ResizedAxis, Rounding
from stagec.onnx.importer.cases import current_case
from stagec.onnx.importer.converters.common import as_float, converts, padded_with_none
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode, fixed_size
from stagec.onnx.importer.questions import demand_equal, demand_none
from stagec.onnx.importer.size_arithmetic import floor_of_product


class _Plan(NamedTuple):
    """The axes to resize. If their scales are known only at the run, `factors` has them."""

    axes: Sequence[ResizedAxis]
    factors: Tensor | None = None


def _by_numbers(x: Tensor, numbers: Sequence[int], scales: Sequence[float]) -> _Plan:
    axes = []
    for number, scale in zip(numbers, scales, strict=True):
        if not 0 < scale < math.inf:
            raise InvalidModelError(f"its scales must be positive and finite, not {scale}")
        old = x.shape[number]
        axes.append(ResizedAxis(number, old, floor_of_product(old, np.float32(scale)), scale))
    return _Plan(axes)


def _by_scales(node: OnnxNode, x: Tensor, numbers: Sequence[int], scales: Tensor) -> _Plan:
    """Scales that are data usually leave the batch and the channels of an image as they are."""
    if (known := node.known(scales)) is not None:
        return _by_numbers(x, numbers, known.ravel().tolist())
    factors = F.reshape(scales, (len(numbers),))
    demand_none(~(factors > 0), "the scales of a Resize must be positive")
    if list(numbers[:2]) == [0, 1] and len(numbers) > 2 and current_case().may_assume():
        demand_none(factors[:2] != 1, "a Resize is compiled for scales of 1 on its first two axes")
        numbers, factors = numbers[2:], factors[2:]
    return _scaled(x, numbers, factors, 0)


def _scaled(x: Tensor, numbers: Sequence[int], factors: Tensor, rounding: float) -> _Plan:
    axes = []
    for number, factor in zip(numbers, factors, strict=True):
        old = x.shape[number]
        product = convert(factor * convert(old, DType.float32), DType.float64)
        new = read_size(convert(product + rounding, DType.int64))
        axes.append(ResizedAxis(number, old, new, None))
    return _Plan(axes, factors)


def _plan(node: OnnxNode, x: Tensor, scales: Tensor | None, sizes: Tensor | None) -> _Plan:
    numbers = [as_axis(axis, x.ndim) for axis in node["axes"] or range(x.ndim)]
    if sizes is None or fixed_size(node, sizes.size, "number of sizes") == 0:
        if scales is None:
            raise InvalidModelError("it needs scales or sizes")
        return _by_scales(node, x, numbers, scales)
    policies = ("stretch", "not_larger", "not_smaller")
    policy = one_of(node.get("keep_aspect_ratio_policy", "stretch"), policies, "the policy")
    olds, news = [x.shape[axis] for axis in numbers], node.sizes(sizes, "sizes")
    if policy == "stretch":
        columns = zip(numbers, olds, _with_usual_channels(numbers, olds, news), strict=True)
        return _Plan([ResizedAxis(*column, None) for column in columns])
    pairs = list(zip(news, olds, strict=True))
    if not all(isinstance(size, int) for size in olds + news):
        ratios = F.stack([convert(a, DType.float32) / convert(b, DType.float32) for a, b in pairs])
        factor = (F.min if policy == "not_larger" else F.max)(ratios)
        return _scaled(x, numbers, F.broadcast_to(factor, ratios.shape), 0.5)
    scale = (min if policy == "not_larger" else max)(np.float32(int(a) / int(b)) for a, b in pairs)
    sized = (
        (number, old, int(float(scale * int(old)) + 0.5))
        for number, old in zip(numbers, olds, strict=True)
    )
    return _Plan([ResizedAxis(*column, float(scale)) for column in sized])


def _with_usual_channels(numbers: Sequence[int], olds: list[Size], news: list[Size]) -> list[Size]:
    """Sizes that are data usually leave the batch and the channels of an image as they are."""
    is_data = list(numbers[:2]) == [0, 1] and len(numbers) > 2 and dims.is_late(*news[:2])
    if not (is_data and current_case().may_assume()):
        return news
    for old, new in zip(olds[:2], news, strict=False):
        demand_equal(new, old, "a Resize is compiled to keep its first two axes")
    return [*olds[:2], *news[2:]]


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


def _resample(node: OnnxNode, x: Tensor, plan: _Plan) -> Tensor:
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    if mode not in get_args(Coordinates):
        raise InvalidModelError(f"{mode!r} is no coordinate_transformation_mode")
    axes, factors = plan
    if factors is not None:
        return resized(ops.ResizeBy(coordinates=mode, **_attributes(node, axes)), x, factors)
    changed = [axis for axis in axes if axis.old != axis.new or axis.scale not in (None, 1)]
    return resized(ops.Resize(coordinates=mode, **_attributes(node, changed)), x)


@converts("Resize")
def resize(node: OnnxNode, x: Tensor, *inputs: Tensor) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, *inputs)
    region, scales, sizes = padded_with_none(inputs, 3)
    plan = _plan(node, x, scales, sizes)
    if node["coordinate_transformation_mode"] != "tf_crop_and_resize":
        return _resample(node, x, plan)
    numbers = [as_axis(axis, x.ndim) for axis in node["axes"] or range(x.ndim)]
    planned = {axis.number: axis for axis in plan.axes}
    axes = [planned.get(n, ResizedAxis(n, x.shape[n], x.shape[n], None)) for n in numbers]
    if region is None:
        region = F.repeat(F.asarray([0.0, 1.0]), len(axes))
    op = ops.CropAndResize(fill=float(node["extrapolation_value"]), **_attributes(node, axes))
    return resized(op, x, F.reshape(region, (2, len(axes))))


@converts("Upsample")
def upsample(node: OnnxNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """The older form of `Resize`."""
    if scales is None:
        return _resample(node, x, _by_numbers(x, range(x.ndim), node["scales"]))
    return _resample(node, x, _by_scales(node, x, range(x.ndim), scales))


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

"""Rules for resizing and sampling. What runtimes would compute otherwise is decomposed."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.samplers import ResizedAxis
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.rules.layout import shape_of
from stagec.onnx.exporter.scope import Rule, Scope
from stagec.onnx.exporter.sizes import vector


def _resize(scope: Scope, op: ops.Resize, x: Term) -> Term:
    """Runtimes find the nearest element with other roundings, unless each one is only repeated."""
    axes, shape = op.resized_axes(x.shape), shape_of(op, x)
    attributes: dict[str, Any]
    if op.mode == "nearest":
        is_same_op = all(map(op.repeats, axes))
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        ranks = {"linear": (3, 4, 5), "cubic": (4,)}.get(op.mode, ())
        is_plain = not op.antialias and not op.excludes_outside and x.rank in ranks
        is_common = op.coordinates in ("half_pixel", "align_corners")
        is_same_op = is_plain and is_common and all(map(_scales_by_its_sizes, axes))
        attributes = {"coordinate_transformation_mode": op.coordinates}
    is_image = min(op.axes, default=0) >= 2 and x.dtype.widened is DType.float32
    if not is_same_op or not is_image or scope.opset < 13:
        return op.decompose(x)
    coefficient = op.cubic_coefficient if op.mode == "cubic" else None
    nothing = scope.make(ops.Constant.of(np.zeros(0, np.float32)))
    inputs = x.widen(), nothing, nothing, vector(scope, shape)
    y = scope.native(
        "Resize", *inputs, shape=shape, mode=op.mode, cubic_coeff_a=coefficient, **attributes
    )
    return y.cast(x.dtype)


def _scales_by_its_sizes(axis: ResizedAxis) -> bool:
    if axis.scale is None:
        return True
    ratio = Fraction(axis.scale)
    return axis.new * ratio.denominator == axis.old * ratio.numerator


def _grid_sample(scope: Scope, op: ops.GridSample, x: Term, grid: Term) -> Term:
    """Before opset 20 the op takes only images, and has another name for the linear mode."""
    has_op = x.rank in (4, 5) and scope.opset >= (16 if x.rank == 4 else 20)
    if not has_op or op.mode == "cubic" or x.dtype.widened is not DType.float32:
        return op.decompose(x, grid)
    y = scope.native(
        "GridSample",
        x.widen(),
        grid.widen(),
        shape=shape_of(op, x, grid),
        mode="bilinear" if op.mode == "linear" and scope.opset < 20 else op.mode,
        padding_mode=op.padding_mode,
        align_corners=int(op.align_corners),
    )
    return y.cast(x.dtype)


def _stored(scope: Scope, op: ops.Stored, x: Term) -> Term:
    return x


RULES: dict[type[Op], Rule] = {
    ops.Resize: _resize,
    ops.GridSample: _grid_sample,
    ops.Stored: _stored,
}

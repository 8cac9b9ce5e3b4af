"""Evenly spaced numbers, and grids of them."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import dtype_or, one_of
from stagec.frontend.functions.creation import is_filled_at_once
from stagec.frontend.functions.promotion import (
    Operand,
    TensorLike,
    as_operand,
    convert,
    require_fit,
    result_dtype,
    to_tensor,
)
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.subscripting.distances import distance
from stagec.frontend.functions.views import flattened, positions, reshaped, stretched
from stagec.frontend.tensor import Tensor, check_device
from stagec.frontend.tracing.emit import resolve_size
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.indices import replace_axis
from stagec.ir.types import DeviceRef, SizeLike


def arange(
    start: TensorLike | str,
    /,
    stop: TensorLike | str | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """The numbers from `start` up to `stop`, `step` apart; or from 0 up to `start`."""
    check_device(device)
    first, end, gap = map(_as_scalar, (0, start, step) if stop is None else (start, stop, step))
    natural = result_dtype([first, end, gap])
    if not natural.is_float and not any(isinstance(x, Tensor) for x in (first, end, gap)):
        natural = DType.int64
    dtype = dtype_or(dtype, natural)
    count = _count_steps(first, end, gap)
    if isinstance(first, int | Dim) and isinstance(gap, int | Dim) and count != 0:
        # An empty range reaches nothing, which 0 stands for.
        last, is_filled = first + (count - 1) * gap, dims.minimum(count, 1)
        for number in (first * is_filled, last * is_filled):
            require_fit(number, dtype, f"arange reaches {number}, which does not fit in {dtype}")
    exact = DType.float64 if natural.is_float else DType.int64
    values = convert(positions(count), exact)
    if not (isinstance(gap, int) and gap == 1):
        values = values * convert(gap, exact)
    if not (isinstance(first, int) and first == 0):
        values = values + convert(first, exact)
    if isinstance(first, int) and isinstance(gap, int) and is_filled_at_once(values):
        return Tensor(np.arange(int(count)) * gap + first, dtype, device)
    return convert(values, dtype)._placed(device)


def _as_scalar(value: object) -> Operand:
    operand = resolve_size(value) if isinstance(value, str | Dim) else as_operand(value)
    if isinstance(operand, Tensor) and operand.ndim:
        raise ShapeError(f"the ends and the step of a range are scalars, not {operand.type}")
    if isinstance(operand, Tensor) and operand._traced_value is None:
        return as_operand(operand.item())
    return operand


def _count_steps(start: Any, stop: Any, step: Any) -> Size:
    """How many numbers `arange` gives."""
    if isinstance(step, int | float) and step == 0:
        raise InvalidValueError("the step of arange cannot be zero")
    start, stop, step = (
        int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
    )
    given = start, stop, step
    if all(isinstance(x, int | float) for x in given) and any(isinstance(x, float) for x in given):
        if not math.isfinite(steps := (stop - start) / step):
            raise InvalidValueError(f"arange({start}, {stop}, {step}) has no finite length")
        return max(math.ceil(steps), 0)
    span: Size | None = None
    if isinstance(start, int | Dim) and isinstance(stop, int | Dim):
        span = dims.subtract(stop, start)
    elif all(isinstance(end, Tensor) and end.dtype.is_integer for end in (start, stop)):
        span = distance(start, stop)
    if span is None or not isinstance(step, int | Dim):
        raise InvalidTypeError(
            f"the length of arange({start}, {stop}, {step}) must follow from whole numbers and "
            "sizes; scale and shift F.arange(n) instead"
        )
    return dims.maximum(-dims.floor_divide(-span, step), 0)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: SizeLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceRef | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which `endpoint` includes."""
    check_device(device)
    ends, count = [as_operand(start), as_operand(stop)], resolve_size(num)
    dtype = dtype_or(dtype, result_dtype([*ends, 0.0]))
    first, last = (convert(end, DType.float64) for end in ends)
    gaps = dims.maximum(dims.subtract(count, int(endpoint)), 1)
    index = positions(count, max(first.ndim, last.ndim))
    values = where(index == gaps, last, index * ((last - first) / gaps) + first)
    return convert(values // 1 if dtype.is_integer else values, dtype)._placed(device)


def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """Coordinate grids from vectors. With "xy", the first two axes change places."""
    vectors = [flattened(to_tensor(array)) for array in arrays]
    axes = list(range(len(vectors)))
    if one_of(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return [
        stretched(reshaped(vector, replace_axis((1,) * len(axes), axis, vector.size)), shape)
        for axis, vector in zip(axes, vectors, strict=True)
    ]

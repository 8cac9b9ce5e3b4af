"""Functions that make evenly spaced numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import dtype_or
from stagec.frontend.functions.casts import convert, require_fit
from stagec.frontend.functions.creation import is_filled_at_once
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.views import positions
from stagec.frontend.functions.windows import distance
from stagec.frontend.operands import Operand, TensorLike, as_operand, dtype_of
from stagec.frontend.promotion import result_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.eager import sized_by
from stagec.frontend.tracing.emit import read_size, resolve_size
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import DeviceRef, SizeLike

__all__ = ["arange", "linspace"]


def arange(
    start: TensorLike | str,
    /,
    stop: TensorLike | str | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """The numbers from `start` up to, but without, `stop`, `step` apart; or from 0 up to `start`.

    Each of the three may be a dim or a traced scalar. The length then depends on data, unless it
    follows from sizes, as in `arange(pos, pos + n)`. Python ints and dims give int64, and Python
    floats float32.
    """
    if stop is None:
        start, stop = 0, start
    first, end, gap = map(_as_scalar, (start, stop, step))
    natural = result_dtype([first, end, gap])
    if not natural.is_float and not any(isinstance(x, Tensor) for x in (first, end, gap)):
        natural = DType.int64
    dtype = dtype_or(dtype, natural)
    count = _count_steps(first, end, gap)
    may_not_fit = not isinstance(end, Tensor) or dtype is not end.dtype
    if isinstance(first, int | Dim) and isinstance(gap, int | Dim) and count != 0 and may_not_fit:
        last = first + (count - 1) * gap
        # An empty range reaches no number, so its ends count as 0, which every dtype holds.
        is_not_empty = dims.minimum(count, 1)
        for number in (first * is_not_empty, last * is_not_empty):
            require_fit(number, dtype, f"arange reaches {number}, which does not fit in {dtype}")
    exact = DType.float64 if natural.is_float else DType.int64
    values = convert(positions(count), exact)
    if not (isinstance(gap, int) and gap == 1):
        values = values * convert(gap, exact)
    if natural.is_float or not (isinstance(first, int) and first == 0):  # It makes -0.0 into 0.0.
        values = values + convert(first, exact)
    if isinstance(first, int) and isinstance(gap, int) and is_filled_at_once(values):
        result = Tensor(np.arange(int(count)) * gap + first, dtype, device)
    else:
        result = convert(values, dtype)._placed(device)
    return sized_by((start, stop, step), result)


def _as_scalar(value: object) -> Operand:
    operand = resolve_size(value) if isinstance(value, str | Dim) else as_operand(value)
    if isinstance(operand, Tensor) and operand.ndim:
        raise ShapeError(f"the ends and the step of a range are scalars, not {operand.type}")
    if isinstance(operand, Tensor) and operand._is_concrete:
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
        return _read_steps(*given)
    rounded_up = -dims.floor_divide(-span, step)
    return dims.maximum(rounded_up, 0)


def _read_steps(start: Operand, stop: Operand, step: Operand) -> Size:
    """How many numbers `arange` gives, as a late size."""
    given = start, stop, step
    if not any(isinstance(x, Tensor) for x in given):
        raise InvalidTypeError(
            f"the length of arange({start}, {stop}, {step}) must follow from whole numbers and "
            "sizes, or from tensors; scale and shift F.arange(n) instead"
        )
    is_float = any(dtype_of(x).is_float for x in given)
    first, end, gap = (convert(x, DType.float64 if is_float else DType.int64) for x in given)
    is_valid = gap != 0
    if is_float:
        steps = -(-((end - first) / gap) // 1)
        is_valid &= abs(steps) < MAX_SIZE
        steps = steps.clip(0, None)
    else:
        is_empty = where(gap > 0, first >= end, first <= end)
        steps = where(is_empty, 0, -((first - end) // where(is_valid, gap, 1)))
        is_valid &= is_empty | (steps > 0)  # Otherwise the distance of the ends has wrapped around.
        for number, signed in zip(given, (first, end, gap), strict=True):
            if dtype_of(number) is DType.uint64:
                is_valid &= signed >= 0
    count = convert(where(is_valid, steps, -1), DType.int64)
    reason = (
        "arange needs a step that is not zero, and a finite length, with ends and span below 2**63"
    )
    return read_size(count, reason)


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
    """`num` evenly spaced numbers from `start` to `stop`, or short of it with `endpoint=False`."""
    ends, count = [as_operand(start), as_operand(stop)], resolve_size(num)
    dtype = dtype_or(dtype, result_dtype([*ends, 0.0]))
    first, last = (convert(end, DType.float64) for end in ends)
    gaps = dims.maximum(dims.subtract(count, 1 if endpoint else 0), 1)
    index = positions(count, max(first.ndim, last.ndim))
    spaced = index * ((last - first) / gaps) + first
    values = where(index == gaps, last, spaced)  # The last number is `stop` itself, not near it.
    return convert(values // 1 if dtype.is_integer else values, dtype)._placed(device)

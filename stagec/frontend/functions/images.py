"""What convolutions and pools share: their batches of images, and their settings for each axis.

`count` is the number of spatial axes. An image is `[channels, *spatial]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_int, as_tuple
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all
from stagec.ir.dims import Size
from stagec.ir.ops import AXIS_NAMES, CheckSizes
from stagec.ir.rules import Rules

#: One int for all spatial axes, or one for each.
Ints: TypeAlias = int | Sequence[int]

_FORMS = {1: "an int", 2: "an int or a pair of ints", 3: "an int or three ints"}


def batched(x: Tensor, count: int) -> Tensor:
    """`x` as a batch, if it is a single image."""
    if x.ndim not in (count + 1, count + 2):
        raise ShapeError(f"images are [batch, channels, {AXIS_NAMES[count]}], not {x.type}")
    return x if x.ndim == count + 2 else views.reshaped(x, (1, *x.shape))


def batched_like(result: Tensor, x: Tensor) -> Tensor:
    """The batch `result`, or its only image if `x` is a single image."""
    return result if x.ndim == result.ndim else views.without_axes(result, [0])


def for_each_axis(value: object, count: int, role: str) -> tuple[Any, ...]:
    """The entries of a setting that is given once for all axes, or once for each."""
    entries = as_tuple(value)
    if len(entries) not in (1, count):
        raise InvalidValueError(f"{role} must be {_FORMS[count]}, not {value!r}")
    return entries * (count // len(entries))


def as_ints(value: Ints, count: int, role: str) -> tuple[int, ...]:
    return tuple(as_int(entry, role) for entry in for_each_axis(value, count, role))


def as_positive_ints(value: Ints, count: int, role: str) -> tuple[int, ...]:
    entries = as_ints(value, count, role)
    if min(entries) < 1:
        raise InvalidValueError(f"{role} must be positive, not {value!r}")
    return entries


def check_range(size: Size, least: Size, most: Size, role: str) -> None:
    """Demands `least <= size <= most`. If that depends on dims, the call checks it."""
    rules, reason = Rules(), f"{role} must be from {least} to {most}"
    rules.at_least(size, least, reason, InvalidValueError)
    rules.at_least(most, size, reason, InvalidValueError)
    for check in rules.checks:
        emit_all(CheckSizes.of(check))

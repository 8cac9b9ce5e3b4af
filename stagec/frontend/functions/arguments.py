"""Checks and normal forms for the arguments that are no tensors: axes, sizes and options."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stagec.errors import AxisError, CaptureError, InvalidTypeError, InvalidValueError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import resolve_size
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.types import SizeLike

Axes: TypeAlias = int | Sequence[int]
ShapeLike: TypeAlias = SizeLike | Tensor | Sequence[SizeLike | Tensor]

_Option = TypeVar("_Option")


def as_int(value: Any, role: str) -> int:
    """An argument that must be a fixed integer."""
    try:
        return operator.index(value)
    except CaptureError:
        raise
    except TypeError:
        raise InvalidTypeError(f"{role} must be an int, not {value!r}") from None


def as_float(value: object, role: str) -> float:
    """An argument that must be a fixed number."""
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{role} must be a number, not {value!r}")
    return float(value)


def dtype_or(dtype: DTypeLike | None, default: DType) -> DType:
    """A `dtype` argument that may be left out."""
    return default if dtype is None else as_dtype(dtype)


def one_of(value: object, options: Sequence[_Option], role: str) -> _Option:
    """The entry of `options`, which are strings or None, that equals `value`."""
    for option in options:
        if isinstance(value, str | None) and value == option:
            return option
    raise InvalidValueError(f"{role} must be one of {', '.join(map(repr, options))}, not {value!r}")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """The entries of a sequence, or else `value` alone."""
    if isinstance(value, np.ndarray | Tensor):
        return tuple(value.tolist()) if value.ndim else (value,)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def as_axis(axis: object, rank: int) -> int:
    """An axis number, counted from the front."""
    number = as_int(axis, "an axis")
    if not -rank <= number < rank:
        raise AxisError(f"axis {number} is out of range for a tensor of rank {rank}")
    return number % rank


def as_axes(axes: Axes | None, rank: int) -> tuple[int, ...]:
    """Distinct axis numbers, counted from the front, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in as_tuple(axes))
    if len(set(found)) != len(found):
        raise AxisError(f"the axes {axes} name an axis twice")
    return found


def as_sizes(shape: object) -> Shape:
    """One size or a sequence of them, with names looked up. Only fixed ones may be negative."""
    return tuple([resolve_size(size) for size in as_entries(shape)])


def as_entries(value: Any) -> tuple[Any, ...]:
    """Like `as_tuple`, but a traced vector of a fixed length gives its elements."""
    is_traced_vector = isinstance(value, Tensor) and value.ndim == 1 and not value._is_concrete
    return tuple(value) if is_traced_vector else as_tuple(value)

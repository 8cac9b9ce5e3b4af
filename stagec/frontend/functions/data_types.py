"""Functions that convert between dtypes, and that tell about dtypes and devices."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes

from stagec.errors import InvalidTypeError
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.views import unchanged
from stagec.frontend.operands import TensorLike, as_operand, is_weak
from stagec.frontend.promotion import result_dtype
from stagec.frontend.tensor import Tensor, check_device
from stagec.frontend.tracing.recordings import replayed
from stagec.ir.dtypes import DType, DTypeLike, as_dtype, promote
from stagec.ir.limits import MAX_RANK
from stagec.ir.types import HOST, Accelerator, DeviceRef
from stagec.runtime.arrays.host import is_array
from stagec.support.process import importing

__all__ = ["astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("signed",),
    "unsigned integer": ("unsigned",),
    "integral": ("signed", "unsigned"),
    "real floating": ("float",),
    "complex floating": (),
    "numeric": ("signed", "unsigned", "float"),
}


class FloatInfo(NamedTuple):
    """The limits of a float dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


@replayed
def astype(
    x: TensorLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceRef | None = None
) -> Tensor:
    """`x` converted to `dtype`, and moved to `device` if that is given.

    A float is rounded towards zero and saturates to an integer, and NaN becomes 0. With
    `copy=False`, a tensor that has `dtype` already is returned itself.
    """
    wanted = as_dtype(dtype)
    operand = as_operand(x, wanted)
    result = convert(operand, wanted)
    result = unchanged(result) if copy and result is operand else result
    return result if device is None else result._placed(device)


def _dtype_in(value: object) -> DType:
    """A dtype, or that of a tensor or an array."""
    has_dtype = is_array(value) and not isinstance(value, type)
    return as_dtype(getattr(value, "dtype", value) if has_dtype else value)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether promotion takes `from_` to `to`."""
    source, target = _dtype_in(from_), as_dtype(to)
    try:
        return promote(source, target) is target
    except InvalidTypeError:
        return False


def result_type(*arrays_and_dtypes: TensorLike | DTypeLike) -> DType:
    """The dtype to which tensors, dtypes and weak scalars are promoted together."""
    if not arrays_and_dtypes:
        raise InvalidTypeError("result_type needs at least one tensor, dtype or number")
    return result_dtype(as_operand(x) if is_weak(x) else _dtype_in(x) for x in arrays_and_dtypes)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is a given dtype, is of a given kind, or matches any entry of a tuple.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, entry) for entry in kind)
    if isinstance(kind, str) and kind not in DType.__members__:
        return as_dtype(dtype).kind in _KINDS[one_of(kind, list(_KINDS), "kind")]
    return as_dtype(dtype) is as_dtype(kind)


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's.

    The result has `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype`.
    """
    dtype = _dtype_in(type)
    if not dtype.is_float:
        raise InvalidTypeError(f"finfo needs a float dtype, not {dtype}")
    facts = ml_dtypes.finfo(dtype.dtype)
    largest, smallest = float(facts.max), float(facts.smallest_normal)
    return FloatInfo(dtype.bits, float(facts.eps), largest, -largest, smallest, dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """The `bits`, `max`, `min` and `dtype` of an integer dtype, or of a tensor's."""
    dtype = _dtype_in(type)
    if not dtype.is_integer:
        raise InvalidTypeError(f"iinfo needs an integer dtype, not {dtype}")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest), dtype)


class Info:
    """What `F` supports, as `F.__array_namespace_info__()` gives it for the Array API standard."""

    def capabilities(self) -> dict[str, bool | int]:
        """Which of the standard's optional features there are."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> DeviceRef:
        """The CPU."""
        return HOST

    def devices(self) -> list[DeviceRef]:
        """The CPU, and each GPU that can be used."""
        with importing:
            from stagec.runtime.cuda.devices import gpu_count

        return [HOST, *map(Accelerator, range(gpu_count()))]

    def default_dtypes(self, *, device: DeviceRef | None = None) -> dict[str, DType]:
        """The dtypes of Python's numbers and of indices. No dtype is complex."""
        check_device(device)
        return {"real floating": DType.float32, "integral": DType.int64, "indexing": DType.int64}

    def dtypes(
        self, *, device: DeviceRef | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of a `kind`, by name. The standard has no 16-bit floats."""
        check_device(device)
        standard = [dtype for dtype in DType if not dtype.is_half]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}

"""Element types, and the rule that combines two of them."""

from __future__ import annotations

import builtins
import enum
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from stagec.errors import InvalidTypeError

Array: TypeAlias = npt.NDArray[Any]
Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float"]


class DType(enum.Enum):
    """The type of a tensor's elements.

    The members are `bool`, `int8` to `int64`, `uint8` to `uint64`, `float16`, `bfloat16`, `float32`
    and `float64`. Wherever a `DType` is needed, a NumPy dtype, a NumPy scalar type or a name such
    as "float32" is accepted in its place, and compares equal to it.
    """

    bool = "bool", 1
    int8 = "signed", 1
    int16 = "signed", 2
    int32 = "signed", 4
    int64 = "signed", 8
    uint8 = "unsigned", 1
    uint16 = "unsigned", 2
    uint32 = "unsigned", 4
    uint64 = "unsigned", 8
    float16 = "float", 2
    bfloat16 = "float", 2, ml_dtypes.bfloat16
    float32 = "float", 4
    float64 = "float", 8

    def __init__(self, kind: Kind, itemsize: int, scalar_type: type | None = None) -> None:
        #: One of "bool", "signed", "unsigned" and "float".
        self.kind = kind
        #: The size of an element in bytes.
        self.itemsize = itemsize
        #: The size of an element in bits.
        self.bits = 8 * itemsize
        #: The NumPy dtype. NumPy reads this attribute, so `np.zeros(3, DType.int8)` works too.
        self.dtype: np.dtype[Any] = np.dtype(scalar_type or self._name_)
        #: Whether it is `bool`.
        self.is_bool: builtins.bool = kind == "bool"
        #: Whether it is a float of any width.
        self.is_float: builtins.bool = kind == "float"
        #: Whether it is a signed integer. Floats do not count.
        self.is_signed: builtins.bool = kind == "signed"
        #: Whether it is a signed or an unsigned integer.
        self.is_integer: builtins.bool = kind in ("signed", "unsigned")
        #: Whether it is `float16` or `bfloat16`.
        self.is_half: builtins.bool = self.is_float and itemsize == 2

    def __repr__(self) -> str:
        return self._name_

    __str__ = __repr__
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> builtins.bool:
        """A dtype also equals its NumPy dtype, its scalar type and its name."""
        if isinstance(other, DType):
            return self is other
        return other is not None and self is _named_by(other)

    @classmethod
    def _missing_(cls, value: object) -> DType:
        return as_dtype(value)

    def to_numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same bits."""
        return self.dtype

    @property
    def widened(self) -> DType:
        """The dtype that arithmetic is carried out in: float32 for a 16-bit float, else itself."""
        return DType.float32 if self.is_half else self

    @property
    def lowest(self) -> float:
        """The least value, which for a float is minus infinity."""
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def highest(self) -> float:
        """The greatest value, which for a float is infinity."""
        if self.is_float:
            return np.inf
        values = 2 if self.is_bool else 1 << self.bits
        return self.lowest + values - 1


DTypeLike: TypeAlias = DType | np.dtype[Any] | type | str

_BY_NUMPY_DTYPE = {dtype.dtype: dtype for dtype in DType}
_SIGNED_BY_SIZE = {dtype.itemsize: dtype for dtype in DType if dtype.is_signed}


def _named_by(dtype: object) -> DType | None:
    if isinstance(dtype, np.dtype) and (found := _BY_NUMPY_DTYPE.get(dtype)) is not None:
        return found
    if isinstance(dtype, np.dtype | type | str):
        with suppress(TypeError, ValueError, SyntaxError):
            return _BY_NUMPY_DTYPE.get(np.dtype(dtype).newbyteorder("="))
    return None


def as_dtype(dtype: object) -> DType:
    """The `DType` for a `DType`, a NumPy dtype or scalar type, or the name of one."""
    if isinstance(dtype, DType):
        return dtype
    if (found := _named_by(dtype)) is not None:
        return found
    advice = f"choose one of {', '.join(DType.__members__)}"
    if isinstance(dtype, int | list | tuple):
        advice = "a shape is one sequence, as in zeros((2, 3)) and TensorType('float32', (2, 3))"
    raise InvalidTypeError(f"{dtype!r} is not a supported dtype; {advice}")


def convert(array: Array, dtype: DType) -> Array:
    """A copy of `array` in `dtype`, rounded once. NumPy would reach bfloat16 through float32."""
    with np.errstate(all="ignore"):
        if dtype is not DType.bfloat16 or np.can_cast(array.dtype, np.float32):
            return array.astype(dtype.dtype)
        # Rounding to odd first keeps the second rounding from seeing a false tie.
        exact = array.astype(np.longdouble)
        near = exact.astype(np.float32)
        truncated = near.view(np.uint32) - (np.abs(near) > np.abs(exact))
        is_inexact = np.abs(near - exact) > 0
        odd = np.asarray(truncated | is_inexact, np.uint32)
        return odd.view(np.float32).astype(dtype.dtype)


def promote(first: DType, second: DType) -> DType:
    """The dtype to which two tensors are converted when an op combines them."""
    if first is second or second.is_bool:
        return first
    if first.is_bool:
        return second
    if first.is_float != second.is_float:
        return first if first.is_float else second
    if first.is_half and second.is_half:
        return DType.float32
    if first.kind == second.kind:
        return first if first.itemsize > second.itemsize else second
    signed, unsigned = (first, second) if first.is_signed else (second, first)
    if unsigned is DType.uint64:
        raise InvalidTypeError(
            f"no integer dtype holds both {first} and {second}; convert one with astype()"
        )
    return _SIGNED_BY_SIZE[max(signed.itemsize, 2 * unsigned.itemsize)]

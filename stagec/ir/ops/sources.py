"""Ops without operands: constants, weights, sizes and counting."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType, as_dtype, convert
from stagec.ir.op import Category, Op
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType

#: The names of unnamed weights, whose data a module holds, start with this.
SNAPSHOT_PREFIX = "#snapshot."


class Constant(Op):
    """A tensor of `type` whose elements are the bytes `data`, in row-major order."""

    mnemonic = "constant"
    holds_data = True
    type: TensorType
    data: bytes

    @staticmethod
    def of(array: Array) -> Constant:
        dtype = as_dtype(array.dtype)
        return Constant(TensorType(dtype, array.shape), np.asarray(array, dtype.dtype).tobytes())

    @staticmethod
    def scalar(number: float, dtype: DType) -> Constant:
        """`number` rounded to `dtype`."""
        return _scalar(number, repr(number), dtype)

    def infer(self, rules: Rules) -> TensorType:
        if self.type.nbytes != len(self.data):
            raise ShapeError(f"{len(self.data)} bytes do not fill {self.type}")
        return self.type

    def evaluate(self) -> Array:
        return np.frombuffer(self.data, self.type.dtype.dtype).reshape(self.type.shape)


@lru_cache(maxsize=1024)
def _scalar(number: float, spelling: str, dtype: DType) -> Constant:
    """`spelling` keeps 0.0 and -0.0 apart in the cache."""
    if dtype.is_float:
        return Constant.of(convert(np.asarray(float(number)), dtype))
    return Constant.of(np.asarray(number, dtype.dtype))


class Weight(Op):
    """A tensor of `type` that is bound by `weight_name`.

    With `is_placeholder`, each call site of the body that holds the op puts its prefix before the
    name.
    """

    mnemonic = "weight"
    weight_name: str
    type: TensorType
    is_placeholder: bool

    def infer(self, rules: Rules) -> TensorType:
        if not self.type.is_static:
            raise ShapeError(f"weight {self.weight_name!r} needs fixed sizes, not {self.type}")
        if not self.weight_name:
            raise InvalidValueError("a weight needs a non-empty name")
        return self.type


class DimValue(Op):
    """The value of `size`, as an int64 scalar."""

    mnemonic = "dim"
    category = Category.LAYOUT
    size: Size

    def infer(self, rules: Rules) -> TensorType:
        return TensorType(DType.int64, ())

    def evaluate(self) -> Array:
        return np.asarray(self.size, np.int64)


class Iota(Op):
    """The int64 vector 0, 1, ..., `size - 1`."""

    mnemonic = "iota"
    category = Category.LAYOUT
    size: Size

    def infer(self, rules: Rules) -> TensorType:
        return TensorType(DType.int64, (self.size,))

    def evaluate(self) -> Array:
        return np.arange(int(self.size), dtype=np.int64)

"""The op that reads the bits of a number as another dtype."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.ir.dtypes import Array, DType
from stagec.ir.op import Pointwise
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType


class BitCast(Pointwise):
    """The bits of `x` as a `dtype` of the same size. Neither may be bool."""

    mnemonic = "bit_cast"
    is_internal = True
    dtype: DType

    @property
    def cost(self) -> int:
        return 0

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        if x.dtype.is_bool or self.dtype.is_bool or x.dtype.itemsize != self.dtype.itemsize:
            raise InvalidTypeError(f"the bits of {x.dtype} cannot be read as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype.dtype)

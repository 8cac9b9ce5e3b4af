"""The matrix product, which the ops of convolution and attention also come down to."""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.op import Batching, Category, Op
from stagec.ir.rules import Rules, number_dtype
from stagec.ir.types import TensorType


class MatMul(Op):
    """`[..., m, k] @ [..., k, n]`, with leading axes that broadcast.

    Without an `accumulator`, the operands and the result have one dtype. With one, the products are
    summed in that dtype, the result has it, and each operand may be narrower: a 16-bit float or
    int8 for float32, and an 8-bit or 16-bit integer for int32.
    """

    mnemonic = "matmul"
    category = Category.CONTRACTION
    batching = Batching.CUSTOM
    promotes = True
    optional_attributes = ("accumulator",)
    accumulator: DType | None = None

    def infer(self, rules: Rules, left: TensorType, right: TensorType) -> TensorType:
        if left.rank < 2 or right.rank < 2:
            raise ShapeError("both operands need at least two axes")
        dtype = self.accumulator or number_dtype(left, right)
        for operand in (left, right) if self.accumulator else ():
            if not can_multiply(operand.dtype, dtype):
                raise InvalidTypeError(f"products of {operand.dtype} cannot be summed in {dtype}")
        rules.equal(left.shape[-1], right.shape[-2], "the contracted sizes differ")
        batch = rules.broadcast(left.shape[:-2], right.shape[:-2])
        return TensorType(dtype, (*batch, left.shape[-2], right.shape[-1]))

    def evaluate(self, left: Array, right: Array) -> Array:
        dtype = self.accumulator or as_dtype(left.dtype)
        wide = np.float64 if dtype.is_float else dtype.dtype
        with np.errstate(all="ignore"):
            return np.asarray(left.astype(wide) @ right.astype(wide)).astype(dtype.dtype)


def accumulator_for(dtype: DType) -> DType:
    """The dtype in which a matmul of `dtype` sums its products, which has 32 bits or more."""
    return DType.int32 if dtype.is_integer and dtype.bits < 32 else dtype.widened


def can_multiply(operand: DType, accumulator: DType) -> bool:
    """Whether a matmul with this accumulator takes an operand of that dtype as it is."""
    is_quantized = operand is DType.int8 and accumulator is DType.float32
    return is_quantized or (not operand.is_bool and accumulator_for(operand) is accumulator)

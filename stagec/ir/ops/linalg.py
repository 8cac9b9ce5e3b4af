"""The matrix product, which the ops of convolution and attention also come down to."""

from __future__ import annotations

import numpy as np

from stagec.errors import ShapeError
from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.op import Batching, Category, Op
from stagec.ir.rules import Rules, number_dtype
from stagec.ir.types import TensorType


class MatMul(Op):
    """`[..., m, k] @ [..., k, n]`, with leading axes that broadcast."""

    mnemonic = "matmul"
    category = Category.CONTRACTION
    batching = Batching.CUSTOM
    promotes = True

    def infer(self, rules: Rules, left: TensorType, right: TensorType) -> TensorType:
        if left.rank < 2 or right.rank < 2:
            raise ShapeError("both operands need at least two axes")
        dtype = number_dtype(left, right)
        rules.equal(left.shape[-1], right.shape[-2], "the contracted sizes differ")
        batch = rules.broadcast(left.shape[:-2], right.shape[:-2])
        return TensorType(dtype, (*batch, left.shape[-2], right.shape[-1]))

    def evaluate(self, left: Array, right: Array) -> Array:
        wide = np.float64 if as_dtype(left.dtype).is_float else left.dtype
        with np.errstate(all="ignore"):
            return np.asarray(left.astype(wide) @ right.astype(wide)).astype(left.dtype)

"""Contractions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from stagec.errors import ShapeError
from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.op import Composite, Op
from stagec.ir.rules import Rules, float_dtype, number_dtype
from stagec.ir.types import TensorType

if TYPE_CHECKING:
    from stagec.ir.ops.terms import Term


class MatMul(Op):
    """`[..., m, k] @ [..., k, n]`, with leading axes that broadcast."""

    mnemonic = "matmul"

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


class MayRound(Composite):
    """`x`, which a target rounds to float16 if it multiplies matrices faster so. A GPU does."""

    mnemonic = "may_round"

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(float_dtype(x), x.shape)

    def decompose(self, x: Term) -> Term:
        return x

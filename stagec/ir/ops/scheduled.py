"""Ops that only the compiler's own steps introduce, on the way to a program."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array
from stagec.ir.op import Op
from stagec.ir.ops.control import Call
from stagec.ir.ops.linalg import MatMul
from stagec.ir.rules import Rules, check_indices
from stagec.ir.types import TensorType


class PackedMatMul(Op):
    """A matmul whose right operand is cut into panels: `[..., panels, k, panel_width]`.

    The panels may hold more than `columns` columns, and a narrower float than the left operand.
    """

    mnemonic = "packed_matmul"
    columns: int

    def infer(self, rules: Rules, left: TensorType, panels: TensorType) -> TensorType:
        if panels.rank < 3 or not panels.is_static:
            raise ShapeError("the panels need three axes or more, of fixed sizes")
        if left.dtype not in (panels.dtype, panels.dtype.widened):
            raise InvalidTypeError("the panels do not widen to the left operand's dtype")
        *batch, count, depth, width = panels.shape
        rules.at_least(dims.multiply(count, width), self.columns, "the panels are too few")
        return MatMul().infer(rules, left, TensorType(left.dtype, (*batch, depth, self.columns)))

    def evaluate(self, left: Array, panels: Array) -> Array:
        *batch, count, depth, width = panels.shape
        right = np.swapaxes(panels, -3, -2).reshape(*batch, depth, count * width)
        return MatMul().evaluate(left, right[..., : self.columns].astype(left.dtype))


class CheckIndices(Op):
    """Ends the run with an `IndexError` unless the operand satisfies an `IndexRange`."""

    mnemonic = "check_indices"
    extent: Size
    span: Size
    is_length: bool

    def infer(self, rules: Rules, indices: TensorType) -> Sequence[TensorType]:
        check_indices(indices)
        return ()


class Kernel(Call):
    """A group of ops that runs as one loop nest. Only its operands and results are in memory."""

    mnemonic = "kernel"


class Prepare(Call):
    """A computation on weights and constants alone, which runs once, at binding."""

    mnemonic = "prepare"

"""Matmuls by the instructions that multiply several narrow terms, and add them to one wide sum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.indices import Index
from stagec.ir.op import Batching, View
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.scheduled import Packed
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType


class Dot(NamedTuple):
    """A kind of instruction: each sum gains `terms` products of a `left` and a `right` number."""

    left: DType
    right: DType
    terms: int
    accumulator: DType


#: The kinds, by the names that programs know them by.
DOTS = {
    "pmaddwd": Dot(DType.int16, DType.int8, 2, DType.int32),
    "pmaddubsw": Dot(DType.uint8, DType.int8, 4, DType.int32),
    "vpdpbusd": Dot(DType.uint8, DType.int8, 4, DType.int32),
    "vdpbf16ps": Dot(DType.bfloat16, DType.bfloat16, 2, DType.float32),
    "sdot": Dot(DType.int8, DType.int8, 4, DType.int32),
    "bfdot": Dot(DType.bfloat16, DType.bfloat16, 2, DType.float32),
    "smmla": Dot(DType.int8, DType.int8, 8, DType.int32),
    "ummla": Dot(DType.uint8, DType.uint8, 8, DType.int32),
    "usmmla": Dot(DType.uint8, DType.int8, 8, DType.int32),
}
#: Those that multiply two rows at a time.
ROW_PAIRS = ("smmla", "ummla", "usmmla")
#: "pmaddubsw" adds pairs of products in 16 bits, so it is exact only for weights up to this size.
PAIRED_LIMIT = 64


class SmallWeight(View):
    """The int8 weight `x` itself, none of whose elements is larger in size than `PAIRED_LIMIT`.

    If a kernel relies on that, binding checks it.
    """

    mnemonic = "small_weight"
    batching = Batching.ELEMENTWISE
    keeps_type = True
    is_internal = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        if x.dtype is not DType.int8:
            raise InvalidTypeError(f"it is defined for int8, not {x.dtype}")
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def source_index(self, index: Index, source: Shape) -> Index:
        return index


class DotMatMul(Packed):
    """A matmul by the `instruction`, which is one of `DOTS`, with `columns` columns.

    The right operand is cut into panels, and the terms that one step multiplies stand side by side
    in each column: `[..., panels, k / terms, panel_width * terms]`.
    """

    mnemonic = "dot_matmul"
    columns: Size
    instruction: str

    @property
    def dot(self) -> Dot:
        return DOTS[self.instruction]

    def infer(self, rules: Rules, left: TensorType, panels: TensorType) -> TensorType:
        if self.instruction not in DOTS:
            raise InvalidValueError(f"the instructions are {', '.join(DOTS)}")
        dot = self.dot
        if (left.dtype, panels.dtype) != (dot.left, dot.right):
            raise InvalidTypeError(f"{self.instruction} multiplies {dot.left} with {dot.right}")
        if panels.rank < 3 or not isinstance(row := panels.shape[-1], int) or row % dot.terms:
            raise ShapeError(f"the panels need three axes or more, and rows of {dot.terms} terms")
        *batch, count, steps, _ = panels.shape
        rules.at_least(count * (row // dot.terms), self.columns, "the panels are too few")
        right = TensorType(panels.dtype, (*batch, dims.multiply(steps, dot.terms), self.columns))
        return MatMul(dot.accumulator).infer(rules, left, right)

    def evaluate(self, left: Array, panels: Array) -> Array:
        *batch, count, steps, row = panels.shape
        terms = self.dot.terms
        split = panels.reshape(*batch, count, steps, row // terms, terms)
        right = np.moveaxis(split, (-3, -1), (-4, -3)).reshape(*batch, steps * terms, -1)
        return MatMul(self.dot.accumulator).evaluate(left, right[..., : int(self.columns)])

"""Activations of eight bits: the op that rounds them in groups, and the matmul that reads them.

A row becomes int32 words. Each group has the words of its codes, then the bits of its float32
scale, and then the sum of its codes. An activation stands for `code * scale`.
"""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dtypes import Array, DType
from stagec.ir.op import Op
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.scheduled import Packed
from stagec.ir.rules import Rules, float_dtype
from stagec.ir.types import ShapedType, TensorType

INT8_MAX = 127
#: A group fills whole vectors on every CPU.
GROUP_UNIT = 16
#: The words that follow the codes of a group of activations.
GROUP_TAIL = 2
#: What `vpdpbusd`, which takes no signed weights, finds added to each of 8 bits.
UNSIGNED_SHIFT = 128
#: The terms that each instruction adds in one step.
STEP_TERMS = {"pmaddwd": 2, "vpdpbusd": 4, "sdot": 4, "smmla": 8}


class RoundGroups(Op):
    """The rows of `x` as words, each of which holds `terms` codes of -127 to 127.

    Each `group_size` elements share a scale, which is their largest magnitude over 127, or NaN if
    that is not finite. Zeros fill up the last group. If it `is_paired`, a group's last word has two
    sums of 16 bits: that of the first two codes of each word, and then that of the other two.
    """

    mnemonic = "round_groups"
    is_internal = True
    is_sequential = True
    optional_attributes = ("is_paired",)
    group_size: int
    terms: int
    is_paired: bool = False

    @property
    def group_words(self) -> int:
        return self.group_size // self.terms + GROUP_TAIL

    @property
    def code_dtype(self) -> DType:
        return DType.int8 if self.terms == 4 else DType.int16

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        if float_dtype(x).widened is not DType.float32:
            raise InvalidTypeError("it is not defined for float64")
        if self.group_size < 1 or self.group_size % GROUP_UNIT or self.terms not in (2, 4):
            raise InvalidValueError(f"a group is a multiple of {GROUP_UNIT}, in words of 2 or 4")
        if x.rank < 1 or not isinstance(depth := x.shape[-1], int):
            raise ShapeError("the rows need a fixed size")
        words = dims.ceil_divide(depth, self.group_size) * self.group_words
        return TensorType(DType.int32, (*x.shape[:-1], words))

    def evaluate(self, x: Array) -> Array:
        *leading, depth = x.shape
        count = -(-depth // self.group_size)
        spare = [*[(0, 0)] * len(leading), (0, count * self.group_size - depth)]
        groups = np.pad(x.astype(np.float32), spare).reshape(*leading, count, self.group_size)
        scales = np.abs(groups).max(-1, keepdims=True) / np.float32(INT8_MAX)
        scales[~np.isfinite(scales)] = np.nan
        with np.errstate(all="ignore"):
            ratios = groups / np.where(scales > 0, scales, 1)
        codes = np.rint(np.fmax(np.fmin(ratios, INT8_MAX), -INT8_MAX)).astype(self.code_dtype.dtype)
        sums = codes.sum(-1, np.int32, keepdims=True)
        if self.is_paired:
            pairs = codes.reshape(*leading, count, self.group_size // 4, 2, 2)
            sums = pairs.sum((-3, -1), np.int16).view(np.int32)
        words = np.concatenate([codes.view(np.int32), scales.view(np.int32), sums], -1)
        return words.reshape(*leading, count * self.group_words)


class GroupedMatMul(Packed):
    """A float32 product of the `words` of a `RoundGroups` with a matrix of `columns` columns.

    The `instruction` sums the products of each group as integers. The panels hold 8-bit weights,
    and are those of a `DotMatMul`.
    """

    mnemonic = "grouped_matmul"
    columns: int
    group_size: int
    instruction: str

    @property
    def rounding(self) -> RoundGroups:
        """The op that makes the left operand."""
        return RoundGroups(self.group_size, min(self.terms, 4))

    @property
    def terms(self) -> int:
        return STEP_TERMS[self.instruction]

    def panel_shape(self, panels: ShapedType) -> tuple[int, int]:
        """The rows of a panel for each group, and the columns of a panel."""
        return self.group_size // self.terms, int(panels.shape[-1]) // self.terms

    def infer(self, rules: Rules, words: TensorType, panels: TensorType) -> TensorType:
        if self.instruction not in STEP_TERMS:
            raise InvalidValueError(f"the instructions are {', '.join(STEP_TERMS)}")
        codes = DType.uint8 if self.instruction == "vpdpbusd" else DType.int8
        if words.dtype is not DType.int32 or panels.dtype is not codes:
            raise InvalidTypeError(f"{self.instruction} takes no {words.dtype} with {panels.dtype}")
        if panels.rank < 3 or not panels.is_static or panels.shape[-1] % self.terms:
            raise ShapeError("the panels need three axes or more of fixed sizes, and whole steps")
        self.rounding.infer(rules, TensorType(DType.float32, (self.group_size,)))
        (*batch, count, rows, _), (group_rows, width) = panels.shape, self.panel_shape(panels)
        rules.equal(rows % group_rows, 0, "the panels end within a group")
        rules.at_least(count * width, self.columns, "the panels are too few")
        right = (*batch, rows // group_rows * self.rounding.group_words, self.columns)
        product = MatMul().infer(rules, words, TensorType(words.dtype, right))
        return TensorType(DType.float32, product.shape)

    def evaluate(self, words: Array, panels: Array) -> Array:
        rounding, leading = self.rounding, words.shape[:-1]
        count = words.shape[-1] // rounding.group_words
        groups = np.ascontiguousarray(words).reshape(*leading, count, rounding.group_words)
        codes = groups[..., :-GROUP_TAIL].view(rounding.code_dtype.dtype)
        left = codes * groups[..., -GROUP_TAIL, None].view(np.float32).astype(np.float64)
        steps, depth = self._steps(panels), count * self.group_size
        right = np.moveaxis(steps, (-3, -1), (-4, -3)).reshape(*panels.shape[:-3], depth, -1)
        product = MatMul(DType.float32)
        return product.evaluate(left.reshape(*leading, depth), right[..., : self.columns])

    def _steps(self, panels: Array) -> Array:
        """The weights as `[..., panels, steps, columns, terms]`."""
        shift = UNSIGNED_SHIFT if panels.dtype == np.uint8 else 0
        weights: Array = panels.astype(int) - shift
        return weights.reshape(*panels.shape[:-1], -1, self.terms)

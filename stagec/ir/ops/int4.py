"""The 4-bit weights of a GPU and of a recurrent layer, and the ops that make and read them.

A matrix becomes int32 words, `[..., panels, groups * (group_size + 8), lanes]`. A panel has
`8 * lanes` columns, and a group is `group_size` of its rows. Each of those is one vector of words,
whose nibble `n` in lane `i` is the code of column `n * lanes + i`. Eight more vectors end the
group, with a word for each column: a bfloat16 scale above a bfloat16 offset. A weight stands for
`code * scale + offset`. A GPU reads words of a single lane.
"""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, convert
from stagec.ir.op import Op
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.scheduled import Packed
from stagec.ir.quantization import GROUP_SIZES
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType

NIBBLES = 8
TOP_CODE = 15
#: The roundings that are tried: how many steps a group's range spans, and the code at its middle.
TRIALS = tuple((steps, middle) for steps in (15, 16, 17, 18) for middle in (7.5, 7, 8))


def _word_shape(depth: Size, columns: Size, group_size: int, lanes: Size) -> Shape:
    if group_size not in GROUP_SIZES or lanes not in (1, 4, 8, 16):
        raise InvalidValueError(f"the group size is one of {GROUP_SIZES}; lanes are 1, 4, 8 or 16")
    if not isinstance(depth, int):
        raise ShapeError("the contracted size must be fixed")
    vectors = dims.ceil_divide(depth, group_size) * (group_size + NIBBLES)
    return dims.ceil_divide(columns, NIBBLES * int(lanes)), vectors, lanes


class QuantizeInt4(Op):
    """Float32 `matrices` as int32 words of 4-bit codes, for vectors of `lanes` lanes.

    Each `group_size` rows of a column get a scale and an offset: the least-squares fit of the best
    of `TRIALS`. A group that is not finite gets NaN as its scale.
    """

    mnemonic = "quantize_int4"
    is_sequential = True
    is_internal = True
    group_size: int
    lanes: int

    def infer(self, rules: Rules, matrices: TensorType) -> TensorType:
        if matrices.dtype is not DType.float32:
            raise InvalidTypeError("it is defined for float32 only")
        if matrices.rank < 2 or not matrices.is_static:
            raise ShapeError("the operand needs two axes or more, of fixed sizes")
        if self.lanes == 1:
            raise InvalidValueError("it makes words of 4, 8 or 16 lanes")
        *batch, depth, columns = matrices.shape
        words = _word_shape(depth, columns, self.group_size, self.lanes)
        return TensorType(DType.int32, (*batch, *words))

    def evaluate(self, matrices: Array) -> Array:
        *batch, depth, columns = matrices.shape
        spare = -columns % (NIBBLES * self.lanes)
        padded = np.pad(matrices, [*[(0, 0)] * (matrices.ndim - 1), (0, spare)])
        panels = np.moveaxis(padded.reshape(*batch, depth, -1, NIBBLES, self.lanes), -4, 0)
        shifts = 4 * np.arange(NIBBLES, dtype=np.uint32)[:, None]
        parts = []
        for start in range(0, depth, self.group_size):
            with np.errstate(all="ignore"):
                codes, scale, offset = _fit(panels[start : start + self.group_size])
            words = np.zeros((self.group_size, *scale.shape[:-2], self.lanes), np.uint32)
            words[: len(codes)] = (codes << shifts).sum(-2)
            scale_and_offset = scale.view(np.uint32) | (offset.view(np.uint32) >> 16)
            parts += [np.moveaxis(words, 0, -2), scale_and_offset]
        return np.concatenate(parts, -2).view(np.int32)


def _fit(group: Array) -> tuple[Array, Array, Array]:
    """The codes, scales and offsets of columns that run along the first axis."""
    low = group.min(0)
    span = group.max(0) - low
    unit = np.where(span > 0, (group - low) / span, 0)
    best = slope = intercept = np.zeros_like(low)
    for steps, middle in TRIALS:
        codes = np.rint((unit - 0.5) * steps + middle).clip(0, TOP_CODE)
        centered = codes - codes.mean(0)
        covariance = (centered * unit).sum(0)
        fitted = covariance / (centered * centered).sum(0)
        explained = fitted * covariance  # The more variance a fit explains, the less error is left.
        wins = explained > best
        best, slope = np.where(wins, explained, best), np.where(wins, fitted, slope)
        intercept = np.where(wins, unit.mean(0) - fitted * codes.mean(0), intercept)
    scale = _rounded_to_bfloat16(np.where(np.isfinite(span), slope * span, np.nan))
    offset = _rounded_to_bfloat16(low + intercept * span)
    codes = np.nan_to_num(np.rint((group - offset) / scale)).clip(0, TOP_CODE)
    return codes.astype(np.uint32), scale, offset


def _rounded_to_bfloat16(x: Array) -> Array:
    return convert(x, DType.bfloat16).astype(np.float32)


class Int4MatMul(Packed):
    """A matmul that sums in float32. `words` holds its right operand, of `columns` columns."""

    mnemonic = "int4_matmul"
    columns: int
    group_size: int

    def infer(self, rules: Rules, left: TensorType, words: TensorType) -> TensorType:
        if words.dtype is not DType.int32:
            raise InvalidTypeError("its words must be int32")
        if left.rank < 2 or words.rank < 3 or not words.is_static:
            raise ShapeError("it needs a matrix, and words in three axes or more of fixed sizes")
        depth = left.shape[-1]
        if words.shape[-3:] != _word_shape(depth, self.columns, self.group_size, words.shape[-1]):
            raise ShapeError(f"the words are not those of a {depth} by {self.columns} matrix")
        right = TensorType(DType.float32, (*words.shape[:-3], depth, self.columns))
        return MatMul(DType.float32).infer(rules, left, right)

    def evaluate(self, left: Array, words: Array) -> Array:
        *batch, panels, vectors, lanes = words.shape
        stride, width = self.group_size + NIBBLES, NIBBLES * lanes
        groups = words.view(np.uint32).reshape(*batch, panels, vectors // stride, stride, 1, lanes)
        shifts = 4 * np.arange(NIBBLES, dtype=np.uint32)[:, None]
        codes = (groups[..., : self.group_size, :, :] >> shifts) & TOP_CODE
        grid = np.swapaxes(groups[..., self.group_size :, :, :], -3, -2)
        scales, offsets = (grid >> 16 << 16).view(np.float32), (grid << 16).view(np.float32)
        weights = codes * scales + offsets
        rows = np.swapaxes(weights.reshape(*batch, panels, -1, width), -3, -2)
        right = rows.reshape(*batch, -1, panels * width)[..., : left.shape[-1], : self.columns]
        return MatMul(DType.float32).evaluate(left, right.astype(np.float32))

"""Matrices that a model stores as small codes, with a scale and a zero point for each block."""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.block_formats import CODED_FORMATS
from stagec.ir.dtypes import DType
from stagec.ir.op import Category, Composite
from stagec.ir.ops.blocks import InBlocks
from stagec.ir.ops.sources import Constant
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_rank, float_dtype
from stagec.ir.types import TensorType

CODE_BITS = 2, 4, 8


class DecodeBlocks(Composite):
    """The float32 rows `(code - zero) * scale`, which have `depth` elements each.

    A row of the uint8 `packed` has whole blocks of codes, which fill each byte from its low bits.
    `scales` and `zeros` are floats, with a column for each block. Without `zeros`, each is half the
    range of a code. If it `allows_rounding`, a CPU may round each block of what multiplies these
    rows to 8 bits.
    """

    mnemonic = "decode_blocks"
    category = Category.LAYOUT
    is_internal = True
    max_operands = 3
    bits: int
    block_size: int
    depth: int
    allows_rounding: bool = False

    def infer(
        self, rules: Rules, packed: TensorType, scales: TensorType, *zeros: TensorType
    ) -> TensorType:
        if self.bits not in CODE_BITS or self.block_size < 1 or self.block_size * self.bits % 8:
            raise InvalidValueError("a code has 2, 4 or 8 bits, and a block fills whole bytes")
        if packed.dtype is not DType.uint8 or len(zeros) > 1:
            raise InvalidTypeError("it takes codes in uint8, scales, and perhaps zero points")
        check_rank(packed, 2, "the codes")
        (rows, size), blocks = packed.shape, dims.ceil_divide(self.depth, self.block_size)
        rules.equal(
            size * 8, blocks * self.block_size * self.bits, "the codes do not fit the depth"
        )
        for numbers in (scales, *zeros):
            float_dtype(numbers)
            rules.same_shape(numbers.shape, (rows, blocks), "each block needs one number")
        return TensorType(DType.float32, (rows, self.depth))

    def decompose(self, packed: Term, scales: Term, *zeros: Term) -> Term:
        rows, blocks = scales.shape
        codes = unpacked(packed, self.bits).reshape(rows, blocks, self.block_size)
        step, *zero = (x.cast(DType.float32).reshape(rows, blocks, 1) for x in (scales, *zeros))
        floats = (codes.cast(DType.float32) - (zero[0] if zero else 1 << (self.bits - 1))) * step
        return floats.reshape(rows, blocks * self.block_size).part(1, 0, self.depth)


def unpacked(packed: Term, bits: int) -> Term:
    """A uint8 for each code in the bytes along the last axis."""
    if bits == 8:
        return packed
    shifts = packed.make(Constant.of(np.arange(0, 8, bits, dtype=np.uint8)))
    codes = (packed.reshape(*packed.shape, 1) >> shifts) & ((1 << bits) - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


class PackCodes(InBlocks):
    """The rows of codes that `DecodeBlocks` takes, one for each column, as panels. None is rounded.

    The `fields` have the format's dtype, and the shape `[fields, columns, groups]`.
    """

    mnemonic = "pack_codes"
    is_sequential = True
    lanes: int

    def infer(self, rules: Rules, packed: TensorType, fields: TensorType) -> TensorType:
        self._check_format(CODED_FORMATS)
        format = self.blocks
        if (packed.dtype, fields.dtype) != (DType.uint8, format.dtype):
            raise InvalidTypeError(f"it takes codes in uint8, and fields of {format.dtype}")
        check_rank(fields, 3, "the fields")
        count, columns, groups = fields.shape
        depth = groups * format.group_size
        if count != format.fields or packed.shape != (columns, depth * format.bits // 8):
            raise ShapeError("the fields do not fit the codes")
        return TensorType(DType.int32, self._panel_shape(depth, columns, self.lanes))

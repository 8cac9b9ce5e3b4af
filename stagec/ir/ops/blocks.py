"""The ops that make and read panels in a block format, which `ir.block_formats` describes."""

from __future__ import annotations

from collections.abc import Collection

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.block_formats import BLOCK_FORMATS, FITTED_FORMATS, GGUF_FORMATS, STEP, BlockFormat
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Category, Op
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.rounding import RoundGroups
from stagec.ir.ops.scheduled import Packed
from stagec.ir.rules import Rules, check_indices
from stagec.ir.types import TensorType

_INSTRUCTIONS = ("pmaddubsw", "vpdpbusd", "sdot")


class InBlocks(Op):
    """An op on panels in the block format of the name `format`."""

    is_internal = True
    format: str

    @property
    def blocks(self) -> BlockFormat:
        return BLOCK_FORMATS[self.format]

    def _check_format(self, names: Collection[str] = BLOCK_FORMATS) -> None:
        if self.format not in names:
            raise InvalidValueError(f"the formats are {', '.join(names)}")

    def _panel_shape(self, depth: Size, columns: Size, lanes: Size) -> Shape:
        if lanes not in (4, 8, 16):
            raise InvalidValueError("a vector has 4, 8 or 16 lanes")
        if not isinstance(depth, int) or not isinstance(columns, int):
            raise ShapeError("the matrix needs fixed sizes")
        return dims.ceil_divide(columns, 2 * lanes), self.blocks.vectors(depth), lanes

    def _check_panels(self, panels: TensorType, depth: Size, columns: Size) -> None:
        self._check_format()
        if panels.dtype is not DType.int32 or panels.rank < 3 or not panels.is_static:
            raise ShapeError("the panels are int32, in three axes or more of fixed sizes")
        if panels.shape[-3:] != self._panel_shape(depth, columns, panels.shape[-1]):
            raise ShapeError(f"the panels are not those of a {depth} by {columns} matrix")


class FitBlocks(InBlocks):
    """Float32 `matrices`, `[..., depth, columns]`, rounded to panels for vectors of `lanes` lanes.

    Each group takes the scale, and the offset, that leave the least error among those it tries.
    """

    mnemonic = "fit_blocks"
    is_sequential = True
    lanes: int

    def infer(self, rules: Rules, matrices: TensorType) -> TensorType:
        self._check_format(FITTED_FORMATS)
        if matrices.dtype is not DType.float32 or matrices.rank < 2:
            raise InvalidTypeError("it is defined for matrices of float32")
        *batch, depth, columns = matrices.shape
        return TensorType(DType.int32, (*batch, *self._panel_shape(depth, columns, self.lanes)))


class PackBlocks(InBlocks):
    """The `rows` of bytes that a GGUF file has, one for each column, as panels. None is rounded."""

    mnemonic = "pack_blocks"
    is_sequential = True
    lanes: int

    def infer(self, rules: Rules, rows: TensorType) -> TensorType:
        self._check_format(GGUF_FORMATS)
        block_bytes = GGUF_FORMATS[self.format][1]
        if rows.dtype is not DType.uint8 or rows.rank < 2 or rows.shape[-1] % block_bytes != 0:
            raise InvalidTypeError(f"it takes rows of uint8, in blocks of {block_bytes}")
        *batch, columns, size = rows.shape
        depth = size // block_bytes * self.blocks.span
        return TensorType(DType.int32, (*batch, *self._panel_shape(depth, columns, self.lanes)))


class BlockMatMul(InBlocks, Packed):
    """A float32 product with `panels` of `columns` columns. The depth is whole groups.

    With an `instruction`, `left` is the words that `rounding` makes, and each group is summed as
    integers.
    """

    mnemonic = "block_matmul"
    columns: int
    instruction: str | None = None

    @property
    def blocks(self) -> BlockFormat:
        """`pmaddubsw` sums a group in 16 bits, which hold only 16 terms with codes of 6 bits."""
        format = super().blocks
        overflows = self.instruction == "pmaddubsw" and format.bits == 6 and format.group_size > 16
        return format.halved() if overflows else format

    @property
    def rounding(self) -> RoundGroups:
        return RoundGroups(self.blocks.group_size, STEP, self.instruction == "pmaddubsw")

    @property
    def group_length(self) -> int:
        """The elements that a group takes in a row of the left operand."""
        return self.rounding.group_words if self.instruction else self.blocks.group_size

    def depth(self, length: Size) -> Size:
        """The terms of a left operand whose rows have this `length`."""
        return length // self.group_length * self.blocks.group_size

    def infer(self, rules: Rules, left: TensorType, panels: TensorType) -> TensorType:
        self._check_format()
        if self.instruction not in (None, *_INSTRUCTIONS):
            raise InvalidValueError(f"the instructions are {', '.join(_INSTRUCTIONS)}")
        if left.rank < 2 or left.shape[-1] % self.group_length != 0:
            raise ShapeError("it needs a matrix whose rows are whole groups")
        if left.dtype.widened is not (DType.int32 if self.instruction else DType.float32):
            raise InvalidTypeError(f"it takes no rows of {left.dtype}")
        self._check_panels(panels, self.depth(left.shape[-1]), self.columns)
        right = TensorType(DType.float32, (*panels.shape[:-3], left.shape[-1], self.columns))
        return MatMul(DType.float32).infer(rules, TensorType(DType.float32, left.shape), right)


class BlockLookup(InBlocks, Packed):
    """The columns at the `indices` of one matrix in `panels`, each as a row of `depth` float32s.

    The indices must have been checked. A negative one counts from the end.
    """

    mnemonic = "block_lookup"
    category = Category.LAYOUT
    is_sequential = True
    depth: int
    columns: int

    def infer(self, rules: Rules, indices: TensorType, panels: TensorType) -> TensorType:
        check_indices(indices)
        self._check_panels(panels, self.depth, self.columns)
        if panels.rank != 3:
            raise ShapeError("the panels are those of one matrix")
        return TensorType(DType.float32, (*indices.shape, self.depth))

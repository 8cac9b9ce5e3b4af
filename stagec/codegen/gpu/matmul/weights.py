"""Right operands that binding has packed, so that a warp reads them in one run of whole chunks.

A panel of floats or int8 has one chunk for each term. A panel of int4 has eight columns, and one
word for each term: see `ir.ops.int4`, with a single lane.
"""

from __future__ import annotations

from collections.abc import Callable

from stagec.codegen.gpu.kernel import GpuKernel
from stagec.codegen.gpu.matmul.operands import Operand, clamped, zero_unless
from stagec.codegen.gpu.mma import CHUNK_BYTES
from stagec.codegen.values import Val
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.op import Index, flatten_index
from stagec.ir.ops.int4 import NIBBLES

_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_INT8_SIGNS, _INT8_BIAS = 0x80808080, 128


class Panels(Operand):
    """The operand of a `PackedMatMul`. `matrix` gives its leading indices in the batch."""

    is_panels, is_depth_major = True, False

    def __init__(
        self, node: Node, matrix: Callable[[Index], Index], batch: Shape, dtype: DType
    ) -> None:
        left, panels = node.inputs
        width = NIBBLES if isinstance(node.op, ops.Int4MatMul) else panels.shape[-1]

        def index(place: Index, line: Size, term: Size) -> Index:
            return (*matrix(place), dims.floor_divide(line, width), term, dims.modulo(line, width))

        lines = dims.multiply(panels.shape[-3], width)
        super().__init__(panels, index, batch, lines, left.shape[-1], dtype)

    def _widen(self, elements: Val) -> Val:
        if elements.dtype is not DType.int8 or elements.lanes < 4:
            return elements.to(self.dtype)
        b = elements.builder
        words = b.pure("llvm.bitcast", [elements], DType.uint32, elements.lanes // 4)
        return _fields(words ^ _INT8_SIGNS, 8, _INT8_BIAS)


class Int4Panels(Panels):
    """The operand of an `Int4MatMul`."""

    terms_per_load = CHUNK_BYTES // DType.int32.itemsize
    load_width = least_width = NIBBLES

    def __init__(
        self, node: Node, matrix: Callable[[Index], Index], batch: Shape, dtype: DType
    ) -> None:
        assert isinstance(node.op, ops.Int4MatMul)
        super().__init__(node, matrix, batch, dtype)
        self.group_size = node.op.group_size

    def read(
        self, kernel: GpuKernel, batch: Index, line: Size, term: Size, width: int, terms: int = 1
    ) -> list[Val]:
        b, size = kernel.builder, self.group_size
        panel, _ = clamped(kernel, dims.floor_divide(line, NIBBLES), self.value.shape[-3], 1)
        run, _ = clamped(
            kernel, dims.floor_divide(term, terms), dims.ceil_divide(self.depth, terms), 1
        )
        first = dims.multiply(run, terms)
        group = dims.multiply(dims.floor_divide(first, size), size + NIBBLES)
        corner = flatten_index(
            self.index(batch, dims.multiply(panel, NIBBLES), group), self.value.shape
        )
        start = kernel.pointer(kernel.memory[self.value].cast(DType.uint32), corner)
        words = kernel.pointer(start, dims.modulo(first, size)).load(terms, constant=True)
        grid = (start + size).load(NIBBLES, constant=True)
        scale, offset = (bits.bitcast(DType.float32) for bits in (grid & 0xFFFF0000, grid << 16))
        # Past the end a code stands for the offset, which is finite unless the whole sum is NaN.
        weights = [b.fma(_fields(words.lane(i), 4), scale, offset) for i in range(terms)]
        return [zero_unless(kernel.is_below(term, self.depth), vector) for vector in weights]


def _fields(words: Val, bits: int, bias: int = 0) -> Val:
    """Each unsigned field of so many `bits`, less `bias`, as float32.

    The conversion instruction is too slow to keep up with memory. A field is therefore masked
    where it lies, under the exponent that makes its lowest bit worth one.
    """
    b, count = words.builder, 32 // bits
    lanes = range(words.lanes * count)
    spread = words.shuffle(words, [i // count for i in lanes]) if words.lanes > 1 else words
    halves, places = zip(*(divmod(i % count * bits, 16) for i in lanes), strict=True)
    shifted = spread >> b.vector([16 * half for half in halves], DType.uint32)
    masks = b.vector([(2**bits - 1) << place for place in places], DType.uint32)
    powers = [_FRACTION_BITS - place for place in places]
    exponents = b.vector([(_EXPONENT_BIAS + p) << _FRACTION_BITS for p in powers], DType.uint32)
    leading = b.vector([2.0**power + bias for power in powers], DType.float32)
    return ((shifted & masks) | exponents).bitcast(DType.float32) - leading

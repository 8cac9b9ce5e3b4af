"""Right operands that binding has packed, so that a warp reads them in one run of whole chunks.

A panel of floats or int8 has one chunk for each term. A panel of int4 has eight columns, and one
word for each term: see `ir.ops.int4`, with a single lane.
"""

from __future__ import annotations

import struct

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.operands import Operand, clamped, zero_unless
from stagec.compiler.codegen.gpu.mma import CHUNK_BYTES
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index, flatten_index
from stagec.ir.ops.int4 import NIBBLES

_WHOLE_NUMBERS, _LOW_NIBBLES = 2.0**23, 0x0F0F0F0F
_INT8_SIGNS, _INT8_BIAS = 0x80808080, 128


class Panels(Operand):
    """The operand of a `PackedMatMul`."""

    is_panels, is_depth_major = True, False

    def __init__(self, product: ProductShape) -> None:
        node, panels = product.node, product.node.inputs[1]
        width = NIBBLES if isinstance(node.op, ops.Int4MatMul) else panels.shape[-1]

        def index(place: Index, line: Size, term: Size) -> Index:
            panel, column = dims.floor_divide(line, width), dims.modulo(line, width)
            return (*product.right_matrix(place), panel, term, column)

        lines = dims.multiply(panels.shape[-3], width)
        super().__init__(panels, index, product.batch, lines, product.depth, node.output.dtype)

    def _widen(self, elements: Val) -> Val:
        if elements.dtype is not DType.int8 or elements.lanes < 4:
            return elements.to(self.dtype)
        b = elements.builder
        words = b.reinterpret(elements, DType.uint32)
        biased = [words.lane(i) ^ _INT8_SIGNS for i in range(words.lanes)]
        return b.join([weight for word in biased for weight in _bytes(word, _INT8_BIAS)])


class Int4Panels(Panels):
    """The operand of an `Int4MatMul`."""

    terms_per_load = CHUNK_BYTES // DType.int32.itemsize
    load_width = least_width = NIBBLES

    def __init__(self, product: ProductShape) -> None:
        assert isinstance(product.node.op, ops.Int4MatMul)
        super().__init__(product)
        self.group_size = product.node.op.group_size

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
        weights = [b.fma(_nibbles(words.lane(i)), scale, offset) for i in range(terms)]
        return [zero_unless(kernel.is_below(term, self.depth), vector) for vector in weights]


def _nibbles(word: Val) -> Val:
    """The eight codes of a word, as float32."""
    even, odd = (_bytes(bits & _LOW_NIBBLES) for bits in (word, word >> 4))
    return word.builder.join([code for pair in zip(even, odd, strict=True) for code in pair])


def _bytes(word: Val, bias: int = 0) -> list[Val]:
    """Each unsigned byte of a word, less `bias`, as float32.

    The conversion instruction is too slow to keep up with memory. One permute instead makes the
    byte the lowest of the float 2**23, whose last bit is worth one.
    """
    b = word.builder
    source = b.reinterpret(word, DType.uint8)
    power = b.vector(list(struct.pack("<f", _WHOLE_NUMBERS)), DType.uint8)
    placed = [source.shuffle(power, [i, 5, 6, 7]) for i in range(4)]
    return [b.reinterpret(x, DType.float32) - (_WHOLE_NUMBERS + bias) for x in placed]

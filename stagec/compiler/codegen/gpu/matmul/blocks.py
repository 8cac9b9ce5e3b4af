"""Reads panels in a block format, for matmuls and for lookups.

`ir.block_formats` has the layout, here with four lanes: one load has a step of eight columns.
"""

from __future__ import annotations

import operator
from functools import reduce

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.operands import Panels, bytes_as_floats, zero_unless
from stagec.compiler.codegen.math.conversions import from_storage
from stagec.ir import ops
from stagec.ir.block_formats import CHUNK, GPU_LANES, STEP, BlockFormat
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index

_WIDTH = 2 * GPU_LANES


class BlockPanels(Panels):
    """The operand of a `BlockMatMul`."""

    k_per_load = STEP
    load_width = least_width = _WIDTH

    def __init__(self, kernel: GpuKernel, product: ProductShape) -> None:
        assert isinstance(product.node.op, ops.BlockMatMul)
        super().__init__(kernel, product, _WIDTH)
        self.format, self._matrix = product.node.op.blocks, product.right_matrix

    def read(self, batch: Index, mn: Size, k: Size, width: int, count: int = 1) -> list[Val]:
        kernel = self.kernel
        panel, _ = self._clamped(mn // _WIDTH, self.value.shape[-3], 1)
        run, _ = self._clamped(k // count, self.size_k // count, 1)
        corner = flatten_index((*self._matrix(batch), panel, 0, 0), self.value.shape)
        start = kernel.pointer(kernel.memory[self.value], corner)
        weights = _rows(self.format, start, kernel.value(run * count), count)
        return [zero_unless(kernel.is_below(k, self.size_k), row) for row in weights]


def emit_block_lookup(kernel: GpuKernel, node: Node) -> None:
    assert isinstance(node.op, ops.BlockLookup)
    indices, panels = node.inputs
    with kernel.thread_per_element(node.output.shape) as index:
        column = kernel.elements.position(indices, index[:-1], node.op.columns, None)
        corner = flatten_index((column // _WIDTH, 0, 0), panels.shape)
        start = kernel.pointer(kernel.memory[panels], corner)
        (row,) = _rows(node.op.blocks, start, kernel.value(index[-1]), 1)
        picked, lane = row.lane(0), kernel.value(column % _WIDTH)
        for other in range(1, _WIDTH):
            picked = lane.eq(other).select(row.lane(other), picked)
        kernel.store(node.output, index, picked, None)


def _rows(format: BlockFormat, panel: Ptr, first: Val, count: int) -> list[Val]:
    """The weights of `count` terms of one step, from the term `first` on."""
    b, first = panel.builder, first.to(DType.uint32)
    block = _vector(panel.cast(DType.uint32), first // format.span * format.vectors(format.span))
    term = first % format.span
    chunk = _vector(block, term // CHUNK * format.bits + format.head_vectors)
    halves = [_codes(format, chunk, term % CHUNK // STEP * 2 + half) for half in range(2)]
    words = [half.lane(i) for half in halves for i in range(GPU_LANES)]
    words = words if count == STEP else [word >> (term % STEP * 8) for word in words]
    columns = [bytes_as_floats(word, format.zero) for word in words]
    scale, *offset = (
        _field(format, block, i, term // format.group_size) for i in range(format.fields)
    )
    rows = (b.join([column[i] for column in columns]) for i in range(count))
    return [b.fma(codes, scale, *offset) if offset else codes * scale for codes in rows]


def _vector(start: Ptr, number: Val | int) -> Ptr:
    return (start + number * GPU_LANES).aligned(VECTOR_BYTES)


def _codes(format: BlockFormat, chunk: Ptr, vector: Val) -> Val:
    parts, below = [], 0
    for bits in format.planes:
        sharing, mask = 8 // bits, ((1 << bits) - 1) * 0x01010101
        words = _vector(chunk, vector // sharing + below).load(GPU_LANES, constant=True)
        parts.append(((words >> (vector % sharing * bits)) & mask) << below)
        below += bits
    return reduce(operator.or_, parts)


def _field(format: BlockFormat, block: Ptr, field: int, group: Val) -> Val:
    """The scales or the offsets of a group."""
    factor = from_storage(_vector(block, field).cast(format.dtype).load(_WIDTH, constant=True))
    if not format.is_nested:
        return factor
    start = _vector(block, format.fields).cast(DType.int8)
    place = (start + (group + field * format.scales) * _WIDTH).aligned(_WIDTH)
    return factor * place.load(_WIDTH, constant=True).to(DType.float32)

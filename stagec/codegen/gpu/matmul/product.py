"""A matmul as a batch of matrix products, and the way from its sums to the kernel's result."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stagec.codegen.builder.values import Val
from stagec.codegen.gpu.indexer import VECTOR_BYTES, multiple_of
from stagec.codegen.gpu.kernel import GpuKernel, Room
from stagec.codegen.gpu.matmul.operands import Operand, distance
from stagec.codegen.gpu.matmul.weights import Int4Panels, Panels
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Index, View, broadcast_index, flatten_index, unflatten_index
from stagec.schedule.accesses import Variables

_JOIN_THREADS = 128


class Product:
    """`batch` products of `rows` by `depth` by `columns`, whose sums have `dtype`."""

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, node.output.dtype
        left, right = _narrow_operands(node)
        #: A dtype that holds the elements of both operands exactly.
        self.factor_dtype = left.dtype
        matrices = right.shape[: -3 if isinstance(node.op, ops.Packed) else -2]
        # Leading axes along which the right operand stays the same are just more rows.
        *leading, self.columns = node.output.shape
        varying = [axis for axis, size in enumerate(matrices) if size != 1]
        split = len(leading) - len(matrices) + varying[-1] if varying else 0
        self.batch, self._row_shape = tuple(leading[:split]), tuple(leading[split:])
        self.rows, self.depth = dims.product(self._row_shape), left.shape[-1]
        self.count = dims.product(self.batch)

        def left_index(batch: Index, row: Size, term: Size) -> Index:
            return (*broadcast_index(self.index(batch, row, 0)[:-1], left.shape[:-1]), term)

        def matrix(batch: Index) -> Index:
            return broadcast_index(self.index(batch, 0, 0)[:-2], matrices)

        def right_index(batch: Index, column: Size, term: Size) -> Index:
            return (*matrix(batch), term, column)

        self.left = Operand(left, left_index, self.batch, self.rows, self.depth, self.dtype)
        self.right = Operand(right, right_index, self.batch, self.columns, self.depth, self.dtype)
        if isinstance(node.op, ops.Packed):
            kind = Int4Panels if isinstance(node.op, ops.Int4MatMul) else Panels
            self.right = kind(node, matrix, self.batch, self.dtype)

    def index(self, batch: Index, row: Size, column: Size) -> Index:
        return (*batch, *unflatten_index(row, self._row_shape), column)

    def is_stored_by_columns(self, graph: Graph) -> bool:
        """Whether the epilogue puts the next row nearer in memory than the next column."""
        variables, readers, value = Variables("m"), graph.readers(), self.node.output
        row, column = variables.over((self.rows, self.columns))
        index = self.index(variables.over(self.batch), row, column)
        while readers[value] and not isinstance(readers[value][0].op, ops.BufferStore):
            reader = readers[value][0]
            if isinstance(reader.op, View):
                index = reader.op.result_index(index, value.shape)
            value = reader.output
        offset = flatten_index(index, value.shape)
        return distance(offset, row) < distance(offset, column)

    @property
    def store_width(self) -> int:
        """The columns that a thread finishes together."""
        return multiple_of(self.columns, VECTOR_BYTES // self.factor_dtype.itemsize)


@dataclass(frozen=True)
class Parts:
    """The depth is cut into `count` parts. Unless that is one, their sums wait in `room`."""

    product: Product
    count: Size
    room: Room

    def write(self, kernel: GpuKernel, part: Size, index: Index, sums: Val) -> None:
        b, shape = kernel.builder, self.product.node.output.shape

        def keep() -> list[Val]:
            offset = flatten_index((part, *index), (self.count, *shape))
            kernel.indexer.store(kernel.scratch(self.room), offset, sums, None)
            return []

        def finish() -> list[Val]:
            kernel.write_from(self.product.node, index, sums, None)
            return []

        if isinstance(self.count, int):
            (finish if self.count == 1 else keep)()
        else:
            b.choose(kernel.indexer.value(self.count) > 1, keep, finish)

    def emit_join(self, kernel: GpuKernel, gate: Size) -> None:
        """A launch that adds the parts in their order, so that every run gives the same bits."""
        product, b, indexer = self.product, kernel.builder, kernel.indexer
        output = product.node.output
        width, size = math.gcd(product.store_width, 4), output.type.size
        vectors = dims.floor_divide(size, width)
        (block,) = enter_grid(kernel, _JOIN_THREADS, gate, dims.ceil_divide(vectors, _JOIN_THREADS))
        with kernel.within(dims.add(kernel.thread, block, _JOIN_THREADS), vectors) as number:
            across = dims.floor_divide(product.columns, width)
            *leading, vector = unflatten_index(number, (*output.shape[:-1], across))
            column = indexer.vector_variable(product.columns, vector, width)
            first = kernel.pointer(kernel.scratch(self.room), dims.multiply(number, width))

            def add(part: Val, sums: list[Val]) -> list[Val]:
                start = dims.multiply(indexer.variable(self.count, part), size)
                return [sums[0] + kernel.pointer(first, start).load(width)]

            sums = b.fold(1, indexer.value(self.count), [first.load(width)], add)
            kernel.write_from(product.node, (*leading, column), sums[0], None)


def enter_grid(kernel: GpuKernel, threads: int, gate: Size, *counts: Size) -> Index:
    """`split_into_blocks` for a launch that is skipped unless `gate` is 1."""
    (block,) = kernel.split_into_blocks(threads, dims.product((gate, *counts)))
    indexer, places = kernel.indexer, list[Size]()
    rest = indexer.value(block).to(DType.uint32)
    for axis, count in reversed(list(enumerate(counts))):
        divisor = indexer.value(count).to(DType.uint32)
        place = rest if dims.product(counts[:axis]) == 1 else rest % divisor
        places.insert(0, indexer.variable(count, place.to(DType.int64)))
        rest //= divisor
    return tuple(places)


def _narrow_operands(node: Node) -> tuple[Value, Value]:
    """The operands before they were widened, if one 16-bit float holds the elements of both."""
    left, right = (x.operands[0] if isinstance(x.op, ops.Cast) else x for x in node.inputs)
    fits = right.dtype in (left.dtype, DType.int8) and left.dtype.is_half
    if fits and node.output.dtype is DType.float32:
        return left, right
    return node.inputs[0], node.inputs[1]

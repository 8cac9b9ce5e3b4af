"""What a contraction is on every target: a batch of matrix products, and an epilogue after it."""

from __future__ import annotations

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, broadcast_index, unflatten_index
from stagec.ir.op import View


class ProductShape:
    """A matmul as a `batch` of products of `rows` by `depth` by `columns`."""

    def __init__(self, node: Node) -> None:
        left, right = node.inputs
        self.node, self.is_packed = node, isinstance(node.op, ops.Packed)
        self._matrices = right.shape[: -3 if self.is_packed else -2]
        # Leading axes along which the right operand stays the same are just more rows.
        *leading, self.columns = node.output.shape
        varying = [axis for axis, size in enumerate(self._matrices) if size != 1]
        split = len(leading) - len(self._matrices) + varying[-1] if varying else 0
        self.batch, self._row_shape = tuple(leading[:split]), tuple(leading[split:])
        self.rows, self.depth = dims.product(self._row_shape), left.shape[-1]

    def index(self, batch: Index, row: Size, column: Size) -> Index:
        """Where the result has a sum."""
        return (*batch, *unflatten_index(row, self._row_shape), column)

    def left_index(self, batch: Index, row: Size, term: Size) -> Index:
        """Where the left operand has a term of a row."""
        leading = self.index(batch, row, 0)[:-1]
        return (*broadcast_index(leading, self.node.inputs[0].shape[:-1]), term)

    def right_matrix(self, batch: Index) -> Index:
        """The entries of the right operand's index that choose its matrix, or its panels."""
        return broadcast_index(self.index(batch, 0, 0)[:-2], self._matrices)


def follow_epilogue(kernel: Graph, value: Value, index: Index) -> tuple[Value, Index]:
    """The value that `kernel` writes, and the element of it that `value[index]` becomes."""
    readers = kernel.readers()
    while readers[value] and not isinstance(readers[value][0].op, ops.BufferStore):
        reader = readers[value][0]
        if isinstance(reader.op, View):
            index = reader.op.result_index(index, value.shape)
        value = reader.output
    return value, index

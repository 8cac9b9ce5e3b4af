"""The generator of `BlockMatMul`."""

from __future__ import annotations

from stagec.compiler.codegen.cpu.blocks.floats import FloatTiling
from stagec.compiler.codegen.cpu.blocks.matrix_units import integer_tiling
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.streamed_matmul import StreamedMatMul
from stagec.compiler.codegen.cpu.tiles import Tiling
from stagec.ir import ops
from stagec.ir.graph import Node

#: The terms of a block of the depth, for integers. A panel's expansion fills half the first cache.
_INTEGER_DEPTH = 768


def emit_block_matmul(kernel: Kernel, node: Node) -> None:
    _BlockMatMul(kernel, node).emit()


class _BlockMatMul(StreamedMatMul):
    """Its depth counts the elements of the left operand, which may be words."""

    @property
    def _op(self) -> ops.BlockMatMul:
        assert isinstance(self.node.op, ops.BlockMatMul)
        return self.node.op

    def _choose_tiling(self) -> Tiling:
        op = self._op
        if op.instruction is None:
            return FloatTiling(self.kernel, self.rows, op.format, self._most_depth())
        return integer_tiling(self.kernel, self.rows, op, self._most_depth() // op.group_length)

    def _most_depth(self) -> int:
        op, format = self._op, self._op.blocks
        terms = self.blocking.depth if op.instruction is None else _INTEGER_DEPTH
        return max(terms // format.span, 1) * format.groups * op.group_length

"""The generator of `BlockLookup`. It expands a block of a panel, and keeps one column of that."""

from __future__ import annotations

from stagec.compiler.codegen.cpu.blocks.floats import expand
from stagec.compiler.codegen.cpu.kernel import Kernel, split_evenly
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: The instructions for each element of the result.
_COST = 12


def emit_block_lookup(kernel: Kernel, node: Node) -> None:
    assert isinstance(node.op, ops.BlockLookup)
    b, op, (indices, panels) = kernel.builder, node.op, node.inputs
    span, width = op.blocks.span, 2 * kernel.width
    floats = kernel.scratch(DType.float32, span * width)
    with kernel.each(split_evenly(kernel, dims.product(indices.shape), op.depth * _COST)) as number:
        index = kernel.unflatten(number, indices.shape)
        column = kernel.elements.position(indices, index, op.columns, None)
        panel = kernel.address(panels, (column // width, 0, 0))
        row, picked = (
            kernel.address(node.output, (*index, 0)),
            floats + kernel.value(column % width),
        )
        with b.loop(0, op.depth, span) as first:
            count = (op.depth - first).minimum(span)
            block = panel + first // span * (op.blocks.vectors(span) * kernel.width)
            expand(b, op.format, kernel.width, count, block, floats)
            with b.loop(0, count) as term:
                row[first + term] = picked[term * width]

"""The generator of running totals."""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, distribute
from stagec.compiler.codegen.math.reductions import Accumulator
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.indices import Index, replace_axis


def emit_scan(kernel: Kernel, node: Node) -> None:
    """Walks along the axis, with the lanes on a later axis if there is one."""
    assert isinstance(node.op, ops.Scan)
    (x,), axis = node.inputs, node.op.axis
    accumulator = Accumulator(kernel.builder, node.op.reducer, x.dtype, x.shape[axis])
    others = [other for other, size in enumerate(x.shape) if other != axis and size != 1]
    columns = [other for other in others[-1:] if other > axis]

    def scan(index: Index, mask: Mask | None) -> None:
        def step(lanes: Lanes, total: Val) -> Val:
            at = replace_axis(index, axis, lanes.position)
            total = accumulator.add(total, kernel.elements.at(x, at, mask))
            kernel.store(node.output, at, accumulator.finish(total), mask)
            return total

        start = accumulator.start(kernel.indexer.width(*index))
        kernel.accumulate(x.shape[axis], 1, start, step)

    width = kernel.width if columns else 1
    # Without vectors, each element costs as much as a whole vector would.
    element_cost = sum(map(cost_of, kernel.graph.nodes)) * kernel.width // width
    rows = [other for other in others if other not in columns]
    distribute(kernel, x.shape, rows, columns, width, x.shape[axis] * element_cost, scan)

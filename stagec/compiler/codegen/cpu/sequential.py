"""Generators of the kernels whose elements depend on earlier ones: scans and scatters."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.grid import distribute
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.kernel.axes import Span, count_of, index_along
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.compiler.codegen.numerics import conversions
from stagec.compiler.codegen.numerics.accumulator import Accumulator
from stagec.compiler.codegen.numerics.elementwise import apply_rounded
from stagec.compiler.schedule.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, replace_axis


def emit_scan(kernel: Kernel, node: Node) -> None:
    """Walks along the axis, with the lanes on a later axis if there is one."""
    assert isinstance(node.op, ops.Scan)
    (x,), axis = node.inputs, node.op.axis
    accumulator = Accumulator(kernel.builder, node.op.reducer, x.dtype, x.shape[axis])
    others = [other for other, size in enumerate(x.shape) if other != axis and size != 1]
    columns = [other for other in others[-1:] if other > axis]

    def scan(index: Index, mask: Mask | None) -> None:
        def step(lanes: Lanes, carried: list[Val]) -> list[Val]:
            at = replace_axis(index, axis, lanes.position)
            total = accumulator.add(carried[0], kernel.elements.at(x, at, mask))
            kernel.store(node.output, at, accumulator.finish(total), mask)
            return [total]

        start = accumulator.start(kernel.indexer.width(*index))
        kernel.fold(Span.whole(x.shape[axis]), 1, [start], step)

    width = kernel.width if columns else 1
    cost = dims.multiply(
        x.shape[axis], sum(map(cost_of, kernel.graph.nodes)) * kernel.width // width
    )
    distribute(kernel, x.shape, others[: len(others) - len(columns)], columns, width, cost, scan)


def emit_scatter(kernel: Kernel, node: Node) -> None:
    """Copies, then updates. It is one task, so that equal indices combine in their order."""
    op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
    assert isinstance(op, ops.Scatter)
    (x, updates, *indices), axis, combiner = node.inputs, op.axis, op.combiner
    elements, result = kernel.elements, node.output if node.outputs else x

    def copy(index: Index, mask: Mask | None) -> None:
        kernel.store(result, index, elements.at(x, index, mask), mask)

    def update(index: Index, mask: Mask | None) -> None:
        place = elements.picked(axis, x, indices, index, mask)
        value = elements.at(updates, index, mask)
        if combiner != "replace":
            offset = flatten_index(place, x.shape)
            old = kernel.indexer.load(kernel.memory[result], offset, mask, constant=False)
            value = apply_rounded(combiner, [conversions.from_storage(old), value], x.dtype)
        kernel.store(result, place, value, mask)

    if result is not x:
        # A loop's step may be given one place for both: see `schedule/in_place.py`.
        source, target = kernel.memory.get(x), kernel.memory[result]
        with nullcontext() if source is None else kernel.builder.when(source.differs_from(target)):
            _visit_in_order(kernel, x.shape, bool(x.shape), copy)
    _visit_in_order(kernel, updates.shape, axis + len(indices) < len(x.shape), update)


def _visit_in_order(
    kernel: Kernel, shape: Shape, with_vectors: bool, body: Callable[[Index, Mask | None], None]
) -> None:
    rows = range(len(shape) - with_vectors)
    with kernel.each(Span.whole(count_of(shape, rows))) as row:
        index = index_along(shape, rows, row)
        if with_vectors:
            last = Span.whole(shape[-1])
            kernel.sweep(
                last, kernel.width, lambda lanes: body((*index[:-1], lanes.position), lanes.mask)
            )
        else:
            body(index, None)

"""The generator of running totals.

If other axes follow that of the scan, each lane has a column, and a total of its own. Otherwise the
lanes lie along the axis, and each vector is scanned in registers.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import (
    Span,
    count_of,
    index_along,
    power_of_two,
    with_axes,
)
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS, Accumulator
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, replace_axis

#: What a step costs besides computing its element, in the units of `cost_of`.
_STEP_COST = 8
#: A walk down columns takes up to so many vectors of each row, and so reads whole cache lines.
_STRIP_VECTORS = 2
#: It asks for the memory of the row that is this far ahead, since its stride may be long.
_ROWS_AHEAD = 8


def emit_scan(kernel: Kernel, node: Node) -> None:
    """Gives each task some rows or strips of columns, or blocks of those for a `ScanBlocks`."""
    op, shape = node.op, node.output.shape
    assert isinstance(op, ops.Scan | ops.ScanBlocks)
    length = shape[op.axis]
    others = [axis for axis, size in enumerate(shape) if axis != op.axis and size != 1]
    columns = [axis for axis in others if axis > op.axis]
    if columns and dims.bounds(shape[columns[-1]])[1] >= _STRIP_VECTORS * kernel.width:
        columns = columns[-1:]
    rows = [axis for axis in others if axis not in columns]
    column_count = count_of(shape, columns)
    width = power_of_two(dims.bounds(column_count)[1], _STRIP_VECTORS * kernel.width)
    block = op.block if isinstance(op, ops.ScanBlocks) else None
    blocks = 1 if block is None else dims.ceil_divide(length, block)
    grid = count_of(shape, rows), blocks, dims.ceil_divide(column_count, width)
    step_cost = _STEP_COST + kernel.cost
    cost = (length if block is None else block) * max(width, 2) * step_cost

    with kernel.each(split_evenly(kernel, dims.product(grid), cost)) as number:
        row, part, strip = kernel.unflatten(number, grid)
        index = index_along(shape, rows, row)
        span = Span.whole(length) if block is None else kernel.block(length, block, part)

        def scan_strip(lanes: Lanes) -> None:
            at = with_axes(index, shape, columns, lanes.position)
            _scan_columns(kernel, node, at, lanes.mask, span, part)

        # Sums of float64 have no wider dtype to hide a change of order in, so they keep theirs.
        is_serial = node.output.dtype is DType.float64 or dims.bounds(length)[1] < kernel.width
        if columns or is_serial:
            kernel.sweep(kernel.block(column_count, width, strip), width, scan_strip)
        else:
            _scan_row(kernel, node, index, span, part)


def _scan_columns(
    kernel: Kernel, node: Node, index: Index, mask: Mask | None, span: Span, part: Size
) -> None:
    assert isinstance(node.op, ops.Scan | ops.ScanBlocks)
    x, axis = node.inputs[0], node.op.axis
    accumulator = Accumulator(
        kernel.builder, node.op.reducer, x.dtype, span.extent, keeps_sign=True
    )

    def step(lanes: Lanes, total: Val) -> Val:
        at = replace_axis(index, axis, lanes.position)
        ahead = replace_axis(index, axis, lanes.position + _ROWS_AHEAD)
        if (address := kernel.elements.address(x, ahead)) is not None:
            kernel.indexer.prefetch(*address)
        kernel.indexer.prefetch(kernel.memory[node.output], flatten_index(ahead, x.shape))
        total = accumulator.add(total, kernel.elements.at(x, at, mask))
        kernel.store(node.output, at, accumulator.finish(total), mask)
        return total

    kernel.accumulate(span, 1, _total_before(kernel, node, accumulator, index, mask, part), step)


def _scan_row(kernel: Kernel, node: Node, index: Index, span: Span, part: Size) -> None:
    assert isinstance(node.op, ops.Scan | ops.ScanBlocks)
    x, axis = node.inputs[0], node.op.axis
    # Totals of floats are always wide, so that those of a few neighbors cannot overflow.
    accumulator = Accumulator(
        kernel.builder, node.op.reducer, x.dtype, MOST_NARROW_STEPS + 1, keeps_sign=True
    )
    width = kernel.target.lanes(accumulator.dtype)

    def step(lanes: Lanes, total: Val) -> Val:
        at = replace_axis(index, axis, lanes.position)
        elements = kernel.elements.at(x, at, lanes.mask).spread(width).to(accumulator.dtype)
        within = _scanned(accumulator, elements)
        totals = accumulator.combine(total, within)
        kernel.store(node.output, at, accumulator.finish(totals), lanes.mask)
        # The next step then waits for one addition, and for no shuffle.
        return accumulator.combine(total, within.shuffle(within, [width - 1] * width))

    start = _total_before(kernel, node, accumulator, index, None, part)
    kernel.accumulate(span, width, start.spread(width), step)


def _scanned(accumulator: Accumulator, x: Val) -> Val:
    """The running totals of the lanes of `x`.

    Each step adds the total of the lower half of a group of lanes to all of its upper half.
    """
    identity, half = accumulator.start(x.lanes), 1
    while half < x.lanes:
        lasts = [
            lane // half * half - 1 if lane & half else x.lanes + lane for lane in range(x.lanes)
        ]
        x, half = accumulator.combine(x.shuffle(identity, lasts), x), half * 2
    return x


def _total_before(
    kernel: Kernel,
    node: Node,
    accumulator: Accumulator,
    index: Index,
    mask: Mask | None,
    part: Size,
) -> Val:
    """The total of the blocks before `part`."""
    start = accumulator.start(kernel.indexer.width(*index))
    if not isinstance(node.op, ops.ScanBlocks):
        return start
    totals, axis = node.inputs[1], node.op.axis

    def add(lanes: Lanes, total: Val) -> Val:
        at = replace_axis(index, axis, lanes.position)
        return accumulator.add(total, kernel.elements.at(totals, at, mask))

    return kernel.accumulate(Span(totals.shape[axis], 0, part), 1, start, add)

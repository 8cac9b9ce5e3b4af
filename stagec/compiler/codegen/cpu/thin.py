"""Products of a few rows with a matrix that is no weight.

Copying such a matrix into panels would take longer than the product. It is read once instead, in
the order in which it lies in memory, as several streams.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.tiles import Matrix
from stagec.compiler.codegen.kernel.axes import Span
from stagec.ir import dims
from stagec.ir.dims import Size

#: Up to this many rows count as few.
FEW_ROWS = 8
_STREAMS = 4


def multiply_thin(
    rows: Size,
    depth: Span,
    columns: Span,
    left: Matrix,
    right: Operand,
    product: Matrix,
    accumulate: Val,
) -> None:
    """Sets `product` to `left @ right` for one block of the depth and columns, or adds to it."""
    kernel, b, dtype = right.kernel, right.kernel.builder, product.start.dtype
    # The block is summed by itself first, so that no chain of additions grows long.
    assert product.stride.known is not None
    sums = Matrix(kernel.scratch(dtype, FEW_ROWS * int(product.stride.known)), product.stride)
    count = kernel.indexer.value(rows)
    used = kernel.indexer.value(dims.round_up(columns.length, 2 * kernel.width))
    with b.loop(0, count) as row:
        sums.row(row).fill(0, used, b.constant(0, dtype, kernel.width))
    add_to = _by_columns if right.runs_down(depth.extent, columns.extent) else _by_rows
    add_to(Span.whole(rows), depth, columns, left, right, sums)
    with b.loop(0, count) as row, b.loop(0, used, kernel.width) as offset:
        new, place = (matrix.row(row) + offset for matrix in (sums, product))
        place.store(accumulate.select(place.load(kernel.width), 0) + new.load(kernel.width))


def _in_groups(kernel: Kernel, span: Span, body: Callable[[list[Size]], None]) -> None:
    """Runs `body` on the indices of `span`: one for each stream at a time, then the rest."""
    whole = dims.floor_divide(span.length, _STREAMS)
    if whole != 0:
        with kernel.each(Span.whole(whole)) as group:
            first = dims.add(span.start, group, _STREAMS)
            body([kernel.bind(dims.add(first, i), span.extent) for i in range(_STREAMS)])
    if any(dims.modulo(edge, _STREAMS) != 0 for edge in (span.start, span.extent)):
        with kernel.each(
            Span(span.extent, dims.add(span.start, whole, _STREAMS), span.stop)
        ) as last:
            body([last])


def _by_rows(
    rows: Span, depth: Span, columns: Span, left: Matrix, right: Operand, product: Matrix
) -> None:
    """Adds multiples of the rows of `right` to each row of the product."""
    kernel, value = right.kernel, right.kernel.indexer.value

    def add_rows(terms: list[Size]) -> None:
        def add(lanes: Lanes) -> None:
            vectors = [right.at(k, lanes.position, lanes.mask) for k in terms]
            with kernel.each(rows) as row:
                factors = left.row(value(row))
                place = kernel.pointer(product.row(value(row)), lanes.offset)
                total = place.load(lanes.width)
                for k, vector in zip(terms, vectors, strict=True):
                    factor = kernel.pointer(factors, dims.subtract(k, depth.start)).load()
                    total = kernel.builder.fma(factor, vector, total)
                place.store(total)

        kernel.sweep(columns, 2 * kernel.width, add)

    _in_groups(kernel, depth, add_rows)


def _by_columns(
    rows: Span, depth: Span, columns: Span, left: Matrix, right: Operand, product: Matrix
) -> None:
    """Takes the dot product of each row with each column of `right`."""
    kernel, b, value = right.kernel, right.kernel.builder, right.kernel.indexer.value
    width = 2 * kernel.width

    def add_columns(chosen: list[Size]) -> None:
        with kernel.each(rows) as row:

            def add(lanes: Lanes, totals: list[Val]) -> list[Val]:
                active = lanes.mask and lanes.mask.lanes
                factors = kernel.pointer(left.row(value(row)), lanes.offset)
                x = factors.load(width, active)
                sums = [
                    b.fma(x, right.at(lanes.position, column, lanes.mask), total)
                    for column, total in zip(chosen, totals, strict=True)
                ]
                return sums if active is None else list(map(active.select, sums, totals))

            zeros = [b.constant(0, product.start.dtype, width)] * len(chosen)
            for column, total in zip(chosen, kernel.fold(depth, width, zeros, add), strict=True):
                dot = total.fold(operator.add)
                place = kernel.pointer(
                    product.row(value(row)), dims.subtract(column, columns.start)
                )
                place.store(place.load() + dot)

    _in_groups(kernel, columns, add_columns)

"""The generator of `Moments`, which sums a value and its square in one pass.

The lanes of a vector lie along whichever of the channels and the pixels are adjacent in memory.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.reads import Reads
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly, split_into_blocks
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: The instructions for one vector of the operand.
_COST = 8
#: The pixels that are added to the totals at once. Each is a stream for the CPU's prefetcher.
_BAND = 8
#: A task takes at least this many adjacent channels, so that it reads whole cache lines.
_LEAST_CHANNELS = 64
_ENOUGH_TASKS = 64


def emit_moments(kernel: Kernel, node: Node) -> None:
    (x,), reads = node.inputs, Reads(kernel.graph)
    _, pixel, channel = reads.index_of(x)
    is_channels_last = x.shape[2] != 1 and reads.scattered(channel) <= reads.scattered(pixel)
    (_along_channels if is_channels_last else _along_pixels)(kernel, node)


def _along_channels(kernel: Kernel, node: Node) -> None:
    """A task keeps the totals of some channels in scratch memory, and adds a band at a time."""
    (x,), (batch, blocks, _, channels) = node.inputs, node.output.shape
    b, width, rows = kernel.builder, kernel.width, batch * blocks
    # Whole pixels are read fastest, so the channels are cut only if the blocks are too few.
    needed = dims.ceil_divide(_ENOUGH_TASKS, dims.maximum(rows, 1))
    least = dims.maximum(dims.ceil_divide(channels, needed), _LEAST_CHANNELS)
    task = split_into_blocks(kernel, rows, channels, 2 * width, _block_size(node) * _COST, least)
    totals = [kernel.scratch(DType.float64, task.most_columns) for _ in range(2)]
    with kernel.each(task.rows) as row:
        example, block = kernel.unflatten(row, (batch, blocks))
        pixels = kernel.block(x.shape[1], _block_size(node), block)
        for memory in totals:
            memory.fill(0, kernel.value(task.most_columns), b.constant(0, DType.float64, width))
        with kernel.each(dims.ceil_divide(pixels.length, _BAND)) as number:
            band = kernel.block(pixels.length, _BAND, number)

            def add_band(lanes: Lanes) -> None:
                def add(pixel: Lanes, sums: list[Val]) -> list[Val]:
                    index = example, pixels.start + pixel.position, lanes.position
                    element = kernel.elements.at(x, index, lanes.mask)
                    return _with_powers(sums, element.spread(lanes.width))

                sums = kernel.fold(band, 1, [lanes.load(memory) for memory in totals], add)
                for memory, total in zip(totals, sums, strict=True):
                    lanes.store(memory, total)

            kernel.sweep(task.columns, width, add_band, unroll=2)

        def write(lanes: Lanes) -> None:
            for power, memory in enumerate(totals):
                index = example, block, power, lanes.position
                kernel.store(node.output, index, lanes.load(memory), lanes.mask)

        kernel.sweep(task.columns, width, write)


def _along_pixels(kernel: Kernel, node: Node) -> None:
    """Each block of a channel is one run of memory, whose totals stay in registers."""
    (x,), (batch, blocks, _, channels) = node.inputs, node.output.shape
    zeros = kernel.builder.constant(0, DType.float64, kernel.width)
    grid = batch, channels, blocks
    with kernel.each(split_evenly(kernel, dims.product(grid), _block_size(node) * _COST)) as number:
        example, channel, block = kernel.unflatten(number, grid)
        pixels = kernel.block(x.shape[1], _block_size(node), block)

        def add(lanes: Lanes, sums: list[Val]) -> list[Val]:
            element = kernel.elements.at(x, (example, lanes.position, channel), lanes.mask)
            return _with_powers(sums, lanes.masked(element.spread(lanes.width), 0))

        sums = kernel.fold(pixels, kernel.width, [zeros] * 2, add, unroll=2)
        for power, total in enumerate(sums):
            index = example, block, power, channel
            kernel.store(node.output, index, total.fold(Val.__add__), None)


def _block_size(node: Node) -> Size:
    assert isinstance(node.op, ops.Moments)
    return node.op.block


def _with_powers(sums: list[Val], x: Val) -> list[Val]:
    """The two `sums`, with `x` and its square added. `x` may have twice their lanes."""
    (total, squares), b, wide = sums, x.builder, x.to(DType.float64)
    if wide.lanes == total.lanes:
        return [total + wide, b.fma(wide, wide, squares)]
    low, high = wide.halves()
    return [total + (low + high), squares + b.fma(low, low, high * high)]

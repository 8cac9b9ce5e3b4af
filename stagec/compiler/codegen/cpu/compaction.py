"""The generators that list positions: those of a mask, by its bits, and the numbers of runs."""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

_WORDS, _BLOCK = ops.PackMask.WORDS, ops.PackMask.BLOCK
#: What listing the bits of a block costs for each of its elements, if half of them are set.
_LISTING_COST = 8
#: A run is written in vectors of so many lanes, so that most short ones take no branch.
_RUN_LANES = 4


def emit_pack_mask(kernel: Kernel, node: Node) -> None:
    """Stores the lanes of each vector of the mask as the bits of one integer."""
    (mask,), b = node.inputs, kernel.builder
    piece = DType.uint32 if kernel.cost <= 8 else DType.uint16
    blocks = split_evenly(kernel, node.output.shape[0], _BLOCK * (1 + kernel.cost))
    with kernel.each(blocks) as block:
        row = kernel.address(node.output, (block, 0))
        row.fill(0, _WORDS, b.constant(0, DType.int64, 4))

        def pack(lanes: Lanes, count: Val) -> Val:
            truths = kernel.elements.at(mask, (lanes.position,), lanes.mask).spread(piece.bits)
            truths = truths if lanes.mask is None else truths & lanes.mask.lanes
            bits = b.pure("llvm.bitcast", [truths], piece, 1)
            row.cast(piece)[kernel.value(lanes.offset // piece.bits)] = bits
            return count + bits.unary("math.ctpop").to(DType.int64)

        span = kernel.block(mask.shape[0], _BLOCK, block)
        row[_WORDS] = kernel.accumulate(span, piece.bits, b.index(0), pack)


def emit_set_bits(kernel: Kernel, node: Node) -> None:
    """Each task adds up the counts of the earlier blocks, and lists its own from there on."""
    assert isinstance(node.op, ops.SetBits)
    (bits,), b, positions = node.inputs, kernel.builder, kernel.memory[node.output]
    block_count, count = bits.shape[0], kernel.value(node.op.count)
    blocks = split_evenly(kernel, block_count, _BLOCK * _LISTING_COST)
    start, stop = kernel.value(blocks.start), kernel.value(blocks.stop)

    def word_at(block: Val, word: Size) -> Val:
        return kernel.elements.at(bits, (kernel.variable(block_count, block), word))

    def list_block(block: Val, listed: list[Val]) -> list[Val]:
        def list_word(word: Val, listed: list[Val]) -> list[Val]:
            first, value = block * _BLOCK + word * 64, word_at(block, kernel.variable(_WORDS, word))
            return [_list_bits(positions, listed[0], count, value, first)]

        return b.fold(0, _WORDS, listed, list_word, runs=True)

    before = b.fold(0, start, [b.index(0)], lambda block, n: [n[0] + word_at(block, _WORDS)])
    (listed,) = b.fold(start, stop, before, list_block)
    with b.when(stop.eq(kernel.value(block_count))), b.loop(listed, count) as missing:
        positions[missing] = kernel.value(dims.subtract(node.op.length, 1))


def _list_bits(positions: Ptr, listed: Val, count: Val, word: Val, first: Val) -> Val:
    """Appends the positions of the bits of `word` to the `listed` ones, up to `count` in all."""
    end = (listed + word.unary("math.ctpop")).minimum(count)

    def list_lowest(number: Val, rest: list[Val]) -> list[Val]:
        positions[number] = first + rest[0].unary("math.cttz")
        return [rest[0] & (rest[0] - 1)]

    positions.builder.fold(listed, end, [word], list_lowest)
    return end


def emit_list_runs(kernel: Kernel, node: Node) -> None:
    """Each task searches for the run of its first element, and writes run after run from there."""
    (ends,), b, numbers = node.inputs, kernel.builder, kernel.memory[node.output]
    runs, span = ends.shape[0], split_evenly(kernel, node.output.shape[0], _LISTING_COST)
    start, stop, last = map(kernel.value, (span.start, span.stop, dims.subtract(runs, 1)))

    def end_of(run: Val) -> Val:
        return kernel.elements.at(ends, (kernel.variable(runs, run),))

    def halve(bounds: list[Val]) -> list[Val]:
        low, high = bounds
        middle = (low + high) >> 1
        has_ended = end_of(middle) <= start
        return [has_ended.select(middle + 1, low), has_ended.select(high, middle)]

    def write_run(state: list[Val]) -> list[Val]:
        run, begin = state
        end = (run < last).select(end_of(run).maximum(begin).minimum(stop), stop)

        def by_vectors() -> None:  # Later runs overwrite what passes the end.
            (numbers + begin).store(run.spread(_RUN_LANES))
            numbers.fill(begin + _RUN_LANES, end, run.spread(_RUN_LANES))

        b.branch(end + _RUN_LANES <= stop, by_vectors, lambda: numbers.fill(begin, end, run))
        return [run + 1, end]

    first, _ = b.repeat([b.index(0), last], lambda bounds: bounds[0] < bounds[1], halve)
    b.repeat([first, start], lambda state: state[1] < stop, write_run)

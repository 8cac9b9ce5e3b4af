"""Cuts the sorted blocks of a row, so that each task can merge a stretch of the result by itself.

The entries before the cuts of all blocks together are the first of the row. Of equal entries, those
of earlier blocks come first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.sorting.entries import Entry, precedes
from stagec.compiler.codegen.cpu.sorting.merge_sort import all_bits
from stagec.ir.dtypes import DType


class Blocks(NamedTuple):
    """The `number` sorted blocks of a row."""

    number: Val
    #: How many entries a block has.
    length: Callable[[Val], Val]
    #: The entry of a block at an index.
    entry: Callable[[Val, Val], Entry]


def find_cuts(blocks: Blocks, rank: Val, tolerance: Val, cuts: Ptr, windows: Ptr) -> Val:
    """Stores cuts that have `rank` entries before them, within `tolerance`. Gives their number.

    Each block has a window in which its cut must lie, and `windows` is room for the two ends of
    each. A round cuts all blocks at one entry, which becomes one end of every window.
    """
    b, count = rank.builder, blocks.number
    lows, highs = windows, windows + count

    def open_window(block: Val, total: list[Val]) -> list[Val]:
        lows[block] = 0
        highs[block] = cuts[block] = length = (rank > 0).select(blocks.length(block), 0)
        return [total[0] + length]

    def narrow(state: list[Val]) -> list[Val]:
        _, below, above = state
        chosen = _middle_window(lows, highs, above - below)
        # The guess is close if the blocks are alike, and exact once a single window is left.
        index = lows[chosen] + (highs[chosen] - lows[chosen]) * (rank - below) // (above - below)
        found = _cut_at(blocks, chosen, index, lows, highs, cuts)
        is_short = found < rank
        passed = is_short.to(DType.int64)  # The pivot leaves its window either way.
        cuts[chosen], found = index + passed, found + passed
        with b.loop(0, count) as block:
            (windows + is_short.select(0, count))[block] = cuts[block]
        return [found, is_short.select(found, below), is_short.select(above, found)]

    (total,) = b.fold(0, count, [b.index(0)], open_window)
    initial = [total, b.index(0), total]
    return b.repeat(initial, lambda state: abs(state[0] - rank) > tolerance, narrow)[0]


def _cut_at(blocks: Blocks, chosen: Val, index: Val, lows: Ptr, highs: Ptr, cuts: Ptr) -> Val:
    """Cuts each window just before an entry of the `chosen` block. Gives the sum of the cuts."""
    b, pivot = index.builder, blocks.entry(chosen, index)

    def is_before(block: Val, count: Val) -> Val:
        """Whether the first `count` entries of a block, one at least, come before the pivot."""
        entry = blocks.entry(block, (count - 1).maximum(0))
        return precedes(entry, pivot) | ((block < chosen) & ~precedes(pivot, entry))

    def try_ends(block: Val, widest: list[Val]) -> list[Val]:
        """Settles the windows that lie wholly on one side, as all do if the row was in order."""
        low, high, is_other = lows[block], highs[block], block.ne(chosen)
        is_all, is_any = is_before(block, high), is_before(block, (low + 1).minimum(high))
        cuts[block] = is_other.select(is_all.select(high, low), index)
        return [widest[0].maximum((is_other & is_any & ~is_all).select(high - low, 0))]

    def try_step(state: list[Val]) -> list[Val]:
        # The binary searches of all blocks step together, so that their loads overlap.
        with b.loop(0, blocks.number) as block:
            cut = cuts[block]
            further = (cut + state[0]).minimum(highs[block])
            cuts[block] = cut + ((further - cut) & all_bits(is_before(block, further)))
        return [(state[0] + (state[0] > 1).to(DType.int64)) >> 1]

    (widest,) = b.fold(0, blocks.number, [b.index(0)], try_ends)
    b.repeat([(widest + 1) >> 1], lambda state: state[0] > 0, try_step)
    return b.fold(0, blocks.number, [b.index(0)], lambda block, x: [x[0] + cuts[block]])[0]


def _middle_window(lows: Ptr, highs: Ptr, total: Val) -> Val:
    """The block whose window would hold the middle entry if all `total` were laid end to end."""

    def width(block: Val) -> Val:
        return highs[block] - lows[block]

    def advance(state: list[Val]) -> list[Val]:
        return [state[0] + 1, state[1] - width(state[0])]

    b = total.builder
    return b.repeat([b.index(0), total >> 1], lambda x: x[1] >= width(x[0]), advance)[0]

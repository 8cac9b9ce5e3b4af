"""Sorts entries in scratch memory. Its routines are shared by all kernels with one layout.

A *run* is a sorted stretch of whole chunks, whose end may be padding. Each pass merges the runs in
pairs, from one of two arrays into the other, so no input takes more than `n log n` steps. Between
the passes, the first run of each pair rises and the second falls.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.sorting.entries import Layout, lane_bits, precedes, shuffled
from stagec.compiler.codegen.cpu.sorting.networks import sorted_bitonic, sorted_chunk
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType


class Room(NamedTuple):
    """Two arrays of entries, and a list of where each run begins that ends with their end."""

    entries: Ptr
    spare: Ptr
    starts: Ptr

    @staticmethod
    def of(kernel: Kernel, layout: Layout, count: Size) -> Room:
        """Scratch memory for `count` entries and their padding."""
        chunks = count // layout.chunk + 2
        words = chunks * layout.chunk * layout.words
        entries, spare = (kernel.scratch(layout.dtype, words) for _ in range(2))
        return Room(entries, spare, kernel.scratch(DType.int64, chunks))


def sort(layout: Layout, room: Room, count: Val) -> None:
    """Sorts the first `count` of `room.entries`, and may overwrite a chunk of those after them."""
    count.builder.call_routine(f"sort_{layout.name}", partial(_sort, layout), room, count)


def fits_one_chunk(layout: Layout, count: Size) -> bool:
    return dims.bounds(count)[1] <= layout.chunk


def sort_chunk(layout: Layout, source: Ptr, target: Ptr) -> None:
    layout.store_chunk(target, 0, sorted_chunk(layout, layout.load_chunk(source, 0)))


def merge_runs(layout: Layout, room: Room, runs: Val) -> Ptr:
    """Merges the runs of `room.entries`, none of them empty. Gives the array with the result."""
    runs.builder.call_routine(f"merge_runs_{layout.name}", partial(_merge_runs, layout), room, runs)
    return _after_passes(room, runs).entries


def padded(layout: Layout, count: Val) -> Val:
    """`count`, rounded up to whole chunks."""
    return (count + (layout.chunk - 1)).round_down(layout.chunk)


def all_bits(condition: Val) -> Val:
    """A mask to choose with. LLVM would turn a `select` into a branch that no CPU can predict."""
    return -condition.to(DType.int64)


def _bit_length(x: Val) -> Val:
    return 64 - x.unary("math.ctlz")


def _passes(runs: Val) -> Val:
    return _bit_length((runs - 1).maximum(0))


def _after_passes(room: Room, runs: Val) -> Room:
    """`room`, with its arrays swapped once for each pass that merging `runs` takes."""
    is_odd = _passes(runs) & 1
    distance = (room.spare.to_integer() - room.entries.to_integer()) // room.spare.dtype.itemsize
    return Room(room.entries + is_odd * distance, room.spare + -(is_odd * distance), room.starts)


def _sort(layout: Layout, b: Builder, room: Room, count: Val) -> None:
    def is_in_order(state: list[Val]) -> Val:
        earlier, later = (layout.load(room.entries, state[0] + i, layout.lanes) for i in (0, 1))
        return (state[0] < count) & ~precedes(later, earlier).any()

    layout.pad(room.entries, count)
    (checked,) = b.repeat([b.index(0)], is_in_order, lambda state: [state[0] + layout.lanes])
    with b.when(checked < count):
        runs = count.ceil_divide(layout.chunk)
        first = _after_passes(room, runs)  # So the last pass ends in `room.entries`.
        with b.loop(0, runs) as run:
            room.starts[run] = start = run * layout.chunk
            sort_chunk(layout, *(layout.moved(x, start) for x in (room.entries, first.entries)))
        room.starts[runs] = runs * layout.chunk
        merge_runs(layout, first, runs)


def _merge_runs(layout: Layout, b: Builder, room: Room, runs: Val) -> None:
    def merge(is_falling: bool, source: Ptr, target: Ptr, count: Val) -> None:
        name = f"merge_{'falling' if is_falling else 'rising'}_{layout.name}"
        b.call_routine(name, partial(_merge, layout, is_falling), source, target, count)

    def merge_pass(number: Val, arrays: list[Ptr]) -> list[Ptr]:
        (source, target), span = arrays, b.index(2) << number
        with b.loop(0, runs, span) as run:
            start, end = room.starts[run], room.starts[(run + span).minimum(runs)]
            pair = layout.moved(source, start), layout.moved(target, start), end - start
            b.branch((run & span).ne(0), partial(merge, True, *pair), partial(merge, False, *pair))
        return [target, source]

    with b.loop(1, runs, 2) as run:
        _reverse(layout, room.entries, room.starts[run], room.starts[run + 1])
    b.fold(0, _passes(runs), [room.entries, room.spare], merge_pass)


def _reverse(layout: Layout, entries: Ptr, start: Val, end: Val) -> None:
    backwards = list(reversed(range(layout.lanes)))
    with entries.builder.loop(start, (start + end) >> 1, layout.lanes) as front:
        back = start + end - layout.lanes - front
        first, last = (layout.load(entries, at, layout.lanes) for at in (front, back))
        layout.store(entries, back, shuffled(first, first, backwards))
        layout.store(entries, front, shuffled(last, last, backwards))


def _merge(
    layout: Layout, is_falling: bool, b: Builder, source: Ptr, target: Ptr, count: Val
) -> None:
    """Sorts `count` entries that first rise and then fall.

    The least of them lie at the two ends. Each step lays the first chunk that is left beside the
    last, takes the lesser entry of each lane, and sorts those. The next step need not wait for that
    sort, and what is left still rises and then falls, so no end of a run needs a test.
    """

    def step(done: Val, state: list[Val]) -> list[Val]:
        (front,), lesser, from_front = state, [], b.index(0)
        back = front + (count - layout.chunk - done)
        pairs = zip(layout.load_chunk(source, front), layout.load_chunk(source, back), strict=True)
        for number, (first, last) in enumerate(pairs):
            lesser.append(layout.ordered(first, last)[0])
            is_less = precedes(layout.compared(first), layout.compared(last))
            from_front |= lane_bits(is_less) << number * layout.lanes
        at = count - layout.chunk - done if is_falling else done
        layout.store_chunk(target, at, sorted_bitonic(layout, lesser, is_falling))
        # A lane with a tie counts for the front if any later lane does.
        return [front + _bit_length(from_front)]

    b.fold(0, count, [b.index(0)], step, layout.chunk)

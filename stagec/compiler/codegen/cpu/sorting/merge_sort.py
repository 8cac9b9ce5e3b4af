"""Sorts entries in scratch memory. Its routines are shared by all kernels with one layout.

A *run* is a sorted stretch of whole chunks, whose end may be padding. Each pass merges the runs in
pairs, from one of two arrays into the other, so no input takes more than `n log n` steps.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.sorting.entries import Entry, Layout, precedes
from stagec.compiler.codegen.cpu.sorting.networks import merged_chunks, sorted_chunk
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
        arrays = [kernel.scratch(layout.dtype, words) for _ in range(2)]
        return Room(*arrays, kernel.scratch(DType.int64, chunks))


def sort(layout: Layout, room: Room, count: Val) -> None:
    """Sorts the first `count` of `room.entries`, and may overwrite a chunk of those after them."""
    count.builder.call_routine(f"sort_{layout.name}", partial(_sort, layout), room, count)


def fits_one_chunk(layout: Layout, count: Size) -> bool:
    return dims.bounds(count)[1] <= layout.chunk


def sort_chunk(layout: Layout, source: Ptr, target: Ptr) -> None:
    layout.store_chunk(target, 0, sorted_chunk(layout, layout.load_chunk(source, 0)))


def merge_runs(layout: Layout, room: Room, runs: Val) -> Ptr:
    """Merges the runs of `room.entries`, none of them empty. Gives the array with the result."""
    runs.builder.call_routine(f"merge_{layout.name}", partial(_merge_runs, layout), room, runs)
    return _after_passes(room, runs).entries


def padded(layout: Layout, count: Val) -> Val:
    """`count`, rounded up to whole chunks."""
    return (count + (layout.chunk - 1)).round_down(layout.chunk)


def all_bits(condition: Val) -> Val:
    """A mask to choose with. LLVM would turn a `select` into a branch that no CPU can predict."""
    return -condition.to(DType.int64)


def _after_passes(room: Room, runs: Val) -> Room:
    """`room`, with its arrays swapped once for each pass that merging `runs` takes."""
    is_odd = (runs - 1).maximum(0).unary("math.ctlz") & 1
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
    def merge_pass(number: Val, arrays: list[Ptr]) -> list[Ptr]:
        (source, target), span = arrays, b.index(1) << number
        with b.loop(0, runs, span * 2) as run:
            start, middle, end = (room.starts[(run + span * i).minimum(runs)] for i in range(3))
            _merge(layout, source, target, start, middle, end)
        return [target, source]

    passes = 64 - (runs - 1).maximum(0).unary("math.ctlz")
    b.fold(0, passes, [room.entries, room.spare], merge_pass)


def _merge(layout: Layout, source: Ptr, target: Ptr, start: Val, middle: Val, end: Val) -> None:
    """Merges the run from `start` with that from `middle`, which may be empty.

    Each step takes a chunk from the run whose next entry is less, and merges it with the chunk that
    it holds. The lesser half precedes all that is left, so it is stored, and the other is held.
    """

    def step(at: Val, state: list[Val]) -> list[Val]:
        left, right, *held = state
        is_right_less = precedes(layout.load(source, right), layout.load(source, left))
        takes_right = all_bits((right < end) & ((left >= middle) | is_right_less))
        taken = layout.load_chunk(source, left + ((right - left) & takes_right))
        lesser, greater = merged_chunks(layout, _grouped(layout, held), taken)
        layout.store_chunk(target, at, lesser)
        moved = takes_right & layout.chunk
        return [left + (layout.chunk - moved), right + moved, *_flattened(greater)]

    initial = [start + layout.chunk, middle, *_flattened(layout.load_chunk(source, start))]
    last = end - layout.chunk
    _, _, *held = source.builder.fold(start, last, initial, step, layout.chunk)
    layout.store_chunk(target, last, _grouped(layout, held))


def _flattened(chunk: list[Entry]) -> list[Val]:
    return [word for entry in chunk for word in entry]


def _grouped(layout: Layout, words: list[Val]) -> list[Entry]:
    return [tuple(words[i : i + layout.words]) for i in range(0, len(words), layout.words)]

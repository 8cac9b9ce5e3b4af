"""The generator of sorts. Entries carry their positions, so no two are equal and order is kept.

A bitonic network sorts runs in shared memory. Further launches each merge several runs into one:
an entry's rank is the number that precede it in all of them, which binary searches find. A run
keeps only as many entries as are asked for, which makes the first few of a long row cheap.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import exceeds, power_of_two
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Scratch
from stagec.compiler.codegen.math.reductions import Entry, ordered_key, precedes
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, unflatten_index

_LONGEST_RUN, _LEAST_BLOCK_ENTRIES = 1024, 256
_RUNS_PER_MERGE = 8
#: The launches cannot depend on a symbolic length, so the last merge takes all the runs left.
_MOST_MERGES = 5


def emit_argsort(kernel: GpuKernel, node: Node) -> None:
    assert isinstance(node.op, ops.ArgSort)
    (x,), descending = node.inputs, node.op.descending
    dtype = DType.int64 if x.dtype.bits == 64 else DType.int32

    def index(row: Size, position: Size) -> Index:
        return (*unflatten_index(row, x.shape[:-1]), position)

    def key(row: Size, position: Size) -> Val:
        ordered = ordered_key(kernel.elements.at(x, index(row, position)), dtype)
        return ~ordered if descending else ordered

    def write(row: Size, rank: Size, entry: Entry) -> None:
        kernel.store(node.output, index(row, rank), entry[1].to(DType.int64), None)

    Sort(kernel, dims.product(x.shape[:-1]), x.shape[-1], node.op.count, dtype, key, write).emit()


def position_dtype(extent: Size) -> DType:
    """The narrowest integer for positions along an axis, and a little past its end."""
    return DType.int32 if dims.bounds(extent)[1] < 2**30 else DType.int64


@dataclass(frozen=True)
class Entries:
    """Entries in memory."""

    keys: Ptr
    positions: Ptr

    def __getitem__(self, offset: Val) -> Entry:
        return self.keys[offset], self.positions[offset]

    def __setitem__(self, offset: Val, entry: Entry) -> None:
        self.keys[offset], self.positions[offset] = entry


@dataclass
class Sort:
    """Passes the `count` least entries of each row to `write(row, rank, entry)`.

    `key(row, position)` gives an element's key. A run is sorted, and covers `span` positions.
    """

    kernel: GpuKernel
    rows: Size
    length: Size
    count: Size
    key_dtype: DType
    key: Callable[[Size, Size], Val]
    write: Callable[[Size, Size, Entry], None]

    def emit(self) -> None:
        span = power_of_two(dims.bounds(self.length)[1], _LONGEST_RUN)
        self._dtypes = self.key_dtype, position_dtype(self.length)
        self._row_entries = self._entries_in_row(span)
        source = self._reserve_runs(span)
        spare = self._reserve_runs(span * _RUNS_PER_MERGE)
        self.kernel.new_launch()
        self._sort_runs(span, source)
        for remaining in reversed(range(_MOST_MERGES)):
            if not source or dims.bounds(self.length)[1] <= span:
                break
            self.kernel.new_launch(exceeds(self.length, span))
            self._merge_runs(span, source, spare if remaining else [])
            source, spare, span = spare, source, span * _RUNS_PER_MERGE

    def _entries_in_row(self, span: int) -> Size:
        """The room for a row in runs that each cover `span` positions. It shrinks as they grow."""
        kept = dims.ceil_divide(self.length, span) * dims.minimum(self.count, span)
        return dims.minimum(kept, self.length)

    def _reserve_runs(self, span: int) -> list[Scratch]:
        """Arrays for the keys and the positions, or none if one run is certain to cover a row."""
        size = self.rows * self._row_entries * exceeds(self.length, span)
        return [] if size == 0 else [self.kernel.reserve(dtype, size) for dtype in self._dtypes]

    def _row_in(self, arrays: list[Scratch], row: Size) -> Entries:
        return Entries(*(self.kernel.scratch(array, row * self._row_entries) for array in arrays))

    def _place(
        self, span: int, arrays: list[Scratch], row: Size, run: Val, rank: Val, entry: Entry
    ) -> None:
        """Puts an entry into its run of `span`, or into the result if that is the whole row."""
        kernel, b = self.kernel, self.kernel.builder
        count = kernel.value(self.count)

        def into_result() -> None:
            self.write(row, kernel.variable(self.count, rank), entry)

        def into_run() -> None:
            self._row_in(arrays, row)[run * count.minimum(span) + rank] = entry

        with b.when(rank < count):
            if arrays and dims.bounds(self.length)[1] > span:
                b.branch(kernel.value(self.length) > span, into_run, into_result)
            else:
                into_result()

    def _sort_runs(self, span: int, arrays: list[Scratch]) -> None:
        kernel, b, value = self.kernel, self.kernel.builder, self.kernel.value
        per_block = max(span, _LEAST_BLOCK_ENTRIES)
        shape = self.rows, dims.ceil_divide(self.length, span)
        runs = dims.product(shape)
        (block,) = kernel.grid(per_block // 2, dims.ceil_divide(runs, per_block // span))
        entries = Entries(*(kernel.shared(dtype, per_block) for dtype in self._dtypes))
        slots = kernel.thread, kernel.thread + per_block // 2

        def for_real_entries(body: Callable[[Size, Size, Size, Size], None]) -> None:
            for slot in slots:
                number = block * (per_block // span) + slot // span
                with kernel.within(number, runs) as inside:
                    row, run = kernel.unflatten(inside, shape)
                    with kernel.within(run * span + slot % span, self.length) as position:
                        body(slot, row, run, position)

        def read(slot: Size, row: Size, _: Size, position: Size) -> None:
            entries[value(slot)] = self.key(row, position), value(position).to(self._dtypes[1])

        def place(slot: Size, row: Size, run: Size, _: Size) -> None:
            self._place(span, arrays, row, value(run), value(slot % span), entries[value(slot)])

        last_key, last_position = (b.constant(dtype.highest, dtype) for dtype in self._dtypes)
        for slot in slots:
            entries[value(slot)] = last_key, last_position
        for_real_entries(read)
        kernel.barrier()
        _bitonic_sort(kernel, entries, value(self.length).minimum(span).to(DType.int32))
        for_real_entries(place)

    def _merge_runs(self, span: int, source: list[Scratch], target: list[Scratch]) -> None:
        """Merges runs into longer ones in `target`, or without one, all into the result."""
        kernel, b, value = self.kernel, self.kernel.builder, self.kernel.value
        with kernel.thread_per_element((self.rows, self._entries_in_row(span))) as (row, slot):
            entries, offset = self._row_in(source, row), value(slot)
            kept, length = value(self.count).minimum(span).maximum(1), value(self.length)
            run, runs = offset // kept, length.ceil_divide(span)
            merged = run // _RUNS_PER_MERGE if target else b.index(0)

            def count_in(first: Val, total: list[Val]) -> list[Val]:
                others = [first + i for i in range(_RUNS_PER_MERGE)]
                sizes = [(length - other * span).minimum(kept) for other in others]
                starts = [other * kept for other in others]
                longest = power_of_two(dims.bounds(self.count)[1], span)
                return [sum(_binary_search(entries, starts, sizes, longest, entry), total[0])]

            rank_in_run, left_in_row = offset - run * kept, length - run * span
            with b.when(rank_in_run < left_in_row):
                entry, first = entries[offset], merged * _RUNS_PER_MERGE
                end = first + 1 if target else runs
                (rank,) = b.fold(first, end, [b.index(0)], count_in, _RUNS_PER_MERGE)
                self._place(span * _RUNS_PER_MERGE, target, row, merged, rank, entry)


def _bitonic_sort(kernel: GpuKernel, entries: Entries, length: Val) -> None:
    """Sorts each stretch of the least power of two that holds `length`. A thread has one pair."""
    b, thread = kernel.builder, kernel.value(kernel.thread).to(DType.int32)

    def compare(state: list[Val]) -> list[Val]:
        # Sorted stretches of `half` are merged: first mirrored, and then at gaps that halve.
        half, gap = state
        low = thread + (thread & -gap)  # The thread's number, with a zero put in at the gap's bit.
        high = low ^ gap.eq(half).select(2 * gap - 1, gap)
        first, second = entries[low], entries[high]
        with b.when(precedes(second, first)):
            entries[low], entries[high] = second, first
        kernel.barrier()
        is_merged = gap.eq(1)
        return [is_merged.select(2 * half, half), is_merged.select(2 * half, gap >> 1)]

    b.repeat([length.like(1)] * 2, lambda state: state[0] < length, compare)


def _binary_search(
    entries: Entries, starts: list[Val], sizes: list[Val], longest: int, entry: Entry
) -> list[Val]:
    """How many entries of each run precede `entry`. The searches keep step, to overlap reads."""
    b = entry[0].builder

    def probe(state: list[Val]) -> list[Val]:
        step, *counts = state
        advanced = [step >> 1]
        for start, size, count in zip(starts, sizes, counts, strict=True):
            exists = count + step <= size
            other = entries[exists.select(start + count + step - 1, 0)]
            advanced.append((exists & precedes(other, entry)).select(count + step, count))
        return advanced

    zeros = [b.index(0)] * len(starts)
    return b.repeat([b.index(longest), *zeros], lambda state: state[0] > 0, probe)[1:]

"""The two products of decoding, which read each key and value once, where it lies.

A cache of another dtype is converted and scaled in registers, and all the heads that share a key
take it from there.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, estimate, multiple_of, power_of_two_below
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.passes.accesses import Domain, variables_in
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index, flatten_index
from stagec.ir.op import View

#: The most heads whose sums are in registers at a time, and the most keys that they take at once.
_MOST_HEADS, _MOST_KEYS = 4, 4
#: The values that are summed in registers, while they stay in the first cache.
_VALUES_AT_ONCE = 8
#: How many keys or values the prefetches run ahead, and the most lines of each that they ask for.
_AHEAD, _MOST_LINES_AHEAD = 32, 8
_TYPICAL_HEAD_SIZE = 64


def group_size(node: Node) -> int:
    """How many heads in a row have the same keys, values and length."""
    assert isinstance(node.op, ops.StreamedAttention)
    batch_shape = node.output.shape[:-2]
    heads = batch_shape[-1] if batch_shape else 1
    if not isinstance(heads, int):
        return 1

    def is_shared_by(size: int) -> bool:
        domain = Domain((*batch_shape[:-1], heads // size, size))
        *outer, group, member = domain.index
        batch = (*outer, group * size + member)

        def has_member(index: Index) -> bool:
            return not variables_in(index).isdisjoint(variables_in((member,)))

        def varies(value: Value, index: Index) -> bool:
            if not has_member(index):
                return False
            if value.node is None or has_member(_deciding_entries(value.node, index)):
                return True
            return any(map(varies, value.operands, domain.operand_indices(value.node, index)))

        return not any(
            varies(x, broadcast_index((*batch, *domain.variables.over(own)), x.shape))
            for x, own in operands
        )

    operands = [(x, x.shape[-2:]) for x in node.inputs[1:3]]
    operands += [(node.inputs[3], ())] if node.op.has_length else []
    return next((n for n in range(heads, 1, -1) if heads % n == 0 and is_shared_by(n)), 1)


def _deciding_entries(node: Node, index: Index) -> Index:
    """The entries of `index` that may change an element even if its operands stay the same."""
    match node.op:
        case View() | ops.Pointwise() | ops.Cast():
            return ()
        case ops.BufferLoad() | ops.Gather() | ops.DynamicSlice():
            return ()
        case ops.Concat(axis):
            return (index[axis],)
        case ops.Pad(before, after):
            return tuple(x for x, *ends in zip(index, before, after, strict=True) if ends != [0, 0])
    return index


class Streams:
    """Multiplies a row for each head of a `group` with the keys and values of the head `batch`."""

    def __init__(self, kernel: Kernel, node: Node, batch: Index, filled: Val, group: int) -> None:
        self.kernel, self.dtype, self._filled = kernel, node.output.dtype, filled
        self._keys, self._values, self._batch = node.inputs[1], node.inputs[2], batch
        self._tiles = -(-group // _MOST_HEADS)
        self._height = -(-group // self._tiles)
        #: The rows that each matrix must have. Those after the group's only fill up a tile.
        self.rows = self._tiles * self._height
        registers = kernel.target.vector_registers * kernel.target.lanes(self.dtype) // kernel.width
        #: The vectors of sums that each row of a tile has.
        self._breadth = power_of_two_below((registers - 2) / (self._height + 1))

    def fetch_first(self, start: Val) -> None:
        """Asks for the keys and values from `start` on that no loop is going to fetch ahead."""
        with self.kernel.builder.loop(start, (start + _AHEAD).minimum(self._filled)) as place:
            key = self.kernel.variable(self._keys.shape[-1], place)
            self._fetch(self._keys, (0, key), self._keys.shape[-2])
            self._fetch(self._values, (key, 0), self._values.shape[-1])

    def score(self, q: Matrix, keys: Span, scores: Matrix) -> None:
        """Sets `scores`, whose rows have room for whole vectors, to the products with `keys`."""
        kernel, b = self.kernel, self.kernel.builder
        count, head_size = min(self._breadth, _MOST_KEYS), self._keys.shape[-2]
        zeros = [b.constant(0, self.dtype, kernel.width)] * (self._height * count)
        start, last = kernel.value(keys.start), kernel.value(keys.stop - 1)

        def add(rows: list[Val], chosen: list[Size], lanes: Lanes, sums: list[Val]) -> list[Val]:
            terms = [lanes.masked(lanes.load(q.row(row)), 0) for row in rows]
            vectors = [self._at(self._keys, (lanes.position, key), lanes) for key in chosen]
            pairs = [(x, lanes.masked(y, 0)) for x in terms for y in vectors]
            return [b.fma(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]

        with b.loop(0, kernel.value(keys.length), count) as offset:
            # The last key stands in for those after it, which must not be read.
            places = [(start + offset + number).minimum(last) for number in range(count)]
            chosen = [kernel.variable(keys.extent, place) for place in places]
            for key in chosen:
                self._fetch(self._keys, (0, self._ahead_of(key)), head_size)
            with self._each_tile() as rows:
                sums = kernel.fold(head_size, kernel.width, zeros, partial(add, rows, chosen))
                for number, row in enumerate(rows):
                    (scores.row(row) + offset).store(_totals(sums[number * count :][:count]))

    def add_values(self, weights: Matrix, keys: Span, sums: Matrix) -> None:
        """Adds the weighted values of `keys` to `sums`, whose rows have room for whole vectors."""
        kernel, b, size = self.kernel, self.kernel.builder, self._values.shape[-1]
        width = max(multiple_of(size, self._breadth * kernel.width), kernel.width)
        zeros = [b.constant(0, self.dtype, width)] * self._height
        start, length = kernel.value(keys.start), kernel.value(keys.length)

        def add_block(rows: list[Val], first: Val, columns: Lanes) -> None:
            def add(offset: Val, totals: list[Val]) -> list[Val]:
                key = kernel.variable(keys.extent, start + offset)
                self._fetch(self._values, (self._ahead_of(key), columns.offset), width)
                vector = self._at(self._values, (key, columns.position), columns)
                factors = [weights.row(row)[offset] for row in rows]
                return [b.fma(x, vector, total) for x, total in zip(factors, totals, strict=True)]

            end = (first + _VALUES_AT_ONCE).minimum(length)
            for row, total in zip(rows, b.fold(first, end, zeros, add, runs=True), strict=True):
                columns.store(sums.row(row), columns.load(sums.row(row)) + total)

        with b.loop(0, length, _VALUES_AT_ONCE) as first, self._each_tile() as rows:
            kernel.sweep(size, width, partial(add_block, rows, first))

    @contextmanager
    def _each_tile(self) -> Iterator[list[Val]]:
        """A loop over the tiles, which gives the numbers of their rows."""
        with self.kernel.each(self._tiles) as tile:
            yield [self.kernel.value(tile * self._height + row) for row in range(self._height)]

    def _index(self, matrix: Value, place: Index) -> Index:
        return (*broadcast_index(self._batch, matrix.shape[:-2]), *place)

    def _at(self, matrix: Value, place: Index, lanes: Lanes) -> Val:
        return self.kernel.elements.at(matrix, self._index(matrix, place), lanes.mask)

    def _ahead_of(self, key: Size) -> Size:
        place = (self.kernel.value(key) + _AHEAD).minimum(self._filled - 1)
        return self.kernel.variable(self._keys.shape[-1], place)

    def _fetch(self, matrix: Value, place: Index, count: Size) -> None:
        """Asks for `count` elements from `place` on."""
        if found := self._address(matrix, self._index(matrix, place)):
            start = self.kernel.indexer.offset(*found)
            most = _MOST_LINES_AHEAD * CACHE_LINE // start.dtype.itemsize
            start.prefetch_run(min(estimate(count, _TYPICAL_HEAD_SIZE), most))

    def _address(self, value: Value, index: Index) -> tuple[Ptr, Size] | None:
        """Where the element lies that `value[index]` is picked, converted or scaled from."""
        elements = self.kernel.elements
        while value.node is not None:
            match value.op:
                case View() as view:
                    index = view.source_index(index, value.operands[0].shape)
                case ops.Gather(axis):
                    index = elements.picked(
                        axis, value.operands[0], value.operands[1:], index, None
                    )
                case ops.DynamicSlice(axes):
                    whole, *starts = value.operands
                    shifts = elements.shifts(whole, axes, starts, index, None)
                    index = tuple(map(dims.add, index, shifts))
                case ops.Elementwise() | ops.Cast() | ops.BufferLoad():
                    whole_operands = [x for x in value.operands if x.shape == value.shape]
                    if not whole_operands:
                        return None
                    value = whole_operands[0]
                    continue
                case _:
                    return None
            value = value.operands[0]
        return self.kernel.memory[value], dims.expand_remainders(flatten_index(index, value.shape))


def _totals(vectors: list[Val]) -> Val:
    """The sum of the lanes of each of one, two or four vectors, as the lanes of one.

    Each step interleaves two vectors within runs of four lanes, which is a single instruction.
    """
    width, count, unit = vectors[0].lanes, len(vectors), 1
    while len(vectors) > 1:
        run = [0, width, 1, width + 1] if unit == 1 else [0, 1, width, width + 1]
        low = [first + lane for first in range(0, width, 4) for lane in run]
        high = [lane + 2 for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, unit = [x.shuffle(y, low) + x.shuffle(y, high) for x, y in pairs], 2 * unit
    return vectors[0].fold(operator.add, count)

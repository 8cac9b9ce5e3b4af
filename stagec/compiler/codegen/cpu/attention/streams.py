"""The two products of decoding, which read each key and value once, where it lies.

A cache of another dtype is converted in registers, and all the heads that share a key take it
from there.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, multiple_of, power_of_two_below
from stagec.compiler.codegen.cpu.attention.caches import Cache
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.passes.accesses import Domain, variables_in
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index
from stagec.ir.op import View

#: The most heads whose sums are in registers at a time, and the most keys that they take at once.
_MOST_HEADS, _MOST_KEYS = 4, 4
#: The values that are summed in registers, while they stay in the first cache.
_VALUES_AT_ONCE = 16
#: How many keys or values the prefetches run ahead.
_AHEAD = 32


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
        self._keys = Cache(kernel, node.inputs[1], batch, is_transposed=True)
        self._values = Cache(kernel, node.inputs[2], batch, is_transposed=False)
        self._tiles = -(-group // _MOST_HEADS)
        self._height = -(-group // self._tiles)
        #: The rows that each matrix must have. Those after the group's only fill up a tile.
        self.rows = self._tiles * self._height
        registers = kernel.target.vector_registers * kernel.target.lanes(self.dtype) // kernel.width
        #: The vectors of sums in each row of a tile. They leave a register for each row's factor,
        #: and one for the cache's vector.
        self._breadth = power_of_two_below((registers - 1 - self._height) / self._height)
        #: LLVM may load the vectors of all these keys before it multiplies, so each has a register.
        self._keys_at_once = min(
            power_of_two_below((registers - 2) / (self._height + 1)), _MOST_KEYS
        )

    def fetch_first(self, start: Val) -> None:
        """Asks for the keys and values from `start` on that no loop is going to fetch ahead."""
        with self.kernel.builder.loop(start, (start + _AHEAD).minimum(self._filled)) as place:
            for cache in (self._keys, self._values):
                cache.fetch(self.kernel.variable(cache.key_count, place))

    def score(self, q: Matrix, keys: Span, scores: Matrix) -> None:
        """Sets `scores`, whose rows have room for whole vectors, to the products with `keys`."""
        kernel, b, cache = self.kernel, self.kernel.builder, self._keys
        count = self._keys_at_once
        zeros = [b.constant(0, self.dtype, kernel.width)] * (self._height * count)
        start, last = kernel.value(keys.start), kernel.value(keys.stop - 1)

        def add(rows: list[Val], chosen: list[Size], lanes: Lanes, sums: list[Val]) -> list[Val]:
            terms = [lanes.masked(lanes.load(q.row(row)), 0) for row in rows]
            vectors = (lanes.masked(cache.at(key, lanes.position, lanes.mask), 0) for key in chosen)
            totals = iter(sums)
            return [b.fma(x, y, next(totals)) for y in vectors for x in terms]

        self._keys.fetch_scales(keys)
        self._values.fetch_scales(keys)
        with b.loop(0, kernel.value(keys.length), count) as offset:
            # The last key stands in for those after it, which must not be read.
            places = [(start + offset + number).minimum(last) for number in range(count)]
            chosen = [kernel.variable(keys.extent, place) for place in places]
            for place in places:
                later = (place + _AHEAD).minimum(self._filled - 1)
                cache.fetch(kernel.variable(keys.extent, later))
            with self._each_tile() as rows:
                sums = kernel.fold(cache.size, kernel.width, zeros, partial(add, rows, chosen))
                for number, row in enumerate(rows):
                    (scores.row(row) + offset).store(_totals(sums[number :: len(rows)]))
        self._scale(cache, keys, scores)

    def add_values(self, weights: Matrix, keys: Span, sums: Matrix) -> None:
        """Adds the weighted values of `keys` to `sums`, whose rows have room for whole vectors."""
        kernel, b, cache = self.kernel, self.kernel.builder, self._values
        count = max(multiple_of(cache.size, self._breadth * kernel.width) // kernel.width, 1)
        width = count * kernel.width
        zeros = [b.constant(0, self.dtype, kernel.width)] * (self._height * count)
        start, length = kernel.value(keys.start), kernel.value(keys.length)

        def add_block(rows: list[Val], first: Val, columns: Lanes) -> None:
            vectors = _in_vectors(columns, cache.size, kernel.width)

            def add(offset: Val, totals: list[Val]) -> list[Val]:
                key, later = (kernel.variable(keys.extent, start + offset + n) for n in (0, ahead))
                cache.fetch(later, columns.offset, width)
                factors, old = [weights.row(row)[offset] for row in rows], iter(totals)
                values = (cache.at(key, lanes.position, lanes.mask) for lanes in vectors)
                return [b.fma(x, y, next(old)) for y in values for x in factors]

            end = (first + _VALUES_AT_ONCE).minimum(length)
            ahead = (self._filled - start - end).minimum(_AHEAD)
            totals = b.fold(first, end, zeros, add, runs=True)
            for (lanes, row), total in zip(product(vectors, rows), totals, strict=True):
                lanes.store(sums.row(row), lanes.load(sums.row(row)) + total)

        self._scale(cache, keys, weights)
        with b.loop(0, length, _VALUES_AT_ONCE) as first, self._each_tile() as rows:
            kernel.sweep(cache.size, width, partial(add_block, rows, first))

    @contextmanager
    def _each_tile(self) -> Iterator[list[Val]]:
        """A loop over the tiles, which gives the numbers of their rows."""
        with self.kernel.each(self._tiles) as tile:
            yield [self.kernel.value(tile * self._height + row) for row in range(self._height)]

    def _scale(self, cache: Cache, keys: Span, matrix: Matrix) -> None:
        """Multiplies each column of `matrix` with the scale of its key, if the cache has those."""
        kernel = self.kernel

        def scale(lanes: Lanes) -> None:
            scales = cache.scale_at(lanes.position, lanes.mask)
            with kernel.builder.loop(0, self.rows, runs=True) as row:
                lanes.store(matrix.row(row), lanes.load(matrix.row(row)) * scales)

        if cache.is_scaled:
            kernel.sweep(keys, kernel.width, scale)


def _in_vectors(lanes: Lanes, extent: Size, width: int) -> list[Lanes]:
    """Cuts lanes of a whole axis into vectors, which can pass through one register in turn."""
    if lanes.width == width:
        return [lanes]
    numbers = (lanes.offset // width + number for number in range(lanes.width // width))
    variable = partial(lanes.indexer.vector_variable, extent)
    return [Lanes(lanes.indexer, variable(n, width), n * width, width, None) for n in numbers]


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

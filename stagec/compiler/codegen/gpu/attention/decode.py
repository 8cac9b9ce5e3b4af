"""Attention for a few queries, whose speed is that of reading the keys and the values once.

A team of neighboring threads reads one key and its value at a time, in whole vectors, and keeps a
softmax of its own. A block merges those of its teams. Where heads are too few to fill the GPU,
several blocks split the visible keys, and a second launch merges theirs. Heads that have the same
keys and values share the reads.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import power_of_two
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.attention import softmax
from stagec.compiler.codegen.gpu.attention.operands import Operand, narrow_dtype
from stagec.compiler.codegen.gpu.attention.warp_mma import THREADS, flat, in_rows
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room, thread_for_each
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, broadcast_index, flatten_index, unflatten_index

#: The bytes of a widened key or value that a team can hold.
_MOST_ROW_BYTES = 1024
_SMALLEST_TEAM = 4
#: The keys whose reads a thread has under way at once.
_KEYS_AT_ONCE = 4
_BLOCKS_PER_MULTIPROCESSOR = 4
_LEAST_SPLIT_KEYS = 64


def fits(node: Node) -> bool:
    """Whether a key and a value are known to fit the registers of a team."""
    most = _MOST_ROW_BYTES // node.output.dtype.itemsize
    sizes = node.inputs[0].shape[-1], node.output.shape[-1]
    return all(isinstance(size, int) and 0 < size <= most for size in sizes)


def emit(kernel: GpuKernel, node: Node, gate: Size) -> None:
    """The launches of the runs where `gate` is 1."""
    *rows, columns = node.output.shape
    group = _heads_that_share(kernel, node)
    counts = (*rows[:-2], *(dims.floor_divide(heads, group) for heads in rows[-2:-1]), rows[-1])
    wanted = _BLOCKS_PER_MULTIPROCESSOR * kernel.target.multiprocessors
    worthwhile = dims.floor_divide(node.inputs[1].shape[-1], _LEAST_SPLIT_KEYS)
    splits = dims.ceil_divide(wanted, dims.maximum(dims.product(counts), 1))
    splits = dims.maximum(dims.minimum(splits, dims.minimum(worthwhile, MOST_SPLITS)), 1)
    room = None
    if dims.bounds(worthwhile)[1] <= 2 or splits == 1:
        splits = 1
    else:
        size = dims.product((gate, *rows, splits, dims.add(columns, SUMS)))
        room = kernel.reserve(node.output.dtype, size)
    _Decode(kernel, node, counts, group, splits).emit(room)
    kernel.launch_if(gate)
    if room is not None:
        kernel.next_launch()
        emit_join(kernel, node, room, splits)
        kernel.launch_if(gate)


def _members(batch: Index, group: int) -> list[Index]:
    """The heads of the group at `batch`."""
    return [(*batch[:-1], *(dims.add(i, x, group) for x in batch[-1:])) for i in range(group)]


def _heads_that_share(kernel: GpuKernel, node: Node) -> int:
    """How many consecutive heads can go together, as they read the same keys and values."""
    batch_shape, over = node.output.shape[:-2], kernel.indexer.variables.over
    assert isinstance(node.op, ops.StreamedAttention)
    lengths = node.inputs[3].shape if node.op.has_length else ()

    def reads(batch: Index) -> object:
        _, k, v = Operand.all_of(kernel, node, batch)
        return k.source(key, term), v.source(key, column), broadcast_index(batch, lengths)

    term, key, column = over((*node.inputs[1].shape[-2:], node.output.shape[-1]))
    for group in (4, 3, 2):
        if batch_shape and dims.modulo(batch_shape[-1], group) == 0:
            batch = over((*batch_shape[:-1], dims.floor_divide(batch_shape[-1], group)))
            if len(set(map(reads, _members(batch, group)))) == 1:
                return group
    return 1


class _Decode:
    def __init__(
        self, kernel: GpuKernel, node: Node, counts: Index, group: int, splits: Size
    ) -> None:
        self.kernel, self.node, self.dtype = kernel, node, node.output.dtype
        self.splits = bind_splits(kernel, splits)
        place = kernel.split_into_blocks(THREADS, splits, *counts)
        self.split = kernel.bind(place[0], self.splits)
        *batch, self.query = map(kernel.bind, place[1:], counts)
        self.heads = [Scoring(kernel.elements, node, x) for x in _members(tuple(batch), group)]
        _, self.k, self.v = Operand.all_of(kernel, node, self.heads[0].batch)
        vectors = max(int(x.columns) // _width(x) for x in (self.k, self.v))
        self.sharers = power_of_two(max(vectors, _SMALLEST_TEAM), warp.WARP)
        self.teams = THREADS // self.sharers
        self.team = dims.floor_divide(kernel.thread, self.sharers)
        self.sharer = dims.modulo(kernel.thread, self.sharers)

    def _own_vectors(self, operand: Operand) -> list[Size]:
        count = int(operand.columns) // _width(operand)
        return [dims.add(self.sharer, first) for first in range(0, count, self.sharers)]

    def _read(self, operand: Operand, row: Size, like: Operand) -> list[Val]:
        """The thread's vectors of a row. Those past its end repeat the last."""
        count = int(like.columns) // _width(like)
        numbers = [self.kernel.nearest(number, count)[0] for number in self._own_vectors(like)]
        return [operand.vector(row, number, _width(like)) for number in numbers]

    def emit(self, room: Room | None) -> None:
        kernel, b, value = self.kernel, self.kernel.builder, self.kernel.indexer.value
        queries = [
            self._read(Operand(kernel, self.node.inputs[0], head.batch), self.query, self.k)
            for head in self.heads
        ]
        visible, splits = self.heads[0].visible_keys(self.query), value(self.splits)
        share = (visible + splits - 1) // splits
        first = share * value(self.split)
        end = (first + share).minimum(visible)

        def step(key: Val, carried: list[Val]) -> list[Val]:
            own = [key + value(self.team) + i * self.teams for i in range(_KEYS_AT_ONCE)]
            return self._attend(queries, own, end, in_rows(carried, len(self.heads)))

        sums = [b.constant(0, self.dtype, _width(self.v))] * len(self._own_vectors(self.v))
        start = [b.constant(-math.inf, self.dtype), b.constant(0, self.dtype), *sums]
        state = b.fold(first, end, start * len(self.heads), step, self.teams * _KEYS_AT_ONCE)
        self._finish(in_rows(state, len(self.heads)), room)

    def _attend(
        self, queries: list[list[Val]], positions: list[Val], end: Val, state: list[list[Val]]
    ) -> list[Val]:
        """Takes in the keys at `positions`. Those from `end` on reread the last, to no effect."""
        b, indexer = self.kernel.builder, self.kernel.indexer
        keys = [indexer.variable(self.k.rows, at.minimum(end - 1)) for at in positions]
        k_rows, v_rows = ([self._read(x, key, x) for key in keys] for x in (self.k, self.v))
        v_rows = [
            [(at < end).select(x, 0) for x in row]
            for at, row in zip(positions, v_rows, strict=True)
        ]
        updated = []
        for head, q, (old_peak, total, *sums) in zip(self.heads, queries, state, strict=True):
            scores = [
                (at < end).select(head.adjust(self._dot(q, row), self.query, key), -math.inf)
                for at, key, row in zip(positions, keys, k_rows, strict=True)
            ]
            peak, decay, weights = softmax.weigh(old_peak, scores)
            sums = [x * decay for x in sums]
            for weight, row in zip(weights, v_rows, strict=True):
                sums = [b.fma(weight, x, y) for x, y in zip(row, sums, strict=True)]
            updated.append([peak, sum(weights, total * decay), *sums])
        return flat(updated)

    def _dot(self, q: list[Val], k: list[Val]) -> Val:
        kernel, b = self.kernel, self.kernel.builder
        total = b.constant(0, self.dtype)
        for number, x, y in zip(self._own_vectors(self.k), q, k, strict=True):
            added = reduce(lambda z, i: b.fma(x.lane(i), y.lane(i), z), range(x.lanes), total)
            exists = kernel.is_below(number, int(self.k.columns) // x.lanes)
            total = exists.select(added, total) if isinstance(exists, Val) else added
        return warp.reduce(total, operator.add, self.sharers)

    def _finish(self, state: list[list[Val]], room: Room | None) -> None:
        """Merges the teams into the result, or into this split's part of `room`."""
        kernel, columns, width = self.kernel, int(self.v.columns), _width(self.v)
        shape = len(self.heads), self.teams, columns + SUMS
        partials = kernel.shared(self.dtype, math.prod(shape))

        def partial(member: Size, team: Size) -> Ptr:
            return kernel.pointer(partials, flatten_index((member, team, 0), shape))

        for head, (peak, total, *sums) in enumerate(state):
            own = partial(head, self.team)
            with kernel.within(self.sharer, 1):
                own[PEAK], own[TOTAL] = peak, total
            for number, vector in zip(self._own_vectors(self.v), sums, strict=True):
                with kernel.within(number, columns // width) as inside:
                    for i in range(width):
                        own[kernel.indexer.value(inside) * width + (SUMS + i)] = vector.lane(i)
        kernel.barrier()
        count, thread = len(self.heads) * columns, kernel.indexer.value(kernel.thread)
        with kernel.builder.loop(thread, count, THREADS) as counter:
            place = kernel.indexer.variable(count, counter)
            member, column = unflatten_index(place, (len(self.heads), columns))
            peak, total, x = merge(kernel, self.teams, lambda i: partial(member, i), column)
            batch = self.heads[0].batch
            row = (*batch[:-1], *(dims.add(head, member) for head in batch[-1:]), self.query)
            if room is None:
                result = softmax.normalize(self.heads[0], x, total)
                kernel.write_from(self.node, (*row, column), result, None)
            else:
                own = partial_of_split(kernel, self.node, room, row, self.split, self.splits)
                own[kernel.indexer.value(column) + SUMS] = x
                with kernel.within(column, 1):
                    own[PEAK], own[TOTAL] = peak, total


def _width(operand: Operand) -> int:
    """The elements of the widest vector that divides a row."""
    return math.gcd(int(operand.columns), VECTOR_BYTES // narrow_dtype(operand.value).itemsize)


#: A partial result is a row of the peak, the total weight, and then the weighted sums.
PEAK, TOTAL, SUMS = 0, 1, 2
#: The most blocks that share the keys of one query.
MOST_SPLITS = 64
_MERGED_AT_ONCE = 8


def bind_splits(kernel: GpuKernel, splits: Size) -> Size:
    """The number of splits as one symbol."""
    return kernel.bind(splits, MOST_SPLITS + 1)


def partial_of_split(
    kernel: GpuKernel, node: Node, room: Room, row: Index, split: Size, splits: Size
) -> Ptr:
    """Where `room` holds what one split has found for a row of the result."""
    *rows, columns = node.output.shape
    offset = flatten_index((*row, split, 0), (*rows, splits, dims.add(columns, SUMS)))
    return kernel.pointer(kernel.scratch(room), offset)


def merge(
    kernel: GpuKernel, count: Size, partial: Callable[[Size], Ptr], column: Size
) -> list[Val]:
    """The peak, the total and one sum of `count` partial results together."""
    b, indexer = kernel.builder, kernel.indexer
    end = indexer.value(count)

    def step(first: Val, carried: list[Val]) -> list[Val]:
        numbers = [first + i for i in range(_MERGED_AT_ONCE)]
        parts = [(x < end, partial(indexer.variable(count, x.minimum(end - 1)))) for x in numbers]
        peaks = [is_real.select(part[PEAK], -math.inf) for is_real, part in parts]
        peak, decay, weights = softmax.weigh(carried[0], peaks)
        merged = [peak]
        fields: list[Val | int] = [TOTAL, indexer.value(column) + SUMS]
        for field, old in zip(fields, carried[1:], strict=True):
            total = old * decay
            for weight, (is_real, part) in zip(weights, parts, strict=True):
                total = b.fma(weight, is_real.select(part[field], 0), total)
            merged.append(total)
        return merged

    start = [b.constant(number, partial(0).dtype) for number in (-math.inf, 0, 0)]
    return b.fold(0, end, start, step, _MERGED_AT_ONCE)


def emit_join(kernel: GpuKernel, node: Node, room: Room, splits: Size) -> None:
    """Merges the splits, with a thread for each element of the result."""
    shape, splits = node.output.shape, bind_splits(kernel, splits)
    with thread_for_each(kernel, shape) as index:
        _, total, x = merge(
            kernel,
            splits,
            lambda split: partial_of_split(kernel, node, room, index[:-1], split, splits),
            index[-1],
        )
        result = softmax.normalize(Scoring(kernel.elements, node, index[:-2]), x, total)
        kernel.write_from(node, index, result, None)

"""Attention for a few queries, whose speed is that of reading the keys and the values once.

A group of neighboring threads reads one key and its value at a time, in whole vectors, and keeps a
softmax of its own. A block merges those of its groups. Where heads are too few to fill the GPU,
several blocks split the visible keys, and a second launch merges theirs. Heads that have the same
keys and values, as in grouped-query attention, share the reads.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import power_of_two
from stagec.compiler.codegen.gpu.attention.operands import Operand, narrow_dtype
from stagec.compiler.codegen.gpu.attention.softmax import normalize, online_softmax
from stagec.compiler.codegen.gpu.builder import WARP, warp_reduce
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Scratch
from stagec.compiler.codegen.gpu.mma import chunked
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, broadcast_index, flatten_index, unflatten_index

_THREADS = 128
#: The bytes of a widened key or value that a group can hold.
_MOST_ROW_BYTES = 1024
_SMALLEST_GROUP = 4
#: The keys, and the partial results, whose reads a thread has in flight.
_KEYS_AT_ONCE, _PARTIALS_AT_ONCE = 4, 8
_BLOCKS_PER_MULTIPROCESSOR = 4
#: The fewest keys of a split, and the most blocks that share the keys of one query.
_LEAST_SPLIT_KEYS, _MOST_SPLITS = 64, 64
#: A partial result is a row of the largest score, the sum of the weights, and the accumulators.
_MAX, _SUM, _ACC = 0, 1, 2


def suits_decode(node: Node) -> bool:
    """Whether a key and a value are known to fit the registers of a group."""
    most = _MOST_ROW_BYTES // node.output.dtype.itemsize
    sizes = node.inputs[0].shape[-1], node.output.shape[-1]
    return all(isinstance(size, int) and 0 < size <= most for size in sizes)


def emit_decode(kernel: GpuKernel, node: Node, gate: Size) -> None:
    kernel.new_launch(gate)
    *rows, columns = node.output.shape
    heads = _heads_per_block(kernel, node)
    counts = (*rows[:-2], rows[-2] // heads, rows[-1]) if heads > 1 else tuple(rows)
    wanted = _BLOCKS_PER_MULTIPROCESSOR * kernel.target.multiprocessors
    worthwhile = node.inputs[1].shape[-1] // _LEAST_SPLIT_KEYS
    splits = dims.ceil_divide(wanted, dims.maximum(dims.product(counts), 1))
    splits = dims.maximum(dims.minimum(splits, dims.minimum(worthwhile, _MOST_SPLITS)), 1)
    if dims.bounds(worthwhile)[1] <= 2 or splits == 1:
        _Decode(kernel, node, counts, heads, 1).emit(None)
        return
    size = gate * dims.product(rows) * splits * (_ACC + columns)
    partials = kernel.reserve(node.output.dtype, size)
    _Decode(kernel, node, counts, heads, splits).emit(partials)

    kernel.new_launch(gate)
    splits = kernel.bind(splits, _MOST_SPLITS + 1)
    with kernel.thread_per_element(node.output.shape) as index:
        of_split = partial(_partial_of_split, kernel, node, partials, index[:-1], splits)
        _, row_sum, x = _merge(kernel, splits, of_split, index[-1])
        result = normalize(Scoring(kernel.elements, node, index[:-2]), x, row_sum)
        kernel.write_from(node, index, result, None)


def _head_in(block: Index, heads: int, number: Size) -> Index:
    """The batch index of one of a block's `heads`. They lie along the last axis, if any."""
    return (*block[:-1], block[-1] * heads + number) if block else ()


def _heads_per_block(kernel: GpuKernel, node: Node) -> int:
    """How many consecutive heads can go together, as they read the same keys and values."""
    batch_shape, over = node.output.shape[:-2], kernel.indexer.variables.over
    assert isinstance(node.op, ops.StreamedAttention)
    lengths = node.inputs[3].shape if node.op.has_length else ()
    term, key, column = over((*node.inputs[1].shape[-2:], node.output.shape[-1]))

    def reads(batch: Index) -> object:
        _, k, v = Operand.all_of(kernel, node, batch)
        return k.source(key, term), v.source(key, column), broadcast_index(batch, lengths)

    for heads in (4, 3, 2):
        if batch_shape and batch_shape[-1] % heads == 0:
            block = over((*batch_shape[:-1], batch_shape[-1] // heads))
            if len({reads(_head_in(block, heads, i)) for i in range(heads)}) == 1:
                return heads
    return 1


class _Decode:
    def __init__(
        self, kernel: GpuKernel, node: Node, counts: Index, heads: int, splits: Size
    ) -> None:
        self.kernel, self.node, self.dtype = kernel, node, node.output.dtype
        self.splits = kernel.bind(splits, _MOST_SPLITS + 1)
        index = kernel.grid(_THREADS, splits, *counts)
        self.split = kernel.bind(index[0], self.splits)
        self.block, self.query = index[1:-1], index[-1]
        batches = [_head_in(self.block, heads, i) for i in range(heads)]
        self.heads = [Scoring(kernel.elements, node, batch) for batch in batches]
        _, self.k, self.v = Operand.all_of(kernel, node, batches[0])
        vectors = max(_vectors(self.k), _vectors(self.v), _SMALLEST_GROUP)
        self.group_size = power_of_two(vectors, WARP)
        self.groups = _THREADS // self.group_size
        self.group, self.rank = kernel.thread // self.group_size, kernel.thread % self.group_size

    def _own_vectors(self, operand: Operand) -> list[Size]:
        return [first + self.rank for first in range(0, _vectors(operand), self.group_size)]

    def _read(self, operand: Operand, row: Size, like: Operand) -> list[Val]:
        """The thread's vectors of a row. Those past its end repeat the last."""
        numbers = [self.kernel.clamp(x, _vectors(like))[0] for x in self._own_vectors(like)]
        return [operand.vector(row, number, _width(like)) for number in numbers]

    def emit(self, partials: Scratch | None) -> None:
        kernel, b, value = self.kernel, self.kernel.builder, self.kernel.value
        queries = [
            self._read(Operand(kernel, self.node.inputs[0], head.batch), self.query, self.k)
            for head in self.heads
        ]
        visible, splits = self.heads[0].visible_keys(self.query), value(self.splits)
        share = (visible + splits - 1) // splits
        first = share * value(self.split)
        end = (first + share).minimum(visible)
        acc = [b.constant(0, self.dtype, _width(self.v))] * len(self._own_vectors(self.v))
        initial = [b.constant(-math.inf, self.dtype), b.constant(0, self.dtype), *acc]

        def step(key: Val, carried: list[Val]) -> list[Val]:
            own = [key + value(self.group) + i * self.groups for i in range(_KEYS_AT_ONCE)]
            return self._attend(queries, own, end, chunked(carried, len(initial)))

        state = b.fold(first, end, initial * len(self.heads), step, self.groups * _KEYS_AT_ONCE)
        self._epilogue(chunked(state, len(initial)), partials)

    def _attend(
        self, queries: list[list[Val]], positions: list[Val], end: Val, state: list[list[Val]]
    ) -> list[Val]:
        """Takes in the keys at `positions`. Those from `end` on read the last, with no weight."""
        b, are_real = self.kernel.builder, [at < end for at in positions]
        keys = [self.kernel.variable(self.k.rows, at.minimum(end - 1)) for at in positions]
        k_rows, v_rows = ([self._read(x, key, x) for key in keys] for x in (self.k, self.v))
        v_rows = [
            [is_real.select(x, 0) for x in row]
            for is_real, row in zip(are_real, v_rows, strict=True)
        ]
        updated = []
        for head, q, (old_max, row_sum, *acc) in zip(self.heads, queries, state, strict=True):
            scores = [
                is_real.select(head.adjust(self._dot(q, row), self.query, key), -math.inf)
                for is_real, key, row in zip(are_real, keys, k_rows, strict=True)
            ]
            row_max, rescale, weights = online_softmax(old_max, scores)
            acc = [x * rescale for x in acc]
            for weight, row in zip(weights, v_rows, strict=True):
                acc = [b.fma(weight, x, y) for x, y in zip(row, acc, strict=True)]
            updated += [row_max, sum(weights, row_sum * rescale), *acc]
        return updated

    def _dot(self, q: list[Val], k: list[Val]) -> Val:
        kernel, b = self.kernel, self.kernel.builder
        total = b.constant(0, self.dtype)
        for number, x, y in zip(self._own_vectors(self.k), q, k, strict=True):
            added = total
            for i in range(x.lanes):
                added = b.fma(x.lane(i), y.lane(i), added)
            exists = kernel.is_below(number, _vectors(self.k))
            total = exists.select(added, total) if isinstance(exists, Val) else added
        return warp_reduce(total, operator.add, self.group_size)

    def _epilogue(self, state: list[list[Val]], partials: Scratch | None) -> None:
        """Merges the groups into the result, or into this split's part of `partials`."""
        kernel, columns, width = self.kernel, int(self.v.columns), _width(self.v)
        heads = len(self.heads)
        shape = heads, self.groups, _ACC + columns
        shared = kernel.shared(self.dtype, math.prod(shape))

        def of_group(head: Size, group: Size) -> Ptr:
            return kernel.pointer(shared, flatten_index((head, group, 0), shape))

        for i, (row_max, row_sum, *acc) in enumerate(state):
            own = of_group(i, self.group)
            with kernel.within(self.rank, 1):
                own[_MAX], own[_SUM] = row_max, row_sum
            for number, vector in zip(self._own_vectors(self.v), acc, strict=True):
                with kernel.within(number, _vectors(self.v)) as inside:
                    for lane in range(width):
                        own[kernel.value(inside) * width + (_ACC + lane)] = vector.lane(lane)
        kernel.barrier()
        with kernel.block_stride_loop(heads * columns) as place:
            head, column = unflatten_index(place, (heads, columns))
            row_max, row_sum, x = _merge(kernel, self.groups, partial(of_group, head), column)
            row = (*_head_in(self.block, heads, head), self.query)
            if partials is None:
                result = normalize(self.heads[0], x, row_sum)
                kernel.write_from(self.node, (*row, column), result, None)
            else:
                own = _partial_of_split(kernel, self.node, partials, row, self.splits, self.split)
                own[kernel.value(column) + _ACC] = x
                with kernel.within(column, 1):
                    own[_MAX], own[_SUM] = row_max, row_sum


def _width(operand: Operand) -> int:
    """The elements of the widest vector that divides a row."""
    return math.gcd(int(operand.columns), VECTOR_BYTES // narrow_dtype(operand.value).itemsize)


def _vectors(operand: Operand) -> int:
    return int(operand.columns) // _width(operand)


def _partial_of_split(
    kernel: GpuKernel, node: Node, partials: Scratch, row: Index, splits: Size, split: Size
) -> Ptr:
    """What one split has found for a row of the result."""
    *rows, columns = node.output.shape
    offset = flatten_index((*row, split, 0), (*rows, splits, _ACC + columns))
    return kernel.scratch(partials, offset)


def _merge(
    kernel: GpuKernel, count: Size, partial_result: Callable[[Size], Ptr], column: Size
) -> list[Val]:
    """The maximum, the sum and one accumulator of `count` partial results together."""
    b, end = kernel.builder, kernel.value(count)

    def step(first: Val, carried: list[Val]) -> list[Val]:
        numbers = [first + i for i in range(_PARTIALS_AT_ONCE)]
        parts = [
            (x < end, partial_result(kernel.variable(count, x.minimum(end - 1)))) for x in numbers
        ]
        maxima = [is_real.select(part[_MAX], -math.inf) for is_real, part in parts]
        row_max, rescale, weights = online_softmax(carried[0], maxima)

        def merged(old: Val, field: Val | int) -> Val:
            total = old * rescale
            for weight, (is_real, part) in zip(weights, parts, strict=True):
                total = b.fma(weight, is_real.select(part[field], 0), total)
            return total

        return [row_max, merged(carried[1], _SUM), merged(carried[2], kernel.value(column) + _ACC)]

    start = [b.constant(number, partial_result(0).dtype) for number in (-math.inf, 0, 0)]
    return b.fold(0, end, start, step, _PARTIALS_AT_ONCE)

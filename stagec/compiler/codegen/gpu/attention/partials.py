"""Merges results of attention that each cover only a part of the keys."""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.gpu.attention import softmax
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room
from stagec.compiler.codegen.gpu.threads import thread_for_each
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index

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

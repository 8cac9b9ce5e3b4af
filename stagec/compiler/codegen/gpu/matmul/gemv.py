"""The product of a few rows with a large matrix, which takes as long as reading that matrix once.

Nothing passes through shared memory on its way in. A thread owns a few columns of the matrix and a
share of k, and keeps several loads of whole vectors in flight. Shuffles and one exchange among the
warps then add the shares up. If it is the result's columns that are few, the operands swap roles.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TypeVar

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import estimate, power_of_two, power_of_two_below
from stagec.compiler.codegen.gpu.builder import WARP, shuffle
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, count_splits
from stagec.compiler.codegen.gpu.matmul.operands import Operand
from stagec.compiler.codegen.gpu.matmul.problem import Problem, SplitK
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import Index, unflatten_index

T = TypeVar("T")

_THREADS = 256
#: The threads for each multiprocessor that keep memory busy.
_BUSY_THREADS = 1024
#: A thread's registers for accumulators, its loads in flight, and the registers for those.
_ACC_REGISTERS, _MOST_LOADS, _LOAD_REGISTERS = 64, 8, 96
#: A load of a warp should cover whole sectors of memory, and gains little beyond a cache line.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
#: A split of k is worth a second launch if each thread has this many steps in it.
_STEPS_OF_A_SPLIT = 16
_TYPICAL = 1024
#: The most bytes of a weight that a block prefetches.
_MOST_PREFETCHED = 1 << 20


class Gemv:
    """In one step a thread multiplies `thread_m` x `thread_k` by `thread_k` x `thread_n`.

    A block's threads are, from the fastest: `threads_n` along n, `threads_k` along k, and more
    along n.
    """

    def __init__(self, problem: Problem, rows: int, is_transposed: bool) -> None:
        self.problem, self.kernel = problem, problem.kernel
        #: Whether m counts the result's columns, and n its rows.
        self.is_transposed = is_transposed
        self._choose_threads(rows)
        #: The groups of a block's threads that have different columns.
        self._owners = self.threads // self.threads_k
        #: The threads of a warp that have the same columns.
        self._lanes_k = min(self.threads_k, WARP // self.threads_n)
        self._block_n = self._owners * self.thread_n
        m, n = self._oriented(problem.rows, problem.columns)
        self._tiles = dims.ceil_divide(n, self._block_n), dims.ceil_divide(m, self.thread_m)
        blocks = problem.count * dims.product(self._tiles)
        least_k = _STEPS_OF_A_SPLIT * self.threads * self.thread_k // self.threads_n
        wanted = 4 * self.kernel.target.multiprocessors
        self.splits = count_splits(wanted, blocks, problem.depth // least_k)

    def _choose_threads(self, rows: int) -> None:
        """Sets what a thread takes in a step, and how the threads lie in a block."""
        problem, multiprocessors = self.problem, self.kernel.target.multiprocessors
        _, matrix = self._oriented(problem.left, problem.right)
        n, count = estimate(matrix.size_mn, _TYPICAL), estimate(problem.count, 1)
        thread_k, thread_n, threads_n = matrix.k_per_load, matrix.load_width, 1
        if matrix.is_k_major:
            per_multiprocessor = count * n / multiprocessors
            thread_k, thread_n = thread_n, power_of_two_below(min(per_multiprocessor, n, 4))
        elif not matrix.is_panels:
            load_bytes = thread_n * matrix.value.dtype.itemsize
            per_multiprocessor = count * n / thread_n / multiprocessors
            wanted = min(per_multiprocessor, _LINE_BYTES / load_bytes, WARP)
            wanted = max(wanted, _SECTOR_BYTES / load_bytes)
            threads_n = power_of_two_below(min(wanted, n / thread_n))
        self.thread_k, self.thread_n, self.threads_n = thread_k, thread_n, threads_n
        # As many threads share k as keep the GPU busy, and at least fill a warp.
        steps = math.ceil(estimate(problem.depth, _TYPICAL) / thread_k)
        wanted = 2 * _BUSY_THREADS * multiprocessors * thread_n / (count * n)
        wanted = max(wanted, WARP / threads_n)
        self.threads_k = power_of_two_below(min(wanted, steps, _THREADS / threads_n))
        most_rows = max(_ACC_REGISTERS * 4 // (thread_n * problem.dtype.itemsize), 1)
        self.thread_m = math.ceil(rows / math.ceil(rows / most_rows))
        useful = power_of_two(self.threads_k * math.ceil(n / thread_n), _THREADS)
        self.threads = min(max(useful, self.threads_k * threads_n, WARP), _THREADS)

    def _oriented(self, first: T, second: T) -> tuple[T, T]:
        """Turns a pair for rows and columns into one for m and n, or back."""
        return (second, first) if self.is_transposed else (first, second)

    def emit(self, gate: Size, split_k: SplitK) -> None:
        kernel, problem, weight = self.kernel, self.problem, self.problem.right.value
        counts = (*problem.batch, split_k.count, *self._tiles)
        if kernel.target.is_hopper and problem.is_packed and weight in kernel.memory:
            kernel.new_launch(gate, partial(_prefetch, kernel, weight, dims.product(counts)))
        else:
            kernel.new_launch(gate)
        index = kernel.grid(self.threads, *counts)
        batch, (split, tile_n, tile_m) = index[:-3], index[-3:]
        layout = self._owners // self.threads_n, self.threads_k, self.threads_n
        outer, share, inner = unflatten_index(kernel.thread, layout)
        owner = outer * self.threads_n + inner
        first_m, first_n = tile_m * self.thread_m, tile_n * self._block_n
        own_corner = first_m, first_n + owner * self.thread_n
        acc = self._main_loop(batch, own_corner, share, split, split_k.count)
        totals = self._exchange(acc, owner, share)

        size_m, size_n = self._oriented(problem.rows, problem.columns)
        results, per_owner = self.thread_m * self._block_n, self.thread_m * self.thread_n
        with kernel.block_stride_loop(results) as place:
            row, owner, lane = unflatten_index(place, (self.thread_m, self._owners, self.thread_n))
            of_warps = kernel.pointer(totals, owner * per_owner, row * self.thread_n + lane)
            total, *others = (of_warps[i * results] for i in range(self.threads_k // self._lanes_k))
            with (
                kernel.within(first_m + row, size_m) as m,
                kernel.within(first_n + place % self._block_n, size_n) as n,
            ):
                index = problem.index(batch, *self._oriented(m, n))
                split_k.write(split, index, sum(others, total))

    def _main_loop(
        self, batch: Index, corner: Index, share: Size, split: Size, splits: Size
    ) -> list[Val]:
        """A thread's accumulators, a vector for each row. The splits take turns along k."""
        kernel, threads_k = self.kernel, self.threads_k
        b, value = kernel.builder, kernel.value
        steps = dims.ceil_divide(self.problem.depth, self.thread_k)
        unroll = self._unroll(steps)

        def multiply(numbers: list[Val], acc: list[Val]) -> list[Val]:
            starts = [kernel.variable(steps, number) * self.thread_k for number in numbers]
            for rows, weights in [self._read(batch, corner, k) for k in starts]:
                for k, vector in enumerate(weights):
                    acc = [b.fma(row[k], vector, sums) for row, sums in zip(rows, acc, strict=True)]
            return acc

        def unrolled(first: Val, acc: list[Val]) -> list[Val]:
            return multiply([first + value(share) + i * threads_k for i in range(unroll)], acc)

        stride = unroll * threads_k
        whole = steps // stride * stride
        acc = [b.constant(0, self.problem.dtype, self.thread_n)] * self.thread_m
        if whole != 0:
            acc = b.fold(value(split) * stride, value(whole), acc, unrolled, value(splits) * stride)
        if whole != steps:
            start = value(whole) + value(split) * threads_k + value(share)
            step = value(splits) * threads_k
            acc = b.fold(start, value(steps), acc, lambda i, acc: multiply([i], acc), step)
        return acc

    def _unroll(self, steps: Size) -> int:
        """As many steps as the registers allow, and such that few are left over."""
        words = max(self.problem.dtype.itemsize // 4, 1)
        registers = self.thread_k * (self.thread_n + self.thread_m) * words
        most = min(_MOST_LOADS, max(_LOAD_REGISTERS // registers, 1))
        if not isinstance(steps, int):
            return min(most, _MOST_LOADS // 2)
        per_thread = max(steps // self.threads_k, 1)
        return per_thread // math.ceil(per_thread / most)

    def _read(self, batch: Index, corner: Index, k: Size) -> tuple[list[list[Val]], list[Val]]:
        """One step's elements of each row, and its vector of the matrix for each k."""
        (rows, matrix), (m, n) = self._oriented(self.problem.left, self.problem.right), corner

        def along_k(operand: Operand, mn: Size) -> list[Val]:
            width = operand.widest(self.thread_k) if operand.is_k_major else 1
            starts = range(0, self.thread_k, width)
            vectors = [operand.read(batch, mn, k + i, width)[0] for i in starts]
            return [vector.lane(i) for vector in vectors for i in range(width)]

        if matrix.is_k_major:
            columns = [along_k(matrix, n + i) for i in range(self.thread_n)]
            weights = [self.kernel.builder.join(lanes) for lanes in zip(*columns, strict=True)]
        else:
            weights = matrix.read(batch, n, k, self.thread_n, self.thread_k)
        return [along_k(rows, m + i) for i in range(self.thread_m)], weights

    def _exchange(self, acc: list[Val], owner: Size, share: Size) -> Ptr:
        """Leaves each warp's totals in shared memory, by warp, owner, row and column."""
        kernel = self.kernel
        sums = [vector.lane(i) for vector in acc for i in range(self.thread_n)]
        count, warps = len(sums), self.threads_k // self._lanes_k
        start, sums = _reduce_scatter(kernel, sums, self._lanes_k, self.threads_n)
        totals = kernel.shared(self.problem.dtype, warps * self._owners * count)
        slot = share // self._lanes_k * self._owners + owner
        own = kernel.pointer(totals, slot * count) + start
        for position, total in enumerate(sums):
            own[position] = total
        kernel.barrier()
        return totals


def _prefetch(kernel: GpuKernel, weight: Value, blocks: Size) -> None:
    """Has each block ask for its share of `weight`, while the previous kernel is still running."""
    b, value = kernel.builder, kernel.value
    share = value(weight.type.nbytes // VECTOR_BYTES) // value(blocks) * VECTOR_BYTES
    with b.when(b.thread_id().eq(0) & (share > 0)):
        start = kernel.memory[weight].cast(DType.uint8) + share * b.block_id()
        b.prefetch(start, share.minimum(_MOST_PREFETCHED))


def _reduce_scatter(
    kernel: GpuKernel, sums: list[Val], threads: int, spacing: int
) -> tuple[Val, list[Val]]:
    """Adds `sums` over `threads` that lie `spacing` apart. Gives a run of totals, and its start.

    In each exchange a thread hands over half of its sums, so there are about as many shuffles as
    sums.
    """
    lane, start = kernel.value(kernel.lane), kernel.builder.index(0)
    while threads > 1:
        threads //= 2
        partner, half = threads * spacing, len(sums) // 2
        if len(sums) % 2:
            sums = [x + shuffle(x, "bfly", partner) for x in sums]
            continue
        is_upper = (lane & partner).ne(0)
        sums = [
            is_upper.select(high, low) + shuffle(is_upper.select(low, high), "bfly", partner)
            for low, high in zip(sums[:half], sums[half:], strict=True)
        ]
        start += is_upper.select(half, 0)
    return start, sums

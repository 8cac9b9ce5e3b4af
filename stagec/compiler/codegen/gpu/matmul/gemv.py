"""The product of a few lines with a large matrix, which takes as long as reading that matrix once.

Nothing passes through shared memory on its way in. A thread owns a few lines of the matrix and a
share of the depth, and keeps several loads of whole chunks in flight. Shuffles and one exchange
among the warps then add the shares up.
"""

from __future__ import annotations

from dataclasses import dataclass

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import estimate, power_of_two_below
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.kernel import GpuKernel, enter_grid
from stagec.compiler.codegen.gpu.matmul.operands import Operand
from stagec.compiler.codegen.gpu.matmul.problem import Parts, Product
from stagec.compiler.codegen.gpu.mma import CHUNK_BYTES
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import Index, unflatten_index
from stagec.runtime.target import GpuTarget

_THREADS = 256
#: The threads for each multiprocessor that keep memory busy.
_BUSY_THREADS = 1024
_MOST_SUMS, _MOST_LOADS, _MOST_LOADED = 64, 8, 96
#: A load of a warp should cover whole sectors of memory, and gains little beyond a whole line.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
#: A part of the depth is worth a second launch if each thread has this many steps in it.
_STEPS_OF_A_PART = 16
_TYPICAL = 1024
#: The most bytes of a weight that a block asks for ahead.
_MOST_PREFETCHED = 1 << 20


@dataclass(frozen=True)
class Thin:
    """In one step a thread multiplies `rows` x `terms` of `few` by `terms` x `width` of `many`.

    A block's threads are, from the fastest: `across` lines, `down` the depth, and more lines.
    """

    product: Product
    #: Whether it is the columns that are few.
    is_turned: bool
    rows: int
    terms: int
    width: int
    across: int
    down: int
    threads: int

    @staticmethod
    def plan(product: Product, target: GpuTarget, rows: int, is_turned: bool = False) -> Thin:
        many = product.left if is_turned else product.right
        lines, count = estimate(many.lines, _TYPICAL), estimate(product.count, 1)
        terms, width, across = many.terms_per_load, many.load_width, 1
        if many.is_depth_major:
            plenty = count * lines / target.multiprocessors
            terms, width = width, power_of_two_below(min(plenty, lines, 4))
        elif not many.is_panels:
            size = width * many.value.dtype.itemsize
            plenty = min(count * lines / width / target.multiprocessors, _LINE_BYTES / size, WARP)
            across = power_of_two_below(min(max(plenty, _SECTOR_BYTES / size), lines / width))
        steps = -(-estimate(product.depth, _TYPICAL) // terms)
        wanted = 2 * _BUSY_THREADS * target.multiprocessors * width / (count * lines)
        down = power_of_two_below(min(max(wanted, WARP / across), steps, _THREADS / across))
        groups = -(-rows // max(_MOST_SUMS * 4 // (width * product.dtype.itemsize), 1))
        useful = power_of_two_below(2 * down * -(-lines // width) - 1)
        threads = min(max(useful, down * across, WARP), _THREADS)
        return Thin(product, is_turned, -(-rows // groups), terms, width, across, down, threads)

    @property
    def _operands(self) -> tuple[Operand, Operand]:
        left, right = self.product.left, self.product.right
        return (right, left) if self.is_turned else (left, right)

    @property
    def _extents(self) -> tuple[Size, Size]:
        rows, columns = self.product.rows, self.product.columns
        return (columns, rows) if self.is_turned else (rows, columns)

    @property
    def _owners(self) -> int:
        """The groups of a block's threads that have different lines."""
        return self.threads // self.down

    @property
    def _neighbors(self) -> int:
        """The threads of a warp that have the same lines."""
        return min(self.down, WARP // self.across)

    @property
    def _block_lines(self) -> int:
        return self._owners * self.width

    @property
    def _grid(self) -> tuple[Size, Size]:
        few, many = self._extents
        return dims.ceil_divide(many, self._block_lines), dims.ceil_divide(few, self.rows)

    def parts(self, target: GpuTarget) -> Size:
        blocks = dims.maximum(dims.product((self.product.count, *self._grid)), 1)
        room = dims.floor_divide(4 * target.multiprocessors, blocks)
        worth = dims.floor_divide(
            self.product.depth, _STEPS_OF_A_PART * self.threads * self.terms // self.across
        )
        return dims.maximum(dims.minimum(room, worth), 1)

    def emit(self, kernel: GpuKernel, gate: Size, parts: Parts) -> None:
        counts = (*self.product.batch, parts.count, *self._grid)
        matrix = self.product.right.value
        if kernel.target.is_hopper and self.product.is_packed and matrix in kernel.memory:
            kernel.begin_with(lambda: _prefetch(kernel, matrix, dims.product(counts)))
        *batch, part, block, group = enter_grid(kernel, self.threads, gate, *counts)
        outer, share, inner = unflatten_index(
            kernel.thread, (self.threads // (self.down * self.across), self.down, self.across)
        )
        owner = dims.add(inner, outer, self.across)
        corner = dims.multiply(group, self.rows), dims.multiply(block, self._block_lines)
        first = corner[0], dims.add(corner[1], owner, self.width)
        vectors = self._sum(kernel, tuple(batch), first, share, part, parts.count)
        totals = self._exchange(kernel, vectors, owner, share)

        results, (few, many) = self.rows * self._block_lines, self._extents
        thread = kernel.indexer.value(kernel.thread)
        with kernel.builder.loop(thread, results, self.threads) as number:
            place = kernel.indexer.variable(results, number)
            row, owner, lane = unflatten_index(place, (self.rows, self._owners, self.width))
            line, count = dims.modulo(place, self._block_lines), self.rows * self.width
            found = kernel.pointer(
                totals, dims.multiply(owner, count), dims.add(lane, row, self.width)
            )
            total, *others = (found[i * results] for i in range(self.down // self._neighbors))
            with (
                kernel.within(dims.add(corner[0], row), few) as i,
                kernel.within(dims.add(corner[1], line), many) as j,
            ):
                index = self.product.index(tuple(batch), *((j, i) if self.is_turned else (i, j)))
                parts.write(kernel, part, index, sum(others, total))

    def _exchange(self, kernel: GpuKernel, vectors: list[Val], owner: Size, share: Size) -> Ptr:
        """Leaves each warp's totals in shared memory, by warp, owner, row and line."""
        sums = [vector.lane(i) for vector in vectors for i in range(self.width)]
        count, neighbors = len(sums), self._neighbors
        start, sums = _add_in_warp(kernel, sums, neighbors, self.across)
        totals = kernel.shared(self.product.dtype, self.down // neighbors * self._owners * count)
        slot = dims.add(owner, dims.floor_divide(share, neighbors), self._owners)
        mine = kernel.pointer(totals, dims.multiply(slot, count)) + start
        for position, total in enumerate(sums):
            mine[position] = total
        kernel.barrier()
        return totals

    def _sum(
        self, kernel: GpuKernel, batch: Index, first: Index, share: Size, part: Size, parts: Size
    ) -> list[Val]:
        """A thread's sums, a vector for each row. The parts take turns along the depth."""
        b, value = kernel.builder, kernel.indexer.value
        steps = dims.ceil_divide(self.product.depth, self.terms)

        def multiply(numbers: list[Val], sums: list[Val]) -> list[Val]:
            starts = [dims.multiply(kernel.indexer.variable(steps, n), self.terms) for n in numbers]
            for rows, weights in [self._read(kernel, batch, first, start) for start in starts]:
                for term, vector in enumerate(weights):
                    sums = [b.fma(x[term], vector, s) for x, s in zip(rows, sums, strict=True)]
            return sums

        unrolled = self._steps_at_once(steps)
        stride = unrolled * self.down
        whole = dims.multiply(dims.floor_divide(steps, stride), stride)
        sums = [b.constant(0, self.product.dtype, self.width)] * self.rows
        if whole != 0:
            sums = b.fold(
                value(part) * stride,
                value(whole),
                sums,
                lambda i, sums: multiply(
                    [i + value(share) + n * self.down for n in range(unrolled)], sums
                ),
                value(parts) * stride,
            )
        if whole != steps:
            start, step = value(whole) + value(part) * self.down, value(parts) * self.down
            sums = b.fold(
                start + value(share), value(steps), sums, lambda i, s: multiply([i], s), step
            )
        return sums

    def _steps_at_once(self, steps: Size) -> int:
        """As many as registers allow, and such that few are left over."""
        registers = self.terms * (self.width + self.rows) * max(self.product.dtype.itemsize // 4, 1)
        most = min(_MOST_LOADS, max(_MOST_LOADED // registers, 1))
        if not isinstance(steps, int):
            return min(most, _MOST_LOADS // 2)
        each = max(steps // self.down, 1)
        return each // -(-each // most)

    def _read(
        self, kernel: GpuKernel, batch: Index, first: Index, term: Size
    ) -> tuple[list[list[Val]], list[Val]]:
        """One step's terms for each row, and its vector of lines for each term."""
        few, many = self._operands

        def along(operand: Operand, line: Size) -> list[Val]:
            width = operand.widest(self.terms) if operand.is_depth_major else 1
            starts = (dims.add(term, i) for i in range(0, self.terms, width))
            runs = [operand.read(kernel, batch, line, start, width)[0] for start in starts]
            return [run.lane(i) for run in runs for i in range(width)]

        if many.is_depth_major:
            lines = [along(many, dims.add(first[1], i)) for i in range(self.width)]
            weights = [kernel.builder.join(terms) for terms in zip(*lines, strict=True)]
        else:
            weights = many.read(kernel, batch, first[1], term, self.width, self.terms)
        return [along(few, dims.add(first[0], i)) for i in range(self.rows)], weights


def _prefetch(kernel: GpuKernel, weight: Value, blocks: Size) -> None:
    """Has each block ask for its share of `weight`, while the previous kernel is still running."""
    b, value = kernel.builder, kernel.indexer.value
    share = value(dims.floor_divide(weight.type.nbytes, CHUNK_BYTES)) // value(blocks) * CHUNK_BYTES
    with b.when(b.thread_id().eq(0) & (share > 0)):
        start = kernel.memory[weight].cast(DType.uint8) + share * b.block_id()
        b.prefetch(start, share.minimum(_MOST_PREFETCHED))


def _add_in_warp(
    kernel: GpuKernel, sums: list[Val], threads: int, spacing: int
) -> tuple[Val, list[Val]]:
    """Adds `sums` over `threads` that lie `spacing` apart. Gives a run of totals, and its start.

    In each exchange a thread hands over half of its sums, so there are about as many shuffles as
    sums.
    """
    lane, start = kernel.indexer.value(kernel.lane), kernel.builder.index(0)
    while threads > 1:
        threads //= 2
        partner, half = threads * spacing, len(sums) // 2
        if len(sums) % 2:
            sums = [x + warp.shuffle(x, "bfly", partner) for x in sums]
            continue
        is_upper = (lane & partner).ne(0)
        sums = [
            is_upper.select(high, low) + warp.shuffle(is_upper.select(low, high), "bfly", partner)
            for low, high in zip(sums[:half], sums[half:], strict=True)
        ]
        start += is_upper.select(half, 0)
    return start, sums

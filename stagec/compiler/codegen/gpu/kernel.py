"""What every generator of a GPU kernel works with: launches, threads, bounds and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import reduce
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.kernel import KernelBase
from stagec.compiler.codegen.gpu.builder import (
    SHARED_ALIGNMENT,
    WARP,
    GpuBuilder,
    GpuUnit,
    warp_reduce,
)
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES, GpuIndexer
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.indices import Index
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.cuda.interface import Status
from stagec.runtime.cuda.steps import DeviceKernel, KernelLaunch

#: The limit on the `cost_of` a thread's unrolled code. More only takes registers and compile time.
MOST_COST = 2048


class Scratch(NamedTuple):
    """An array in the kernel's global scratch memory, which outlasts a launch."""

    dtype: DType
    start: Size


class GpuKernel(KernelBase):
    """A kernel that is being built: one launch or several, each written as the code of one thread.

    A launch begins with `grid` or `thread_per_element`, after `new_launch` if it may not be the
    first. Where the best code depends on symbolic sizes, a kernel has a launch for each variant. A
    launch's gate is then a size that is 1 in the runs that need it, and 0 in the others.

    `may_fail` says that the program has checks. Once one has failed, the kernel returns at once.
    """

    builder: GpuBuilder
    indexer: GpuIndexer

    def __init__(
        self, unit: GpuUnit, name: str, graph: Graph, dim_names: Sequence[str], *, may_fail: bool
    ) -> None:
        self.unit, self.target = unit, unit.target
        self._name, self._graph, self._may_fail = name, graph, may_fail
        self._launches: list[KernelLaunch] = []
        self._scratch_bytes: Size = 0
        self._dim_names = dim_names
        self._gate: Size = 1
        self._begin_function(None)

    # Launches

    def new_launch(self, gate: Size = 1, prologue: Callable[[], None] | None = None) -> None:
        """Begins a launch that runs after the current one, which is dropped if it has no grid.

        Only `Scratch` arrays carry over: `builder`, `indexer`, `elements` and `memory` are new.
        On Hopper, the code of `prologue` may run before the previous kernel has ended.
        """
        if self._has_grid or prologue:
            self._guards.close()
            if self._has_grid:
                self._end_function()
            self._begin_function(prologue)
        self._gate = gate

    def finish(self) -> DeviceKernel:
        """Ends the last launch."""
        self._guards.close()
        self._end_function()
        return DeviceKernel(tuple(self._launches), self._scratch_bytes)

    def _begin_function(self, prologue: Callable[[], None] | None) -> None:
        b, values = self.unit.new_builder(), [*self._graph.parameters, *self._graph.results]
        pointers = [DType.int64, *(value.dtype for value in values), DType.uint8]
        sizes = [DType.int64] * len(self._dim_names)
        arguments = b.begin_kernel([*map(PointerTo, pointers), *sizes])
        addresses = [pointer.aligned(VECTOR_BYTES) for pointer in arguments[: len(pointers)]]
        self.status, *data, self._scratch = addresses
        self._dims = dict(zip(self._dim_names, arguments[len(pointers) :], strict=True))
        memory = dict(zip(values, data, strict=True))
        super().__init__(GpuIndexer(b, self._dims), self._graph, memory)
        self.threads, self.shared_bytes, self._has_grid = WARP, 0, False
        self._blocks: Size = 1
        #: The blocks that a multiprocessor must have the registers for, as in `__launch_bounds__`.
        self.min_blocks = 1
        self._guards = ExitStack()
        if prologue:
            prologue()
        if self.target.is_hopper:
            b.await_predecessor()
        if self._may_fail:
            failed = (self.status + Status.FAILED_CHECK).load(constant=True)
            self._guards.enter_context(b.when(failed.eq(0)))

    def _end_function(self) -> None:
        b, launches = self.builder, self._launches
        used = tuple(name for name, value in self._dims.items() if not b.drop_if_unused(value))
        name = f"{self._name}_{len(launches)}" if launches else self._name
        b.end_kernel(name, self.threads, self.min_blocks)
        shape = (self._blocks * self._gate, 1, 1), (self.threads, 1, 1), self.shared_bytes
        launches.append(KernelLaunch(name, *shape, used, overlaps=self.target.is_hopper))

    # Threads

    def grid(self, threads: int, *counts: Size) -> Index:
        """Makes a grid of blocks, and gives the running block's index. The last count runs fastest.

        It also sets `thread`, the number in the block, and its parts `warp` and `lane`.
        """
        b = self.builder
        self.threads, self._blocks, self._has_grid = threads, dims.product(counts), True
        self.thread = self.variable(threads, b.thread_id())
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        if len(counts) == 1:
            return (self.variable(counts[0], b.block_id()),)
        # A grid has under 2**31 blocks, so the quick 32-bit division serves symbolic counts too.
        rest, index = b.block_id().to(DType.uint32), list[Size]()
        for axis, count in reversed(list(enumerate(counts))):
            entry = rest
            if count != 1 and dims.product(counts[:axis]) != 1:
                divisor = self.value(count).to(DType.uint32)
                rest, entry = rest // divisor, rest % divisor
            index.insert(0, self.variable(count, entry.to(DType.int64)))
        return tuple(index)

    @contextmanager
    def thread_per_element(self, shape: Shape, threads: int = 128) -> Iterator[Index]:
        """Makes a grid with a thread for each element of `shape`, and gives the running one's."""
        count = dims.product(shape)
        (block,) = self.grid(threads, dims.ceil_divide(count, threads))
        with self.within(block * threads + self.thread, count) as position:
            yield self.unflatten(position, shape)

    @contextmanager
    def block_stride_loop(self, count: int) -> Iterator[Size]:
        """`for i in range(thread, count, threads):`."""
        with self.builder.loop(self.value(self.thread), count, self.threads) as counter:
            yield self.variable(count, counter)

    def barrier(self) -> None:
        """`__syncthreads()`. Every thread of the block must reach it."""
        self.builder.emit("gpu.barrier")

    def block_reduce(self, x: Val, combine: Combine, threads: int | None = None) -> Val:
        """Folds the scalar `x` over each group of `threads` neighbors: by default, the block.

        `threads` is a power of two. Every thread must take part, and gets its group's result.
        """
        threads = threads or self.threads
        x = warp_reduce(x, combine, min(threads, WARP))
        if threads <= WARP:
            return x
        warps, totals = threads // WARP, self.shared(x.dtype, self.threads // WARP)
        if self.builder.scope.is_in_loop:
            self.barrier()  # The totals of the last iteration may still be read.
        with self.within(self.lane, 1):
            self.pointer(totals, self.warp).store(x)
        self.barrier()
        first_warp = self.warp // warps * warps
        total = self.pointer(totals, first_warp, self.lane % warps).load()
        return warp_reduce(total, combine, warps)

    # Indices and their bounds

    def is_below(self, position: Size, extent: Size) -> Val | bool:
        """Whether `position < extent`: a `bool` if that is certain."""
        return dims.stays_below(position, extent) or self.indexer.is_negative(position - extent)

    @contextmanager
    def within(self, position: Size, extent: Size) -> Iterator[Size]:
        """`if position < extent:`. It gives `position` as an index of that axis."""
        if dims.stays_below(position, extent):
            yield position
            return
        value = self.value(position)
        with self.builder.when(value < self.value(extent)):
            yield self.variable(extent, value)

    def clamp(self, position: Size, extent: Size) -> tuple[Size, Mask | None]:
        """`min(position, extent - 1)`, and the mask for a store at `position`.

        Loads at a clamped index need no branch, so several can be in flight at once.
        """
        if dims.stays_below(position, extent):
            return position, None
        value, end = self.value(position), self.value(extent)
        return self.variable(extent, value.minimum(end - 1)), Mask(value < end, False)

    def vector(self, extent: Size, number: Size, width: int) -> tuple[Size, Mask | None]:
        """The indices of the `number`th vector of an axis, and the mask of those that exist.

        The vector may lie partly or wholly past the end.
        """
        count = dims.ceil_divide(extent, width)
        exists = dims.stays_below(number, count)
        bounded = number if exists else self.bind(number, count)
        index = self.indexer.vector_variable(extent, bounded, width)
        if extent % width == 0:
            is_real = self.value(number) < self.value(count)
            return index, None if exists else Mask(is_real, False)
        left = self.value(extent - number * width).minimum(width).maximum(0)
        lanes = self.builder.vector(range(width), DType.int32)
        return index, Mask(lanes < left.to(DType.int32), exists)

    def masked(self, *masks: Mask | None) -> AbstractContextManager[None]:
        """`if all(masks):`, for masks of one lane."""
        conditions = [mask.lanes for mask in masks if mask is not None]
        return self.builder.when(reduce(Val.__and__, conditions)) if conditions else nullcontext()

    # Memory

    def pointer(self, base: Ptr, *offsets: Size) -> Ptr:
        """An address, which knows the alignment that `offsets` prove."""
        return reduce(self.indexer.offset, offsets, base)

    def shared(self, dtype: DType, count: int) -> Ptr:
        """A new array in the block's shared memory. It is not cleared."""
        start = self.builder.shared_memory() + self.shared_bytes
        self.shared_bytes += int(dims.round_up(count * dtype.itemsize, SHARED_ALIGNMENT))
        return start.cast(dtype)

    def reserve(self, dtype: DType, count: Size) -> Scratch:
        """A new array for all blocks of this and later launches. It is not cleared."""
        array = Scratch(dtype, self._scratch_bytes)
        self._scratch_bytes += dims.round_up(count * dtype.itemsize, ALIGNMENT)
        return array

    def scratch(self, array: Scratch, *offsets: Size) -> Ptr:
        """The address of an element of `array`."""
        return self.pointer(self.pointer(self._scratch, array.start).cast(array.dtype), *offsets)


def count_splits(wanted_blocks: int, blocks: Size, worthwhile: Size) -> Size:
    """How many ways to split each of `blocks` for about `wanted_blocks`: 1 to `worthwhile`."""
    return dims.maximum(dims.minimum(wanted_blocks // dims.maximum(blocks, 1), worthwhile), 1)

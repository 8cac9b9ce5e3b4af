"""What every generator of a GPU kernel works with: threads, blocks, shared memory and launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import reduce
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.kernel import KernelBase
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.builder import SHARED_ALIGNMENT, GpuBuilder, GpuUnit
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES, GpuIndexer
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.indices import Index, unflatten_index
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.cuda.interface import Status
from stagec.runtime.cuda.steps import DeviceKernel, KernelLaunch


class Room(NamedTuple):
    """A part of the scratch memory, which outlasts a launch."""

    dtype: DType
    start: Size


class GpuKernel(KernelBase):
    """One launch in the making: the code of one thread. It begins with `split_into_blocks`."""

    builder: GpuBuilder
    indexer: GpuIndexer

    def __init__(
        self,
        unit: GpuUnit,
        name: str,
        graph: Graph,
        dim_names: Sequence[str],
        *,
        may_fail: bool,
    ) -> None:
        self.unit, self.target = unit, unit.target
        self._name, self._graph, self._may_fail = name, graph, may_fail
        self._launches: list[KernelLaunch] = []
        self._scratch_bytes: Size = 0
        self._dim_names = dim_names
        self._begin()

    def _begin(self, prologue: Callable[[], None] = lambda: None) -> None:
        b, values = self.unit.new_builder(), [*self._graph.parameters, *self._graph.results]
        pointers = [DType.int64, *(value.dtype for value in values), DType.uint8]
        arguments = b.begin_kernel(
            [*map(PointerTo, pointers), *[DType.int64] * len(self._dim_names)]
        )
        self.status, *data, self._scratch = (
            p.aligned(VECTOR_BYTES) for p in arguments[: len(pointers)]
        )
        self._dims = dict(zip(self._dim_names, arguments[len(pointers) :], strict=True))
        super().__init__(
            GpuIndexer(b, self._dims), self._graph, dict(zip(values, data, strict=True))
        )
        self.threads, self.shared_bytes = WARP, 0
        self.blocks: Size = 1
        #: The blocks that a multiprocessor must have the registers for.
        self.residents = 1
        self._open = ExitStack()
        prologue()
        if self.target.is_hopper:
            b.await_predecessor()
        if self._may_fail:
            failed = (self.status + Status.FAILED_CHECK).load(constant=True)
            self._open.enter_context(b.when(failed.eq(0)))

    def _end(self) -> None:
        self._open.close()
        b, launches = self.builder, self._launches
        used = tuple(name for name, value in self._dims.items() if not b.drop_if_unused(value))
        name = f"{self._name}_{len(launches)}" if launches else self._name
        b.end_kernel(name, self.threads, self.residents)
        shape = (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes
        launches.append(KernelLaunch(name, *shape, used, overlaps=self.target.is_hopper))

    def finish(self) -> DeviceKernel:
        """Ends the last launch."""
        self._end()
        return DeviceKernel(tuple(self._launches), self._scratch_bytes)

    def next_launch(self) -> None:
        """Ends this launch, and starts one that runs after it.

        Only `Room`s carry over: `builder`, `indexer`, `elements` and `memory` are new.
        """
        self._end()
        self._begin()

    def begin_with(self, prologue: Callable[[], None]) -> None:
        """Begins this launch anew. `prologue` may run before the previous kernel has ended."""
        self._open.close()
        self._begin(prologue)

    # Threads

    def split_into_blocks(self, threads: int, *counts: Size) -> Index:
        """Makes a grid of blocks, and gives the running one's place. The last count runs fastest.

        It also sets `thread`, the number in the block, and its parts `warp` and `lane`.
        """
        self.threads, self.blocks = threads, dims.product(counts)
        self.thread = self.indexer.variable(threads, self.builder.thread_id())
        self.warp, self.lane = dims.floor_divide(self.thread, WARP), dims.modulo(self.thread, WARP)
        block = self.indexer.variable(self.blocks, self.builder.block_id())
        return unflatten_index(block, counts)

    def launch_if(self, gate: Size) -> None:
        """Leaves the grid empty in the runs where `gate` is 0, and not 1."""
        self.blocks = dims.multiply(self.blocks, gate)

    def is_below(self, position: Size, extent: Size) -> Val | bool:
        """Whether `position < extent`: a `bool` if that is certain."""
        if dims.stays_below(position, extent):
            return True
        return self.indexer.is_negative(dims.subtract(position, extent))

    @contextmanager
    def within(self, position: Size, extent: Size) -> Iterator[Size]:
        """`if position < extent:`. It gives `position` as an index of that axis."""
        if dims.stays_below(position, extent):
            yield position
            return
        value = self.indexer.value(position)
        with self.builder.when(value < self.indexer.value(extent)):
            yield self.indexer.variable(extent, value)

    def vector(self, extent: Size, number: Size, width: int) -> tuple[Size, Mask | None]:
        """The indices of the `number`th vector of an axis, and the mask of those that exist.

        The vector may lie partly or wholly past the end.
        """
        b, indexer = self.builder, self.indexer
        count, first = dims.ceil_divide(extent, width), dims.multiply(number, width)
        exists = dims.stays_below(number, count)
        index = indexer.vector_variable(
            extent, number if exists else self.bind(number, count), width
        )
        if width == 1 or dims.modulo(extent, width) == 0:
            is_real = indexer.value(number) < indexer.value(count)
            return index, None if exists else Mask(is_real, False)
        left = indexer.value(dims.subtract(extent, first)).minimum(width).maximum(0)
        return index, Mask(b.vector(range(width), DType.int32) < left.to(DType.int32), exists)

    def nearest(self, position: Size, extent: Size) -> tuple[Size, Mask | None]:
        """`position`, or the last index if it lies past the end, and the mask of a store there.

        Loads at that index need no branch, so several can be under way at once.
        """
        if dims.stays_below(position, extent):
            return position, None
        value, end = self.indexer.value(position), self.indexer.value(extent)
        return self.indexer.variable(extent, value.minimum(end - 1)), Mask(value < end, False)

    def masked(self, *masks: Mask | None) -> AbstractContextManager[None]:
        """`if all(masks):`, for masks of one lane."""
        conditions = [mask.lanes for mask in masks if mask is not None]
        return self.builder.when(reduce(Val.__and__, conditions)) if conditions else nullcontext()

    def barrier(self) -> None:
        """Every thread of the block must reach it."""
        self.builder.barrier()

    def reduce(self, x: Val, combine: Combine, threads: int | None = None) -> Val:
        """Folds the scalar `x` over each group of `threads` neighbors: by default, the block.

        `threads` is a power of two. Every thread must take part, and gets its group's result.
        """
        threads = threads or self.threads
        x = warp.reduce(x, combine, min(threads, WARP))
        if threads <= WARP:
            return x
        warps, totals = threads // WARP, self.shared(x.dtype, self.threads // WARP)
        if self.builder.scope.is_in_loop:
            self.barrier()  # The totals of the last iteration may still be read.
        with self.within(self.lane, 1):
            self.pointer(totals, self.warp).store(x)
        self.barrier()
        first = dims.multiply(dims.floor_divide(self.warp, warps), warps)
        total = self.pointer(totals, first, dims.modulo(self.lane, warps)).load()
        return warp.reduce(total, combine, warps)

    # Memory

    def pointer(self, base: Ptr, *offsets: Size) -> Ptr:
        """An address, which knows the alignment that `offsets` prove."""
        for offset in offsets:
            base = self.indexer.offset(base, offset)
        return base

    def shared(self, dtype: DType, count: int) -> Ptr:
        """Room that the threads of a block share. It is not cleared."""
        start = self.builder.shared_memory() + self.shared_bytes
        self.shared_bytes += -(-count * dtype.itemsize // SHARED_ALIGNMENT) * SHARED_ALIGNMENT
        return start.cast(dtype)

    def reserve(self, dtype: DType, count: Size) -> Room:
        """Global memory for all blocks of this and later launches. It is not cleared."""
        room = Room(dtype, self._scratch_bytes)
        size = dims.round_up(dims.multiply(count, dtype.itemsize), ALIGNMENT)
        self._scratch_bytes = dims.add(room.start, size)
        return room

    def scratch(self, room: Room) -> Ptr:
        return self.pointer(self._scratch, room.start).cast(room.dtype)


_FLAT_THREADS = 128


@contextmanager
def thread_for_each(kernel: GpuKernel, shape: Shape) -> Iterator[Index]:
    """Makes the grid, and gives the running thread's element of `shape`."""
    count = dims.product(shape)
    (block,) = kernel.split_into_blocks(_FLAT_THREADS, dims.ceil_divide(count, _FLAT_THREADS))
    with kernel.within(dims.add(kernel.thread, block, _FLAT_THREADS), count) as position:
        yield kernel.unflatten(position, shape)


def enter_grid(kernel: GpuKernel, threads: int, gate: Size, *counts: Size) -> Index:
    """`split_into_blocks` for a launch that is skipped unless `gate` is 1."""
    (block,) = kernel.split_into_blocks(threads, dims.product((gate, *counts)))
    indexer, places = kernel.indexer, list[Size]()
    rest = indexer.value(block).to(DType.uint32)
    for axis, count in reversed(list(enumerate(counts))):
        divisor = indexer.value(count).to(DType.uint32)
        place = rest if dims.product(counts[:axis]) == 1 else rest % divisor
        places.insert(0, indexer.variable(count, place.to(DType.int64)))
        rest //= divisor
    return tuple(places)

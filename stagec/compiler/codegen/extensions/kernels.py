"""The builders that an extension op's whole kernel is given, and the running of its method."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val as OwnVal
from stagec.compiler.codegen.extensions.memory import Guard, Memory, Position
from stagec.compiler.codegen.extensions.values import (
    MathBuilder,
    Val,
    as_condition,
    as_own,
    check_lanes,
    describe,
)
from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.families import blaming
from stagec.ir.graph import Graph
from stagec.ir.types import as_shape, as_size

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Unit
    from stagec.compiler.codegen.common.kernel import KernelBase
    from stagec.compiler.codegen.cpu.kernel import Kernel as OwnCpuKernel
    from stagec.compiler.codegen.gpu.kernel import GpuKernel as OwnGpuKernel

_BLOCK_THREADS = (32, 64, 128, 256, 512, 1024)
#: What a block may have on every GPU, without asking for more.
_MOST_SHARED_BYTES = 48 << 10


class KernelBuilder(MathBuilder):
    """Builds a whole kernel, for any target. It has all of `MathBuilder`, and loops and branches.

    The method `cpu_kernel` or `gpu_kernel` of an op gets one, and then a `Memory` for each input
    and output. Python's own loops and branches run at compile time. Where a method takes a
    position, that is an int, a symbolic size or an integer `Val`. A mistake in building raises an
    `ExtensionError`.
    """

    def __init__(self, kernel: KernelBase, guard: Guard) -> None:
        super().__init__(kernel.builder)
        self._indexer, self._guard = kernel.indexer, guard
        self._is_split, self._outermost = False, kernel.builder.scope

    def index(self, position: Position) -> Val:
        """Gives a position as an int64 `Val`. A symbolic size needs this to meet a `Val`."""
        return Val(self._index(position))

    @dims.by_form
    def _index(self, position: Position) -> OwnVal:
        if not isinstance(position, Val):
            return self._indexer.value(as_size(position))
        if not position.dtype.is_integer or position.lanes != 1:
            raise InvalidTypeError(f"an index is an integer scalar, not {describe(position)}")
        return self._builder.index(position._own)

    def loop(
        self, start: Position, stop: Position, step: Position = 1
    ) -> AbstractContextManager[Val]:
        """A loop of the kernel, written `with k.loop(start, stop) as i`. `step` is positive."""
        return self._loop(*self._limits(start, stop, step))

    @contextmanager
    def _loop(self, start: OwnVal, stop: OwnVal, step: OwnVal) -> Iterator[Val]:
        with self._builder.loop(start, stop, step) as counter:
            yield Val(counter)

    def fold(
        self,
        start: Position,
        stop: Position,
        initial: Sequence[Val],
        body: Callable[..., Sequence[Val]],
        step: Position = 1,
    ) -> list[Val]:
        """A loop that carries a list of values, and gives them as they are at its end.

        The values begin as `initial`. For each `i` in `range(start, stop, step)`,
        `body(i, *values)` returns a list of the next ones, with the same dtypes and lanes.
        """
        if not isinstance(initial, list | tuple) or not all(isinstance(x, Val) for x in initial):
            raise InvalidTypeError("fold carries a list of values; make numbers with constant()")

        def advance(counter: OwnVal, carried: list[OwnVal]) -> list[OwnVal]:
            updated = body(Val(counter), *map(Val, carried))
            before = [*map(describe, initial)]
            after = [*map(describe, updated)] if isinstance(updated, list | tuple) else "no list"
            if after != before:
                raise InvalidTypeError(f"fold carries {before}, but its body returns {after}")
            return [x._own for x in updated]

        first, last, stride = self._limits(start, stop, step)
        final = self._builder.fold(first, last, [x._own for x in initial], advance, stride)
        return [*map(Val, final)]

    def _limits(self, start: Position, stop: Position, step: Position) -> list[OwnVal]:
        limits = [self._index(limit) for limit in (start, stop, step)]
        if limits[2].known is not None and limits[2].known <= 0:
            raise InvalidValueError(f"a loop's step must be positive, not {limits[2].known}")
        return limits

    def when(self, condition: Val) -> AbstractContextManager[None]:
        """A branch of the kernel on a scalar bool, written `with k.when(condition)`."""
        if (checked := as_condition(self._builder, condition)).lanes != 1:
            raise InvalidTypeError("when takes a scalar; choose between lanes with where()")
        return self._builder.when(checked)

    def arange(self, lanes: int) -> Val:
        """The int64 vector 0, 1, 2 and so on, from which masks are made."""
        check_lanes(lanes)
        return Val(self._builder.vector(range(lanes), DType.int64))

    def reduce_lanes(self, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """The lanes of `x` folded into a scalar, by a function such as `k.add`."""
        while x.lanes > 1:
            x = combine(*map(Val, x._own.halves()))
        return x

    def _memory(self, pointer: Ptr, shape: Shape, is_writable: bool = True) -> Memory:
        return Memory(pointer, shape, self._index, self._guard, is_writable)

    def _grid(self, counts: Sequence[Size]) -> Shape:
        if self._is_split or self._builder.scope is not self._outermost:
            raise InvalidValueError("a kernel makes its grid once, outside any loop or branch")
        self._is_split = True
        return as_shape(counts)

    def _places(self, places: Sequence[OwnVal | Size]) -> list[Val]:
        return [self.index(Val(x) if isinstance(x, OwnVal) else x) for x in places]

    def _emit(self, kernel: KernelBase, method: str) -> None:
        """Has the op's `method` build the kernel. What that gets wrong is an `ExtensionError`."""
        node = kernel.root
        assert isinstance(node.op, ops.Extension)
        tensors = [
            self._memory(kernel.memory[value], value.shape, value in node.outputs)
            for value in (*node.inputs, *node.outputs)
        ]
        with blaming(node.op.family, method, node.location):
            self._builder.checks_operands = True
            build = dims.by_value(getattr(node.op.definition.op, method))
            if build(self, *tensors) is not None:
                raise InvalidTypeError("a kernel writes its outputs, and returns nothing")
            self._check_end()

    def _check_end(self) -> None:
        if self._builder.scope is not self._outermost:
            raise InvalidValueError("a loop or a branch was begun, but never ended")


class CpuKernel(KernelBuilder):
    """Builds the code of one task on the CPU. Without a call of `tasks`, there is only one."""

    def __init__(self, kernel: OwnCpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel

    @dims.by_form
    def tasks(self, *counts: Size) -> list[Val]:
        """Makes a grid of tasks for the thread pool, and gives the running task's place in it.

        The place has a `Val` for each of `counts`. Call it once, outside loops and branches.
        """
        return self._places(self._kernel.split_into_tasks(*self._grid(counts)))

    def lanes(self, dtype: DTypeLike) -> int:
        """How many values of `dtype` a vector register holds."""
        return self._kernel.target.lanes(as_dtype(dtype))

    @dims.by_form
    def scratch(self, dtype: DTypeLike, *shape: Size) -> Memory:
        """Memory that only the running task uses. It starts as zeros, once for each task."""
        sizes = as_shape(shape)
        with self._builder.back_in(self._outermost):
            pointer = self._kernel.scratch(as_dtype(dtype), dims.product(sizes))
            pointer.clear(self._index(dims.product(sizes)))
        return self._memory(pointer, sizes)


class GpuKernel(KernelBuilder):
    """Builds the code of one thread on a GPU. A kernel must make its grid with `blocks`."""

    def __init__(self, kernel: OwnGpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel
        #: The shared memory that waits to be cleared until there are threads, with its length.
        self._uncleared: list[tuple[Ptr, int]] = []

    @dims.by_form
    def blocks(self, *counts: Size, threads: int) -> list[Val]:
        """Makes a grid of blocks. Gives the running block's place, then the thread's number.

        The place has a `Val` for each of `counts`. Each block has `threads` threads, which is a
        power of two from 32 to 1024. Call it once, outside loops and branches.
        """
        if type(threads) is not int or threads not in _BLOCK_THREADS:
            raise InvalidValueError(f"a block has one of {_BLOCK_THREADS} threads, not {threads!r}")
        place = self._kernel.grid(threads, *self._grid(counts))
        self._clear_shared()
        return self._places([*place, self._kernel.thread])

    @dims.by_form
    def shared(self, dtype: DTypeLike, *shape: int) -> Memory:
        """Memory of a fixed shape that the threads of a block share, up to 48 KiB in all.

        It starts as zeros, once for each block.
        """
        sizes = as_shape(shape)
        if not isinstance(count := dims.product(sizes), int):
            raise ShapeError(f"shared memory has a fixed size, not {count}")
        with self._builder.back_in(self._outermost):
            pointer = self._kernel.shared(as_dtype(dtype), count)
        if (needed := self._kernel.shared_bytes) > _MOST_SHARED_BYTES:
            raise InvalidValueError(
                f"a block shares up to {_MOST_SHARED_BYTES} bytes, not {needed}"
            )
        self._uncleared.append((pointer, count))
        if self._is_split:
            self._clear_shared()
        return self._memory(pointer, sizes)

    def _clear_shared(self) -> None:
        b, kernel = self._builder, self._kernel
        with self._builder.back_in(self._outermost):
            for pointer, count in self._uncleared:
                with b.loop(self._index(kernel.thread), count, kernel.threads) as i:
                    pointer[i] = 0
                kernel.barrier()
        self._uncleared.clear()

    def barrier(self) -> None:
        """Waits for every thread of the block. All of them must reach it."""
        self._kernel.barrier()

    @dims.by_form
    def reduce_block(self, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """The scalar `x` folded over the block, by a function such as `k.add`.

        Every thread must take part, and each gets the result.
        """
        if not self._is_split or x.lanes != 1:
            raise InvalidValueError("reduce_block takes a scalar, after blocks() has been called")

        def combined(a: OwnVal, b: OwnVal) -> OwnVal:
            return as_own(self._builder, combine(Val(a), Val(b)), x.dtype)

        return Val(self._kernel.block_reduce(x._own, combined))

    def _check_end(self) -> None:
        super()._check_end()
        if not self._is_split:
            raise InvalidValueError("a GPU's kernel must make its grid with blocks()")


def emit_cpu_kernel(kernel: OwnCpuKernel, guard: Guard) -> None:
    CpuKernel(kernel, guard)._emit(kernel, "cpu_kernel")


def emit_gpu_kernel(kernel: OwnGpuKernel, guard: Guard) -> None:
    GpuKernel(kernel, guard)._emit(kernel, "gpu_kernel")


def verify_extensions(unit: Unit, kernel: Graph) -> None:
    """Verifies the function that has just been built for `kernel`, if an extension had a part."""
    nodes = {node.op.family: node for node in kernel.nodes if isinstance(node.op, ops.Foreign)}
    if nodes:
        with blaming(" or ".join(nodes), "a kernel", next(iter(nodes.values())).location):
            unit.body.operations[len(unit.body.operations) - 1].operation.verify()

"""The builders that an extension op's whole kernel is given."""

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
from stagec.compiler.codegen.math import conversions
from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.families import blaming
from stagec.ir.graph import Graph, Node
from stagec.ir.types import as_shape, as_size

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder, Unit
    from stagec.compiler.codegen.common.kernel import KernelBase
    from stagec.compiler.codegen.cpu.kernel import Kernel as OwnCpuKernel
    from stagec.compiler.codegen.gpu.kernel import GpuKernel as OwnGpuKernel

_BLOCK_THREADS = (32, 64, 128, 256, 512, 1024)
#: What a block may have on every GPU, without asking for more.
_MOST_SHARED_BYTES = 48 << 10


class KernelBuilder(MathBuilder):
    """Loops, branches and vectors, for a kernel on any target."""

    def __init__(self, kernel: KernelBase, guard: Guard) -> None:
        super().__init__(kernel.builder)
        self._indexer, self._guard = kernel.indexer, guard
        self._is_split, self._outermost = False, kernel.builder.scope

    def index(self, position: Position) -> Val:
        """A size, which may be symbolic, or an integer scalar, as an int64."""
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
        """`for i in range(start, stop, step)`, as `with k.loop(start, stop) as i`."""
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
        """`for i in range(start, stop, step): carried = body(i, *carried)`. Gives the last."""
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
        """`if condition:`, as `with k.when(condition)`."""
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

    @contextmanager
    def _at_top_level(self) -> Iterator[None]:
        """Builds code that runs once, ahead of the loops and branches that are open."""
        current, self._builder.scope = self._builder.scope, self._outermost
        yield
        self._builder.scope = current

    def _grid(self, counts: Sequence[Size]) -> Shape:
        if self._is_split or self._builder.scope is not self._outermost:
            raise InvalidValueError("a kernel makes its grid once, outside any loop or branch")
        self._is_split = True
        return as_shape(counts)

    def _places(self, places: Sequence[OwnVal | Size]) -> list[Val]:
        return [self.index(Val(x) if isinstance(x, OwnVal) else x) for x in places]

    def _run(self, method: Callable[..., object], kernel: KernelBase) -> None:
        """Has an op's method build the kernel."""
        node = kernel.root
        tensors = [
            self._memory(kernel.memory[value], value.shape, value in node.outputs)
            for value in (*node.inputs, *node.outputs)
        ]
        if dims.by_value(method)(self, *tensors) is not None:
            raise InvalidTypeError("a kernel writes its outputs, and returns nothing")
        if self._builder.scope is not self._outermost:
            raise InvalidValueError("a loop or a branch was begun, but never ended")


class CpuKernel(KernelBuilder):
    """Builds the code of one task. Without a call of `tasks`, there is only one."""

    def __init__(self, kernel: OwnCpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel

    @dims.by_form
    def tasks(self, *counts: Size) -> list[Val]:
        """Makes a grid of tasks for the thread pool, and gives the running task's place in it."""
        return self._places(self._kernel.split_into_tasks(*self._grid(counts)))

    def lanes(self, dtype: DTypeLike) -> int:
        """How many values of `dtype` a vector register holds."""
        return self._kernel.target.lanes(as_dtype(dtype))

    @dims.by_form
    def scratch(self, dtype: DTypeLike, *shape: Size) -> Memory:
        """Memory that is the running task's own, and starts as zeros."""
        sizes = as_shape(shape)
        with self._at_top_level():
            pointer = self._kernel.scratch(as_dtype(dtype), dims.product(sizes))
            pointer.clear(self._index(dims.product(sizes)))
        return self._memory(pointer, sizes)


class GpuKernel(KernelBuilder):
    """Builds the code of one thread. It begins with `blocks`."""

    def __init__(self, kernel: OwnGpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel
        #: The shared memory that waits to be cleared until there are threads, with its length.
        self._uncleared: list[tuple[Ptr, int]] = []

    @dims.by_form
    def blocks(self, *counts: Size, threads: int) -> list[Val]:
        """Makes a grid of blocks. Gives the running block's place, then the thread's number."""
        if type(threads) is not int or threads not in _BLOCK_THREADS:
            raise InvalidValueError(f"a block has one of {_BLOCK_THREADS} threads, not {threads!r}")
        place = self._kernel.split_into_blocks(threads, *self._grid(counts))
        self._clear_shared()
        return self._places([*place, self._kernel.thread])

    @dims.by_form
    def shared(self, dtype: DTypeLike, *shape: int) -> Memory:
        """Memory that the threads of a block share. It starts as zeros."""
        sizes = as_shape(shape)
        if not isinstance(count := dims.product(sizes), int):
            raise ShapeError(f"shared memory has a fixed size, not {count}")
        with self._at_top_level():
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
        with self._at_top_level():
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
        """The scalar `x` folded over the block. Every thread takes part, and gets the result."""
        if not self._is_split or x.lanes != 1:
            raise InvalidValueError("reduce_block takes a scalar, after blocks() has been called")

        def combined(a: OwnVal, b: OwnVal) -> OwnVal:
            return as_own(self._builder, combine(Val(a), Val(b)), x.dtype)

        return Val(self._kernel.reduce(x._own, combined))

    def _run(self, method: Callable[..., object], kernel: KernelBase) -> None:
        super()._run(method, kernel)
        if not self._is_split:
            raise InvalidValueError("a GPU's kernel must make its grid with blocks()")


def apply_elemental(
    b: Builder, node: Node, op: ops.ExtensionMap, operands: Sequence[OwnVal]
) -> OwnVal:
    """The op's output for one element, or one vector, of each operand."""
    lanes, dtype = max(x.lanes for x in operands), op.dtypes[op.output]
    with blaming(op.family, "elemental", node.location):
        b.checks_operands = True
        values = [Val(x.spread(lanes)) for x in operands]
        outputs = op.definition.op.elemental(MathBuilder(b), *values)
        if not isinstance(outputs, list | tuple):
            raise InvalidTypeError(f"it must return a list of values, not {describe(outputs)}")
        if len(outputs) != len(op.dtypes):
            raise InvalidValueError(
                f"it returned {len(outputs)} outputs, but declares {len(op.dtypes)}"
            )
        result = as_own(b, outputs[op.output], dtype)
        if result.dtype is not dtype.widened:
            raise InvalidTypeError(
                f"output {op.output} is {result.dtype}, but {dtype} was inferred; cast it"
            )
        return conversions.round_to(result.spread(lanes), dtype)


def emit_cpu_kernel(kernel: OwnCpuKernel, guard: Guard) -> None:
    _emit(CpuKernel(kernel, guard), kernel, "cpu_kernel")


def emit_gpu_kernel(kernel: OwnGpuKernel, guard: Guard) -> None:
    _emit(GpuKernel(kernel, guard), kernel, "gpu_kernel")


def _emit(builder: KernelBuilder, kernel: KernelBase, method: str) -> None:
    node = kernel.root
    assert isinstance(node.op, ops.Extension)
    with blaming(node.op.family, method, node.location):
        kernel.builder.checks_operands = True
        builder._run(getattr(node.op.definition.op, method), kernel)


def verify_extensions(unit: Unit, kernel: Graph) -> None:
    """Verifies the function that has just been built for `kernel`, if an extension had a part."""
    nodes = {node.op.family: node for node in kernel.nodes if isinstance(node.op, ops.Foreign)}
    if nodes:
        with blaming(" or ".join(nodes), "a kernel", next(iter(nodes.values())).location):
            unit.body.operations[len(unit.body.operations) - 1].operation.verify()

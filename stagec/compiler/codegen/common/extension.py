"""What the builders of an extension op's whole kernel have in common on both targets."""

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
    check_lanes,
    describe,
)
from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.families import blaming
from stagec.ir.graph import Graph
from stagec.ir.types import as_shape, as_size

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Unit
    from stagec.compiler.codegen.common.kernel import KernelBase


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


def verify_extensions(unit: Unit, kernel: Graph) -> None:
    """Verifies the function that has just been built for `kernel`, if an extension had a part."""
    nodes = {node.op.family: node for node in kernel.nodes if isinstance(node.op, ops.Foreign)}
    if nodes:
        with blaming(" or ".join(nodes), "a kernel", next(iter(nodes.values())).location):
            unit.body.operations[len(unit.body.operations) - 1].operation.verify()

"""Loops and branches, as `with` blocks or as functions of the values that they carry."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from stagec.compiler.codegen.builder.placement import Placement
from stagec.compiler.codegen.builder.values import Handle, Operand, Val

H = TypeVar("H", bound=Handle)


class ControlFlow(Placement, ABC):
    """The part of a `Builder` that makes `scf` ops."""

    @abstractmethod
    def index(self, number: Operand) -> Val:
        """`number` as an int64."""

    def _wrap(self, models: Sequence[H], values: Sequence[Any]) -> list[H]:
        return [model.alike(value, self.scope) for model, value in zip(models, values, strict=True)]

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, *, runs: bool = False
    ) -> Iterator[Val]:
        """`for i in range(start, stop, step)`. `runs` promises at least one iteration."""
        limits = [self.index(start), self.index(stop), self.index(step)]
        operation = self.emit("scf.for", limits, regions=1)
        with self._inside(operation, 0, [limits[0].ir.type], is_loop=True, runs=runs) as scope:
            yield limits[0].alike(scope.block.arguments[0], scope)
            self.emit("scf.yield")

    def fold(
        self,
        start: Operand,
        stop: Operand,
        initial: Sequence[H],
        body: Callable[[Val, list[H]], Sequence[H]],
        step: Operand = 1,
        *,
        runs: bool = False,
    ) -> list[H]:
        """`for i in range(start, stop, step): carried = body(i, carried)`."""
        limits = [self.index(start), self.index(stop), self.index(step)]
        types = [value.ir.type for value in initial]
        operation = self.emit("scf.for", [*limits, *initial], types, regions=1)
        arguments = [limits[0].ir.type, *types]
        with self._inside(operation, 0, arguments, is_loop=True, runs=runs) as scope:
            counter, *carried = scope.block.arguments
            updated = body(limits[0].alike(counter, scope), self._wrap(initial, carried))
            self.emit("scf.yield", updated)
        return self._wrap(initial, operation.results)

    def repeat(
        self,
        initial: Sequence[H],
        test: Callable[[list[H]], Val],
        body: Callable[[list[H]], Sequence[H]],
    ) -> list[H]:
        """`while test(carried): carried = body(carried)`."""
        types = [value.ir.type for value in initial]
        operation = self.emit("scf.while", initial, types, regions=2)
        with self._inside(operation, 0, types, is_loop=True) as scope:
            carried = self._wrap(initial, scope.block.arguments)
            self.emit("scf.condition", [test(carried), *carried])
        with self._inside(operation, 1, types, is_loop=True) as scope:
            self.emit("scf.yield", body(self._wrap(initial, scope.block.arguments)))
        return self._wrap(initial, operation.results)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        """`if condition:`, for a scalar bool."""
        with self._inside(self.emit("scf.if", [condition], regions=2), 0):
            yield
            self.emit("scf.yield")

    def branch(
        self, condition: Val, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        """`if condition: if_true()`, and else `if_false()`, for a scalar bool."""
        operation = self.emit("scf.if", [condition], regions=2)
        for region, body in enumerate((if_true, if_false)):
            with self._inside(operation, region):
                body()
                self.emit("scf.yield")

    def choose(
        self,
        condition: Val,
        if_true: Callable[[], Sequence[H]],
        if_false: Callable[[], Sequence[H]],
    ) -> list[H]:
        """A `branch` that gives the values of the side that runs."""
        # The result types are known only once a branch is built, so a draft holds the branches.
        draft = self.emit("scf.if", [condition], regions=2)
        for region, branch in enumerate((if_true, if_false)):
            with self._inside(draft, region):
                results = branch()
                self.emit("scf.yield", results)
        operation = self.emit("scf.if", [condition], [x.ir.type for x in results], regions=2)
        for source, destination in zip(draft.regions, operation.regions, strict=True):
            source.blocks[0].append_to(destination)
        draft.erase()
        return self._wrap(results, operation.results)

"""Decides in which block an op stands.

An op without effects is placed in the outermost loop that has its operands, and is reused if it
exists already. Emitters can thus compute an address where they need it, and the result still needs
neither loop-invariant code motion nor CSE. Nothing is moved out of a conditional.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mlir import ir

from stagec.compiler.codegen.builder.values import Handle
from stagec.errors import InternalError

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.unit import Unit

#: Attributes by name, each in MLIR's syntax.
Attributes = Mapping[str, str]


class Scope:
    """A block that is being filled, and how far out of it an op may move."""

    def __init__(
        self, block: Any, parent: Scope | None = None, is_loop: bool = False, runs: bool = False
    ) -> None:
        self.block, self.point, self.is_open = block, ir.InsertionPoint(block), True
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_in_loop: bool = is_loop or (parent is not None and parent.is_in_loop)
        self.pure_limit: Scope = parent.pure_limit if parent and is_loop else self
        self.read_limit: Scope = parent.read_limit if parent and is_loop and runs else self


class Placement:
    """The part of a `Builder` that adds ops to the blocks of its function."""

    scope: Scope
    #: Whether a user's code builds a part of the function. MLIR would crash on a stray value.
    checks_operands = False

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._placed: dict[Hashable, tuple[Any, Scope]] = {}

    def emit(
        self,
        name: str,
        operands: Sequence[Handle] = (),
        results: Sequence[Any] = (),
        attributes: Attributes | None = None,
        regions: int = 0,
        scope: Scope | None = None,
    ) -> Any:
        """Adds an op at the current position, or at that of an enclosing `scope`."""
        if self.checks_operands:
            self.check_operands(operands)
        parsed = attributes and {key: self.unit.attribute(text) for key, text in attributes.items()}
        values = [operand.ir for operand in operands]
        point = (scope or self.scope).point
        return ir.Operation.create(name, results, values, parsed, None, regions, None, point)

    def check_operands(self, operands: Sequence[Handle]) -> None:
        """Demands values that are defined at the current position."""
        if not self.scope.is_open or any(x.builder is not self for x in operands):
            raise InternalError("a value is used outside the kernel that made it")
        if not all(operand.scope.is_open for operand in operands):
            raise InternalError("a value is used after the loop or the branch that made it")

    def place(
        self,
        name: str,
        operands: Sequence[Handle],
        result: Any,
        attributes: Attributes,
        reads: bool = False,
    ) -> tuple[Any, Scope]:
        """Finds or adds an op without effects. One that `reads` stays in a loop that may skip."""
        key = (name, result, *[operand.ir for operand in operands], *attributes.values())
        found = self._placed.get(key)
        if found is None or not found[1].is_open:
            scope = self.scope.read_limit if reads else self.scope.pure_limit
            for operand in operands:
                if operand.scope.depth > scope.depth:
                    scope = operand.scope
            operation = self.emit(name, operands, [result], attributes, scope=scope)
            found = self._placed[key] = operation.result, scope
        return found

    @contextmanager
    def _inside(
        self, operation: Any, region: int, types: Sequence[Any] = (), **kind: bool
    ) -> Iterator[Scope]:
        """Fills a region of `operation`. What moves out of it lands ahead of that op."""
        outer, outer_point = self.scope, self.scope.point
        outer.point = ir.InsertionPoint(operation)
        self.scope = Scope(operation.regions[region].blocks.append(*types), outer, **kind)
        yield self.scope
        self.scope.is_open = False
        self.scope, outer.point = outer, outer_point

"""What the SSA values of a function or a region stand for, while its graph is rebuilt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from stagec.errors import ParseError
from stagec.ir.graph import Graph, Value
from stagec.ir.types import ShapedType


class Scope:
    """One graph, and the values in it that each `ir.Value` stands for: several for a bundle."""

    def __init__(self, graph: Graph, closure: Closure | None = None) -> None:
        self.graph, self._closure = graph, closure
        self._values: dict[Any, list[Value]] = {}

    def define(self, operand: Any, *values: Value) -> None:
        self._values[operand] = list(values)

    def defines(self, operand: Any) -> bool:
        return operand in self._values

    def look_up(self, operands: Iterable[Any]) -> list[Value]:
        """The values behind `operands`. Those of enclosing graphs become parameters."""
        found: list[Value] = []
        for operand in operands:
            if operand in self._values:
                found += self._values[operand]
            elif self._closure is not None:
                found += self._closure.parameters_for(operand, self.graph)
            else:
                raise ParseError("a value is used outside the function that defines it")
        return found


class Closure:
    """The operands of a branch or a loop, which both of its graphs take as parameters."""

    def __init__(self, outer: Scope, names: Sequence[str]) -> None:
        self.operands: list[Value] = []
        self.scopes = [Scope(Graph(name), self) for name in names]
        self._outer = outer
        self._positions: dict[Value, int] = {}

    def add(self, operand: Value, types: Sequence[ShapedType], *, varies: bool = False) -> int:
        """Adds an operand, which has one of `types` in each graph, and gives its position.

        The parameter for an operand that `varies` in a loop cannot stand for the operand itself.
        """
        for scope, type in zip(self.scopes, types, strict=True):
            scope.graph.add_parameter(type)
        if not varies:
            self._positions.setdefault(operand, len(self.operands))
        self.operands.append(operand)
        return len(self.operands) - 1

    def parameters_for(self, operand: Any, graph: Graph) -> list[Value]:
        """The parameters of `graph` for an `ir.Value` from outside, added where there are none."""
        values = self._outer.look_up([operand])
        for value in values:
            if value not in self._positions:
                self.add(value, [value.type] * len(self.scopes))
        return [graph.parameters[self._positions[value]] for value in values]

"""Reads `scf.if` and `scf.while`, whose two regions become graphs with the same parameters.

A region may use values from outside it, and a graph may not. So each region has a `Scope`, which
turns such a value into a further parameter.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stagec.errors import ParseError
from stagec.ir.graph import Graph, Value
from stagec.ir.mlir import dialect
from stagec.ir.mlir.types import TypeReader
from stagec.ir.op import Op
from stagec.ir.ops import Cond, While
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


def operations_in(block: Any) -> list[Any]:
    return [view.operation for view in block.operations]


def only_block(region: Any) -> Any:
    if len(region.blocks) != 1:
        raise ParseError(f"a body is one block, not {len(region.blocks)}")
    return region.blocks[0]


def _leading_captures(block: Any) -> list[Any]:
    return list(itertools.takewhile(lambda op: op.name == dialect.CAPTURE, operations_in(block)))


class RegionReader:
    """Gives the op and the operands of a branch or a loop.

    `read_block(block, scope, terminator)` reads a block's ops, and gives the terminator's operands.
    """

    def __init__(
        self, types: TypeReader, read_block: Callable[[Any, Scope, str], list[Any]]
    ) -> None:
        self._types, self._read_block = types, read_block

    def read_cond(self, operation: Any, outer: Scope) -> tuple[Op, list[Value]]:
        closure = Closure(outer, ["if_true", "if_false"])
        blocks = [only_block(region) for region in operation.regions if len(region.blocks)]
        self._adopt_captures(closure, outer, blocks, carried=[])
        for block, scope in zip(blocks, closure.scopes, strict=False):
            scope.graph.results = tuple(scope.look_up(self._read_block(block, scope, "scf.yield")))
        inputs = [*outer.look_up(operation.operands), *closure.operands]
        return Cond(*[scope.graph for scope in closure.scopes]), inputs

    def read_while(self, operation: Any, outer: Scope) -> tuple[Op, list[Value]]:
        closure = Closure(outer, ["test", "step"])
        blocks = [only_block(region) for region in operation.regions]
        if len({tuple(argument.type for argument in block.arguments) for block in blocks}) != 1:
            raise ParseError("both regions of a loop must take the same values")
        for argument in blocks[0].arguments:
            self._types.read(argument.type)
        self._adopt_captures(closure, outer, blocks, carried=outer.look_up(operation.operands))
        test, step = closure.scopes
        proceed, *forwarded = test.look_up(self._read_block(blocks[0], test, "scf.condition"))
        if forwarded != test.look_up(blocks[0].arguments):
            raise ParseError("scf.condition must pass the loop's values on unchanged")
        test.graph.results = (proceed,)
        step.graph.results = tuple(step.look_up(self._read_block(blocks[1], step, "scf.yield")))
        return While(test.graph, step.graph), closure.operands

    def _adopt_captures(
        self, closure: Closure, outer: Scope, blocks: list[Any], carried: list[Value]
    ) -> None:
        """Makes parameters of the `carried` values of a loop and of the captures of both blocks.

        Where the blocks begin with different captures, or none, their uses make the parameters.
        """
        captures = [_leading_captures(block) for block in blocks]
        for capture in itertools.chain(*captures):
            self._types.check_restated(capture)
        sources = [[capture.operands[0] for capture in each] for each in captures]
        arguments = [list(block.arguments) for block in blocks]
        invariant = sources[0][len(carried) :]
        if len(blocks) == 2 and sources == [each + invariant for each in arguments]:
            parameters = [[capture.result for capture in each] for each in captures]
        else:
            parameters = arguments
        for position, pair in enumerate(zip(*parameters, strict=True)):
            varies = position < len(carried)
            types = [self._types.read(parameter.type) for parameter in pair]
            operand = carried[position] if varies else outer.look_up([sources[0][position]])[0]
            closure.add(operand, types, varies=varies)
            for scope, parameter, own in zip(closure.scopes, pair, arguments, strict=True):
                scope.define(parameter, scope.graph.parameters[position])
                if varies:
                    scope.define(own[position], scope.graph.parameters[position])

"""Ops that run other graphs: calls of shared bodies, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from stagec.errors import InvalidTypeError
from stagec.ir.caching import computed_once
from stagec.ir.graph import Graph, Value
from stagec.ir.op import Batching, Category, Op
from stagec.ir.rules import Rules
from stagec.ir.types import BufferType, ShapedType, TensorType


class Tie(NamedTuple):
    """Points a placeholder of a body at a weight of its caller, whatever the site's prefix."""

    placeholder: str
    target: str
    target_is_placeholder: bool


class Nested(Op):
    """An op that passes its operands, from `first_argument` on, to each of its graphs.

    No buffer may be passed twice, so two buffer parameters never share memory.
    """

    category = Category.CONTROL
    batching = Batching.CUSTOM
    may_fail = True
    holds_data = True
    first_argument: ClassVar[int] = 0

    @computed_once
    def graphs(self) -> tuple[Graph, ...]:
        return tuple([value for value in self.attributes.values() if isinstance(value, Graph)])

    @property
    def written_operands(self) -> Sequence[int]:
        return sorted({self.first_argument + i for g in self.graphs for i in g.written_parameters})

    @classmethod
    def accepts_buffer(cls, position: int) -> bool:
        return position >= cls.first_argument

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


def _match(rules: Rules, given: Sequence[ShapedType], wanted: Sequence[Value], role: str) -> None:
    if len(given) != len(wanted):
        raise InvalidTypeError(f"the number of {role}s differs ({len(given)} and {len(wanted)})")
    for position, (actual, value) in enumerate(zip(given, wanted, strict=True)):
        if actual != value.type:
            reason = f"{role} {position} is {actual!r} where {value.type!r} is needed"
            if type(actual) is not type(value.type) or actual.dtype is not value.dtype:
                raise InvalidTypeError(reason)
            rules.same_shape(actual.shape, value.shape, reason)


def _result_types(graph: Graph) -> list[TensorType]:
    if any(isinstance(value.type, BufferType) for value in graph.results):
        raise InvalidTypeError(f"{graph.name} returns a buffer; return what it holds instead")
    return [value.type for value in graph.results if isinstance(value.type, TensorType)]


def _check_predicate(types: Sequence[ShapedType]) -> None:
    if len(types) != 1 or not types[0].dtype.is_bool or types[0].rank:
        raise InvalidTypeError(f"a condition is one bool scalar, not {', '.join(map(str, types))}")


class Call(Nested):
    """Runs the shared `body` on the operands. In MLIR it is a `func.call`.

    `prefix` goes before the name of each placeholder weight in the body, except for those that
    `ties` points elsewhere.
    """

    mnemonic = "call"
    body: Graph
    prefix: str = ""
    ties: tuple[Tie, ...] = ()

    def infer(self, rules: Rules, *operands: ShapedType) -> Sequence[TensorType]:
        _match(rules, operands, self.body.parameters, "operand")
        return _result_types(self.body)


class Cond(Nested):
    """Runs `if_true` or `if_false` on the operands after the bool `predicate`: an `scf.if`."""

    mnemonic = "cond"
    first_argument = 1
    if_true: Graph
    if_false: Graph

    def infer(
        self, rules: Rules, predicate: TensorType, *operands: ShapedType
    ) -> Sequence[TensorType]:
        _check_predicate([predicate])
        for branch in self.graphs:
            _match(rules, operands, branch.parameters, "operand")
        _match(rules, _result_types(self.if_false), self.if_true.results, "false-branch result")
        return _result_types(self.if_true)


class While(Nested):
    """Replaces the leading operands by the results of `step` for as long as `test` holds.

    Both graphs take all the operands; those past the results of `step` stay as they are. In MLIR it
    is an `scf.while`.
    """

    mnemonic = "while"
    test: Graph
    step: Graph

    def infer(self, rules: Rules, *operands: ShapedType) -> Sequence[TensorType]:
        for graph in self.graphs:
            _match(rules, operands, graph.parameters, "operand")
        _check_predicate(_result_types(self.test))
        carried = self.step.parameters[: len(self.step.results)]
        _match(rules, _result_types(self.step), carried, "loop result")
        return [TensorType(value.dtype, value.shape) for value in carried]

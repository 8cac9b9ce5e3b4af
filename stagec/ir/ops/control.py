"""Ops that run other graphs: calls of shared bodies, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir import dims
from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Size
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

    Late sizes pass in the same way. The `size_parameters` of each graph get the values of `sizes`,
    and the late symbols `new_sizes` get those of its `size_results`.
    """

    category = Category.CONTROL
    batching = Batching.CUSTOM
    may_fail = True
    holds_data = True
    optional_attributes = ("sizes", "new_sizes")
    first_argument: ClassVar[int] = 0
    #: Whether its graphs have late sizes of their own, and cannot name those of the caller.
    is_scope: ClassVar[bool] = True

    if TYPE_CHECKING:  # Each subclass declares these two as its last fields.

        @property
        def sizes(self) -> tuple[Size, ...]: ...

        @property
        def new_sizes(self) -> tuple[Size, ...]: ...

    @property
    def made_sizes(self) -> tuple[Dim, ...]:
        return tuple([size for size in self.new_sizes if isinstance(size, Dim)])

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


class _Crossing:
    """Says the sizes of a graph in the terms of the op that runs it on the sizes `passed`."""

    def __init__(self, op: Nested, graph: Graph, passed: Sequence[Size]) -> None:
        _check_count(passed, graph.size_parameters, "size operand")
        self._graph, self._is_scope = graph, op.is_scope
        self.values = _by_name(graph.size_parameters, passed)

    def knows(self, size: Size) -> bool:
        return not self._is_scope or dims.late_symbols(size).keys() <= self.values.keys()

    def size(self, size: Size) -> Size:
        if not self.knows(size):
            raise ShapeError(f"the size {size} is not known outside {self._graph.name}")
        return dims.substitute(size, self.values) if self.values else size

    def types(self, values: Sequence[Value]) -> list[ShapedType]:
        return [self._type(value.type) for value in values]

    def _type(self, old: ShapedType) -> ShapedType:
        return type(old)(old.dtype, map(self.size, old.shape)) if dims.is_late(*old.shape) else old


def _by_name(symbols: Sequence[Size], sizes: Sequence[Size]) -> dict[str, Size]:
    """The entry of `sizes` for each of `symbols` that is one late symbol."""
    pairs = zip(symbols, sizes, strict=True)
    return {x.name: size for x, size in pairs if isinstance(x, Dim) and x.name and dims.is_late(x)}


def _enter(rules: Rules, op: Nested, graph: Graph, operands: Sequence[ShapedType]) -> _Crossing:
    """Demands that the `operands` and the sizes of `op` suit the parameters of `graph`."""
    crossing = _Crossing(op, graph, op.sizes)
    for size, parameter in zip(op.sizes, graph.size_parameters, strict=True):
        low, high = dims.bounds(parameter)
        rules.at_least(size, int(low), "a size is negative" if not low else "a size is too small")
        if parameter.max is not None:
            rules.at_least(int(high), size, "a size is too large")
    _match(rules, operands, crossing.types(graph.parameters), "operand")
    return crossing


def _check_size_results(graph: Graph, symbols: Sequence[Size]) -> None:
    """Demands that each of `symbols` has room for the size that `graph` gives it."""
    _check_count(graph.size_results, symbols, "size result")
    for size, symbol in zip(graph.size_results, symbols, strict=True):
        if not _by_name([symbol], [size]):
            raise ShapeError(f"{symbol} is not the name of a size that depends on data")
        (low, high), (least, most) = dims.bounds(size), dims.bounds(symbol)
        if any(size in value.shape for value in graph.results):
            low = max(low, 0)
        if low < least or high > most:
            raise ShapeError(f"the size {size} of {graph.name} may exceed the bounds of {symbol}")


def _check_count(given: Sequence[object], wanted: Sequence[object], role: str) -> None:
    if len(given) != len(wanted):
        raise InvalidTypeError(f"the number of {role}s differs ({len(given)} and {len(wanted)})")


def _match(
    rules: Rules, given: Sequence[ShapedType], wanted: Sequence[ShapedType], role: str
) -> None:
    _check_count(given, wanted, role)
    for position, (actual, needed) in enumerate(zip(given, wanted, strict=True)):
        if actual != needed:
            reason = _check_alike(actual, needed, f"{role} {position}")
            rules.same_shape(actual.shape, needed.shape, reason)


def _check_alike(actual: ShapedType, needed: ShapedType, subject: str) -> str:
    """Demands types that differ only in their sizes. Gives the reason to refuse those."""
    reason = f"{subject} is {actual!r} where {needed!r} is needed"
    if type(actual) is not type(needed) or actual.dtype is not needed.dtype:
        raise InvalidTypeError(reason)
    if actual.rank != needed.rank:
        raise ShapeError(f"{reason} (ranks {actual.rank} and {needed.rank})")
    return reason


def _tensor_types(types: Sequence[ShapedType]) -> list[TensorType]:
    return [x if isinstance(x, TensorType) else TensorType(x.dtype, x.shape) for x in types]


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
    sizes: tuple[Size, ...] = ()
    new_sizes: tuple[Size, ...] = ()

    def infer(self, rules: Rules, *operands: ShapedType) -> Sequence[TensorType]:
        crossing = _enter(rules, self, self.body, operands)
        _result_types(self.body)
        _check_size_results(self.body, self.new_sizes)
        crossing.values |= _by_name(self.body.size_results, self.new_sizes)
        return _tensor_types(crossing.types(self.body.results))


class Cond(Nested):
    """Runs `if_true` or `if_false` on the operands after the bool `predicate`: an `scf.if`.

    Where the branches give an axis the sizes that are their i-th `size_results`, the output has the
    i-th of `new_sizes`. Elsewhere their sizes must be equal.
    """

    mnemonic = "cond"
    first_argument = 1
    if_true: Graph
    if_false: Graph
    sizes: tuple[Size, ...] = ()
    new_sizes: tuple[Size, ...] = ()

    def infer(
        self, rules: Rules, predicate: TensorType, *operands: ShapedType
    ) -> Sequence[TensorType]:
        _check_predicate([predicate])
        first, second = (_enter(rules, self, branch, operands) for branch in self.graphs)
        for branch in self.graphs:
            _check_size_results(branch, self.new_sizes)
        choices = zip(self.if_true.size_results, self.if_false.size_results, strict=True)
        chosen = dict(zip(choices, self.new_sizes, strict=True))

        def joined(left: Size, right: Size, reason: str) -> Size:
            if (left, right) in chosen:
                return chosen[left, right]
            size = first.size(left)
            rules.equal(second.size(right), size, reason)
            return size

        lefts, rights = map(_result_types, self.graphs)
        _check_count(rights, lefts, "false-branch result")
        results = []
        for position, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            reason = _check_alike(right, left, f"false-branch result {position}")
            pairs = zip(left.shape, right.shape, strict=True)
            results.append(TensorType(left.dtype, [joined(*pair, reason) for pair in pairs]))
        return results


class While(Nested):
    """Replaces the leading operands by the results of `step` for as long as `test` holds.

    Both graphs take all the operands; those past the results of `step` stay as they are. Likewise
    the `size_results` of `step` replace the leading `sizes`, which is how the state can grow, and
    `new_sizes` get their last values. In MLIR it is an `scf.while`.
    """

    mnemonic = "while"
    test: Graph
    step: Graph
    sizes: tuple[Size, ...] = ()
    new_sizes: tuple[Size, ...] = ()

    def infer(self, rules: Rules, *operands: ShapedType) -> Sequence[TensorType]:
        count, growing = len(self.step.results), len(self.new_sizes)
        for graph in self.graphs:
            _enter(rules, self, graph, operands)
            _check_size_results(self.step, graph.size_parameters[:growing])
        _check_size_results(self.step, self.new_sizes)
        _check_predicate(_result_types(self.test))
        last = [*self.new_sizes, *self.sizes[growing:]]
        tested, state = (_Crossing(self, x, last).types(x.parameters) for x in self.graphs)
        if growing:
            self._check_growth(tested, state, count)
        self._check_step(rules)
        return _tensor_types(state[:count])

    def _check_growth(self, tested: list[ShapedType], state: list[ShapedType], count: int) -> None:
        """Demands that only the state grows, and that both graphs agree in how."""
        growing = dims.symbols(*self.new_sizes).keys()
        for position, (first, second) in enumerate(zip(tested, state, strict=True)):
            grows = not growing.isdisjoint(dims.symbols(*first.shape, *second.shape))
            if grows and (position >= count or first != second):
                raise ShapeError(f"operand {position} cannot grow as {first} and as {second}")
        pairs = zip(self.new_sizes, self.step.size_parameters, strict=False)
        if any(dims.bounds(outer) != dims.bounds(inner) for outer, inner in pairs):
            raise ShapeError("a size that grows has the same bounds in the loop and after it")

    def _check_step(self, rules: Rules) -> None:
        """Demands that the results of `step` suit its parameters in the next turn."""
        step, growing = self.step, len(self.new_sizes)
        following = _by_name(step.size_parameters[:growing], step.size_results)
        fixed = _Crossing(self, step, self.sizes)
        for name in following:
            del fixed.values[name]
        results, carried = _result_types(step), step.parameters[: len(step.results)]
        _check_count(results, carried, "loop result")
        for position, (result, parameter) in enumerate(zip(results, carried, strict=True)):
            reason = _check_alike(result, parameter.type, f"loop result {position}")
            for size, old in zip(result.shape, parameter.shape, strict=True):
                needed = dims.substitute(old, following)
                if not dims.always_equal(size, needed):
                    rules.equal(fixed.size(size), fixed.size(needed), reason)

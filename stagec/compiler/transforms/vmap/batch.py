"""The driver of `vmap`: it walks the graph of one example, and builds the graph of the batch.

Each value of the old graph becomes an `Operand`. `Batch` asks a rule to translate each node.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from stagec.errors import Location
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.scopes import opened
from stagec.ir.types import TensorType


@dataclass(frozen=True)
class Operand:
    """A term whose `axis` runs over the examples. If `axis` is None, they all share the term.

    A tensor is batched along axis 0. A buffer cannot be rearranged, so it keeps the caller's axis.
    """

    term: Term
    axis: int | None

    @property
    def is_batched(self) -> bool:
        return self.axis is not None

    @property
    def shape(self) -> Shape:
        """The shape that one example sees."""
        return self.term.shape if self.axis is None else replace_axis(self.term.shape, self.axis)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def example_type(self) -> TensorType:
        return TensorType(self.term.dtype, self.shape)

    def aligned(self, rank: int) -> Term:
        """The term in a shape that broadcasts against a batch of examples of this rank."""
        if not self.is_batched:
            return self.term
        return self.term.reshape(self.term.shape[0], *[1] * (rank - self.rank), *self.shape)

    def stacked(self, size: Size) -> Term:
        """The term for each of `size` examples: a shared one is repeated."""
        return self.term if self.is_batched else self.term.broadcast(size, *self.shape)


def batched(term: Term) -> Operand:
    """The operand whose examples lie along the first axis of `term`."""
    return Operand(term, 0)


def move_axis(term: Term, source: int, destination: int) -> Term:
    """`term` with one axis moved, and the others in their order."""
    if source == destination:
        return term
    order = [axis for axis in range(term.rank) if axis != source]
    order.insert(destination, source)
    return term.permute(*order)


def select(condition: Term, chosen: Operand, otherwise: Operand) -> Operand:
    """`chosen` for the examples where the bool vector `condition` holds, else `otherwise`."""
    return batched(chosen.term.where(batched(condition).aligned(chosen.rank), otherwise.term))


#: `rule(batch, op, *operands)` gives an op's outputs, or the only one, batched along axis 0.
Rule: TypeAlias = Callable[..., Term | Sequence[Operand]]


class Body(NamedTuple):
    """A batched graph that is not closed yet, and the axis of each of its results."""

    graph: Graph
    axes: tuple[int | None, ...]


@dataclass(eq=False)
class Batch:
    """Adds batched nodes to one graph.

    Where the examples have taken different ways at a branch or a loop, `active` is a bool vector of
    those that have come this way. The others are computed too, but must neither fail nor write. At
    least one example is active, so work on shared values needs no such care.
    """

    graph: Graph
    location: Location | None
    #: The number of examples.
    size: Size
    rule_for: Callable[[Op], Rule]
    #: Makes the graphs of an op take the `carried` late sizes and any others that they name. Gives
    #: the graphs, or earlier ones that equal them, and those other sizes.
    close: Callable[[Sequence[Graph], Sequence[Dim]], tuple[list[Graph], list[Dim]]]
    #: The numbers that no late size has yet.
    numbers: Iterator[int]
    active: Term | None = None
    #: The bodies that have been batched. Nested graphs share this table.
    bodies: dict[Hashable, Body] = field(default_factory=dict)

    def building(self, graph: Graph) -> Batch:
        """A `Batch` of the same examples, all of them active, that adds its nodes to `graph`."""
        return replace(self, graph=graph, active=None)

    def term(self, value: Value) -> Term:
        return Term(self._emit, value)

    def make(self, op: Op, *operands: Term) -> list[Term]:
        """Adds a node with any number of outputs."""
        node = self.graph.add(op, [operand.value for operand in operands], self.location)
        return [self.term(output) for output in node.outputs]

    def _emit(self, op: Op, inputs: Sequence[Value]) -> Value:
        return self.graph.add(op, inputs, self.location).output

    def opened(self, graph: Graph, sizes: Sequence[Size]) -> Graph:
        """`graph` with this graph's names for the late `sizes` that it takes."""
        return opened(graph, sizes, self.numbers)

    def among_active(self, condition: Term) -> Term:
        """The active examples for which `condition` holds."""
        return condition if self.active is None else condition & self.active

    def masked_indices(self, indices: Operand) -> Operand:
        """`indices` with 0 for the inactive examples, so that these cannot fail."""
        if self.active is None or not indices.is_batched:
            return indices
        return batched(indices.term.where(batched(self.active).aligned(indices.rank), 0))

    def inline(self, old: Graph, operands: Sequence[Operand], active: Term | None) -> list[Operand]:
        """Adds what `old` computes for each example, and gives its results."""
        outer = self.active, self.location
        values = dict(zip(old.parameters, operands, strict=True))
        for node in old.nodes:
            self.active, self.location = active, node.location or outer[1]
            outputs = self._apply(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, outputs, strict=True))
        self.active, self.location = outer
        return [values[value] for value in old.results]

    def _apply(self, node: Node, operands: Sequence[Operand]) -> Sequence[Operand]:
        op = node.op
        only_some_write = self.active is not None and op.written_operands
        if not only_some_write and not any(operand.is_batched for operand in operands):
            return [Operand(term, None) for term in self.make(op, *(x.term for x in operands))]
        outputs = self.rule_for(op)(self, op, *operands)
        if isinstance(outputs, Term):
            # Sizes that a check makes equal are spelled as they were for one example.
            return [batched(outputs.reshape(self.size, *node.output.shape))]
        if op.made_sizes:
            return list(map(self._in_shape_of, outputs, node.outputs))
        return outputs

    def _in_shape_of(self, x: Operand, example: Value) -> Operand:
        shape = (self.size, *example.shape) if x.is_batched else example.shape
        return Operand(x.term.reshape(*shape), x.axis)

    def nested(
        self, name: str, operands: Sequence[Operand], active: Term | None
    ) -> tuple[Batch, list[Operand]]:
        """Begins a graph that takes `operands`, and then `active` if there is one.

        Gives the `Batch` that builds that graph, and the parameters that stand for `operands`.
        """
        graph = Graph(f"{name}_batched")
        inner = self.building(graph)
        parameters = [
            Operand(inner.term(graph.add_parameter(x.term.value.type)), x.axis) for x in operands
        ]
        if active is not None:
            inner.active = inner.term(graph.add_parameter(TensorType(DType.bool, [self.size])))
        return inner, parameters

    def finish(self, results: Sequence[Term]) -> Graph:
        """The graph, with these results."""
        self.graph.results = tuple(result.value for result in results)
        return self.graph

    def body(
        self,
        old: Graph,
        operands: Sequence[Operand],
        active: Term | None,
        stacked: Set[int] = frozenset(),
    ) -> Body:
        """`old` as a batched graph, which is built once for each pattern of operands.

        The results at the positions in `stacked` are batched even if the examples share them.
        """
        pattern = tuple((x.term.value.type, x.axis) for x in operands)
        key = old, pattern, active is None, frozenset(stacked)
        if key not in self.bodies:
            inner, parameters = self.nested(old.name, operands, active)
            inner.graph.size_results = old.size_results
            results = inner.stack(inner.inline(old, parameters, inner.active), stacked)
            graph = inner.finish([result.term for result in results])
            self.bodies[key] = Body(graph, tuple(result.axis for result in results))
        return self.bodies[key]

    def stack(self, operands: Sequence[Operand], positions: Set[int]) -> list[Operand]:
        """`operands`, of which those at `positions` are batched even if the examples share them."""
        return [
            batched(x.stacked(self.size)) if position in positions else x
            for position, x in enumerate(operands)
        ]

"""A recurrent layer as users write it, and the loops that define it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from stagec.errors import InvalidTypeError, Location
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.indices import replace_axis
from stagec.ir.op import Batching, Category, Composite, Op
from stagec.ir.ops.cells import Recurrent
from stagec.ir.ops.control import Call, While
from stagec.ir.ops.indexing import Concat, Gather, Pad, Scatter
from stagec.ir.ops.sources import Constant
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_indices, check_lengths, check_rank, float_dtype
from stagec.ir.types import TensorType

T = TypeVar("T")
#: `make(op, *operands)` adds a node with any number of outputs.
Make: TypeAlias = Callable[..., list[Term]]


class RecurrenceOperands(NamedTuple, Generic[T]):
    """The operands of a `Recurrence`, or their types."""

    #: `[time, batch, features]`.
    x: T
    #: `[directions, gates * units, features]`.
    weights: T
    #: `[directions, gates * units, outputs]`. Without a projection, the outputs are the units.
    matrices: T
    #: `[directions, 2 * gates * units]`: those of the weights, and then those of the matrices.
    biases: T
    #: `[directions, batch, outputs]`.
    hidden: T
    #: `[directions, batch, units]`.
    memory: T | None = None
    #: `[directions, 3 * units]`.
    peepholes: T | None = None
    #: `[directions, outputs, units]`.
    projection: T | None = None
    #: `[batch]`.
    lengths: T | None = None

    @property
    def state(self) -> list[T]:
        return [x for x in (self.hidden, self.memory) if x is not None]


class Recurrence(Recurrent, Composite):
    """One layer of an RNN, a GRU or an LSTM, with the operands and attributes that ONNX gives it.

    After `hidden` come an LSTM's first memory, and as the flags say its peepholes, the matrix that
    projects its hidden state, and the length of each row. The result is `[time + states, batch,
    directions, units]`: the output of each step, and then each last state. A projected state is
    filled up with zeros.
    """

    mnemonic = "recurrence"
    category = Category.CONTRACTION
    batching = Batching.CUSTOM
    has_projection: bool = False

    def named(self, operands: Sequence[T]) -> RecurrenceOperands[T]:
        flags = self.cell == "lstm", self.has_peepholes, self.has_projection, self.has_lengths
        check_lengths(5 + sum(flags), operands=operands)
        rest = iter(operands)
        x, weights, matrices, biases, hidden = (next(rest) for _ in range(5))
        optional = (next(rest) if flag else None for flag in flags)
        return RecurrenceOperands(x, weights, matrices, biases, hidden, *optional)

    def infer(
        self,
        rules: Rules,
        x: TensorType,
        weights: TensorType,
        matrices: TensorType,
        biases: TensorType,
        hidden: TensorType,
        *optional: TensorType,
    ) -> TensorType:
        self.check_attributes()
        given = self.named([x, weights, matrices, biases, hidden, *optional])
        if float_dtype(*(type for type in given[:-1] if type is not None)).is_half:
            raise InvalidTypeError("16-bit operands must be widened first")
        if self.has_projection and self.cell != "lstm":
            raise InvalidTypeError("only an LSTM has a projection")
        check_rank(x, 3, "the input")
        check_rank(matrices, 3, "the recurrent weight")
        (time, batch, features), directions = x.shape, self.directions
        units = dims.floor_divide(matrices.shape[1], self.facts.gates)
        outputs = matrices.shape[2] if self.has_projection else units
        rows = self.facts.gates * units
        wanted = {
            "weights": (directions, rows, features),
            "matrices": (directions, rows, outputs),
            "biases": (directions, 2 * rows),
            "hidden": (directions, batch, outputs),
            "memory": (directions, batch, units),
            "peepholes": (directions, 3 * units),
            "projection": (directions, outputs, units),
            "lengths": (batch,),
        }
        for name, shape in wanted.items():
            if (type := getattr(given, name)) is not None:
                rules.same_shape(type.shape, shape, f"the operand {name!r} has the wrong shape")
        rules.at_least(units, outputs, "the projection is wider than the memory")
        if given.lengths is not None:
            check_indices(given.lengths)
        return TensorType(x.dtype, (time + self.facts.states, batch, directions, units))

    def decompose(self, *operands: Term) -> Term:
        """A term's node has one output and a loop has several, so the loops stand in a body."""
        body = _Body(self.name, operands)
        graph = body.finish(self.as_loops(body.make, body.parameters))
        return operands[0].make(Call(graph, sizes=graph.size_parameters), *operands)

    def gate_inputs(self, given: RecurrenceOperands[Term]) -> tuple[Term, list[Term]]:
        """What the steps need besides their matrices, and can have before the first one runs.

        That is the `inputs` of `advance` as `[time, batch, directions, gates, units]`, and each of
        its `vectors` as `[directions, units]`.
        """
        directions, gates = self.directions, self.facts.gates
        units = dims.floor_divide(given.matrices.shape[1], gates)
        own, recurrent = (given.biases.part(1, i * gates * units, gates * units) for i in (0, 1))
        bias, vectors = own + recurrent, []
        if self.cell == "gru":  # The reset gate scales the second bias of the candidate.
            bias = bias.part(1, 0, 2 * units).apply(Concat(1), own.part(1, 2 * units, units))
            vectors = [recurrent.part(1, 2 * units, units)]
        if given.peepholes is not None:
            vectors = [given.peepholes.part(1, i * units, units) for i in range(3)]
        columns = directions * gates * units
        weights = given.weights.reshape(columns, given.weights.shape[2])
        inputs = given.x @ weights.transpose() + bias.reshape(columns)
        return inputs.reshape(*given.x.shape[:2], directions, gates, units), vectors

    def as_loops(
        self, make: Make, operands: Sequence[Term], location: Location | None = None
    ) -> Term:
        """The result, by one loop for each direction."""
        given = self.named(operands)
        inputs, vectors = self.gate_inputs(given)
        (time, batch, _, _, units), outputs = inputs.shape, given.matrices.shape[2]
        zero = inputs.make(Constant.scalar(0, DType.int64))
        lengths = [] if given.lengths is None else [given.lengths.cast(DType.int64)]
        weights = [x for x in (given.matrices, *vectors, given.projection) if x is not None]
        parts = []
        for direction in range(self.directions):
            first = [_entry(x, 0, direction) for x in given.state]
            first[1:] = [x.reshape(batch, units) for x in first[1:]]
            empty = inputs.like(0).broadcast(time, batch, outputs)
            carried = [zero, empty, first[0].reshape(batch, outputs), *first[1:]]
            loop = [*carried, zero.like(time), inputs, *lengths, *weights]
            test, step = _Body("while_test", loop, location), _Body("while_step", loop, location)
            holds = test.parameters[0] < test.parameters[len(carried)]
            graphs = test.finish(holds), step.finish(*self._turn(direction, *step.parameters))
            _, sequence, *last = make(While(*graphs, graphs[0].size_parameters), *loop)
            rows = [sequence, *(x.reshape(1, *x.shape) for x in last)]
            rows = [x.apply(Pad((0, 0, 0), (0, 0, units - x.shape[2])), x.like(0)) for x in rows]
            joined = inputs.make(Concat(0), *rows)
            parts.append(joined.reshape(joined.shape[0], batch, 1, units))
        return inputs.make(Concat(2), *parts)

    def _turn(self, direction: int, turn: Term, sequence: Term, *others: Term) -> list[Term]:
        """One turn of the loop for `direction`. It takes and gives what `as_loops` lists."""
        rest = iter(others)
        state = [next(rest) for _ in range(self.facts.states)]
        count, inputs = next(rest), next(rest)
        lengths = next(rest) if self.has_lengths else None
        matrix, *vectors = (_entry(x, 0, direction) for x in rest)
        projection = vectors.pop() if self.has_projection else None
        units = inputs.shape[-1]

        def multiply(hidden: Term, gates: range) -> list[Term]:
            product = hidden @ matrix.part(0, gates.start * units, len(gates) * units).transpose()
            return [product.part(1, i * units, units) for i in range(len(gates))]

        time = count - 1 - turn if direction or self.direction == "reverse" else turn
        own = _entry(inputs.apply(Gather(0), time), 1, direction)
        shares = [_entry(own, 1, gate) for gate in range(self.facts.gates)]
        new = self.advance(shares, state, vectors, multiply).state
        if projection is not None:
            new[0] = new[0] @ projection.transpose()
        output = new[0]
        if lengths is not None:
            output, *new = self.only_where(time < lengths.reshape(*lengths.shape, 1), new, state)
        return [turn + 1, sequence.apply(Scatter(0, "replace"), output, time), *new]


class _Body:
    """A graph in the making, with a parameter for each of `operands` and of their late sizes."""

    def __init__(
        self, name: str, operands: Sequence[Term], location: Location | None = None
    ) -> None:
        self._graph, self._location = Graph(name, [x.value.type for x in operands]), location
        sizes = (size for x in operands for size in x.shape)
        self._graph.size_parameters = tuple(dims.late_dims(*sizes))
        self.parameters = [Term(self._emit, value) for value in self._graph.parameters]

    def make(self, op: Op, *operands: Term) -> list[Term]:
        node = self._graph.add(op, [x.value for x in operands], self._location)
        return [Term(self._emit, output) for output in node.outputs]

    def finish(self, *results: Term) -> Graph:
        self._graph.results = tuple(x.value for x in results)
        return self._graph

    def _emit(self, op: Op, inputs: Sequence[Value]) -> Value:
        return self._graph.add(op, inputs, self._location).output


def _entry(x: Term, axis: int, position: int) -> Term:
    """`x` at one position of an axis, without that axis."""
    return x.part(axis, position, 1).reshape(*replace_axis(x.shape, axis))

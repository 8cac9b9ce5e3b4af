"""What a recurrent cell computes in one step. Loops and fused kernels both take it from here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from stagec.errors import InvalidValueError
from stagec.ir.op import Op
from stagec.ir.ops.activations import Relu, Sigmoid
from stagec.ir.ops.terms import Term
from stagec.ir.rules import check_lengths

CellKind: TypeAlias = Literal["rnn", "gru", "lstm"]
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
#: `multiply(hidden, gates)` gives the product of `hidden` with the matrix of each of those gates.
Multiply: TypeAlias = Callable[[Term, range], Sequence[Term]]

#: The activations of a gate, by their names in ONNX. Each is a function of `x`, alpha and beta.
GATE_FUNCTIONS: dict[str, Callable[[Term, float, float], Term]] = {
    "relu": lambda x, a, b: Relu().decompose(x),
    "tanh": lambda x, a, b: x.map("tanh"),
    "sigmoid": lambda x, a, b: Sigmoid().decompose(x),
    "affine": lambda x, a, b: x * a + b,
    "leakyrelu": lambda x, a, b: (x * a).where(x < 0, x),
    "thresholdedrelu": lambda x, a, b: x.where(x > a, 0),
    "scaledtanh": lambda x, a, b: (x * b).map("tanh") * a,
    "hardsigmoid": lambda x, a, b: (x * a + b).map("maximum", 0).map("minimum", 1),
    "elu": lambda x, a, b: (x.map("expm1") * a).where(x < 0, x),
    "softsign": lambda x, a, b: x / (abs(x) + 1),
    "softplus": lambda x, a, b: x.map("logaddexp", 0),
}


class CellFacts(NamedTuple):
    """How many gates and states a kind of cell has, and its usual activations."""

    gates: int
    states: int
    activations: tuple[str, ...]


CELLS: dict[str, CellFacts] = {
    "rnn": CellFacts(1, 1, ("tanh",)),
    "gru": CellFacts(3, 1, ("sigmoid", "tanh")),
    "lstm": CellFacts(4, 2, ("sigmoid", "tanh", "tanh")),
}


class Step(NamedTuple):
    """The next state, and the activated gates by their numbers, in the order of their use."""

    state: list[Term]
    gates: dict[int, Term]


class Recurrent(Op):
    """An op that runs a recurrent cell along a sequence. The attributes are those of ONNX.

    The gates of a "gru" are update, reset and candidate. Those of an "lstm" are input, output,
    forget and candidate, and its states are the hidden one and the memory.
    """

    cell: CellKind = "lstm"
    direction: Direction = "forward"
    #: The names of the cell's activations, if they are not the usual ones, and their parameters.
    activations: tuple[str, ...] = ()
    alphas: tuple[float, ...] = ()
    betas: tuple[float, ...] = ()
    #: The largest magnitude that a gate passes to its activation.
    clip: float | None = None
    #: Whether a GRU applies its reset gate to the candidate's product, and not to the state.
    linear_before_reset: bool = True
    #: Whether an LSTM's forget gate is one minus its input gate.
    input_forget: bool = False
    has_peepholes: bool = False
    has_lengths: bool = False

    @property
    def facts(self) -> CellFacts:
        return CELLS[self.cell]

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def vector_count(self) -> int:
        """How many vectors a step takes: the bias of a GRU's candidate, or three peepholes."""
        return 1 if self.cell == "gru" else 3 * self.has_peepholes

    def check_attributes(self) -> None:
        if self.activations:
            check_lengths(len(self.facts.activations), activations=self.activations)
        check_lengths(len(self.activations), alphas=self.alphas, betas=self.betas)
        for name in self.activations:
            if name not in GATE_FUNCTIONS:
                raise InvalidValueError(f"{name!r} is none of {', '.join(GATE_FUNCTIONS)}")
        if self.has_peepholes and self.cell != "lstm":
            raise InvalidValueError("only an LSTM has peepholes")

    def advance(
        self,
        inputs: Sequence[Term],
        state: Sequence[Term],
        vectors: Sequence[Term],
        multiply: Multiply,
    ) -> Step:
        """One step. `inputs` has each gate's share of the input and of the biases."""
        if self.cell == "gru":
            return self._advance_gru(inputs, state[0], vectors[0], multiply)
        products = multiply(state[0], range(self.facts.gates))
        sums = [x + product for x, product in zip(inputs, products, strict=True)]
        if self.cell == "lstm":
            return self._advance_lstm(sums, state[1], vectors)
        return Step([self._gate(0, sums[0])], {})

    @staticmethod
    def only_where(runs: Term, new: Sequence[Term], old: Sequence[Term]) -> list[Term]:
        """A step's output and state, if past a row's length it gives zeros and stands still."""
        state = [x.where(runs, earlier) for x, earlier in zip(new, old, strict=True)]
        return [new[0].where(runs, 0), *state]

    def _advance_gru(
        self, inputs: Sequence[Term], hidden: Term, bias: Term, multiply: Multiply
    ) -> Step:
        products = multiply(hidden, range(3 if self.linear_before_reset else 2))
        update, reset = (self._gate(0, inputs[gate] + products[gate]) for gate in (0, 1))
        if self.linear_before_reset:
            recalled = reset * (products[2] + bias)
        else:
            recalled = multiply(reset * hidden, range(2, 3))[0] + bias
        candidate = self._gate(1, inputs[2] + recalled)
        hidden = (1 - update) * candidate + update * hidden
        return Step([hidden], {0: update, 1: reset, 2: candidate})

    def _advance_lstm(self, sums: Sequence[Term], memory: Term, peepholes: Sequence[Term]) -> Step:
        def gate(number: int, seen: Term) -> Term:
            total = sums[number] + peepholes[number] * seen if peepholes else sums[number]
            return self._gate(0, total)

        admitted = gate(0, memory)
        kept = 1 - admitted if self.input_forget else gate(2, memory)
        candidate = self._gate(1, sums[3])
        memory = kept * memory + admitted * candidate
        shown = gate(1, memory)
        gates = {0: admitted, 2: kept, 3: candidate, 1: shown}
        return Step([shown * self._activate(2, memory), memory], gates)

    def _gate(self, function: int, x: Term) -> Term:
        if self.clip is not None:
            x = x.map("maximum", -self.clip).map("minimum", self.clip)
        return self._activate(function, x)

    def _activate(self, function: int, x: Term) -> Term:
        if not self.activations:
            return GATE_FUNCTIONS[self.facts.activations[function]](x, 0, 0)
        name = self.activations[function]
        return GATE_FUNCTIONS[name](x, self.alphas[function], self.betas[function])

"""Random edits, mirrored on a plain model of the graph that NumPy evaluates."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from stagec import compilation
from stagec import functional as F
from stagec.graph import InvalidArgumentError, OpCode, TensorSpec, Transform, trace, transforms
from tests.graph.editing import VECTOR, X, assert_consistent, state
from tests.reference import interpret

FUNCTIONS = {
    OpCode.Add: np.add,
    OpCode.Sub: np.subtract,
    OpCode.Max: np.maximum,
    OpCode.Tanh: np.tanh,
    OpCode.Neg: np.negative,
}
#: Every operator but a call that edits and transforms may leave in the graph.
MEANINGS = FUNCTIONS | {OpCode.Sin: np.sin, OpCode.Cos: np.cos, OpCode.Reshape: np.positive}
LISTS = [None, [], [transforms.inline_calls], [transforms.eliminate_common_subexpressions]]
picks = st.integers(0, 1000)


@compilation.as_subgraph
def block(x):
    return F.sin(x)


class Cell:
    """A value of the model: an array, or a function of other cells."""

    def __init__(self, function, *operands):
        self.function, self.operands = function, list(operands)

    def evaluate(self):
        return self.function(*(operand.evaluate() for operand in self.operands))

    def depends_on(self, other):
        return self is other or any(operand.depends_on(other) for operand in self.operands)


class Edits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.graph = trace(lambda x: block(F.tanh(x)) + x, VECTOR)
        self.body = self.graph.node("Call_1").body
        self.body_function = np.sin
        self.arrays, self.count, self.digest = [X], 0, None
        x = Cell(lambda: X)
        tanh = Cell(np.tanh, x)
        call = Cell(self.call_the_body, tanh)
        cells = [x, tanh, call, Cell(np.add, call, x)]
        #: The cell of each node, by the name of the node's value, which no rename changes.
        self.cells = {n.output().name: c for n, c in zip(self.graph.nodes(), cells, strict=True)}
        self.returned = cells[-1:]

    def pick(self, number):
        nodes = self.graph.nodes()
        node = nodes[number % len(nodes)]
        return node, self.cells[node.output().name]

    def fresh(self):
        self.count += 1
        return f"name {self.count}"

    def readers(self, cell):
        live = [self.cells[node.output().name] for node in self.graph.nodes()]
        return [reader for reader in live if cell in reader.operands]

    def substitute(self, old, new):
        for reader in self.readers(old):
            reader.operands = [new if cell is old else cell for cell in reader.operands]
        self.returned = [new if cell is old else cell for cell in self.returned]

    def attempt(self, is_allowed, edit, *args):
        if is_allowed:
            edit(*args)
            return True
        before = state(self.graph)
        with pytest.raises(InvalidArgumentError):
            edit(*args)
        assert state(self.graph) == before
        return False

    @rule(code=st.sampled_from(list(FUNCTIONS)), a=picks, b=picks)
    def add_node(self, code, a, b):
        nodes, cells = zip(*[self.pick(a), self.pick(b)][: FUNCTIONS[code].nin], strict=True)
        node = self.graph.add_node(code, [node.output() for node in nodes])
        self.cells[node.output().name] = Cell(FUNCTIONS[code], *cells)

    @rule()
    def add_input(self):
        array = X[::-1] * len(self.arrays)
        node = self.graph.add_input(TensorSpec(self.fresh(), "float32", [4]))
        self.cells[node.name] = Cell(lambda: array)
        self.arrays.append(array)

    @rule(a=picks)
    def add_output(self, a):
        node, cell = self.pick(a)
        self.graph.add_output(node.output(), self.fresh())
        self.returned.append(cell)

    @rule(a=picks)
    def remove_output(self, a):
        if len(self.returned) > 1:
            self.graph.remove_output(self.graph.output_names()[a % len(self.returned)])
            del self.returned[a % len(self.returned)]

    @rule(a=picks, b=picks, port=st.integers(0, 1))
    def set_input(self, a, b, port):
        (node, reader), (source, cell) = self.pick(a), self.pick(b)
        is_allowed = port < len(reader.operands) and not cell.depends_on(reader)
        if self.attempt(is_allowed, self.graph.set_input, node, port, source.output()):
            reader.operands[port] = cell

    @rule(a=picks, port=st.integers(0, 1))
    def set_constant_input(self, a, port):
        node, reader = self.pick(a)
        array = X * (a % 5)
        if self.attempt(
            port < len(reader.operands), self.graph.set_constant_input, node, port, array
        ):
            reader.operands[port] = Cell(lambda: array)

    @rule(a=picks, b=picks)
    def replace_all_uses_with(self, a, b):
        (first, old), (second, new) = self.pick(a), self.pick(b)
        is_allowed = old is not new and not any(map(new.depends_on, self.readers(old)))
        if self.attempt(
            is_allowed, self.graph.replace_all_uses_with, first.output(), second.output()
        ):
            self.substitute(old, new)

    @rule(a=picks)
    def bypass_node(self, a):
        node, cell = self.pick(a)
        is_returned = cell in self.returned
        is_allowed = bool(cell.operands) and (is_returned or bool(self.readers(cell)))
        is_allowed = is_allowed and not (is_returned and node.input(0).is_constant)
        if self.attempt(is_allowed, self.graph.bypass_node, node):
            self.substitute(cell, cell.operands[0])
            assert not node.is_valid()

    @rule(a=picks)
    def remove_node(self, a):
        node, cell = self.pick(a)
        is_allowed = bool(cell.operands) and not self.readers(cell) and cell not in self.returned
        assert self.attempt(is_allowed, self.graph.remove_node, node) != node.is_valid()

    @rule(a=picks)
    def rename_node(self, a):
        node, cell = self.pick(a)
        self.attempt(bool(cell.operands), self.graph.rename_node, node, self.fresh())

    @rule(a=picks)
    def replace(self, a):
        node, cell = self.pick(a)
        if len(cell.operands) == 1:
            (value,) = self.graph.replace(node.outputs, F.cos, node.inputs)
            self.cells[value.name] = Cell(np.cos, *cell.operands)
            self.substitute(cell, self.cells[value.name])
            assert not node.is_valid()

    @precondition(lambda self: self.body)
    @rule(name=st.sampled_from(["sin", "cos", "tanh"]))
    def edit_the_body(self, name):
        (result,) = self.body.output_values()
        self.body.replace([result], getattr(F, name), result.producer.inputs)
        self.body_function = getattr(np, name)

    @precondition(lambda self: self.body)
    @rule(is_inlined=st.booleans())
    def leave_the_body(self, is_inlined):
        for node in self.body.call_sites():
            cell = self.cells[node.output().name]
            cell.function = self.body_function
            if is_inlined:
                (value,) = self.graph.inline_call(node)
                self.cells[value.name] = cell
            else:
                self.graph.unshare_body(node)

    @rule(a=picks, b=picks, steps=st.sampled_from(LISTS))
    def roll_back(self, a, b, steps):
        (first, _), (second, _) = self.pick(a), self.pick(b)

        def edit(graph):
            node = graph.add_node(OpCode.Add, [first.output(), second.output()])
            graph.add_output(node.output(), self.fresh())

        steps = self.graph.default_transforms() if steps is None else steps
        before = state(self.graph)
        with pytest.raises(ZeroDivisionError):
            self.graph.optimize([Transform(edit), *steps, Transform(lambda graph: 1 / 0)])
        assert state(self.graph) == before

    @rule(steps=st.sampled_from(LISTS))
    def optimize(self, steps):
        assert self.graph.optimize(steps).converged
        self.follow_the_graph()

    @rule()
    def copy(self):
        self.graph = self.graph.copy()
        self.follow_the_graph()

    def follow_the_graph(self):
        """Once the graph is seen to compute the same, the model takes on its new structure."""
        self.computes_what_the_model_does()
        calls = self.graph.find_nodes(OpCode.Call)
        self.body, self.cells = calls[0].body if calls else None, {}
        for node, array in zip(self.graph.nodes(), self.arrays, strict=False):
            self.cells[node.name] = Cell(array.copy)
        for node in self.graph.nodes()[len(self.arrays) :]:
            function = MEANINGS.get(node.op_code)
            if node in calls:
                self.body_function = MEANINGS[node.body.output_values()[0].producer.op_code]
                function = self.call_the_body
            self.cells[node.output().name] = Cell(function, *map(self.cell_of, node.inputs))
        self.returned = list(map(self.cell_of, self.graph.output_values()))

    def cell_of(self, value):
        return Cell(value.tensor.to_numpy) if value.is_constant else self.cells[value.name]

    def call_the_body(self, x):
        return self.body_function(x)

    @invariant()
    def computes_what_the_model_does(self):
        expected = [cell.evaluate() for cell in self.returned]
        assert_consistent(self.graph)
        staged = self.graph.staged()
        if staged._program.entry.digest != self.digest:  # Parsing verifies the MLIR.
            self.digest, self.parsed = staged._program.entry.digest, compilation.parse(str(staged))
        actual = interpret(self.parsed._program, self.arrays, {})
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


TestEdits = Edits.TestCase
TestEdits.settings = settings(max_examples=15, stateful_step_count=25)

"""A graph's contents, its views, and its way to and from the compiler's graphs."""

import pickle
import threading

import numpy as np
import pytest

from stagec import BufferType, Dim, DType, Tensor, TensorType, WeightError, compilation
from stagec import functional as F
from stagec.compiler.passes.rewrite import simplify
from stagec.errors import InvalidTypeError
from stagec.graph import InvalidArgumentError, ModelGraph, NodeKind, NotFoundError, OpCode, trace
from stagec.graph.core.program import Program
from stagec.graph.model import model_of
from stagec.graph.queries.index import index_of
from stagec.ir.mlir import dialect
from tests.graph.editing import VECTOR, X, codes, compiled, refused, results, state


def affine(x, scale):
    y = x * F.constant_external("w", VECTOR) * scale
    return {"square": y * y, "rest": (y + 1, F.ones(()))}


def traced(**options):
    return trace(affine, TensorType("float32", [Dim("n", max=8), 4]), VECTOR, **options)


def test_every_op_has_a_code():
    names = set(dialect.OP_CLASSES) | set(dialect.CALL_CLASSES)
    expected = names - {"constant", "weight"} | {"input", "cond", "while"}
    assert {code.value for code in OpCode} == expected


def test_the_contents_are_what_was_traced():
    weight = Tensor(X)
    graph = traced(weights={"w": weight})
    assert [node.name for node in graph.nodes()][:5] == ["x", "scale", "Mul_0", "Mul_1", "Mul_2"]
    assert graph.inputs() == [("x", DType.float32, (-1, 4)), ("scale", DType.float32, (4,))]
    assert graph.output_names() == ["square", "rest[0]", "rest[1]"]
    assert np.shares_memory(graph.constants()["w"]._memory(), weight._memory())
    square = graph.node("Mul_2")
    assert (square.kind, graph.node("x").kind) == (NodeKind.Operator, NodeKind.Input)
    assert [(e.src.name, e.dst_port) for e in square.in_edges()] == [("Mul_1", 0), ("Mul_1", 1)]
    assert (graph.node("Mul_0").in_degree(), graph.node("Mul_1").out_degree()) == (1, 3)
    assert graph.value("square") == square.output(0)
    assert graph.value("w").consumers == [graph.node("Mul_0")]
    assert graph.value("x").spec.dim_names == ("n", "")
    assert square.location.file == __file__
    assert not any(value.is_constant for value in graph.output_values())
    with pytest.raises(KeyError, match="did you mean 'scale'") as caught:
        graph.node("scales")
    assert type(pickle.loads(pickle.dumps(caught.value))) is NotFoundError


def test_weights_are_checked_and_may_come_later():
    with pytest.raises(WeightError, match="'w'"):
        traced(weights={})
    graph = traced()
    assert "w" not in graph.constants() and graph.weights() == {"w": VECTOR}
    graph.bind_weights({"w": X})
    np.testing.assert_array_equal(graph.value("w").tensor, X)


def test_an_unedited_graph_is_the_staged_one():
    staged = compilation.stage(F.tanh)(VECTOR)
    assert staged.graph is staged.graph
    assert staged.graph.staged()._program.entry is staged._program.entry
    text = str(staged)
    assert str(staged.graph) == text
    staged.graph.bypass_node(staged.graph.node("Tanh_0"))
    assert str(staged) == text and "tanh" not in str(staged.graph).replace("@tanh", "")


def test_the_signature_lasts_until_the_interface_changes():
    graph = traced(weights={"w": X})
    graph.set_constant_input(graph.node("Mul_1"), 1, np.ones(4, np.float32))
    np.testing.assert_allclose(compiled(graph)(X[None], X)["square"], X[None] ** 4)
    graph.remove_input("scale")
    parsed = compilation.parse(str(graph))
    np.testing.assert_allclose(parsed.compile({"w": X})(x=X[None])[0], X[None] ** 4)


def test_stale_and_foreign_views_raise():
    graph, other = traced(), traced()
    node = graph.node("Mul_2")
    value, edge = node.output(0), node.in_edges()[0]
    with refused(other, "another graph"):
        other.add_output(value, "y")
    with refused(other, "another graph"):
        other.remove_node(node)
    graph.rename_node(node, "square")
    for use in (node.check, edge.check, lambda: node.name, lambda: graph.remove_node(node)):
        with pytest.raises(InvalidArgumentError, match="no longer"):
            use()
    assert value.producer == graph.node("square") != node
    assert value.name == "Mul_2:0"


def test_survivors_of_a_pass_keep_their_names_and_views():
    block = compilation.as_subgraph(lambda x: F.tanh(x * 1))
    graph = trace(lambda x: (block(F.exp(x * 1)) + 3, F.ones(()) + 1), VECTOR)
    graph.rename_node(graph.node("Exp_1"), "mine")
    mine, product, body = graph.node("mine"), graph.node("Mul_0"), graph.node("Call_2").body
    tanh, three = body.node("Tanh_1"), graph.node("Add_3").input(1)
    before, expected = state(graph), results(graph, X)
    with pytest.raises(KeyboardInterrupt), graph._program.journal.transaction():
        graph._program.apply_pass(simplify)
        raise KeyboardInterrupt
    assert state(graph) == before

    assert [graph._program.apply_pass(simplify) for _ in range(2)] == [True, False]
    assert [view.is_valid() for view in (mine, tanh, three, product)] == [True] * 3 + [False]
    assert graph.node("Call_2").body is body and codes(body) == ["Input", "Tanh"]
    for actual, wanted in zip(results(graph, X), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_a_copy_has_the_names_and_goes_its_own_way():
    graph = trace(compilation.as_subgraph(F.tanh), VECTOR)
    body = graph.node("Call_0").body
    body.rename_node(body.node("Tanh_0"), "mine")
    copy = graph.copy()
    copied_body = copy.node("Call_0").body
    copied_body.bypass_node(copied_body.node("mine"))
    np.testing.assert_array_equal(results(copy, X), [X])
    np.testing.assert_allclose(results(graph, X), [np.tanh(X)])


def test_an_importer_chooses_the_names():
    staged = compilation.stage(lambda x: F.exp(F.exp(x)))(VECTOR)
    names = {staged._program.entry.nodes[1]: "Exp_0"}
    graph = model_of(Program(staged._program, staged._signature, ["a"], ["b"], names.get))
    assert [node.name for node in graph.nodes()] == ["a", "Exp_1", "Exp_0"]
    assert graph.output_names() == ["b"]
    assert [node.output().is_graph_input for node in graph.nodes()] == [True, False, False]


def test_a_graph_of_a_staged_function_is_new_and_keeps_the_weights_it_was_given():
    staged = compilation.stage(lambda x: x + F.constant_external("w", VECTOR))(VECTOR)
    weight = X.copy()
    graph = ModelGraph.from_staged(staged, {"w": weight})
    weight[:] = 0
    assert graph is not staged.graph
    np.testing.assert_array_equal(results(graph, X), [2 * X])


@pytest.mark.parametrize("number", [True, 1.0, np.array(1.5), np.array([0, 1])], ids=repr)
def test_what_is_no_int_is_refused_wherever_one_is_needed(number):
    graph = trace(F.exp, VECTOR)
    first, last = graph.nodes()
    for use in (
        last.input,
        graph.random_topological_order,
        lambda count: graph.has_path(first, last, cutoff=count),
        lambda count: graph.optimize(max_num_iterations=count),
    ):
        with pytest.raises(InvalidTypeError, match="must be an int"):
            use(number)


def test_the_index_orders_the_uses_of_a_buffer():
    def step(buffer, x):
        first, second = F.buffer_load(buffer), F.buffer_load(buffer)
        F.buffer_store(buffer, x)
        return first + second + F.buffer_load(buffer)

    index = index_of(trace(step, BufferType("float32", [4]), VECTOR))
    pairs = [(index.nodes[a].code.name, index.nodes[b].code.name) for a, b in index.hidden_order]
    assert pairs == [("BufferLoad", "BufferStore")] * 2 + [("BufferStore", "BufferLoad")]


def test_edits_wait_for_nothing_and_overlap_nothing():
    graph = traced()
    guard, errors = graph._program.guard, []

    def edit():
        try:
            graph.rename_output("square", "square")
        except InvalidArgumentError as error:
            errors.append(error.code_name)

    with guard.changing("optimize()", admits_edits=True):
        edit()
        assert not errors
        thread = threading.Thread(target=edit)
        thread.start()
        thread.join()
    with guard.reading("run()"):
        edit()
    guard.is_finalized = True
    edit()
    assert errors == ["FAILED_PRECONDITION"] * 3

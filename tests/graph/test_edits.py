"""The edits of nodes, wires, inputs and outputs, and what each refuses."""

import enum

import numpy as np
import pytest

from stagec import BufferType, Dim, DType, ShapeError, Tensor, TensorType
from stagec import functional as F
from stagec.graph import ModelGraph, OpCode, TensorSpec, trace
from stagec.graph.core.store import CacheLayer
from tests.graph.editing import VECTOR, X, codes, compiled, refused, results

BUSY = {"code_name": "FAILED_PRECONDITION"}


@pytest.fixture
def graph():
    """`Relu_0`, `Mul_1` and `Add_2` in a row, and an input `i` of another type."""
    return trace(lambda x, i: F.relu(x) * 2 + x, VECTOR, TensorType("int32", [4]))


@pytest.fixture
def stateful():
    def step(buffer, x):
        before = F.exp(F.buffer_load(buffer))
        F.buffer_store(buffer, x)
        return before, F.tanh(F.buffer_load(buffer))

    return trace(step, BufferType("float32", [4]), VECTOR)


def test_a_graph_is_built_from_nothing():
    graph = ModelGraph()
    a, b = (graph.add_input(TensorSpec(name, "float32", [-1, 4], ["n"])).output(0) for name in "ab")
    weight = np.arange(4 * 300, dtype=np.float32).reshape(4, 300)
    total = graph.add_node(OpCode.Add, [a, b])
    product = graph.add_node(OpCode.MatMul, [total.output(0), graph.add_constant(weight)])
    graph.add_output(product.output(0), "y")
    expected = 2 * X[None] @ weight
    weight[:] = 0
    run = compiled(graph)
    np.testing.assert_allclose(run(X[None], b=X[None])[0], expected)
    with pytest.raises(ShapeError, match="argument b"):
        run(X[None], np.stack([X, X]))


def many_ops(x, filters, i):
    y = F.conv2d(F.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0))), filters, stride=2)
    y = F.layer_norm(F.gelu(F.max_pool2d(y, 2), approximate="tanh"), eps=1e-3)
    y = F.attention(y, y, y, causal=True, kv_length=i) + F.rms_norm(F.softmax(y, axis=2))
    y = F.concat([y[:, :, ::-1], F.cumulative_sum(y, axis=1)], axis=0).astype("float16")
    return F.argsort(y), F.max(y, axis=0), F.mean(y.T), F.argmax(y), F.take(y, i[None], axis=3)


def test_every_traced_node_can_be_built_again_from_what_it_reports():
    shapes = ["n", 2, 8, 8], [2, 2, 1, 1]
    graph = trace(many_ops, *(TensorType("float32", s) for s in shapes), TensorType("int32", []))
    digest = graph.staged()._program.entry.digest
    for node in graph.nodes()[3:]:
        twin = graph.add_node(node.op_code, node.inputs, node.attributes)
        assert (twin.attributes, twin.inputs) == (node.attributes, node.inputs)
        assert twin.output().type == node.output().type
        graph.remove_node(twin)
    assert graph.staged()._program.entry.digest == digest


@pytest.mark.parametrize(
    ("code", "settings", "function"),
    [
        (OpCode.Gelu, {"approximate": "Tanh"}, lambda x: F.gelu(x, approximate="tanh")),
        (OpCode.Softmax, None, F.softmax),
        (OpCode.Softmax, {"axis": 2**64 - 1}, F.softmax),
        (OpCode.LayerNorm, {"eps": 1}, lambda x: F.layer_norm(x, eps=1.0)),
        (OpCode.Reshape, {"shape": [2, -1]}, lambda x: x.reshape((2, 2))),
        (OpCode.Cast, {"dtype": DType.int8}, lambda x: x.astype("int8")),
        (OpCode.Reduce, {}, lambda x: F.sum(x, keepdims=True)),
        (OpCode.Pad, {"before": [1]}, lambda x: F.pad(x, ((1, 0),))),
    ],
)
def test_settings_have_the_defaults_of_the_public_function(code, settings, function):
    graph = trace(function, VECTOR)
    graph.add_output(graph.add_node(code, [graph.value("x")], settings).output(0), "added")
    np.testing.assert_array_equal(*results(graph, X), strict=True)


def test_operands_are_promoted_and_may_be_omitted(graph):
    x, i = graph.value("x"), graph.value("i")
    graph.add_output(graph.add_node(OpCode.Div, [x, i]).output(0), "ratio")
    graph.add_output(graph.add_node(OpCode.LayerNorm, [x, None, x]).output(0), "norm")
    _, ratio, norm = results(graph, X, np.full(4, 2, np.int32))
    np.testing.assert_array_equal(ratio, X / 2)
    np.testing.assert_allclose(norm, (X - X.mean()) / X.std() + X, 1e-4)


def test_an_optional_setting_is_reported_only_away_from_its_default(graph):
    half = graph.add_constant(Tensor(np.ones((2, 2), np.float16)))
    assert graph.add_node(OpCode.MatMul, [half, half]).attributes == {}
    node = graph.add_node(OpCode.MatMul, [half, half], {"accumulator": "float32"})
    assert node.attributes == {"accumulator": DType.float32}
    assert node.output().type.dtype is DType.float32


def test_add_node_refuses(graph):
    x, short = graph.value("x"), graph.add_constant(X[:3])
    for code, inputs, settings, message in [
        (OpCode.Add, [x], None, "2 operands"),
        (OpCode.Add, [None, x], None, "port 0"),
        (OpCode.Add, [x, short], None, "do not broadcast"),
        (OpCode.BitwiseAnd, [x, x], None, "float32"),
        (OpCode.Relu, None, None, "port 0"),
        (OpCode.Relu, [x, x], None, "number of operands"),
        (OpCode.Relu, [x], {"axis": 0}, "no setting 'axis'"),
        (OpCode.Reshape, [x], None, "needs the setting 'shape'"),
        (OpCode.Reshape, [x], {"shape": 4}, "takes a list"),
        (OpCode.Reshape, [x], {"shape": ["n"]}, "tells the dim 'n'"),
        (OpCode.Softmax, [x], {"axis": 1}, "rank 1"),
        (OpCode.Softmax, [x], {"axis": 0.5}, "takes an int"),
        (OpCode.Softmax, [x], {"axis": False}, "takes an int"),
        (OpCode.Gelu, [x], {"approximate": "fast"}, "'none' or 'tanh'"),
        (OpCode.Call, [x], None, "cannot build Call"),
        (OpCode.Input, [], None, "add_input"),
        (OpCode.Int4MatMul, [x, x], None, "cannot build"),
    ]:
        with refused(graph, message):
            graph.add_node(code, inputs, settings)
    for value in (Tensor(1.0), enum.IntEnum("Axis", "first").first):
        with refused(graph, "no op takes", TypeError):
            graph.add_node(OpCode.Softmax, [x], {"axis": value})
    with refused(graph, "a Value is needed", TypeError):
        graph.add_node(OpCode.Add, [x, 1.0])
    with refused(graph, "64 bits", OverflowError):
        graph.add_node(OpCode.Softmax, [x], {"axis": 2**64})


def test_a_constant_lives_while_it_is_read(graph):
    data = Tensor(np.zeros(1000, np.float32))
    assert np.shares_memory(graph.add_constant(data).tensor._memory(), data._memory())
    product, three = graph.node("Mul_1"), graph.add_constant(Tensor(3.0))
    two = product.input(1)
    graph.set_input(product, 1, three)
    assert not two.is_valid() and three.name in graph.constants()
    np.testing.assert_array_equal(results(graph, X, X.astype("int32")), [np.maximum(X, 0) * 3 + X])
    graph.bypass_node(product)
    assert not three.is_valid() and len(graph.constants()) == 1
    with refused(graph, "needs data"):
        trace(graph.add_constant, VECTOR)


def test_replaced_uses_end_the_view_and_leave_the_node(graph):
    relu, x = graph.node("Relu_0"), graph.value("x")
    old = relu.output(0)
    graph.replace_all_uses_with(old, graph.add_node(OpCode.Abs, [x]).output(0))
    assert not old.is_valid() and relu.output(0).consumers == []
    assert codes(graph)[2:] == ["Relu", "Abs", "Mul", "Add"]
    graph.replace_all_uses_with(x, graph.add_constant(X))
    assert x.is_valid() and x.consumers == []


def test_rewiring_refuses(graph):
    x, relu, product, total = (graph.node(name) for name in ("x", "Relu_0", "Mul_1", "Add_2"))
    constant = graph.add_constant(X)
    for edit, arguments, message in [
        (graph.set_input, (x, 0, constant), "Input node"),
        (graph.set_input, (relu, 1, constant), "nothing feeds input port 1"),
        (graph.set_input, (relu, -1, constant), "nothing feeds"),
        (graph.set_input, (relu, 0, graph.value("i")), "type mismatch"),
        (graph.set_input, (relu, 0, total.output()), "cycle"),
        (graph.set_input, (relu, 0, relu.output()), "cycle"),
        (graph.set_constant_input, (product, 1, X), "type mismatch"),
        (graph.replace_all_uses_with, (constant, constant), "by itself"),
        (graph.replace_all_uses_with, (x.output(), relu.output()), "cycle"),
        (graph.replace_all_uses_with, (total.output(), constant), "cannot return the constant"),
        (graph.bypass_node, (x,), "Input node"),
        (graph.bypass_node, (product, 1), "type mismatch"),
        (graph.bypass_node, (product, 0, 1), "no output port 1"),
        (graph.bypass_node, (graph.add_node(OpCode.Neg, [constant]),), "nothing reads"),
        (graph.remove_node, (x,), "Input node"),
        (graph.rename_node, (x, "y"), "rename_input"),
        (graph.rename_node, (relu, ""), "empty"),
        (graph.rename_node, (relu, "x"), "already named"),
    ]:
        with refused(graph, message):
            edit(*arguments)
    with refused(graph, "the node 'Mul_1'", **BUSY):
        graph.remove_node(relu)
    with refused(graph, "the graph output 'output_0'", **BUSY):
        graph.remove_node(total)


def test_the_interface_changes_and_refuses(graph):
    x = graph.value("x")
    graph.add_output(graph.value("output_0"), "again")
    for edit, arguments, message in [
        (graph.add_input, (TensorSpec("", "float32", [1]),), "empty"),
        (graph.add_input, (TensorSpec("Relu_0", "float32", [1]),), "already named"),
        (graph.add_input, (TensorSpec("y", "float32", [0]),), "neither positive nor -1"),
        (graph.add_input, (TensorSpec("y", "float32", [-2]),), "neither positive nor -1"),
        (graph.add_input, (TensorSpec("y", "float32", [Dim("a") * Dim("b")]),), "does not tell"),
        (graph.add_output, (x, ""), "empty"),
        (graph.add_output, (x, "again"), "already named"),
        (graph.add_output, (graph.node("Mul_1").input(1), "y"), "constant"),
        (graph.remove_output, ("y",), "no output"),
        (graph.rename_output, ("again", "output_0"), "already named"),
        (graph.rename_input, ("Relu_0", "y"), "no input"),
        (graph.rename_input, ("x", "i"), "already named"),
    ]:
        with refused(graph, message):
            edit(*arguments)
    with refused(graph, "still read", **BUSY):
        graph.remove_input("x")
    graph.remove_input("i")
    graph.rename_input("x", name := 'a "b"\n')
    graph.rename_output("output_0", "first")
    assert (graph.input_names(), graph.output_names()) == ([name], ["first", "again"])
    assert not x.is_valid()
    np.testing.assert_array_equal(*results(graph, X))


def test_dynamic_dims_are_checked_by_the_run():
    graph = trace(lambda x: F.exp(x) + x, TensorType("float32", [Dim("n", max=8)]))
    other = graph.add_input(TensorSpec("other", "float32", [-1])).output(0)
    assert graph.add_input(TensorSpec("z", "bool", [-1], ["n"])).output(0).shape[0].max == 8
    graph.remove_input("z")
    with refused(graph, "other bounds"):
        graph.add_input(TensorSpec("z", "bool", [Dim("n", max=9)]))
    graph.set_input(graph.node("Exp_0"), 0, other)
    run = compiled(graph)
    np.testing.assert_allclose(run(X, -X)[0], np.exp(-X) + X, 1e-6)
    with pytest.raises(ShapeError, match="other_dim0 = 2"):
        run(X, X[:2])
    graph.set_input(graph.node("Add_1"), 1, other)
    with refused(graph, "tells a dim", **BUSY):
        graph.remove_input("x")


def test_a_state_buffer_keeps_its_reads_and_their_order(stateful):
    graph, buffer, x = stateful, stateful.value("buffer"), stateful.value("x")
    first, exp, store, second, tanh = graph.nodes()[2:]
    for edit, arguments in [
        (graph.add_node, (OpCode.Relu, [buffer])),
        (graph.add_output, (buffer, "y")),
        (graph.insert, (F.relu, [buffer])),
        (graph.set_input, (first, 0, x)),
        (graph.set_input, (exp, 0, buffer)),
        (graph.replace_all_uses_with, (buffer, x)),
        (graph.remove_node, (store,)),
        (graph.bypass_node, (first,)),
    ]:
        with refused(graph, "state buffer"):
            edit(*arguments)
    with refused(graph, "cycle"):
        graph.set_input(store, 1, tanh.output())
    graph.set_input(exp, 0, second.output())
    graph.set_input(tanh, 0, first.output())
    assert graph.nodes()[2:] == [first, store, second, exp, tanh]
    np.testing.assert_allclose(results(graph, -X, X), [np.exp(X), np.tanh(-X)])


def test_a_cache_layer_keeps_its_parts(graph):
    relu = graph.node("Relu_0")
    graph._store.cache_layers = (CacheLayer("layer 0", relu._record, ("i",), ("output_0",)),)
    for edit, arguments in [
        (graph.rename_input, ("i", "j")),
        (graph.remove_input, ("i",)),
        (graph.rename_output, ("output_0", "y")),
        (graph.remove_output, ("output_0",)),
    ]:
        with refused(graph, "'layer 0'", **BUSY):
            edit(*arguments)
    with refused(graph, "'layer 0'"):
        graph.replace(relu.outputs, F.tanh, relu.inputs)


def test_an_edit_changes_as_much_in_a_long_graph_as_in_a_short_one():
    def changes(length):
        graph = trace(lambda x: [x := F.tanh(x) for _ in range(length)][-1], VECTOR)
        node = graph.node("Tanh_1")
        graph.replace(node.outputs, lambda x: F.exp(x) + 1, node.inputs)
        return graph._program.journal.revision

    assert changes(5) == changes(500)


def test_the_order_has_room_for_any_number_of_insertions_in_one_place(graph):
    last = graph.node("Add_2")
    for _ in range(300):
        graph.set_input(last, 0, graph.add_node(OpCode.Neg, [last.input(0)]).output(0))
    ranks = [node._record.rank for node in graph.nodes()[1:]]
    assert ranks == sorted(set(ranks))
    np.testing.assert_array_equal(results(graph, X, X.astype("int32")), [np.maximum(X, 0) * 2 + X])

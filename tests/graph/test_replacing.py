"""`insert` and `replace`."""

import numpy as np
import pytest

from stagec import Tensor, TensorType, compilation
from stagec import functional as F
from stagec.graph import trace
from tests.graph.editing import VECTOR, X, codes, compiled, refused, results, state


@pytest.fixture
def graph():
    """`Exp_0`, `Cos_1`, `Mul_2`, `Tanh_3`, `Add_4`."""
    return trace(lambda x, y: F.tanh((e := F.exp(x)) * F.cos(y)) + e, VECTOR, VECTOR)


def test_insert_takes_dims_data_and_bodies():
    table = np.arange(400, dtype=np.float32)
    graph = trace(lambda x: x + F.sum(table), TensorType("float32", ["n"]))
    block = compilation.as_subgraph(lambda x: x * F.sum(-table * 2))
    x = graph.value("x")
    same, new = graph.insert(lambda x: (x, block(x) / x.shape[0]), [x])
    assert same == x and new.shape == x.shape and new.consumers == []
    graph.add_output(new, "new")
    expected = [X + table.sum(), X * -table.sum() / 2]
    np.testing.assert_allclose(compiled(graph)(X), expected, 1e-6)


def test_a_constant_scalar_is_a_literal(graph):
    count = graph.add_constant(Tensor(3))
    same, counted, sized = graph.insert(lambda n: [n, F.arange(n), F.zeros((int(n),))], [count])
    assert (same, counted.dims, sized.dims) == (count, (3,), (3,))


def test_insert_refuses(graph):
    x, data, leaked = graph.value("x"), Tensor(X), []
    graph.insert(lambda x: leaked.append(x) or x, [x])

    def write(target):
        target[0] = 1.0
        return target

    def declare_twice(x):
        short = F.constant_external("w", TensorType("float32", [1]))
        return F.constant_external("w", VECTOR) + short

    for fn, message in [
        (write, "can be written"),
        (lambda x: x + write(data), "can be written"),
        (lambda x: data, "holds data"),
        (lambda x: x + leaked[0], "outside the capture"),
        (declare_twice, "'w' is declared"),
    ]:
        with refused(graph, message):
            graph.insert(fn, [x])
    np.testing.assert_array_equal(data, X)
    with refused(graph, "in flight", code_name="FAILED_PRECONDITION"):
        graph.insert(lambda _: graph.add_constant(X), [x])
    for fn, inputs in [
        (None, [x]),
        (F.exp, [1.0]),
        (F.exp, x),
        (lambda x: 1.0, [x]),
        (lambda: x, [x]),
    ]:
        with refused(graph, ".", TypeError):
            graph.insert(fn, inputs)


def test_an_exception_of_the_function_comes_out_as_it_is(graph):
    error, before, node = ValueError("mine"), state(graph), graph.node("Tanh_3")

    def fail(x):
        F.exp(x)
        raise error

    with pytest.raises(ValueError, match="mine") as caught:
        graph.replace(node.outputs, fail, node.inputs)
    assert caught.value is error and state(graph) == before


def test_replace_takes_the_region_and_what_only_it_read(graph):
    exp, old = graph.node("Exp_0").output(), graph.node("Tanh_3").output()
    (new,) = graph.replace([old], F.sin, [exp])
    assert codes(graph) == ["Input", "Input", "Exp", "Sin", "Add"] and not old.is_valid()
    np.testing.assert_allclose(results(graph, X, X), [np.sin(np.exp(X)) + np.exp(X)], 1e-6)
    graph.replace(graph.output_values(), lambda a, b: a, [exp, new])
    assert codes(graph) == ["Input", "Input", "Exp", "Sin"] and graph.output_names() == ["output_0"]


def test_an_operator_that_makes_an_input_stays():
    pair = compilation.as_subgraph(lambda x: (F.exp(x), F.tanh(x)))
    graph = trace(lambda x: pair(x), VECTOR)
    call = graph.node("Call_0")
    graph.replace([call.output(0)], F.negative, [call.output(1)])
    assert call.is_valid()
    np.testing.assert_allclose(results(graph, X), [-np.tanh(X), np.tanh(X)])


def test_replace_refuses(graph):
    x, y, exp, cos, product, tanh, total = (node.output() for node in graph.nodes())
    for olds, fn, inputs, message in [
        ([], F.exp, [x], "at least one"),
        ([tanh, tanh], F.exp, [product], "twice"),
        ([graph.add_constant(X)], F.exp, [x], "a constant"),
        ([y], F.exp, [x], "a graph input"),
        ([tanh], F.exp, [tanh], "also one of the inputs"),
        ([cos], F.exp, [x], "not computed from"),
        ([tanh], F.exp, [x], "'Exp_0:0' .* the node 'Add_4'"),
        ([exp], F.add, [x, tanh], "cycle"),
        ([tanh], lambda x: (x, x), [product], "2 values"),
        ([tanh], F.sum, [product], "type mismatch"),
    ]:
        with refused(graph, message):
            graph.replace(olds, fn, inputs)
    with refused(graph, "cannot return the constant"):
        graph.replace([total], lambda _, constant: constant, [tanh, graph.value("Constant_0")])

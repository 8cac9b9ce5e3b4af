"""Editing shared bodies, branches and loops."""

import numpy as np
import pytest

from stagec import BufferType, TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.compiler.passes.sink_weights import sink_weights
from stagec.graph import ModelGraph, OpCode, TensorSpec, trace
from tests.graph.editing import VECTOR, X, codes, compiled, refused, results

NAMES = ["shared", *(f"L{i}.{name}" for i in range(2) for name in ("a.w", "w", "branch"))]
WEIGHTS = {name: X * (0.1 * i + 0.3) for i, name in enumerate(NAMES)}


def weight(name, is_placeholder=True):
    return F.constant_external(name, VECTOR, is_placeholder)


def model(*activations):
    def layer(x, passed, activation):
        inner = as_subgraph(lambda x, w: activation(x * weight("w")) + w, prefix="a.", name="inner")
        x = inner(x, passed) * weight("w")
        return F.cond(x[0] < 9, lambda x: x + weight("branch"), F.negative, x)

    def forward(x):
        for i, activation in enumerate(activations):
            x = as_subgraph(layer, prefix=f"L{i}.")(x, weight("shared", False), activation)
        return x

    return trace(forward, VECTOR, weights=WEIGHTS)


def calls(graph):
    return [node for node in graph.nodes() if node.op_code is OpCode.Call]


def swap_activation(inner):
    (node,) = (node for node in inner.nodes() if node.op_code is OpCode.Relu)
    inner.replace(node.outputs, F.tanh, node.inputs)


def test_one_edit_changes_every_site():
    graph = model(F.relu, F.relu)
    first, second = calls(graph)
    assert first.body is second.body and first.body.call_sites() == [first, second]
    swap_activation(calls(first.body)[0].body)
    np.testing.assert_allclose(compiled(graph)(X), results(model(F.tanh, F.tanh), X)[0], 1e-5)
    assert str(graph).count("func.func") == 3


def test_a_site_gets_a_body_of_its_own():
    graph = model(F.relu, F.relu)
    first, second = calls(graph)
    graph.unshare_body(second)
    (inner,) = calls(second.body)
    assert first.body is not second.body and inner.body is calls(first.body)[0].body
    second.body.unshare_body(inner)
    swap_activation(inner.body)
    np.testing.assert_array_equal(results(graph, X), results(model(F.relu, F.tanh), X))


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("starts_inside", [False, True])
def test_inlining_keeps_prefixes_and_ties(has_ties, starts_inside):
    graph = model(F.relu, F.relu)
    if has_ties:
        assert graph._program.apply_pass(sink_weights)
    body, expected = calls(graph)[0].body, results(model(F.tanh, F.tanh), X)
    swap_activation(calls(body)[0].body)
    if starts_inside:
        body.inline_call(calls(body)[0])
    while sites := calls(graph):
        graph.inline_call(sites[0])
        assert graph.weights().keys() == WEIGHTS.keys()
        np.testing.assert_array_equal(results(graph, X), expected)


def test_inlining_keeps_the_order_of_writes_and_returns_constants():
    @as_subgraph
    def add(buffer, x):
        F.buffer_store(buffer, buffer * 2 + x)
        return F.ones(())

    graph = trace(lambda b, x: (add(b, x), add(b, -x), b + 0), BufferType("float32", [4]), VECTOR)
    graph.inline_call(calls(graph)[0])
    one, _, held = results(graph, X.copy(), X)
    np.testing.assert_array_equal(held, X * 5)
    assert one == 1


def test_a_body_gains_and_loses_outputs_at_every_site():
    block = as_subgraph(lambda x: F.exp(F.tanh(x)))
    graph = trace(lambda x: block(block(x)), VECTOR)
    first, second = calls(graph)
    body = first.body
    body.add_output(body.node("Tanh_0").output(), "tap")
    graph.add_output(second.output(1), "tap")
    np.testing.assert_allclose(results(graph, X)[1], np.tanh(np.exp(np.tanh(X))))
    with refused(graph, "still read", code_name="FAILED_PRECONDITION"):
        body.remove_output("output_0")
    graph.remove_output("output_0")
    graph.set_input(second, 0, first.output(1))
    body.remove_output("output_0")
    np.testing.assert_allclose(results(graph, X), [np.tanh(np.tanh(X))])


def test_branches_and_loops_are_edited_like_bodies():
    def forward(x):
        x = F.while_loop(lambda x: F.sum(x) < 10, lambda x: x + 1, x)
        return F.cond(x[0] > 0, F.relu, F.negative, x)

    graph = trace(forward, VECTOR)
    loop, branch = graph.node("While_0"), graph.nodes()[-1]
    loop.body.set_constant_input(loop.body.node("Add_0"), 1, np.float32(5))
    swap_activation(branch.bodies[0])
    np.testing.assert_allclose(compiled(graph)(X), np.tanh(X + 5), 1e-6)
    with refused(graph, "fixed by", code_name="FAILED_PRECONDITION"):
        loop.body.add_output(loop.body.value("input_0"), "more")
    with refused(graph, "whole model", code_name="FAILED_PRECONDITION"):
        loop.body.add_input(TensorSpec("more", "float32", [1]))
    with refused(graph, "no call"):
        graph.inline_call(loop)
    with refused(graph, "another graph"):
        loop.body.set_input(loop.body.node("Add_0"), 0, graph.value("x"))


def test_a_body_takes_large_constants_and_the_dims_of_its_model():
    graph = trace(as_subgraph(F.tanh), TensorType("float32", ["n"]))
    body, table = calls(graph)[0].body, np.arange(300, dtype=np.float32)
    body.replace(
        body.output_values(), lambda x: x * x.shape[0] + F.max(table), [body.value("input_0")]
    )
    assert isinstance(body, ModelGraph) and "Tanh" not in codes(body)
    np.testing.assert_array_equal(compiled(graph)(X), X * 4 + 299)

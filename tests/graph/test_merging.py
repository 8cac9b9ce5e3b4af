"""`merge`."""

import numpy as np
import pytest

from stagec import Dim, ShapeError, TensorType, compilation
from stagec import functional as F
from stagec.graph import Rename, trace
from tests.graph.editing import VECTOR, X, compiled, refused, results


def scaled(x):
    return x * F.constant_external("w", VECTOR, True) + F.constant_external("b", VECTOR)


def model(factor):
    table = np.full(300, factor, np.float32)

    def forward(x, y):
        layer = compilation.as_subgraph(scaled, prefix="l.")
        return layer(x) + F.max(table), scaled(y)

    weights = {"l.w": X * factor, "w": X + factor, "b": X - factor}
    return trace(forward, VECTOR, VECTOR, weights=weights)


def test_each_graph_keeps_its_own_weights_and_bodies():
    first, second = model(2), model(3)
    middle, kept = results(first, X, -X)
    expected = [*results(second, middle, X * 2), kept]
    renames = first.merge(second, [("output_0", "x")])
    assert first.input_names() == ["x", "y", "y_1"]
    assert first.output_names() == ["output_0", "output_1_1", "output_1"]
    assert {Rename("node", "Call_0", "Call_0_1"), Rename("constant", "l.w", "l.w_1")} < set(renames)
    np.testing.assert_allclose(compiled(first)(X, -X, X * 2), expected, 1e-5)
    assert first.node("Call_0").body is not first.node("Call_0_1").body
    assert second.input_names() == ["x", "y"]


def test_a_copy_does_not_take_the_later_edits_of_a_body():
    graph = trace(compilation.as_subgraph(F.tanh), VECTOR)
    copy, body = graph.copy(), graph.node("Call_0").body
    body.bypass_node(body.node("Tanh_0"))
    graph.merge(copy)
    np.testing.assert_allclose(results(graph, X, X), [np.tanh(X), X])


def test_dims_follow_the_connections():
    def second():
        specs = TensorType("float32", [Dim("n", max=5)]), TensorType("float32", ["m"])
        return trace(lambda x, y: (x / x.shape[0], y), *specs)

    fixed = trace(F.exp, VECTOR)
    fixed.merge(second(), {"output_0": "x"})
    assert [dims for _, _, dims in fixed.outputs()] == [(4,), (-1,)]
    np.testing.assert_allclose(results(fixed, X, X[:1])[0], np.exp(X) / 4)

    doubled = trace(lambda x: F.concat([x, x]), TensorType("float32", ["m"]))
    assert Rename("dim", "m", "m_1") in doubled.merge(second(), [("output_0", "x")])
    run = compiled(doubled)
    np.testing.assert_array_equal(run(X[:2], X)[0], np.tile(X[:2], 2) / 4)
    with pytest.raises(ShapeError, match="out of its bounds"):
        run(X, X)


def test_a_dynamic_output_is_checked_against_a_fixed_input():
    graph = trace(F.exp, TensorType("float32", ["n"]))
    graph.merge(trace(F.negative, VECTOR), [("output_0", "x")])
    np.testing.assert_allclose(results(graph, X), [-np.exp(X)])
    with pytest.raises(ShapeError, match="n = 2"):
        results(graph, X[:2])


def test_merge_refuses():
    graph = model(2)
    for second, io_map, message in [
        (graph, [], "itself"),
        (model(3), [("nothing", "x")], "no output"),
        (model(3), [("output_0", "nothing")], "no input"),
        (model(3), [("output_0", "x"), ("output_1", "x")], "twice"),
        (trace(F.abs, TensorType("int32", [4])), [("output_0", "x")], "type mismatch"),
        (trace(F.abs, TensorType("float32", [5])), [("output_0", "x")], "type mismatch"),
        (trace(F.abs, TensorType("float32", [Dim("n", max=3)])), [("output_0", "x")], "bounds"),
    ]:
        with refused(graph, message):
            graph.merge(second, io_map)
    with refused(graph, "io_map", TypeError):
        graph.merge(model(3), ("output_0", "x"))

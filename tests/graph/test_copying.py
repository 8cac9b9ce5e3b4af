"""What a copy keeps, and what other threads may read while a graph changes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.graph import FailedPreconditionError, OpCode, Transform, trace
from tests.graph.editing import VECTOR, X, results
from tests.helpers import assert_close, sample


def positions(x):
    return x + F.astype(F.arange(x.shape[0]) + 1, "float32")


def reached(graph):
    return [n.op_code.name for n in graph.ancestors(graph.nodes()[-1], skip_shape_lane=True)]


def test_a_copy_keeps_the_shape_lane_of_each_body():
    body = compilation.as_subgraph(positions)
    graph = trace(lambda x: positions(body(x)), TensorType("float32", ["n"]))
    assert "Iota" in reached(graph)
    graph.optimize()
    for model in (graph, graph.copy()):
        assert reached(model) == ["Call", "Cast", "Input"]
        assert reached(model.bodies()[0]) == ["Input", "Cast"]


@pytest.mark.parametrize("data", [X, sample(100, 4)], ids=["small", "large"])
def test_a_copy_keeps_a_constant_that_nothing_reads_yet(data):
    graph = trace(F.sin, VECTOR)
    name = graph.add_constant(data).name
    copy = graph.copy()
    total = copy.add_node(OpCode.Add, [copy.value("x"), copy.value(name)])
    copy.add_output(total.output(), "total")
    assert_close(results(copy, X)[1], X + data)


def test_outlined_arrays_are_still_listed_once_each():
    arrays = [sample(20, 20, seed=seed) for seed in range(8)]

    def model(x):
        for array in arrays:
            x = F.tanh(x @ array)
        return x

    graph = trace(model, TensorType("float32", [2, 20]))
    for calls in (0, 8):
        assert len(graph.find_nodes(OpCode.Call)) == calls
        listed = [np.asarray(tensor).tobytes() for tensor in graph.constants().values()]
        assert sorted(listed) == sorted(array.tobytes() for array in arrays)
        graph.optimize()


@pytest.mark.parametrize("read", [lambda g: g.copy(), lambda g: g.staged(), str])
def test_no_other_thread_takes_a_snapshot_of_half_a_change(read):
    def transform(graph):
        read(graph)
        with ThreadPoolExecutor(1) as pool, pytest.raises(FailedPreconditionError):
            pool.submit(read, graph).result()

    report = trace(F.sin, VECTOR).optimize([Transform(transform)])
    assert report.transforms[0].runs == 1


def test_no_other_thread_opens_a_body_during_an_edit():
    graph = trace(lambda x: compilation.as_subgraph(F.sin)(x), VECTOR)

    def fn(x):
        with ThreadPoolExecutor(1) as pool, pytest.raises(FailedPreconditionError):
            pool.submit(graph.bodies).result()
        return -x

    graph.insert(fn, graph.output_values())
    assert len(graph.bodies()) == 1

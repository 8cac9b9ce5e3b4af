"""The benchmark of graph queries, on small graphs."""

import pytest

from benchmarks import graph_queries
from stagec import TensorType
from stagec.graph import ModelGraph, trace


@pytest.mark.parametrize("shape", graph_queries.SHAPES.values())
def test_every_query_is_run_on_a_graph_of_the_stated_size(shape):
    graph = trace(shape, TensorType("float32", [4]), 40)
    assert len(graph.nodes()) == 40
    queries = graph_queries.queries(graph)
    public = {
        name
        for name, member in vars(ModelGraph).items()
        if getattr(member, "__module__", "").startswith("stagec.graph.queries")
    }
    assert public - queries.keys() == {"topological_generations"}
    for run in queries.values():
        run()

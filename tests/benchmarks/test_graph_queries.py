"""The benchmark of graph queries, on small graphs."""

import pytest

from benchmarks import graph_queries
from stagec import TensorType
from stagec.graph import trace
from stagec.graph.queries import Queries


@pytest.mark.parametrize("shape", graph_queries.SHAPES.values())
def test_every_query_is_run_on_a_graph_of_the_stated_size(shape):
    graph = trace(shape, TensorType("float32", [4]), 40)
    assert len(graph.nodes()) == 40
    queries = graph_queries.queries(graph)
    public = {name for name in dir(Queries) if not name.startswith("_")}
    assert public - queries.keys() == {"topological_generations"}
    for run in queries.values():
        run()

"""What every query does with bad arguments, and with callables that misbehave."""

import pytest

from stagec.errors import InvalidTypeError
from stagec.graph import FailedPreconditionError, InvalidArgumentError, OpCode, Pattern
from tests.graph.querying import ends, ladder

PAIRS = [
    "all_simple_edge_paths", "all_simple_paths", "between", "count_paths", "has_path", "region",
    "shortest_path", "would_create_cycle",
]  # fmt: skip
SETS = [
    "consumer_cone", "is_convex", "lowest_common_ancestors", "merge_point", "min_value_cut",
    "producer_cone",
]  # fmt: skip


def queries_of(graph, node):
    x = graph.node("x")
    yield from (lambda q=q: getattr(graph, q)(node) for q in ("walk", "ancestors", "descendants"))
    yield from (lambda q=q: getattr(graph, q)(x, node) for q in PAIRS)
    yield from (lambda q=q: getattr(graph, q)(node, x) for q in PAIRS)
    yield from (lambda q=q: getattr(graph, q)([x, node]) for q in SETS)
    yield from (lambda q=q: getattr(graph, q)(node, bool) for q in ("visit", "find_paths_to"))
    yield lambda: graph.has_path(x, x, avoid=[node])
    yield lambda: graph.min_value_cut(after=[node])


def test_a_view_must_be_a_live_node_of_the_graph():
    graph = ladder(1)
    foreign, stale = graph.copy().node("x"), graph.node("Tanh_0")
    graph.rename_node(stale, "renamed")
    for node, error, reason in [
        (foreign, InvalidArgumentError, "another graph"),
        (stale, InvalidArgumentError, "no longer"),
        ("x", InvalidTypeError, "a Node is needed"),
    ]:
        for query in queries_of(graph, node):
            with pytest.raises(error, match=reason):
                query()
    assert graph.edges_between(foreign, graph.node("Add_1")) == []
    with pytest.raises(InvalidArgumentError, match="no longer"):
        graph.edges_between(foreign, stale)
    with pytest.raises(InvalidArgumentError, match="no longer"):
        graph.is_topological_order([foreign, stale])


def callers(graph, function):
    x, last = ends(graph)
    return [
        lambda: graph.walk(x, stop_at=function),
        lambda: graph.ancestors(last, edge_filter=function),
        lambda: graph.visit(x, function),
        lambda: graph.find_paths_to(x, function),
        lambda: graph.all_simple_paths(x, last, edge_filter=function),
        lambda: graph.shortest_path(x, last, edge_cost=function),
        lambda: graph.critical_path(function),
        lambda: graph.critical_path(edge_cost=function),
        lambda: graph.find_nodes(function),
        lambda: graph.find_pattern(Pattern.chain(function)),
        lambda: graph.find_pattern(Pattern.chain(OpCode.Tanh, function)),
    ]


@pytest.mark.parametrize("kind", [KeyError, TypeError, StopIteration])
def test_the_exception_of_a_callable_comes_through(kind):
    graph, error = ladder(1), kind("mine")

    def fail(item):
        raise error

    for query in callers(graph, fail):
        with pytest.raises(kind) as caught:
            query()
        assert caught.value is error
    graph.rename_output("output_0", "y")


def test_a_callable_may_query_but_not_edit():
    graph = ladder(1)
    assert graph.find_nodes(lambda node: not graph.ancestors(node)) == [graph.node("x")]
    for query in callers(graph, lambda item: graph.rename_output("output_0", "y")):
        with pytest.raises(FailedPreconditionError, match="in flight"):
            query()


def test_arguments_of_the_wrong_type():
    graph = ladder(1)
    x, last = ends(graph)
    for query in [
        *callers(graph, "text"),
        lambda: graph.walk(x, direction="forward"),
        lambda: graph.walk(x, max_depth=1.5),
        lambda: graph.has_path(x, last, cutoff=True),
        lambda: graph.producer_cone(x),
        lambda: graph.is_topological_order(None),
        lambda: graph.critical_path(lambda node: "1"),
        lambda: graph.topological_order(0),
        lambda: graph.random_topological_order(None),
        lambda: graph.find_nodes(),
        lambda: graph.find_nodes_by_name(b"x"),
        lambda: graph.find_nodes_by_name("x", "whole"),
        lambda: graph.find_pattern([OpCode.Add]),
    ]:
        with pytest.raises(InvalidTypeError):
            query()


def test_arguments_out_of_range():
    graph = ladder(1)
    x, last = ends(graph)
    for query in [
        lambda: graph.walk(x, max_depth=-1),
        lambda: graph.walk(x, max_nodes=-1),
        lambda: graph.count_paths(x, last, cutoff=-1),
        lambda: graph.all_simple_paths(x, last, limit=-1),
        lambda: graph.random_topological_order(-1),
        lambda: graph.random_topological_order(2**64),
        lambda: graph.merge_point([]),
        lambda: graph.lowest_common_ancestors([]),
    ]:
        with pytest.raises(InvalidArgumentError, match=r"at least|from 0 to"):
            query()

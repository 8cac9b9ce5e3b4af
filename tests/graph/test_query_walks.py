"""Walks, cones and the other queries of reachability, against networkx."""

import itertools
import random

import networkx as nx
import pytest

from stagec import functional as F
from stagec.graph import (
    InvalidArgumentError,
    ModelGraph,
    OpCode,
    VisitAction,
    WalkDirection,
    trace,
)
from tests.graph.editing import VECTOR
from tests.graph.querying import ends, in_order, ladder, names, once, oracle, random_graph, seeds


@seeds
def test_a_walk_is_breadth_first_within_its_bounds(seed):
    graph, rng = random_graph(seed), random.Random(seed)
    for start, direction in itertools.product(graph.nodes(), WalkDirection):
        is_forward = direction is WalkDirection.Forward
        stops, cut = rng.sample(graph.nodes(), 2), rng.sample(graph.edges(), 2)
        depth = rng.choice([None, None, 0, 1, 2])
        allowed = nx.DiGraph()
        allowed.add_node(start)
        for node in set(graph.nodes()) - set(stops):
            edges = node.out_edges() if is_forward else node.in_edges()
            allowed.add_edges_from((node, e[2 * is_forward]) for e in edges if e not in cut)
        expected = [start, *(dst for _, dst in nx.bfs_edges(allowed, start, depth_limit=depth))]
        bounds = {
            "max_depth": depth,
            "stop_at": stops.__contains__,
            "edge_filter": lambda edge, cut=cut: edge not in cut,
        }
        assert graph.walk(start, direction=direction, **bounds) == expected
        relatives = graph.descendants if is_forward else graph.ancestors
        assert relatives(start, max_nodes=len(expected), **bounds) == expected[1:]
        with pytest.raises(InvalidArgumentError, match=f"max_nodes={len(expected) - 1}"):
            relatives(start, max_nodes=len(expected) - 1, **bounds)


def test_a_visitor_steers_the_walk():
    graph = trace(lambda x: (F.exp(F.relu(x)), F.sin(F.tanh(x))), VECTOR)

    def shown(answers, **bounds):
        seen = []
        visitor = once(lambda node: seen.append(node.op_code.name) or answers.get(seen[-1]))
        assert graph.visit(graph.node("x"), visitor, **bounds) is None
        return seen

    assert shown({"Relu": VisitAction.Continue}) == ["Input", "Relu", "Tanh", "Exp", "Sin"]
    assert shown({"Relu": VisitAction.Prune}) == ["Input", "Relu", "Tanh", "Sin"]
    assert shown({"Relu": VisitAction.Stop}, max_nodes=2) == ["Input", "Relu"]
    with pytest.raises(TypeError, match="VisitAction or None, not False"):
        shown({"Relu": False})


def test_a_walk_can_skip_the_shape_lane():
    graph = trace(lambda x: F.relu(x) + F.tanh(x), VECTOR)
    x, relu, tanh, add = graph.nodes()
    assert graph.ancestors(add, skip_shape_lane=True) == [relu, tanh, x]
    graph._store.shape_lane = frozenset([relu.output()._record])
    assert graph.ancestors(add, skip_shape_lane=True) == [tanh, x]
    assert graph.descendants(relu, skip_shape_lane=True) == []
    assert graph.descendants(relu) == [add]


@seeds
def test_pairs_of_nodes(seed):
    graph = random_graph(seed)
    edges, reference = graph.edges(), oracle(graph)
    below = {node: nx.descendants(reference, node) | {node} for node in reference}
    for src, dst in random.Random(seed).sample(list(itertools.product(below, below)), 80):
        assert graph.edges_between(src, dst) == [e for e in edges if (e.src, e.dst) == (src, dst)]
        assert graph.would_create_cycle(src, dst) is (src in below[dst])
        assert graph.between(src, dst) == in_order(
            graph, {n for n in below[src] if dst in below[n]}
        )


@seeds
def test_sets_of_nodes(seed):
    graph, rng = random_graph(seed), random.Random(seed)
    reference = oracle(graph)
    for _ in range(15):
        nodes = rng.choices(graph.nodes(), k=rng.randint(1, 4))
        above = [nx.ancestors(reference, node) for node in nodes]
        producers = set().union(*above)
        consumers = set().union(*(nx.descendants(reference, node) for node in nodes))
        assert graph.producer_cone(nodes) == in_order(graph, producers)
        assert graph.consumer_cone(nodes) == in_order(graph, consumers)
        assert graph.is_convex(nodes) is (producers & consumers <= set(nodes))
        common = set.intersection(*(a | {node} for a, node in zip(above, nodes, strict=True)))
        lowest = {node for node in common if not nx.descendants(reference, node) & common}
        assert graph.lowest_common_ancestors(nodes) == in_order(graph, lowest)


@seeds
def test_components_and_the_networkx_form(seed):
    graph = random_graph(seed)
    groups = sorted(sorted(names(group)) for group in nx.weakly_connected_components(oracle(graph)))
    assert [names(group) for group in graph.weakly_connected_components()] == groups
    exported = graph.to_networkx()
    assert isinstance(exported, nx.MultiDiGraph)
    data = [(node, {"op_code": node.op_code, "kind": node.kind}) for node in graph.nodes()]
    assert list(exported.nodes(data=True)) == data
    keyed = {(e.src, e.dst, (e.src_port, e.dst_port)) for e in graph.edges()}
    assert set(exported.edges(keys=True)) == keyed
    assert graph.find_cycle() == []


def test_a_cycle_is_found_in_a_damaged_graph():
    graph = trace(lambda x: F.exp(F.tanh(F.relu(x))), VECTOR)
    _, relu, tanh, _ = graph.nodes()
    graph.rename_output("output_0", "y")
    relu._record.inputs = tanh._record.outputs
    assert graph.find_cycle() == [(relu, 0, tanh, 0), (tanh, 0, relu, 0)]


def test_an_empty_graph():
    graph = ModelGraph()
    assert graph.layers() == graph.split_points() == graph.weakly_connected_components() == []
    assert graph.random_topological_order(0) == graph.producer_cone([]) == []
    assert graph.dominators() == graph.post_dominators() == graph.depths() == {}
    assert graph.is_convex([]) and graph.is_topological_order([])
    assert not graph.critical_path() and graph.min_value_cut().bytes == 0


def test_queries_follow_edits():
    graph = ladder(1)
    x, tanh, add = graph.nodes()
    assert graph.count_paths(x, add) == 2
    relu = graph.add_node(OpCode.Relu, [x.output()])
    graph.set_input(tanh, 0, relu.output())
    assert graph.critical_path().nodes == graph.between(x, add) == [x, relu, tanh, add]
    assert graph.would_create_cycle(add, relu)


def test_no_query_recurses():
    graph = ladder(1500)
    first, last = ends(graph)
    assert len(graph.descendants(first)) == len(graph.critical_path().edges) == 3000
    assert len(graph.region(first, last)) == len(graph.layers()) == 3001
    assert len(next(graph.all_simple_paths(first, last, limit=1))) == 1501
    assert graph.shortest_path(first, last, edge_cost=lambda edge: 1).cost == 1500
    assert len(graph.split_points()) == 1501
    assert graph.min_value_cut(after=[last]).before == [first]

"""Listed, counted, shortest and critical paths, against networkx and brute force."""

import math
import random

import networkx as nx
import pytest

from stagec import functional as F
from stagec.graph import MAX_PATHS_WITHOUT_LIMIT, InvalidArgumentError, OpCode, trace
from tests.graph.editing import VECTOR
from tests.graph.querying import ends, ladder, once, oracle, random_graph, seeds


def edge_paths(node, is_end, cutoff=None, avoid=(), edge_filter=lambda edge: True):
    """Every path, depth-first, by plain recursion."""
    if node in avoid or is_end(node):
        return [] if node in avoid else [[]]
    edges = [] if cutoff == 0 else filter(edge_filter, node.out_edges())
    bounds = cutoff and cutoff - 1, avoid, edge_filter
    return [[edge, *rest] for edge in edges for rest in edge_paths(edge.dst, is_end, *bounds)]


def node_paths(start, paths):
    return [list(p) for p in dict.fromkeys((start, *(e.dst for e in path)) for path in paths)]


def searches(seed):
    graph, rng = random_graph(seed, 16), random.Random(seed)
    for _ in range(10):
        src = rng.choice(graph.nodes()[:6])
        dst = rng.choice([*graph.descendants(src)[-4:], rng.choice(graph.nodes())])
        cut = rng.sample(graph.edges(), rng.randrange(3))
        bounds = {
            "cutoff": rng.choice([None, None, *range(7)]),
            "avoid": rng.sample(graph.nodes(), rng.randrange(2)),
            "edge_filter": lambda edge, cut=cut: edge not in cut,
        }
        yield graph, src, dst, bounds


@seeds
def test_paths_are_listed_and_counted(seed):
    for graph, src, dst, bounds in searches(seed):
        by_edge = edge_paths(src, dst.__eq__, **bounds)
        by_node = node_paths(src, by_edge)
        assert list(graph.all_simple_edge_paths(src, dst, **bounds)) == by_edge
        assert list(graph.all_simple_paths(src, dst, **bounds)) == by_node
        assert list(graph.all_simple_paths(src, dst, limit=2, **bounds)) == by_node[:2]
        assert graph.count_paths(src, dst, **bounds) == len(by_node)
        assert graph.has_path(src, dst, **bounds) is bool(by_node)
        unbounded = nx.all_simple_paths(nx.DiGraph(oracle(graph)), src, dst)
        assert list(graph.all_simple_paths(src, dst)) == list(unbounded)


@seeds
def test_paths_end_at_the_first_target(seed):
    for graph, src, dst, bounds in searches(seed):
        is_target = {dst, *graph.find_nodes(OpCode.Add)}.__contains__
        expected = node_paths(src, edge_paths(src, is_target, **bounds))
        bounds["edge_filter"] = once(bounds["edge_filter"])
        assert list(graph.find_paths_to(src, once(is_target), **bounds)) == expected


@seeds
def test_shortest_paths(seed):
    rng = random.Random(seed)
    for graph, src, dst, bounds in searches(seed):
        costs = {edge: rng.choice([0, 0, 1, 2, 9]) for edge in graph.edges()}
        paths = edge_paths(src, dst.__eq__, **bounds)
        fewest = graph.shortest_path(src, dst, **bounds)
        cheapest = graph.shortest_path(src, dst, edge_cost=once(costs.get), **bounds)
        if not paths:
            assert fewest == cheapest.nodes == cheapest.edges == []
            assert not cheapest and cheapest.cost == math.inf
            continue
        assert fewest in node_paths(src, paths) and len(fewest) - 1 == min(map(len, paths))
        assert cheapest.edges in paths and [cheapest.nodes] == node_paths(src, [cheapest.edges])
        assert cheapest.cost == sum(map(costs.get, cheapest.edges))
        best = min((sum(map(costs.get, path)), len(path)) for path in paths)
        assert (cheapest.cost, len(cheapest.edges)) == best


@seeds
def test_the_critical_path(seed):
    graph, rng = random_graph(seed), random.Random(seed)
    costs = {item: rng.randint(-3, 3) for item in [*graph.nodes(), *graph.edges()]}

    def score(start, edges):
        return costs[start] + sum(costs[e] + costs[e.dst] for e in edges), len(edges)

    best = max(
        score(src, path)
        for src in graph.nodes()
        for dst in graph.walk(src)
        for path in edge_paths(src, dst.__eq__)
    )
    path = graph.critical_path(once(costs.get), once(costs.get))
    assert (path.cost, len(path.edges)) == score(path.nodes[0], path.edges) == best
    assert [(e.src, e.dst) for e in path.edges] == list(nx.utils.pairwise(path.nodes))
    longest = graph.critical_path()
    assert (longest.cost, len(longest.edges)) == (0, nx.dag_longest_path_length(oracle(graph)))


def test_a_tie_goes_to_the_critical_path_that_is_found_first():
    graph = trace(lambda x: (F.tanh(x) + F.relu(x), F.exp(F.sin(x))), VECTOR)
    assert [node.op_code.name for node in graph.critical_path().nodes] == ["Input", "Tanh", "Add"]


def test_a_count_is_exact_up_to_64_bits():
    graph = ladder(64)
    first, last = ends(graph)
    assert graph.count_paths(first, graph.nodes()[-3]) == 2**63
    assert graph.count_paths(first, last, cutoff=127) == 2**64 - 1
    assert graph.count_paths(first, last, cutoff=66) == 1 + 64 + math.comb(64, 2)
    with pytest.raises(InvalidArgumentError, match=r"more than 2\*\*64 - 1"):
        graph.count_paths(first, last)


def test_too_many_paths_are_refused_at_the_call():
    graph = ladder(MAX_PATHS_WITHOUT_LIMIT.bit_length())
    first, last = ends(graph)
    for search, goal in [
        (graph.all_simple_paths, last),
        (graph.all_simple_edge_paths, last),
        (graph.find_paths_to, last.__eq__),
    ]:
        with pytest.raises(InvalidArgumentError, match="pass a limit"):
            search(first, goal)
        assert len(list(search(first, goal, limit=5))) == 5
        assert list(search(first, goal, limit=0)) == []
        assert next(search(first, goal, limit=2**70))
    assert next(graph.all_simple_paths(first, graph.nodes()[-3]))


def test_no_search_enters_a_dead_end():
    graph = ladder(200)
    first, last = ends(graph)
    aside = graph.add_node(OpCode.Tanh, [first.output()])
    assert list(graph.all_simple_paths(first, aside)) == [[first, aside]]
    assert list(graph.find_paths_to(first, lambda node: False)) == []
    assert len(list(graph.all_simple_edge_paths(first, last, cutoff=201))) == 201


def test_listed_paths_are_those_of_the_graph_at_the_call():
    graph = ladder(1)
    x, tanh, add = graph.nodes()
    paths = graph.all_simple_paths(x, add)
    graph.bypass_node(tanh)
    assert list(paths) == [[x, add], [x, tanh, add]]


@pytest.mark.parametrize("cost", [math.nan, math.inf, -math.inf, 10**400])
def test_a_cost_must_be_finite(cost):
    graph = ladder(1)
    with pytest.raises(InvalidArgumentError, match="cost of <Node 'x'"):
        graph.critical_path(node_cost=lambda node: cost)
    with pytest.raises(InvalidArgumentError, match="cost of <Edge 'x':0 -> 'Tanh_0'"):
        graph.critical_path(edge_cost=lambda edge: cost)
    with pytest.raises(InvalidArgumentError, match="cost of <Edge 'x'"):
        graph.shortest_path(*ends(graph), edge_cost=lambda edge: cost)


def test_a_shortest_path_takes_no_negative_cost():
    graph = ladder(1)
    with pytest.raises(InvalidArgumentError, match="at least 0, not -1"):
        graph.shortest_path(*ends(graph), edge_cost=lambda edge: -1)

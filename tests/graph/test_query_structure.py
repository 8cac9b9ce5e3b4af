"""Dominators, cuts, layers and orders, against networkx and brute force."""

import itertools
import random
import re

import networkx as nx
import pytest

from stagec import BufferType, TensorType
from stagec import functional as F
from stagec.graph import InvalidArgumentError, OpCode, TopologicalOrder, UnsupportedError, trace
from stagec.graph.queries.cuts import FlowNetwork
from stagec.graph.queries.orders import split_mix
from tests.graph.editing import VECTOR
from tests.graph.querying import in_order, input_nodes, ladder, names, oracle, random_graph, seeds

VIEWS = {OpCode.Reshape, OpCode.Permute, OpCode.Broadcast, OpCode.Slice}


def with_terminals(graph):
    result = nx.DiGraph(oracle(graph))
    result.add_edges_from(("in", node) for node in input_nodes(graph))
    result.add_edges_from((value.producer, "out") for value in graph.output_values())
    return result


def lineage(parents, node):
    """`node` and all that dominate it, nearest first."""
    if node not in parents or isinstance(node, str):
        return []
    return [node, *lineage(parents, parents[node])]


@seeds
def test_dominators_and_what_follows_from_them(seed):
    graph, rng = random_graph(seed, 30), random.Random(seed)
    nodes, reference = graph.nodes(), with_terminals(graph)
    before = nx.immediate_dominators(reference, "in")
    after = nx.immediate_dominators(reference.reverse(), "out")
    for found, parents in (graph.dominators(), before), (graph.post_dominators(), after):
        pairs = [(n, lineage(parents, n)[:2][-1]) for n in nodes if n in parents]
        assert list(found.items()) == pairs
    assert graph.split_points() == lineage(before, before.get("out"))[::-1]

    above, below = ({n: lineage(parents, n) for n in nodes} for parents in (before, after))
    for exit in nodes:
        assert graph.region(exit, exit) == [exit]
        entry = rng.choice([*above[exit][1:3], rng.choice(nodes)])
        if entry in above[exit] and exit in below[entry]:
            inside = [node for node in nodes if entry in above[node] and exit in below[node]]
            assert graph.region(entry, exit) == inside
        elif entry != exit:
            fault = "not post-dominate" if entry in above[exit] else "not dominate"
            with pytest.raises(InvalidArgumentError, match=fault):
                graph.region(entry, exit)
        chains = [below[node] for node in (entry, exit) if below[node]]
        shared = (node for node in nodes if chains and all(node in chain for chain in chains))
        assert graph.merge_point([entry, exit]) == next(shared, None)


def test_dominators_that_lie_far_up_a_deep_tree():
    def model(x):
        trunk = list(itertools.accumulate(range(40), lambda y, _: F.tanh(y), initial=x))
        branch = list(itertools.accumulate(range(25), lambda y, _: F.relu(y), initial=trunk[9]))
        return [a + b for a in trunk[::3] for b in branch[::4]]

    graph = trace(model, VECTOR)
    parents = nx.immediate_dominators(oracle(graph), x := graph.node("x"))
    assert graph.dominators() == parents | {x: x}


def buffer_pairs(graph):
    buffer = graph.nodes()[0].output()
    pairs = itertools.combinations(buffer.consumers, 2)
    return [pair for pair in pairs if any(node.op_code is OpCode.BufferStore for node in pair)]


def crossing(graph, side):
    values = [v for node in in_order(graph, side) for v in node.outputs if not v.is_state_buffer]
    return [v for v in values if v.is_graph_output or not side.issuperset(v.consumers)]


def bytes_of(values):
    def base(value):
        is_view = value.producer and value.producer.op_code in VIEWS
        return base(value.producer.input()) if is_view else value

    return sum(value.type.nbytes for value in set(map(base, values)) if not value.is_constant)


@seeds
def test_the_cheapest_cut_is_that_of_brute_force(seed):
    graph, rng = random_graph(seed, 8), random.Random(seed)
    sides, pairs = [frozenset(input_nodes(graph))], buffer_pairs(graph)
    for node in graph.nodes()[len(sides[0]) :]:
        needed = {*node.predecessors(), *(first for first, second in pairs if second == node)}
        sides += [side | {node} for side in sides if needed <= side]
    costs = {side: bytes_of(crossing(graph, side)) for side in sides}
    for _ in range(12):
        before, after = (rng.sample(graph.nodes(), rng.randrange(3)) for _ in range(2))
        valid = [side for side in sides if side.issuperset(before) and side.isdisjoint(after)]
        if not valid:
            with pytest.raises(InvalidArgumentError, match="|".join(map(re.escape, names(after)))):
                graph.min_value_cut(before, after)
            continue
        best = min(valid, key=lambda side: (costs[side], len(side)))
        cut = graph.min_value_cut(before, after)
        assert (cut.bytes, cut.before) == (costs[best], in_order(graph, best))
        assert cut.values == crossing(graph, best)
        assert cut.after == [node for node in graph.nodes() if node not in best]


@seeds
def test_a_network_has_the_cut_that_networkx_finds(seed):
    rng, network, reverse = random.Random(seed), FlowNetwork(28), nx.DiGraph()
    reverse.add_nodes_from(range(30))
    for tail, head in rng.sample(list(itertools.permutations(range(30), 2)), 160):
        network.add_arc(tail, head, capacity := rng.randrange(9))
        reverse.add_edge(head, tail, capacity=capacity)
    size, (_, side) = nx.minimum_cut(reverse, network.sink, network.source)
    assert network.minimum_cut() == (size, side)


def test_a_cut_says_why_it_cannot_be_made():
    graph = ladder(1)
    x, tanh, add = graph.nodes()
    for before, after, reason in [
        ([], [x], "'x', a node of after, is a graph input"),
        ([tanh], [tanh], "'Tanh_0', a node of after, is in before"),
        ([add], [tanh], "'Tanh_0', a node of after, feeds 'Add_1'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=reason):
            graph.min_value_cut(before, after)
    with pytest.raises(UnsupportedError, match="dynamic"):
        trace(F.relu, TensorType("float32", ["n"])).min_value_cut()


def test_a_cut_keeps_the_order_of_a_buffer():
    def model(buffer, x):
        buffer[...] = x
        return buffer[...]

    graph = trace(model, BufferType("float32", [4]), VECTOR)
    *_, store, load = graph.nodes()
    assert graph.min_value_cut().after == [load] and graph.min_value_cut().values == []
    with pytest.raises(InvalidArgumentError, match="state buffer"):
        graph.min_value_cut([load], [store])


@seeds
def test_layers_and_orders(seed):
    graph, rng = random_graph(seed), random.Random(seed)
    nodes, reference = graph.nodes(), oracle(graph)
    layers = [in_order(graph, layer) for layer in nx.topological_generations(reference)]
    assert graph.layers() == graph.topological_generations() == layers
    depths = {node: depth for depth, layer in enumerate(layers) for node in layer}
    assert list(graph.depths().items()) == [(node, depths[node]) for node in nodes]

    reference.add_edges_from(buffer_pairs(graph))
    by_name = nx.lexicographical_topological_sort(reference, key=lambda node: node.name)
    assert graph.topological_order(TopologicalOrder.Lexicographic) == list(by_name)
    assert graph.topological_order() == nodes
    orders = map(graph.topological_order, TopologicalOrder)
    for order in [*orders, *map(graph.random_topological_order, [0, 1, 2**64 - 1])]:
        assert len(order) == len(nodes) and graph.is_topological_order(order)
        assert all(order.index(src) < order.index(dst) for src, dst in reference.edges())
        order.insert(rng.randrange(len(order)), order.pop(rng.randrange(len(order))))
        is_valid = all(order.index(edge.src) < order.index(edge.dst) for edge in graph.edges())
        assert graph.is_topological_order(order) is is_valid
    for wrong in nodes[:-1], [*nodes, nodes[-1]], [*nodes[:-1], nodes[-2]], graph.copy().nodes():
        assert not graph.is_topological_order(wrong)


def test_each_kind_of_order_breaks_ties_in_its_way():
    graph = trace(lambda x: (F.exp(F.tanh(x)), F.sin(F.relu(x))), VECTOR)

    def initials(order):
        return "".join(name[0] for name in names(order))

    found = {kind.name: initials(graph.topological_order(kind)) for kind in TopologicalOrder}
    assert found == {
        "Deterministic": "xTERS",
        "Lexicographic": "xRSTE",
        "BreadthFirst": "xTRES",
        "DepthFirst": "xTERS",
    }
    drawn = [initials(graph.random_topological_order(seed)) for seed in range(60)]
    assert len(set(drawn)) == 6
    assert drawn == [initials(graph.copy().random_topological_order(seed)) for seed in range(60)]


def test_the_generator_is_splitmix64():
    draws = itertools.islice(split_mix(0), 3)
    assert list(draws) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]

"""Seeded random graphs for the tests of queries, and their oracles' view of them."""

import functools
import random

import networkx as nx
import pytest

from stagec import BufferType, TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import NodeKind, trace
from tests.graph.editing import VECTOR

seeds = pytest.mark.parametrize("seed", range(24))


@as_subgraph
def sum_and_product(a, b):
    return a + b, a * b


def _step(rng, a, b, buffer):
    """New vectors, by way of tensors of other sizes, views, constants, calls or the buffer."""
    weight = F.constant_external("w", VECTOR)
    return rng.choice([
        lambda: [F.tanh(a)],
        lambda: [F.relu(a)],
        lambda: [a + b],
        lambda: [a * b],
        lambda: [a * a],
        lambda: [a + weight],
        lambda: [F.tanh(weight)],
        lambda: [weight[::-1]],
        lambda: [a[::-1]],
        lambda: [F.concat([a, b, a])[2:6]],
        lambda: [F.broadcast_to(F.max(a, keepdims=True), [4])],
        lambda: list(sum_and_product(a, b)),
        lambda: [buffer[...]],
        lambda: F.buffer_store(buffer, a) or [],
    ])()  # fmt: skip


@functools.cache
def random_graph(seed, steps=12):
    """It has several inputs and outputs, and nodes that no input or output reaches."""
    rng = random.Random(seed)

    def model(buffer, *inputs):
        values = list(inputs)
        for _ in range(steps):
            values += _step(rng, rng.choice(values[-3:]), rng.choice(values), buffer)
        return [values[-1], *rng.choices(values, k=rng.randrange(3))]

    graph = trace(model, BufferType("float32", [4]), *[VECTOR] * rng.randint(1, 2))
    for node in rng.sample(graph.nodes(), 3):
        if node.kind is NodeKind.Operator:
            graph.rename_node(node, f"{rng.choice('Az')}{node.name}")
    return graph


def oracle(graph, accepts=lambda edge: True):
    """The graph for networkx, built from its views alone, with `Edge`s as keys."""
    result = nx.MultiDiGraph()
    result.add_nodes_from(graph.nodes())
    for node in graph.nodes():
        result.add_edges_from((e.src, e.dst, e, {}) for e in node.out_edges() if accepts(e))
    return result


def input_nodes(graph):
    return [graph.node(name) for name in graph.input_names()]


def in_order(graph, nodes):
    return [node for node in graph.nodes() if node in nodes]


def names(nodes):
    return [node and node.name for node in nodes]


def ladder(rungs):
    """Each rung doubles the paths from the first node to the last."""

    def model(x):
        for _ in range(rungs):
            x = x + F.tanh(x)
        return x

    return trace(model, TensorType("float32", [4]))


def ends(graph):
    nodes = graph.nodes()
    return nodes[0], nodes[-1]


def once(function):
    """`function`, which fails if it is asked the same thing twice."""
    seen = set()

    def checked(item):
        assert item not in seen
        seen.add(item)
        return function(item)

    return checked

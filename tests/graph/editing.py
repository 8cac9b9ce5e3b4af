"""What the tests of edits share."""

from contextlib import contextmanager

import numpy as np
import pytest

from stagec import StagecError, TensorType
from stagec.graph import InvalidArgumentError
from tests.reference import interpret

VECTOR = TensorType("float32", [4])
X = np.array([-1.5, -0.25, 0.5, 2.0], np.float32)


def results(graph, *arrays):
    """What the graph computes now, by the reference interpreter. Its MLIR must verify."""
    staged = graph.staged()
    assert staged.module.operation.verify()
    assert_consistent(graph)
    constants = graph.constants()
    return interpret(staged._program, arrays, {n: constants[n].to_numpy() for n in staged.weights})


def compiled(graph):
    return graph.staged().compile(graph.constants())


def codes(graph):
    return [node.op_code.name for node in graph.nodes()]


def assert_consistent(graph):
    """The order is topological, and the edges agree from both of their ends."""
    nodes, edges = graph.nodes(), graph.edges()
    positions = {node: position for position, node in enumerate(nodes)}
    assert all(positions[edge.src] < positions[edge.dst] for edge in edges)
    assert set(edges) == {edge for node in nodes for edge in node.in_edges()}
    by_name = sorted(nodes, key=lambda node: node.name)
    assert edges == [edge for node in by_name for edge in node.out_edges()]
    assert all(graph.node(node.name) == node for node in nodes)


def state(graph):
    """All that can be seen of a graph, its views included."""
    ports = [(node, node.inputs, node.outputs) for node in graph.nodes()]
    names = list(graph.constants()), graph.inputs(), graph.outputs(), graph.output_values()
    return ports, graph.edges(), names, graph.staged()._program.entry.digest


@contextmanager
def refused(graph, match, error=InvalidArgumentError, code_name=None):
    """The block must raise `error`, and leave `graph` as it was."""
    before = state(graph)
    with pytest.raises(error, match=match) as caught:
        yield
    assert isinstance(caught.value, StagecError)
    if error is InvalidArgumentError:
        assert caught.value.code_name == (code_name or "INVALID_ARGUMENT")
    assert state(graph) == before

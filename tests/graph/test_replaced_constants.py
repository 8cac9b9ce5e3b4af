"""A graph lets go of the constants that edits have replaced."""

import numpy as np
import pytest

from stagec.graph import OpCode, Transform, trace

X = np.ones(1 << 18, np.float32)


def test_replacing_a_constant_again_and_again_holds_level_memory():
    graph = trace(lambda x: x + X, X)
    (node,) = graph.find_nodes(OpCode.Add)
    unread = graph.add_constant(X * -1)
    for step in range(40):
        graph.set_constant_input(node, 1, X * step)
    assert len(graph._program.snapshots) < 10
    assert unread.tensor[0].item() == -1
    graph.finalize()
    assert graph.run([X])[0][0].item() == 40


def test_a_failed_transform_gets_its_constants_back():
    graph = trace(lambda x: x + X, X)

    def replace_and_fail(graph):
        for step in range(10):
            graph.set_constant_input(graph.find_nodes(OpCode.Add)[0], 1, X * step)
        raise KeyError("no")

    with pytest.raises(KeyError):
        graph.optimize([Transform(replace_and_fail)])
    graph.finalize()
    assert graph.run([X])[0][0].item() == 2

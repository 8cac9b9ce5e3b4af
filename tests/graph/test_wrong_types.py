"""An argument of the wrong type raises a `TypeError` that names it, and changes nothing."""

import pytest

from stagec import functional as F
from stagec.graph import ModelGraph, OpCode, Pattern, TensorSpec, Transform, trace
from tests.graph.editing import VECTOR, refused

REQUESTS = {
    "staged must be a StagedGraph": lambda graph: ModelGraph.from_staged(graph),
    "code must be an OpCode": lambda graph: graph.add_node("Relu", []),
    "inputs must be a sequence of Values": lambda graph: graph.add_node(OpCode.Relu, "x"),
    "attributes must be a mapping": lambda graph: graph.add_node(OpCode.Relu, [], [1]),
    "a name must be a str": lambda graph: graph.rename_input("x", 1),
    "fn must be callable": lambda graph: graph.insert(None, []),
    "fn must return a Tensor": lambda graph: graph.insert(lambda: [1], []),
    "takes a ModelGraph": lambda graph: graph.merge(F.relu),
    "transforms must be a sequence": lambda graph: graph.optimize(Transform(print)),
    "wrap a function": lambda graph: graph.optimize([print]),
    "after holds transforms": lambda graph: Transform(print, after=[1]),
    "the shape of 'x' must be a sequence": lambda graph: graph.validate_shapes([4]),
    "dims must be a sequence": lambda graph: TensorSpec("x", "float32", 4),
    "must be one of WalkDirection": lambda graph: graph.walk(graph.node("x"), direction=0),
    "optional must be a sequence": lambda graph: Pattern.chain(None, optional=0),
    "takes one predicate": lambda graph: Pattern().add_node(bool, bool),
    "one OpCode or several": lambda graph: Pattern().add_node(["Relu"]),
}


@pytest.mark.parametrize("message", REQUESTS)
def test_the_error_names_the_argument(message):
    graph = trace(lambda x: F.relu(x), VECTOR)
    with refused(graph, message, TypeError):
        REQUESTS[message](graph)

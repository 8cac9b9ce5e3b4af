"""Shared bodies, control flow, and small forms of the example models."""

import numpy as np
import pytest

from stagec import functional as F
from tests.dialect.programs import shared_bodies
from tests.helpers import sample
from tests.onnx.exporting import check_export, check_graph, model_graph_of
from tests.onnx.small_models import gpt2, llama, minilm, nested_control_flow, resnet


def calls(nodes):
    return [node.op_type for node in nodes if node.domain]


@pytest.mark.parametrize("build", [gpt2, llama, minilm, resnet])
def test_the_layers_of_a_model_are_calls_of_one_function(build):
    graph, arrays = build()
    graph.optimize()
    model = check_graph(graph, arrays)
    assert len(model.functions) == len(graph.bodies()) >= 1
    assert len(calls(model.graph.node)) > len(set(calls(model.graph.node)))
    assert set(graph.weights()) <= {tensor.name for tensor in model.graph.initializer}


def test_prefixes_and_ties_choose_the_weights_of_each_site():
    names = ["layers.0.w", "shared", "last.a.w"]
    weights = {name: sample(4, 4, seed=seed) for seed, name in enumerate(names)}
    weights["bias"] = sample(4)
    graph = model_graph_of(shared_bodies().entry, weights)
    model = check_graph(graph, [sample(3, 4), sample(3)])
    assert [function.name for function in model.functions] == ["block", "wrapper"]
    assert [node.input[1] for node in model.graph.node if node.domain] == names
    assert calls(model.functions[1].node) == ["block"]


@pytest.mark.parametrize("turns", [0, 3])
@pytest.mark.parametrize("opset_version", [11, 0])
def test_bodies_branches_and_loops_nest(turns, opset_version):
    graph, arrays = nested_control_flow()
    arrays[-1] = np.array(turns)
    model = check_graph(graph, arrays, opset_version=opset_version)
    assert [function.name for function in model.functions] == ["scale", "block"]
    assert "Loop" in [node.op_type for node in model.graph.node]
    assert "If" in [node.op_type for node in model.functions[1].node]


def test_bfloat16_passes_through_control_flow_that_lacks_it():
    def function(x):
        y = F.cond(x[0] > 0, F.relu, F.negative, x)
        return F.while_loop(lambda y: F.max(abs(y)) < 9, lambda y: y * 2, y), x[:0] * 2

    check_export(function, sample(3, dtype="bfloat16"), opset_version=13)

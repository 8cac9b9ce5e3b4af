"""Shared bodies, control flow, and small forms of the example models."""

import numpy as np
import pytest

from examples import gpt2_model, llama_model, minilm_model, resnet_model
from stagec import Dim, TensorType, nn
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import trace
from tests.dialect.programs import shared_bodies
from tests.examples.checkpoints import random_weights
from tests.helpers import sample
from tests.onnx.exporting import check_export, check_graph, model_graph_of

TOKENS = np.array([3, 1, 4, 1, 5])
COUNT = TensorType("int64", [Dim("count", min=1, max=8)])


class NoCache:
    """Holds the keys and values of one whole text, in no buffer."""

    def store(self, keys, values, start):
        self.keys, self.values = keys, values


def decoder(model):
    return trace(model, COUNT, np.array(0), [None] * 3, weights=random_weights(model))


def gpt2():
    class Block(gpt2_model.Block):
        def forward(self, x, start, cache):
            return super().forward(x, start, NoCache())

    config = gpt2_model.Config(11, 8, 8, 3, 2)
    model = gpt2_model.GPT2(config)
    model.h = nn.ModuleList(Block(config, gpt2_model.builtin_attention) for _ in model.h)
    return decoder(model), [TOKENS, np.array(0)]


def llama():
    class Block(llama_model.Block):
        def forward(self, x, start, rotation, cache):
            return super().forward(x, start, rotation, NoCache())

    config = llama_model.Config(11, 8, 12, 3, 2, 1, tie_word_embeddings=True, dtype="bfloat16")
    model = llama_model.Llama(config, all_logits=True)
    model.layers = nn.ModuleList(Block(config, False) for _ in model.layers)
    return decoder(model), [TOKENS, np.array(0)]


def minilm():
    config = minilm_model.Config(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=3,
        num_attention_heads=2,
    )
    tokens = TensorType("int64", ["batch", Dim("length", min=1, max=8)])
    model = minilm_model.MiniLM(config)
    arrays = [np.stack([TOKENS, TOKENS[::-1]]), np.tril(np.ones((2, 5), np.int64), 3)]
    return trace(model, tokens, tokens, weights=random_weights(model)), arrays


def resnet():
    config = resnet_model.Config(
        embedding_size=6, hidden_sizes=(12,), depths=(3,), id2label={"0": "cat", "1": "dog"}
    )
    model = resnet_model.ResNet(config)
    weights = {
        name: abs(w) + 0.5 if "var" in name else w for name, w in random_weights(model).items()
    }
    images = TensorType("float32", ["batch", 3, Dim("height", min=8), 12])
    return trace(model, images, weights=weights), [sample(2, 3, 17, 12)]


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


def nested_control_flow():
    """Bodies in branches and loops, with weights, and with a dim that no operand of theirs has."""

    def function(x, other, turns):
        def scale(x):
            return x * F.constant_external("w", TensorType("float32", [4]), True) + other.shape[0]

        def block(x):
            first, second = (as_subgraph(scale, prefix=prefix) for prefix in ("a.", "b."))
            return F.cond(F.sum(x) > 0, lambda x: -first(x), lambda x: x, second(x)), x

        def step(state):
            return state[0] + 1, as_subgraph(block, prefix="loop.")(state[1])[0]

        y, same = as_subgraph(block, prefix="first.")(x)
        return F.while_loop(lambda state: state[0] < turns, step, (F.asarray(0), y))[1], same

    specs = TensorType("float32", ["n", 4]), TensorType("bool", ["m"]), TensorType("int64", [])
    graph = trace(function, *specs)
    graph.bind_weights({name: sample(4, seed=seed) for seed, name in enumerate(graph.weights())})
    return graph, [sample(3, 4), np.zeros(2, bool), np.array(3)]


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

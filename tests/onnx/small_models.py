"""Graphs to export, each with arrays to run it on."""

from dataclasses import replace

import numpy as np

from examples import decoding, gpt2_model, llama_model, minilm_model, resnet_model
from stagec import Dim, TensorType, nn
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import trace
from tests.examples.checkpoints import random_weights
from tests.examples.configs import NARROW_GPT2, NARROW_LLAMA, NARROW_MINILM, RESNET
from tests.helpers import sample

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

    config = NARROW_GPT2
    model = gpt2_model.GPT2(config)
    model.h = nn.ModuleList(Block(config, decoding.builtin_attention) for _ in model.h)
    return decoder(model), [TOKENS, np.array(0)]


def llama():
    class Block(llama_model.Block):
        def forward(self, x, start, rotation, cache):
            return super().forward(x, start, rotation, NoCache())

    config = replace(NARROW_LLAMA, tie_word_embeddings=True, dtype="bfloat16")
    model = llama_model.Llama(config, all_logits=True)
    model.layers = nn.ModuleList(Block(config, False) for _ in model.layers)
    return decoder(model), [TOKENS, np.array(0)]


def minilm():
    tokens = TensorType("int64", ["batch", Dim("length", min=1, max=8)])
    model = minilm_model.MiniLM(NARROW_MINILM)
    arrays = [np.stack([TOKENS, TOKENS[::-1]]), np.tril(np.ones((2, 5), np.int64), 3)]
    return trace(model, tokens, tokens, weights=random_weights(model)), arrays


def resnet():
    config = replace(RESNET, hidden_sizes=(12,), depths=(3,))
    model = resnet_model.ResNet(config)
    weights = {
        name: abs(w) + 0.5 if "var" in name else w for name, w in random_weights(model).items()
    }
    images = TensorType("float32", ["batch", 3, Dim("height", min=8), 12])
    return trace(model, images, weights=weights), [sample(2, 3, 17, 12)]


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

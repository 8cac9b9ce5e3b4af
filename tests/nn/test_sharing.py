"""Layers that are provably alike are traced once, and no others."""

import dataclasses
import types

import numpy as np
import pytest

from stagec import DType, TensorType, WeightError, compilation, nn
from stagec import functional as F
from stagec.frontend.tracing import subgraphs
from stagec.ir.limits import MAX_MODULE_DEPTH

VECTOR = TensorType(DType.float32, [2])
settings = types.ModuleType("settings")
settings.gain = 1.0
table = {"gain": 1.0}


@pytest.fixture
def traces(monkeypatch):
    """The name of each body that gets traced."""
    names, trace_body = [], subgraphs.trace_body

    def counted(fn, name, site):
        names.append(name)
        return trace_body(fn, name, site)

    monkeypatch.setattr(subgraphs, "trace_body", counted)
    return names


@dataclasses.dataclass
class Config:
    gain: float = 1.0


def gain_of(source):
    return source.gain


class Block(nn.Module):
    offset = 0.0

    def __init__(self, config):
        super().__init__()
        self.config, self.gains = config, [1.0]
        self.inner = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    def forward(self, x):
        gain = self.config.gain * self.gains[0] * table["gain"] * gain_of(settings)
        return F.tanh(self.inner(x)) * gain + self.offset


class Stack(nn.Module):
    def __init__(self, layers, between=lambda layer: None):
        self.layers, self.between = nn.ModuleList(layers), between

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            self.between(self.layers[-1])
        return x


def test_like_layers_are_traced_once_and_keep_their_own_weights(traces):
    model = Stack([Block(Config()) for _ in range(4)])
    staged = compilation.stage(model)(VECTOR)
    assert traces == ["Block", "Linear"]
    assert list(staged.weights) == [name for name, _ in model.named_parameters()]
    random = np.random.default_rng(0)
    weights = {n: random.standard_normal(t.shape, np.float32) for n, t in staged.weights.items()}
    inlined = compilation.compile(model, weights, allow_subgraphs=False)(VECTOR)
    x = np.array([1, -2], np.float32)
    np.testing.assert_allclose(staged.compile(weights)(x), inlined(x), rtol=1e-5)


CHANGES = {
    "object": lambda patch, layer: patch.setattr(layer.config, "gain", 2.0),
    "list": lambda patch, layer: layer.gains.insert(0, 2.0),
    "global dict": lambda patch, layer: patch.setitem(table, "gain", 2.0),
    "python module": lambda patch, layer: patch.setattr(settings, "gain", 2.0),
    "class": lambda patch, layer: patch.setattr(Block, "offset", 2.0),
    "instance": lambda patch, layer: patch.setattr(layer, "offset", -0.0),
    "inner layer": lambda patch, layer: layer.inner.append(F.exp),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_sites_gives_a_second_body(change, monkeypatch):
    model = Stack([Block(Config()), Block(Config())], lambda layer: change(monkeypatch, layer))
    first, second = compilation.stage(model)(VECTOR)._program.entry.nodes
    assert first.op.body.digest != second.op.body.digest


def test_a_layer_with_an_effect_runs_at_each_site():
    class Counting(nn.Module):
        def __init__(self):
            self.calls, self.log = 0, []

        def forward(self, x):
            self.calls += 1
            return x + 1

    class Logging(Counting):
        def forward(self, x):
            self.log.append(x.shape)
            return x + 1

    layers = [Counting(), Counting(), Logging(), Logging()]
    compilation.stage(Stack(layers))(VECTOR)
    assert [(layer.calls, layer.log) for layer in layers] == [(1, [])] * 2 + [(0, [(2,)])] * 2


def test_a_layer_that_was_not_traced_still_owns_its_names():
    class Impostor(nn.Module):
        def __init__(self):
            self.layers = {"1": nn.Linear(2, 2)}

    stack, impostor = Stack([nn.Linear(2, 2), nn.Linear(2, 2)]), Impostor()
    with pytest.raises(WeightError, match="two different parameters"):
        compilation.stage(lambda x: impostor.layers["1"](stack(x)))(VECTOR)


def test_layers_and_calls_differ_by_the_sign_of_a_nan():
    class Signed(nn.Module):
        def __init__(self, sign):
            self.sign = sign

        def forward(self, x):
            return F.copysign(x, F.where(x > 0, self.sign, x))

    run = compilation.compile(Stack([Signed(np.nan), Signed(-np.nan)]))(VECTOR)
    assert run(np.float32([1, 2])).tolist() == [-1, -2]


def test_one_key_does_not_join_layers_that_differ(traces):
    model = Stack([Block(Config(gain)) for gain in (1.0, 1.0, 2.0)])

    def forward(x):
        for index, layer in enumerate(model.layers):
            x = compilation.as_subgraph(layer, prefix=f"layers.{index}.", key="k")(x)
        return x

    staged = compilation.stage(forward)(VECTOR)
    first, second, third = (node.op.body for node in staged._program.entry.nodes)
    assert first is second is not third and traces.count("Block") == 2
    assert list(staged.weights) == [name for name, _ in model.named_parameters()]


def test_one_key_and_one_prefix_do_not_join_two_layers():
    model = Stack([nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)])
    shared = [compilation.as_subgraph(each, prefix="a.", key="k") for each in model.layers]
    staged = compilation.stage(lambda x: (model.layers, shared[1](shared[0](x)))[1])(VECTOR)
    assert list(staged.weights) == ["a.layers.0.weight", "a.layers.1.weight"]


@pytest.mark.parametrize("beside", [list, lambda: [nn.Sequential(nn.ReLU())]])
def test_sequences_nest_up_to_the_limit(beside):
    model = nn.Linear(2, 2)
    for _ in range(MAX_MODULE_DEPTH - 1):
        model = nn.Sequential(model, *beside())
    staged = compilation.stage(model)(VECTOR)
    assert list(staged.weights) == [name for name, _ in model.named_parameters()]
    with pytest.raises(ValueError, match="modules nest more than 150 deep"):
        compilation.stage(nn.Sequential(nn.Sequential(model)))(VECTOR)

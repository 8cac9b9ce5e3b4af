"""A checkpoint's weight is refused if its layer was made without it. Other extras are ignored."""

import pickle

import numpy as np
import pytest

import stagec
from stagec import WeightError, compilation, nn
from stagec.graph import ModelGraph, trace

X = np.ones((1, 2, 2, 2), np.float32)


def weights_for(model, *extras):
    weights = {name: np.ones(p.shape, np.float32) for name, p in model.named_parameters()}
    return weights | {name: np.ones(2, np.float32) for name in extras}


class Holder(nn.Module):
    def __init__(self, layer):
        self.layer, self.unused = layer, nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Linear(2, 2, bias=False), "bias"),
        (nn.Conv2d(2, 2, 1, bias=False), "bias"),
        (nn.LayerNorm(2, bias=False), "bias"),
        (nn.LayerNorm(2, elementwise_affine=False), "weight"),
        (nn.RMSNorm(2, elementwise_affine=False), "weight"),
        (nn.BatchNorm2d(2, affine=False), "bias"),
        (nn.BatchNorm2d(2, bias=False), "bias"),
        (nn.BatchNorm2d(2, track_running_stats=False), "running_var"),
    ],
)
def test_each_layer_alone_and_in_a_model(layer, name):
    for model, full_name in [(layer, name), (Holder(layer), f"layer.{name}")]:
        with pytest.raises(WeightError, match=f"'{full_name}' is given, but its layer"):
            compilation.compile(model, weights_for(model, full_name))(X)


def test_other_extras_are_ignored():
    model = Holder(nn.Linear(2, 2, bias=False))
    weights = weights_for(model, "bias", "unused.bias", "layer.num_batches_tracked", "other.bias")
    assert np.all(compilation.compile(model, weights)(X)(X).to_numpy() == 2)


@pytest.mark.parametrize("allow_subgraphs", [True, False])
@pytest.mark.parametrize("site", range(3))
def test_any_site_of_a_shared_body(site, allow_subgraphs):
    model = nn.Sequential(*(Holder(nn.Linear(2, 2, bias=False)) for _ in range(3)))
    staged = compilation.stage(model, allow_subgraphs=allow_subgraphs)(X)
    with pytest.raises(WeightError, match=f"'{site}.layer.bias' is given"):
        staged.compile(weights_for(model, f"{site}.layer.bias"))


def test_a_head_that_is_tied_to_a_table():
    class Tied(nn.Module):
        def __init__(self):
            self.table, self.head = nn.Embedding(2, 2), nn.Linear(2, 2, bias=False)
            self.head.weight = self.table.weight

        def forward(self, x):
            return self.head(x)

    with pytest.raises(WeightError, match=r"'head\.bias' is given"):
        compilation.compile(Tied(), weights_for(Tied(), "head.bias"))(X)


def test_every_way_to_bind(tmp_path):
    model = nn.Linear(2, 2, bias=False)
    staged, weights = compilation.stage(model)(X), weights_for(model, "bias")
    run, merged = staged.compile(), ModelGraph()
    run.export(artifact := tmp_path / "m.stagec")
    merged.merge(staged.graph)
    for bind in (
        run.bind,
        pickle.loads(pickle.dumps(run)).bind,
        compilation.parse(str(staged)).compile,
        staged.graph.copy().bind_weights,
        merged.bind_weights,
        lambda weights: stagec.load(artifact, weights),
        lambda weights: run.export(artifact, weights=weights),
        lambda weights: trace(model, X, weights=weights),
        lambda weights: stagec.jit(model, weights=weights)(X),
        lambda weights: compilation.stage(stagec.jit(model, weights=weights))(X),
    ):
        with pytest.raises(WeightError, match="'bias' is given"):
            bind(weights)

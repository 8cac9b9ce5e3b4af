"""Images stay channels-last between convolutions, whatever stands between those."""

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.permutes import moves_last_axis
from stagec.ir.graph import Module
from tests.helpers import assert_close, sample, spec_of
from tests.reference import interpret


def pixel_shuffle(x):
    n, c, h, w = x.shape
    split = F.permute_dims(x.reshape(n, c // 4, 2, 2, h, w), (0, 1, 4, 2, 5, 3))
    return split.reshape(n, c // 4, h * 2, w * 2)


def channel_shuffle(x):
    n, c, h, w = x.shape
    return F.permute_dims(x.reshape(n, 2, c // 2, h, w), (0, 2, 1, 3, 4)).reshape(x.shape)


def as_tokens(x):
    tokens = F.permute_dims(x.reshape(*x.shape[:2], -1), (0, 2, 1))
    return F.permute_dims(F.layer_norm(tokens), (0, 2, 1)).reshape(x.shape) + x


def repeat_pixels(x):
    n, c, h, w = x.shape
    repeated = F.broadcast_to(x[:, :, :, None, :, None], (n, c, h, 2, w, 2))
    return repeated.reshape(n, c, h * 2, w * 2)


def norm_of_channels(x):
    centered = x - F.mean(x, 1, keepdims=True)
    return centered * F.rsqrt(F.mean(centered * centered, 1, keepdims=True) + 1e-5)


BETWEEN = {
    "cast": lambda x: x.astype("float64").astype("float32") + sample(8, 1, 1),
    "pad": lambda x: F.pad(x, {2: (1, 2), 3: (0, 1)}),
    "reflect": lambda x: F.pad(x, {2: (1, 2), 3: (2, 1)}, mode="reflect"),
    "split": lambda x: F.concat([x[:, 4:, ::2] * x[:, :4, ::2], x[:, 1:3, ::2]], axis=1),
    "squeeze and excite": lambda x: x * F.sigmoid(F.mean(x, (2, 3)))[:, :, None, None],
    "norm of channels": norm_of_channels,
    "softmax": lambda x: F.softmax(x, 1),
    "gather": lambda x: x[:, :, np.array([0, 3, 3])][..., np.array([1, 0, -1])],
    "gather pixels": lambda x: x[:, :, np.array([[0], [3]]), np.array([1, 0, 2])],
    "repeat pixels": repeat_pixels,
    "tokens": as_tokens,
    "pixel shuffle": pixel_shuffle,
    "channel shuffle": channel_shuffle,
    "pool": lambda x: F.max_pool2d(x, 2) + 1,
    "shared body": lambda x: compilation.as_subgraph(lambda x: F.max_pool2d(x * x, 1) + x)(x),
}


def decomposed(function, x, symbolic=False):
    """The graph after `decompose`, which must compute what the staged one does."""
    staged = compilation.stage(function)(spec_of(x, symbolic))._program
    graph = decompose(staged.entry)
    (actual,) = interpret(Module(graph, snapshots=staged.snapshots), [x])
    assert_close(actual, *interpret(staged, [x]))
    return graph


def transposes(graph):
    """The number of permutes that break up the rows of images."""
    found = [node for node in graph.all_nodes() if moves_last_axis(node.op)]
    return sum(sum(size != 1 for size in node.output.shape) > 3 for node in found)


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_two_ends_of_a_model_transpose(name):
    def model(x):
        return F.max_pool2d(F.relu(BETWEEN[name](F.relu(F.max_pool2d(x, 1)))), 1)

    graph = decomposed(model, sample(2, 8, 5, 6))
    assert transposes(graph) == 2 + ("shuffle" in name)  # A shuffle is a permute itself.
    last_relu = [node for node in graph.nodes if node.op.name == "where"][-1]
    batch, channels, *image = graph.results[0].shape
    assert last_relu.output.shape == (batch, *image, channels)


@pytest.mark.parametrize("name", ["tokens", "repeat pixels", "squeeze and excite"])
def test_sizes_may_be_dims(name):
    def model(x):
        return F.max_pool2d(BETWEEN[name](F.max_pool2d(x, 1)), 1)

    assert transposes(decomposed(model, sample(2, 8, 5, 6), symbolic=True)) == 2


def test_a_pool_keeps_the_layout_of_its_input():
    assert transposes(decomposed(lambda x: F.max_pool2d(x, 2, 1), sample(2, 8, 5, 6))) == 0


def test_a_permute_that_would_meet_no_other_stays():
    graph = decomposed(lambda x: F.softmax(F.max_pool2d(x, 1), 1), sample(2, 8, 5, 6))
    assert graph.results[0].op.name == "multiply"

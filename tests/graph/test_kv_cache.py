"""Finding a decoder's past and present, and keeping them in place."""

import numpy as np
import pytest

from stagec import TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import BenchOptions, MaskFamily, trace
from tests.graph.editing import VECTOR, refused
from tests.helpers import assert_close, sample


def fused(q, k, v):
    return F.attention(q, k, v, causal=True)


def composed(q, k, v):
    seen = F.arange(k.shape[2]) <= F.arange(q.shape[2])[:, None] + (k.shape[2] - q.shape[2])
    return F.softmax(F.where(seen, q @ k.mT * 0.5, -F.inf)) @ v


def decoder(attend=fused):
    @as_subgraph
    def layer(x, k, v):
        k, v = F.concat([k, F.sin(x[:, :1])], axis=2), F.concat([v, F.cos(x[:, 1:])], axis=2)
        return x + attend(x, k, v), k, v

    def forward(x, k0, v0, k1, v1):
        x, k0, v0 = layer(x, k0, v0)
        x, k1, v1 = layer(x, k1, v1)
        return {"y": x, "pk0": k0, "pv0": v0, "pk1": k1, "pv1": v1}

    past = TensorType("float32", ["batch", 1, "past", 4])
    return trace(forward, TensorType("float32", ["batch", 2, "count", 4]), *[past] * 4)


@pytest.mark.parametrize(
    ("attend", "mask"), [(fused, MaskFamily.Causal), (composed, MaskFamily.Positional)]
)
def test_an_attached_cache_gives_what_the_wiring_gave(attend, mask):
    wired, attached = decoder(attend), decoder(attend)
    first, second = attached.kv_cache_info()
    assert (second.past_key, second.past_value, second.present_key) == ("k1", "v1", "pk1")
    assert (first.num_heads, first.num_kv_heads, first.head_dim, first.mask) == (2, 1, 4, mask)
    attached.attach_kv_cache()
    assert (attached.input_names(), attached.output_names()) == (["x"], ["y"])
    assert attached.kv_cache_info() == [first, second]
    wired.finalize()
    attached.finalize()
    past = [np.zeros((3, 1, 0, 4), np.float32)] * 4
    for count in (5, 1, 130, 1):
        x = sample(3, 2, count, 4)
        expected, *past = wired.run([x, *past])
        assert_close(attached.run([x])[0], expected)
    attached.bench([x.shape], BenchOptions(0, 2))
    assert attached.kv_cache_length == 137
    attached.reset_kv_cache(136)
    assert_close(attached.run([x])[0], expected)


def test_a_run_that_does_not_fit_leaves_the_cache_as_it_was():
    graph = decoder()
    graph.attach_kv_cache(max_length=4)
    graph.finalize()
    graph.run([sample(1, 2, 3, 4)])
    for shape, fault in [((1, 2, 2, 4), "max_length of 4"), ((2, 2, 1, 4), "another batch")]:
        with refused(graph, fault, code_name="FAILED_PRECONDITION"):
            graph.run([sample(*shape)])
    assert graph.kv_cache_length == 3
    graph.reset_kv_cache()
    assert graph.run([sample(2, 2, 4, 4)])[0].shape == (2, 2, 4, 4)


def test_refusals():
    plain, graph = trace(F.relu, VECTOR), decoder()
    assert plain.kv_cache_info() == []
    with refused(plain, "no attention", code_name="FAILED_PRECONDITION"):
        plain.attach_kv_cache()
    graph.attach_kv_cache()
    for edit, fault in [
        (graph.attach_kv_cache, "already"),
        (lambda: graph.rename_input("k0", "k"), "layer 0"),
        (lambda: graph.remove_output("pv1"), "layer 1"),
        (lambda: graph.merge(plain), "before attach_kv_cache"),
    ]:
        with refused(graph, fault, code_name="FAILED_PRECONDITION"):
            edit()

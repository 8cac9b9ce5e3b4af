"""`run.profile`: which kernels ran, their work and their source lines."""

import itertools
import json
import linecache

import numpy as np
import pytest

from stagec import BufferType, TensorType, compilation
from stagec import functional as F


@compilation.as_subgraph(name='a "block"')
def block(x):
    y = x @ F.constant_external("w", TensorType("float32", [16, 16]))
    return F.relu(y)


@pytest.fixture(scope="module")
def profile():
    def model(table, ids):
        return block(block(table[ids]))

    table = np.ones((1000, 16), np.float32)
    run = compilation.compile(model, {"w": table[:16]})(table, TensorType("int32", ["n"]))
    return run.profile(table, np.arange(5, dtype=np.int32))


def test_kernels_have_their_work_and_their_line(profile):
    by_body = {kernel.body: kernel for kernel in profile.kernels}
    gather, matmul = by_body["model"], by_body['a "block"']
    assert (gather.calls, gather.flops, gather.bytes) == (1, 0, 2 * 5 * 16 * 4 + 5 * 4)
    assert (matmul.calls, matmul.bytes) == (2, 2 * (2 * 5 + 16) * 16 * 4)
    assert 2 * 2 * 5 * 16 * 16 <= matmul.flops <= 2 * 2 * 5 * 16 * 17
    assert "x @" in linecache.getline(*matmul.location)
    assert profile.result.tolist() == [[256] * 16] * 5
    assert str(matmul.location) in str(profile)


def test_the_trace_has_each_launch_in_order(profile, tmp_path):
    profile.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events] == ["model", 'a "block"', 'a "block"']
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(events))


def test_attention_counts_only_the_filled_keys():
    def attend(q, cache, filled):
        return F.attention(q, cache, cache, kv_length=filled)

    q, cache = np.ones((1, 2, 1, 8), np.float32), np.ones((1, 2, 4096, 8), np.float32)
    run = compilation.compile(attend)(q, BufferType("float32", cache.shape), np.array(0))
    (kernel,) = run.profile(q, cache, np.array(10)).kernels
    assert kernel.flops // 100 == 2 * 2 * 2 * 10 * 8 // 100
    assert kernel.bytes < 2000


def test_the_table_ends_with_the_total(profile):
    name, calls, milliseconds, percent, *_ = str(profile).splitlines()[-1].split()
    assert (name, calls, percent) == ("total", "3", "100.0")
    assert milliseconds == f"{1e3 * profile.seconds:.3f}"


def test_kernels_are_named_after_the_ops_that_were_written_or_recognized():
    def model(x, w):
        powers = F.exp(x - F.max(x, axis=-1, keepdims=True))
        by_hand = powers / F.sum(powers, axis=-1, keepdims=True)
        attended = F.softmax(x @ w) @ w
        return F.layer_norm(x), by_hand, F.gelu(x @ x + 1), attended, F.max(x, axis=0)

    x = np.eye(8, dtype=np.float32)
    events = compilation.compile(model)(x, x).profile(x, x).events
    names = {"layer_norm", "softmax", "matmul+add+gelu", "attention", "max"}
    assert {event.name for event in events} == names


def test_equal_kernels_keep_their_own_names():
    x = np.eye(8, dtype=np.float32)
    run = compilation.compile(lambda x, y: (F.relu(x), F.where(y < 0, 0, y)))(x, x)
    assert [event.name for event in run.profile(x, x).events] == ["relu", "less+where"]
    assert run.stats.kernels == 1


def test_a_long_name_keeps_the_main_op_and_the_last_ones():
    x = np.eye(8, dtype=np.float32)
    run = compilation.compile(lambda x: F.tanh(F.exp(F.sqrt(F.abs(x @ x + 1)))))(x)
    assert run.profile(x).events[0].name == "matmul+...+sqrt+exp+tanh"

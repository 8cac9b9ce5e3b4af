import logging
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagec
from stagec import Dim, StagecError, Tensor, TensorType, compilation, jit, nn
from stagec import functional as F
from stagec.support import config

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@jit
def doubled(x):
    return x * 2


def test_each_signature_is_staged_once(programs):
    f = jit(lambda x, mode="a": x + 1)
    assert f.why_recompiled() is None
    for x in (X, Tensor(X), np.asfortranarray(X)):
        assert_array_equal(f(x), X + 1)
    assert (len(programs), f.why_recompiled()) == (1, "it is the first call")
    f(X[:2])
    assert f.why_recompiled() == "x is float32[2, 4], and was float32[3, 4]"
    f(X, mode="b"), f(X, mode="c"), f(X), f(X, mode="b")
    assert (len(programs), f.why_recompiled()) == (4, "mode is 'c', and was 'b'")


def test_arguments_and_results_nest(caplog):
    f = jit(lambda p, *rest, k: {"sum": p["a"] + p["b"][0] * k + rest[0], "tag": "t"})
    with caplog.at_level(logging.INFO, "stagec.jit"):
        result = f({"a": X, "b": [Tensor(X) + 1]}, X, k=2)
    assert result["tag"] == "t" and "first call" in caplog.text
    assert_array_equal(result["sum"], 4 * X + 2)


def test_numbers_are_weak_operands(programs):
    f = jit(lambda x, scale, i: x[i] * (1 - scale / 2) + -i)
    half = X.astype(np.float16)
    for scale, i in ((0.5, 0), (3.0, -1), (-0.0, 2)):
        result = f(half, scale, i)
        assert result.dtype == "float16"
        assert_array_equal(result, half[i] * (1 - scale / 2) - i)
    assert len(programs) == 1
    with pytest.raises(IndexError):
        f(half, 1.0, 3)


def test_a_repeated_call_takes_any_layout_and_pending_tensors():
    for x in (X, X, np.asfortranarray(X), X.astype(">f4"), X.astype(">f4"), Tensor(X) + 0):
        assert_array_equal(doubled(x), 2 * X)


def test_numbers_differ_by_type():
    f, ints = jit(lambda x, s: x * s), np.int8([1, 2])
    assert [f(ints, s).dtype for s in (1, 1.0, True, np.int64(1))] == [
        "int8", "float32", "int8", "int8"
    ]  # fmt: skip


USES = {
    "size": lambda x, n: F.zeros(n + 1) + x[0, 0],
    "slice": lambda x, n: x[:n],
    "branch": lambda x, n: x if n > 1 else -x,
    "loop": lambda x, n: sum(x for _ in range(n)),
    "axis": lambda x, n: x.sum(n - 1),
    "lookup": lambda x, n: x * {1: 5, 2: 7}.get(n, 0),
    "math": lambda x, n: x * math.sqrt(n),
    "power": lambda x, n: x * 2**-n,
    "method": lambda x, n: x * n.bit_length(),
    "range": lambda x, n: F.arange(n),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_number_whose_value_is_needed_joins_the_signature_alone(use, programs):
    f = jit(lambda x, n, scale: use(x, n) * scale)
    cases = [(1, 0.5), (2, 0.5), (1, 3.0), (2, 4.0)]
    results = [f(X, n, scale) for n, scale in cases]
    assert (len(programs), f.why_recompiled()) == (2, "n is 2, and was 1")
    for result, (n, scale) in zip(results, cases, strict=True):
        assert_allclose(result, use(Tensor(X), n) * scale, rtol=1e-6)


def test_static_numbers_are_plain_and_compare_by_bits():
    seen = []

    @jit(static_argnums=1, static_argnames=["b"])
    def f(x, a, b):
        seen.append((a, type(b)))
        return x * a

    for a in (0.0, -0.0, math.nan, math.nan, 0.0):
        result = f(X + 1, b=1, a=a)
        assert np.signbit(result.to_numpy()[0, 0]) == np.signbit(a)
    assert [kind for _, kind in seen] == [int] * 3


def test_dims_stay_symbolic(programs):
    f = jit(lambda x, y: x.mean(0) + y.shape[0], dims={"x": {0: Dim("n", max=3)}, 1: ("n", None)})
    for n in (1, 2, 3):
        assert_allclose(f(X[:n], X[:n]), X[:n].mean(0) + n)
    assert len(programs) == 1
    with pytest.raises(stagec.ShapeError, match="argument y"):
        f(X, X[:2])


def test_buffers_are_written_in_place(programs):
    @jit(buffers="cache")
    def store(cache, row, position):
        cache[position] = row

    cache = Tensor(0 * X)
    before = cache + 0
    for position in range(3):
        store(cache, X[position], position)
    assert len(programs) == 1
    assert_array_equal(cache, X)
    assert_array_equal(before, 0 * X)


class Stack(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList([nn.Linear(4, 4, bias=False) for _ in range(2)])

    def forward(self, x, scale=1.0):
        for layer in self.layers:
            x = layer(x)
        return x * scale


def stack_weights():
    return {f"layers.{i}.weight": np.eye(4, dtype=np.float32) * (i + 2) for i in range(2)}


def test_a_module_keeps_the_weights_that_it_was_given():
    weights = stack_weights()
    f = jit(Stack(), weights=weights | {"unused": "text"})
    weights["layers.0.weight"][...] = 0
    assert_array_equal(f(X), 6 * X)
    assert_array_equal(f(X[:1], scale=0.5), 3 * X[:1])


def test_signatures_share_equal_packed_weights():
    f = jit(Stack(), weights=stack_weights())
    for rows in (2, 3):
        assert_array_equal(f(X[:rows]), 6 * X[:rows])
    first, second = (program.run._function.packed.block for program in f._programs.functions())
    assert np.shares_memory(first, second)


def test_a_capture_traces_through(programs):
    inner = jit(Stack(), weights=stack_weights(), dims={"x": {0: "rows"}})
    outer = jit(lambda x, s: inner(doubled(x), s) + inner(x))
    for s in (0.5, 2.0):
        assert_array_equal(outer(X, s), 12 * s * X + 6 * X)
    assert len(programs) == 1
    run = compilation.compile(inner)(TensorType("float32", ["n", 4]))
    assert_array_equal(run(X), 6 * X)


def test_shared_bodies_take_numbers_and_stay_shared(programs):
    block = compilation.as_subgraph(lambda x, s, n: x * s + sum(range(n)))
    f = jit(lambda x, s, n: block(block(x, s, n), s, n))
    for s, n in ((2.0, 2), (3.0, 2), (3.0, 3)):
        shift = sum(range(n))
        assert_array_equal(f(X, s, n), (X * s + shift) * s + shift)
    assert [len(list(graph.reachable())) for graph in programs] == [2, 2]


def test_a_method_is_staged_for_each_state_of_its_object():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @jit
        def apply(self, x):
            return x * self.factor

    first, second = Scaler(2), Scaler(3)
    assert_array_equal([first.apply(X), second.apply(X)], [2 * X, 3 * X])
    first.factor = 3
    assert_array_equal(first.apply(X), 3 * X)


def test_threads_stage_once(programs):
    f = jit(lambda x, s: x * s)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda s: f(X, float(s)), range(16)))
    assert_array_equal(results, [X * s for s in range(16)])
    assert len(programs) == 1


def test_the_table_is_bounded_and_counts_its_hits(monkeypatch, programs, runs):
    monkeypatch.setattr(config, "get_cache_programs", lambda: 2)
    f = jit(lambda x, tag: x * 2)
    for tag in "abacab":
        f(X, tag)
    assert (len(programs), runs()) == (4, 6)
    assert "dropped" in f.why_recompiled()


def test_clearing_the_cache_empties_the_tables(monkeypatch, programs):
    monkeypatch.setattr(stagec.compiler.cache.disk, "clear", lambda: None)
    f = jit(lambda x: x * 2)
    for _ in range(2):
        f(X), (Tensor(X) * 2).to_numpy()
        stagec.cache.clear()
    assert len(programs) == 4


def test_it_pickles():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copied = pickle.loads(pickle.dumps(jit(Stack(), weights=stack_weights())))
    assert_array_equal(copied(X), 6 * X)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jit(3), "callable"),
        (lambda: jit(lambda x: x, static_argnums=1), "no argument 1"),
        (lambda: jit(lambda x: x, buffers=["y"]), "no argument 'y'"),
        (lambda: jit(lambda x: x, statik=0), "statik"),
        (lambda: jit(lambda x: x, dims={"x": "batch"}), "dims of an argument"),
        (lambda: jit(lambda x: x, dims={"x": {2: "n"}})(X), "axis 2 of x"),
        (lambda: jit(lambda x: x, static_argnums=0)(X), "cannot hold an array"),
        (lambda: jit(lambda x: x, weights=[X]), "mapping"),
        (lambda: jit(lambda x: x)(X, X), "2 positional"),
        (lambda: jit(lambda x: x)(X.astype(complex)), "argument x"),
        (lambda: jit(lambda x, s: x if x.sum() > s else s)(X, 1.0), "F.cond"),
        (lambda: jit(Stack(), weights={})(X), "missing"),
        (lambda: stagec.vmap(jit(Stack(), weights={}, quantize="int8"))(X), "outermost"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises(StagecError, match=message):
        misuse()


def test_a_function_that_lacks_its_weights_names_them():
    with pytest.raises(stagec.WeightError, match=r"'weight'.* are not bound"):
        jit(nn.Linear(2, 2))(np.ones(2, np.float32))

"""Programs of ten times the usual size, and programs at the limits. `--share` scales the sizes."""

import sys
from functools import reduce

import numpy as np
import pytest

import stagec
import stagec.graph
import stagec.onnx
from benchmarks.workloads import large
from stagec import Accelerator, BufferType, Dim, Tensor, TensorType
from stagec import functional as F
from stagec.compilation import compile, parse, stage
from stagec.compiler.driver import compile_module
from stagec.ir import limits
from stagec.ir.limits import MAX_RANK, MAX_SIZE
from tests.helpers import assert_close, sample
from tests.nesting import NESTS, X, deep_size, in_lists

GPU = Accelerator(0, "sm_90")


def named(function):
    return function.__name__


def checked(workload):
    """The compiled workload, whose result is right."""
    run = workload.stage().compile(workload.weights)
    assert_close(np.asarray(run(*workload.arguments)), np.asarray(workload.expected()), "float32")
    return run


def working_bytes(staged):
    plan = compile_module(staged._program).plan({})
    return plan.arena_bytes + plan.scratch_bytes


@pytest.mark.parametrize("make", large.LAYERS, ids=named)
def test_a_thousand_layers(make, share_of):
    layers = max(share_of(1000), 10)
    own_kernels = layers if make is large.all_different else 0
    assert checked(make(layers)).stats.kernels <= own_kernels + 6


@pytest.mark.parametrize("make", large.NODES, ids=named)
def test_a_hundred_thousand_nodes(make, share_of):
    # Each kernel of the irregular program is its own, and the wide ones launch one for each value.
    checked(make(share_of(100_000 if make in (large.chain, large.diamonds) else 20_000)))


def test_a_long_lazy_chain(share_of):
    workload = large.chain(share_of(100_000))
    assert_close(workload.function(Tensor(*workload.arguments)), workload.expected(), "float32")


@pytest.mark.parametrize("make", large.TOKENS, ids=named)
def test_8192_tokens(make, share_of):
    checked(make(max(share_of(8192), 512)))
    assert working_bytes(make(8192).stage()) <= 8 * working_bytes(make(1024).stage())


def test_decoding_goes_on_from_a_long_prefill():
    tokens, shape = 8192, (1, 2, 8192, 32)
    weights = [sample(32, 32, seed=seed) / 6 for seed in range(3)]

    def block(x, start, keys, values):
        q, k, v = (x @ weight for weight in weights)
        end = start + x.shape[2]
        keys[:, :, start:end], values[:, :, start:end] = k, v
        return x + F.attention(q, keys, values, causal=True, kv_length=end)

    cache = BufferType("float32", shape)
    new = TensorType("float32", [1, 2, Dim("new", min=1, max=tokens), 32])
    run = compile(block)(new, TensorType("int64", []), cache, cache)
    x, caches = sample(*shape), [np.zeros(shape, np.float32) for _ in range(2)]
    prefilled, decoded = run(x[:, :, :-1], 0, *caches), run(x[:, :, -1:], tokens - 1, *caches)
    for head, rows in enumerate(x[0].astype(np.float64)):
        q, k, v = (rows @ weight for weight in weights)
        expected = rows[-2:] + large.attend(q[-2:], k, v, [tokens - 1, tokens])
        assert_close(F.stack([prefilled[0, head, -1], decoded[0, head, 0]]), expected, "float32")


def lines_run(work, *arguments):
    """The lines of Python that a call runs: a clock that nothing else disturbs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work(*arguments)
    finally:
        sys.settrace(previous)
    return count


@pytest.fixture
def only_at_full_share(share_of):
    if share_of(100) < 100:
        pytest.skip("its size cannot be scaled down")


@pytest.mark.usefixtures("only_at_full_share")
@pytest.mark.parametrize("make", [*large.LAYERS, *large.NODES], ids=named)
def test_the_work_in_python_grows_with_the_program(make):
    def build(size):
        compile_module(make(size).stage()._program)

    size = 40 if make in large.LAYERS else 300
    build(size)
    assert lines_run(build, 5 * size) < 6 * lines_run(build, size)


def test_edits_of_the_interface_cost_what_they_change(share_of):
    def edit(count):
        graph = large.chain(2 * count).stage().graph
        for i, node in enumerate(graph.find_nodes(stagec.graph.OpCode.Tanh)):
            graph.add_input(stagec.graph.TensorSpec(f"input {i}", "float32", [2]))
            graph.add_output(node.output(), f"tap {i}")
        for i in range(count):
            graph.rename_output(f"tap {i}", f"output {i}")
            graph.remove_output(f"output {i}")
            graph.remove_input(f"input {i}")

    count = max(share_of(1500), 50)
    assert lines_run(edit, 10 * count) < 11 * lines_run(edit, count)


def results_on_every_path(function, argument, folder, spec=None):
    """What the program gives compiled, inlined, jitted, parsed and loaded."""
    staged = stage(function)(spec or argument)
    staged.compile().export(folder / "limit.stagec")
    runs = [
        staged.compile(),
        compile(function, allow_subgraphs=False)(spec or argument),
        stagec.jit(function),
        parse(str(staged)).compile(),
        stagec.load(folder / "limit.stagec"),
    ]
    return [run(argument) for run in runs]


@pytest.mark.usefixtures("only_at_full_share")
@pytest.mark.parametrize("kind", NESTS)
def test_the_deepest_nesting(kind, tmp_path):
    function = NESTS[kind](limits.MAX_NESTING)
    for result in results_on_every_path(function, X, tmp_path):
        assert_close(result, X + 1)
    assert_close(stagec.vmap(NESTS[kind](limits.MAX_NESTING - 1))(X[None]), X[None] + 1)
    assert ".entry" in compile(function)(TensorType("float32", [2], GPU)).assembly()


@pytest.mark.parametrize("kind", ["branches", "loops"])
def test_the_deepest_onnx_model(kind, tmp_path):
    function = NESTS[kind](limits.MAX_ONNX_CONTROL_DEPTH)
    stagec.graph.trace(function, X).export_onnx(tmp_path / "deep.onnx")
    loaded = stagec.onnx.load(tmp_path / "deep.onnx").staged().compile()
    assert_close(*loaded(X), X + 1)


def test_the_deepest_tree(tmp_path):
    depth = limits.MAX_TREE_DEPTH
    for result in results_on_every_path(lambda tree: tree, in_lists(depth), tmp_path):
        assert_close(reduce(lambda tree, _: tree[0], range(depth), result), X)


def test_the_highest_rank(tmp_path):
    def function(x, xp=F):
        turned = xp.permute_dims(x, tuple(reversed(range(x.ndim))))
        return xp.sum(xp.cumulative_sum(xp.sort(x @ turned, axis=0), axis=1), axis=2) + x[::-1]

    x = sample(2, 2, 2, *[1] * (MAX_RANK - 6), 2, 2, 2)
    results = results_on_every_path(function, x, tmp_path)
    for result in [*results, function(Tensor(x))]:
        assert_close(result, function(x.astype(np.float64), np), "float32")
    assert_close(reduce(lambda f, _: stagec.vmap(f), range(MAX_RANK), F.negative)(x), -x)
    assert ".entry" in compile(function)(TensorType("float32", x.shape, GPU)).assembly()


def test_the_largest_sizes(tmp_path):
    def function(x):
        size = x.shape[0]
        return x * deep_size(size, limits.MAX_SIZE_DEPTH) + size**limits.MAX_SIZE_DEGREE

    x, spec = X[:1], TensorType("float32", ["n"])
    for result in results_on_every_path(function, x, tmp_path, spec):
        assert_close(result, function(x))
    for device in (None, GPU):
        assert compile(F.sum)(TensorType("int8", [MAX_SIZE], device)).stats.kernels

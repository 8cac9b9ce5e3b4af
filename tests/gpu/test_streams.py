"""Work on several streams, the memory that it shares, and the graphs that others capture."""

import copy
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import CPU, Accelerator, BufferType, Stream, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.runtime.cuda import allocator
from tests.gpu.foreign import Foreign, ForeignStream, PyTorch, exported, read
from tests.gpu.harness import GPU, simulated_gpus
from tests.graph.test_kv_cache import decoder

pytestmark = pytest.mark.quick

X = np.arange(8, dtype=np.float32)
VECTOR, POSITION = TensorType("float32", ["n"], GPU), TensorType("int32", [], GPU)


def times_eight(x):
    """Three kernels, which pass their values through the arena."""
    for _ in range(3):
        x = compilation.as_subgraph(lambda x: x * 2)(x)
    return x


@pytest.fixture
def run(gpu):
    return compilation.compile(times_eight)(VECTOR)


def handle_of(stream):
    return stream.__cuda_stream__()[1]


def test_a_stream_holds_up_no_other(gpu, run):
    first, second, has_run = Stream(GPU), Stream(GPU), []
    gpu.enqueue(lambda: has_run.append(True), handle_of(first))
    for _ in range(3):
        with first:
            slow = run(run(X))
            with second:
                assert_array_equal(run(run(-X)).to_numpy(), -64 * X)
    assert not has_run
    first.synchronize()
    assert has_run
    assert_array_equal(slow.to_numpy(), 64 * X)


def test_a_tensor_follows_its_work_from_stream_to_stream(gpu, run):
    store = compilation.compile(F.buffer_store)(BufferType("float32", ["n"], GPU), VECTOR)
    first, second = Stream(GPU), Stream(ForeignStream(gpu))
    with first:
        x = run(X)
    with second:
        y = run(x)
    store(x, -X)
    assert_array_equal(x.to_numpy(), -X)
    assert_array_equal(y.to_numpy(), 64 * X)


def test_freed_memory_is_not_taken_from_under_another_stream(gpu, run):
    with (stream := Stream(GPU)):
        y = run(Tensor(X, device=GPU))
    assert_array_equal(Tensor(-X, device=GPU).to_numpy(), -X)
    stream.synchronize()
    assert_array_equal(y.to_numpy(), 8 * X)


def test_a_stream_for_each_request_takes_no_more_memory(gpu, run):
    for number in range(5):
        with Stream(GPU) as stream:
            assert_array_equal(run(X).to_numpy(), 8 * X)
            stream.synchronize()
        if not number:
            gpu.counts.clear()
    assert gpu.counts["allocate"] == 0


def test_threads_have_streams_of_their_own(gpu, run):
    shared = Tensor(X, device=GPU)

    def work(number):
        with Stream(GPU):
            return run(shared), run(X + number)

    with ThreadPoolExecutor(4) as pool:
        for number, (first, second) in enumerate(pool.map(work, range(24))):
            assert_array_equal([first.to_numpy(), second.to_numpy()], [8 * X, 8 * (X + number)])


def test_a_bad_index_on_one_stream_stops_no_kernel_of_another(gpu):
    pick = compilation.compile(lambda x, i: x[i])(VECTOR, POSITION)
    with Stream(GPU):
        earlier = pick(X, 3)
    with pytest.raises(IndexError):
        pick(X, Tensor(np.int32(8), device=GPU))
    assert (earlier.item(), pick(X, 4).item()) == (3, 4)


def test_a_stream_belongs_to_one_gpu(gpus, gpu):
    theirs = ForeignStream(gpus[1])
    assert (Stream(GPU).device, Stream(theirs).device) == (GPU, Accelerator(1))
    with Stream(theirs):
        x = Tensor(X, device=GPU)
    assert_array_equal(x.to_numpy(), X)


@pytest.mark.parametrize("is_finalized", [False, True])
def test_a_graph_runs_on_the_stream_that_it_is_given(gpus, gpu, is_finalized):
    graph, theirs = stagec.graph.trace(times_eight, X), ForeignStream(gpus[1])
    if is_finalized:
        graph.finalize()
    graph.to(theirs)
    graph.finalize()
    assert graph.device == Accelerator(1)
    x = Tensor(X, device=graph.device)
    with gpus[1].capturing(theirs.cuda_stream) as recorded:
        (y,) = graph.run([x])
    gpus[1].replay_captured(recorded, theirs.cuda_stream)
    assert_array_equal(y.to_numpy(), 8 * X)
    graph.to(Accelerator(1))
    has_run = []
    gpus[1].enqueue(lambda: has_run.append(True), theirs.cuda_stream)
    assert_array_equal(graph.run([X])[0].to_numpy(), 8 * X)
    assert not has_run


def test_what_is_no_stream_is_refused(gpu):
    def giving(value):
        return SimpleNamespace(__cuda_stream__=lambda: value)

    for source, message in [
        (CPU(), "only a GPU"),
        (Accelerator(5), "no GPU 5"),
        (0, "not from 0"),
        (giving((1, 16)), r"must give \(0, handle\)"),
        (giving(16), r"must give \(0, handle\)"),
        (giving((0, -1)), r"must give \(0, handle\)"),
        (giving((0, 2)), "per-thread"),
    ]:
        with pytest.raises(stagec.StagecError, match=message):
            Stream(source)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(Stream(GPU))


def test_programs_share_one_arena(gpu):
    def program(x, size):
        return F.sum(times_eight(F.broadcast_to(x, [size])))

    jitted, sizes = (
        stagec.jit(program, static_argnames=["size"]),
        [20_000, 30_000, 10_000, 25_000, 40_000, 5_000],
    )
    for size in sizes:
        assert jitted(Tensor.ones([1], device=GPU), size) == 8 * size
    assert gpu.allocated_bytes < 3.1 * 4 * max(sizes)


def test_the_driver_gives_the_number_of_multiprocessors():
    def target_on(device):
        spec = TensorType("float32", [8], device)
        return compilation.compile(F.negative)(spec)._program.executable.target

    with simulated_gpus(multiprocessors=114):
        assert target_on(GPU).multiprocessors == 114
        assert target_on(Accelerator(0, "sm_90")).multiprocessors == 132


# The graphs that other libraries capture


@pytest.mark.parametrize("chosen_by", ["a with statement", "PyTorch", "PyTorch, over ours"])
def test_a_call_is_recorded_and_replayed(gpu, monkeypatch, chosen_by):
    def program(total, x, position):
        weight = F.constant_external("w", TensorType("float32", [8], GPU))
        total[position] += F.sum(times_eight(x * weight))
        return x + 1

    torch, theirs = PyTorch(), ForeignStream(gpu)
    specs = BufferType("float32", [2], GPU), TensorType("float32", [8], GPU), POSITION
    step = compilation.compile(program, {"w": X})(*specs)
    total, x = Tensor(np.zeros(2, np.float32), device=GPU), Foreign(gpu, X, X[::-1])
    gpu.synchronize()
    stream = Stream(GPU if chosen_by == "PyTorch, over ours" else theirs)
    if chosen_by != "a with statement":
        monkeypatch.setitem(sys.modules, "torch", torch)
        torch.current = theirs
    x.stream = handle = theirs.cuda_stream
    with nullcontext() if chosen_by == "PyTorch" else stream, gpu.capturing(handle) as graph:
        y = step(total, step(total, x, 0), 1)
        address, release = exported(y, handle)
        del step
        gc.collect()
    assert (total.tolist(), total.is_shared, y.is_shared) == ([0, 0], True, True)
    stagec.cache.clear()
    allocator.release_cache(gpu)
    x.fill(1)
    gpu.replay_captured(graph, handle)
    first = y * 1
    x.fill(2)
    gpu.replay_captured(graph, handle)
    assert_array_equal(read(gpu, address, X, handle), np.full(8, 4))
    assert (first.tolist(), y.tolist(), total.tolist()) == ([3] * 8, [4] * 8, [672, 1120])
    release()


def test_a_jitted_function_is_compiled_during_a_capture(gpu):
    table = np.arange(400, dtype=np.float32)
    shifted, stream = stagec.jit(lambda x, k: x * k + F.sum(F.asarray(table) * x[0])), Stream(GPU)
    short, long = Tensor(X[:2], device=GPU), Tensor(X, device=GPU)
    with stream, gpu.capturing(handle_of(stream)) as graph:
        results = shifted(short, 2.0), shifted(long, 3.0)
    short[...], long[...] = 1, 1
    gpu.replay_captured(graph, handle_of(stream))
    assert [y.tolist() for y in results] == [[2 + table.sum()] * 2, [3 + table.sum()] * 8]


def test_what_a_graph_uses_lives_as_long_as_the_graph(gpu, run):
    stream, x = Stream(GPU), Foreign(gpu, X)
    gpu.synchronize()
    x.stream = handle_of(stream)
    with stream, gpu.capturing(handle_of(stream)) as graph:
        run(run(x))
    stagec.synchronize(GPU)
    assert (allocator.cached_bytes(gpu), x.open_exports) == (0, 1)
    graph.destroy()
    stagec.synchronize(GPU)
    assert allocator.cached_bytes(gpu) > 0
    assert x.open_exports == 0


def test_a_replay_is_not_disturbed_by_calls(gpu, run):
    stream, x = Stream(GPU), Tensor(X, device=GPU)
    run(x)
    with stream, gpu.capturing(handle_of(stream)) as graph:
        y = run(x)
    x[...] = 1
    for step in graph.steps:
        assert_array_equal(run(-X).to_numpy(), -8 * X)
        gpu.enqueue(step, handle_of(stream))
        stream.synchronize()
    assert y.tolist() == [8] * 8


def test_a_graph_that_counts_its_tokens_is_not_recorded(gpu):
    graph, stream = decoder(), Stream(GPU)
    graph.attach_kv_cache()
    graph.to(stream)
    graph.finalize()
    x = Tensor(np.ones((1, 2, 1, 4), np.float32), device=GPU)
    with gpu.capturing(handle_of(stream)), pytest.raises(stagec.StagecError, match="KV cache"):
        graph.run([x])
    assert graph.kv_cache_length == 0


def test_what_a_graph_cannot_record_is_refused_before_any_kernel(gpu, run):
    def branching(x):
        return F.cond(x[0] > 0, lambda: x * 2, lambda: x)

    branch = compilation.compile(branching)(VECTOR)
    pick = compilation.compile(lambda x, i: (x * 2, x[i]))(VECTOR, POSITION)
    stream, x, index = Stream(GPU), Tensor(X, device=GPU), Tensor(np.int32(1), device=GPU)
    for attempt, message in [
        (lambda: branch(x), "a branch or a loop"),
        (lambda: pick(x, index), "index that is on the GPU"),
        (lambda: pick(x, 8), "out of range"),
        (lambda: run.profile(x), "a profile"),
        (lambda: run(X), "upload of argument x"),
        (lambda: run(x + 1), "stagec.realize"),
        (lambda: x.__setitem__(0, 1), "stagec.realize"),
        (lambda: Tensor(x), "copying"),
        (lambda: Tensor(X, device=GPU), "making"),
        (x.tolist, "reading"),
        (lambda: x.__dlpack__(stream=1), "another stream"),
        (lambda: stagec.synchronize(GPU), "a wait"),
        (stream.synchronize, "a wait"),
    ]:
        with stream, gpu.capturing(handle_of(stream)) as graph:
            with pytest.raises(stagec.UnsupportedError, match=f"capturing.*{message}") as caught:
                attempt()
            assert (graph.steps, caught.value.location.file) == ([], __file__)
    assert_array_equal(run(x).to_numpy(), 8 * X)

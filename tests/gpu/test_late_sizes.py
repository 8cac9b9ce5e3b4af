"""Sizes from data on a simulated GPU: results, waits, graphs, memory, errors and streams."""

import gc
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import CPU, Accelerator, BufferType, Stream, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.errors import OutOfMemoryError, StagecError
from stagec.extension import apply
from stagec.runtime.cuda import allocator, late_memory, late_operations
from tests.extension.ops import Times, fir
from tests.gpu.harness import (
    GPU,
    compare,
    freeing_at_once,
    in_both_orders,
    on_gpu,
    simulated_gpus,
    to_arrays,
)
from tests.helpers import sample
from tests.sizes import programs

X = np.arange(8, dtype=np.float32)
VECTOR, COUNT = TensorType("float32", [8]), TensorType("int64", [])


def compiled(function, *specs, device=GPU):
    return compilation.compile(function)(*(on_gpu(spec, device) for spec in specs))


def doubled(x, times):
    """A kernel for each time, which passes its value on in memory."""
    for _ in range(times):
        x = compilation.as_subgraph(lambda x: x * 2)(x)
    return x


@cache
def staged_ramp():
    def ramp(x, n):
        return F.sum(doubled(F.arange(n), 4)), doubled(x, 9)

    return compilation.stage(ramp)(VECTOR, COUNT)


def ramp():
    return staged_ramp().to(GPU).compile()


def check_ramp(run, n):
    total, scaled = to_arrays(run(X, n))
    assert total == 8 * n * (n - 1)
    assert_array_equal(scaled, 512 * X)


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_one_binary_serves_every_size(gpu, program):
    """The later calls with each input replay graphs, which earlier sizes have left."""
    run = programs.staged(program).to(GPU).compile()
    with freeing_at_once():
        programs.check(program, lambda *arrays: in_both_orders(lambda: to_arrays(run(*arrays))))
    for _ in range(2):
        programs.check(program, lambda *arrays: [to_arrays(run(*arrays)) for _ in range(3)][-1])


def test_hopper_overlaps_late_kernels(gpu):
    run = programs.staged(programs.arithmetic).to(Accelerator(0, "sm_90a")).compile()
    programs.check(programs.arithmetic, lambda *x: [to_arrays(run(*x)) for _ in range(3)][-1])
    assert gpu.counts["replay"]


@pytest.mark.parametrize("count", [0, 1, 33, 1025, 9000])
def test_kernels_with_variants_and_scratch_memory(count):
    def program(x, places, n):
        kept = x[:n]
        written = x[:7] + 0
        written[places[:n]] = kept
        return F.argsort(kept), F.cumulative_sum(kept), written, F.sum(kept), kept @ kept

    rng = np.random.default_rng(0)
    x, places = rng.integers(-9, 9, 9000).astype(np.float32), rng.integers(0, 7, 9000)
    compare(program, x, places, np.array(count))


def test_a_view_may_begin_at_a_late_offset():
    def program(x, n):
        rows = F.broadcast_to(x, (n + 2, 8)) * F.astype(F.arange(n + 2), "float32")[:, None]
        rows = compilation.as_subgraph(F.negative)(rows)
        return doubled(rows[-1], 1), doubled(rows[rows.shape[0] // 2 :], 1)

    for n in (0, 5):
        compare(program, X, np.array(n))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_products_and_attention_on_late_rows(dtype):
    def program(x, w, n):
        rows = x[:n]
        keys = F.concat([x[:1], rows])[None, None]
        return rows @ w, rows.T @ rows, F.attention(rows[None, None], keys, keys), F.softmax(rows.T)

    x, w = (sample(rows, 64, dtype=dtype) / 4 for rows in (150, 64))
    for n in (0, 1, 5, 150):
        compare(program, x, w, np.array(n))


def test_updates_in_place_keep_what_a_block_holds():
    def twice_updated(x):
        return (x + 1).at[0].set(5).at[-1].add(x[0])

    def fill(state):
        return state[0] + 1, twice_updated(state[1]).at[state[0]].multiply(2)

    def program(x, limit):
        kept = x[x > limit]
        _, filled = F.while_loop(lambda state: state[0] < kept.shape[0], fill, (0, kept))
        total, sums = F.scan(lambda total, x: (total + x, total * kept), 0.0, kept[1:])
        shared = compilation.as_subgraph(twice_updated)
        return twice_updated(kept), shared(kept), shared(kept) * 2, filled, total, sums

    with freeing_at_once():
        for limit in (2, 6):
            compare(program, X, np.array(limit, np.float32))


def test_extension_ops_take_late_sizes():
    def program(x, n):
        rows = F.broadcast_to(x, (n, 8)) + 1
        return fir(rows, x[:3]), apply(Times(2.0), [rows], using="host_reference")

    for n in (0, 3):
        compare(program, X, np.array(n))


def test_lazy_tensors_and_jit_stay_on_the_gpu():
    x = Tensor(X, device=GPU)
    for result in (x[x > 5] + 1, stagec.jit(lambda x: x[x > 5] + 1)(x), F.unique_values(x + 1)[6:]):
        assert (result.device, result.tolist()) == (GPU, [7, 8])


def test_a_key_gives_the_bits_of_the_cpu():
    def program(seed, n):
        key, _ = stagec.random.split(stagec.random.key(seed))
        return stagec.random.bits(key, [n]), stagec.random.uniform(key, [n, 3])

    compare(program, np.array(7), np.array(1001), tolerance=0)


# Waits and graphs


@pytest.mark.quick
def test_a_repeated_size_replays_graphs_that_need_no_update():
    with simulated_gpus(exact=False) as (gpu, _):
        run = ramp()
        for _ in range(4):
            gpu.counts.clear()
            results = run(X, 100)
            counts = gpu.counts.copy()
            del results
        assert counts["download"] == 1
        assert counts["replay"] >= 1 >= counts["launch"]
        assert counts["allocate"] == counts["create_graph"] == 0
        assert counts["update_graph"] <= 2  # Those that write the results.


@pytest.mark.quick
def test_new_sizes_make_no_new_graphs(gpu):
    run = ramp()
    for n in (3, 3, 3):
        check_ramp(run, n)
    graphs = gpu.counts["create_graph"]
    for n in (300, 300, 300, 2, 700, 4, 4, 4, 3):
        check_ramp(run, n)
    assert gpu.counts["create_graph"] == graphs


def test_a_profile_counts_each_launch_with_its_own_sizes():
    def program(x, n):
        return doubled(F.arange(n), 1), doubled(F.arange(2 * n), 1)

    def work(run):
        return [(event.name, event.flops, event.bytes) for event in run.profile(X, 5).events]

    runs = [compiled(program, VECTOR, COUNT, device=device) for device in (CPU(), GPU)]
    assert work(runs[0]) == work(runs[1])


# Memory


def test_memory_stays_level_over_calls_that_vary_and_fail():
    def calls(seed):
        for number, n in enumerate(np.random.default_rng(seed).integers(0, 500, 100).tolist()):
            check_ramp(run, n)
            if number % 10 == 0:
                with pytest.raises(StagecError):
                    run(X, 2**40)
        gc.collect()
        return gpu.allocated_bytes, tracemalloc.get_traced_memory()[0]

    with simulated_gpus(exact=False) as (gpu, _):
        run = ramp()
        tracemalloc.start()
        try:
            (on_gpu_before, on_host_before), (on_gpu_after, on_host_after) = calls(0), calls(1)
        finally:
            tracemalloc.stop()
        assert on_gpu_after == on_gpu_before
        assert on_host_after < on_host_before + 20_000


@pytest.mark.quick
def test_a_size_that_cannot_be_allocated_leaves_the_gpu_usable():
    with simulated_gpus(memory_bytes=1 << 20) as (gpu, _):
        run = ramp()
        for n in (100_000, 2**40, 2**62):  # The first fails only at its second value.
            with pytest.raises(OutOfMemoryError, match=r"no memory for int64|overflows") as caught:
                run(X, n)
            allocator.release_cache(gpu)
            assert gpu.allocated_bytes < 4096, caught
            check_ramp(run, 10)


@pytest.mark.parametrize("most_reused", [0, 1 << 20])
def test_dead_values_make_room_within_a_stretch(monkeypatch, most_reused):
    def program(n):
        x = F.arange(n)
        for _ in range(12):
            x = compilation.as_subgraph(lambda x: F.concat([x, x[:1]]))(x)
        return F.sum(x)

    for module in (late_memory, late_operations):
        monkeypatch.setattr(module, "MOST_REUSED", most_reused)
    with simulated_gpus(memory_bytes=30_000), freeing_at_once():
        assert compiled(program, COUNT)(1000).item() == 500 * 999


# Errors


def outcome(run, *arguments):
    try:
        return [array.tolist() for array in to_arrays(run(*arguments))]
    except StagecError as error:
        return type(error), re.sub("the size .* is divided", "a size is divided", error.message)


def test_errors_and_the_writes_before_them_are_the_cpus():
    @compilation.as_subgraph
    def pick(x, i):
        return x[i] + 1

    def program(buffer, x, n, m, i):
        first, second = F.ones([n]), F.ones([m])
        buffer[0] = F.sum(first)
        buffer[1] = pick(first, i) + pick(second, i)
        buffer[2] = F.sum(first + second)
        return F.ones([8 // (first.shape[0] % 5)]) + x[0]

    specs = BufferType("float32", [3]), VECTOR, COUNT, COUNT, COUNT
    on_cpu, run = compiled(program, *specs, device=CPU()), compiled(program, *specs)
    outcomes = set()
    for sizes in [(4, 4, 1), (-1, 4, 1), (2, 7, 3), (7, 2, 3), (3, 4, 0), (5, 5, 0), (3, 3, -3)]:
        right, buffer = np.zeros(3, np.float32), Tensor.zeros([3], device=GPU)
        expected = outcome(on_cpu, right, X, *sizes)
        assert outcome(run, buffer, X, *sizes) == expected
        assert_array_equal(buffer.to_numpy(), right)
        outcomes.add(str(expected))
    assert len(outcomes) == 5


# Streams


def test_streams_keep_their_order(gpu):
    first, second, has_run = Stream(GPU), Stream(GPU), []
    run = compiled(lambda x: doubled(x[x > 2], 3), TensorType("float32", ["n"]))
    with freeing_at_once():
        with first:
            earlier = run(X)
            gpu.enqueue(lambda: has_run.append(True), first.__cuda_stream__()[1])
        with second:
            assert_array_equal(run(X + 1).to_numpy(), 8 * (X[2:] + 1))
            assert not has_run
            assert_array_equal(run(earlier).to_numpy(), 64 * X[3:])


def test_threads_on_streams_of_their_own_share_the_memory():
    def work(n):
        with Stream(GPU):
            for _ in range(3):
                check_ramp(runs[n % 2], n)

    with simulated_gpus(exact=False):
        runs = ramp(), ramp()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(70, 100)))


@pytest.mark.quick
def test_a_graph_cannot_record_the_reading_of_a_size(gpu):
    run, stream, x = ramp(), Stream(GPU), Tensor(X, device=GPU)
    with stream, gpu.capturing(stream.__cuda_stream__()[1]) as graph:
        with pytest.raises(stagec.UnsupportedError, match="record a size that depends on data"):
            run(x, 3)
        assert graph.steps == []
    check_ramp(run, 3)

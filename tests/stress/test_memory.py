"""Memory, files, threads and mappings stay level over many calls and many dropped programs."""

import gc
import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import stagec
from stagec import Tensor, TensorType, compilation
from stagec import functional as F
from tests.stress import jobs
from tests.stress.children import in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

#: What a third may add: allocators keep some, and bounded tables fill.
SLACK = {"bytes": 2 << 20, "objects": 15_000, "mappings": 16, "files": 0, "threads": 0}


def usage():
    gc.collect()
    return {
        "bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"),
        "objects": sys.getallocatedblocks(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def check_level(work, count):
    """A leak shows in each third of the steps. Warming up, or a heap that grows once, does not."""
    levels = [usage()]
    for third in range(3):
        for step in range(third * count // 3, (third + 1) * count // 3):
            work(step)
        levels.append(usage())
    growth = {name: min(b[name] - a[name] for a, b in pairwise(levels)) for name in SLACK}
    print(work.__name__, count, growth)
    assert all(growth[name] <= SLACK[name] for name in SLACK), (work.__name__, levels)


def _pick(x, index):
    """It has late values, a state that grows and a late result, and may fail among them."""
    kept = x[x % 3 > 0]
    grown = F.while_loop(lambda v: v.shape[0] < 500, lambda v: F.concat([v, v, F.ones([1])]), kept)
    return F.sort(grown) * kept[index]


def call_often(count):
    stagec.set_num_threads(4)
    shared, x, state = jobs.Shared(), jobs.numbers(0, 8, 64), Tensor.zeros([64])
    outer = compilation.compile(lambda a, b: a[:1] + b[:1])(
        TensorType("float32", ["m"]), TensorType("float32", ["n"])
    )
    line = np.ones(1024, np.float32)
    pick = compilation.compile(_pick)(TensorType("float32", ["n"]), TensorType("int64", []))

    def fixed_shapes(step):
        shared.run(x)
        shared.graph.run([x])

    def new_sizes(step):
        outer(line[: 1 + step % 1000], line[: 1 + step // 1000])

    def failing(step):
        with suppress(IndexError, TypeError):
            shared.take(x if step % 2 else x.astype(np.int8), 8 + step)

    def late_sizes(step):
        with suppress(IndexError):
            pick(np.arange(step * 7919 % 3000, dtype=np.float32), np.array(step % 100))

    def lazy_loop(step):
        nonlocal state
        state = step - state

    def lazy_reads(step):
        state[step % 64].item()

    def jit(step):
        shared.jitted(x, step)

    def host_reference(step):
        shared.on_host(x)

    shared.run(jobs.numbers(0, 4096, 64))  # It starts the workers.
    calls = fixed_shapes, new_sizes, failing, late_sizes
    for work in (*calls, lazy_loop, lazy_reads, jit, host_reference):
        check_level(work, count)


def test_many_calls(share_of):
    in_child(call_often, share_of(100_000))


def call_a_gpu_often(count):
    from tests.gpu.harness import GPU, simulated_gpus

    with simulated_gpus(assemble=False):
        run = compilation.compile(lambda x: x * 2 + 1)(TensorType("float32", ["n"], GPU))
        line = np.ones(100, np.float32)

        def simulated_gpu(step):
            run(line[: 1 + step % 100]).to_numpy()

        check_level(simulated_gpu, count)


def test_many_calls_of_a_simulated_gpu(share_of):
    in_child(call_a_gpu_often, share_of(3000))


def make_and_drop(count):
    stagec.set_num_threads(4)
    stagec.set_cache_programs(4)
    shared = jobs.Shared()
    shared.run(jobs.numbers(0, 4096, 64))

    def compile_anew(step):
        compilation.compile(lambda x: x + step)(jobs.ROWS)(shared.weight)

    def resize_the_pool(step):
        stagec.set_num_threads(3)
        shared.do_call(8)
        stagec.set_num_threads(4)
        shared.do_call(8)

    for work in (compile_anew, shared.do_bind, shared.do_pickle, *jobs.FRESH, resize_the_pool):
        check_level(work, count)


def test_many_programs_that_are_dropped(share_of):
    in_child(make_and_drop, max(share_of(300), 3))

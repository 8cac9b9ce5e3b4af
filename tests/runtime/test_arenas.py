"""Programs share their working memory, and what waits for later runs is bounded in bytes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stagec
from stagec import Tensor, TensorType, compilation
from stagec import functional as F
from stagec.runtime.arrays import recycling

MIB = 1 << 20


def total(x):
    """For `n` thousand elements, the running sums take `n` MiB of working memory."""
    return F.cumulative_sum(F.broadcast_to(x, (256, x.shape[0])), axis=0).max()


@pytest.fixture(autouse=True)
def no_idle_arenas():
    recycling.free_arenas()


@pytest.mark.parametrize("call", [stagec.jit(total), lambda x: total(Tensor(x))])
def test_the_programs_of_many_shapes_keep_one_arena(call):
    tracemalloc.start()
    try:
        for size in range(16384, 16388):
            assert call(np.ones(size, np.float32)).item() == 256
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    assert (
        16 * MIB
        <= recycling.idle_arena_bytes()
        <= sum(trace.size for trace in held.traces)
        < 32 * MIB
    )


def test_idle_arenas_are_bounded_and_runs_never_share_one(monkeypatch):
    monkeypatch.setattr(recycling, "MOST_IDLE_BYTES", 3 * MIB)
    run = compilation.compile(total)(TensorType("float32", ["n"]))

    def is_right(turn):
        return run(np.full(1024 + turn, turn, np.float32)).item() == 256 * turn

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(200)))
    assert MIB <= recycling.idle_arena_bytes() <= 3 * MIB
    recycling.free_arenas()
    assert run(np.ones(4096, np.float32)).item() == 256
    assert recycling.idle_arena_bytes() == 0

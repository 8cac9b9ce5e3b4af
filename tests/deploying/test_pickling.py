"""Callables in other processes."""

import collections
import multiprocessing
import pickle
import sys

import numpy as np
import pytest

import stagec
from stagec import compilation
from stagec.runtime.arrays.memory import allocate_block
from stagec.runtime.cpu import machine_code
from stagec.runtime.target import named_target
from tests.deploying import model
from tests.deploying.model import OTHER_WEIGHTS, call, check


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_copy_runs_and_binds(run, protocol):
    copy = pickle.loads(pickle.dumps(run, protocol))
    assert type(call(copy)) is model.Result
    check(call(copy))
    check(call(copy.bind(OTHER_WEIGHTS)), OTHER_WEIGHTS)


def test_an_unbound_callable_stays_so():
    with pytest.raises(stagec.WeightError, match="not bound"):
        call(pickle.loads(pickle.dumps(model.stage().compile())))


def test_classes_that_pickle_cannot_name_get_stand_ins():
    class Settings:
        factor = 2

    Pair = collections.namedtuple("Pair", "first second")
    x = np.ones(2, np.float32)
    run = compilation.compile(lambda p, s: Pair(p.first * s.factor, 7))(Pair(x, x), Settings())
    result = pickle.loads(pickle.dumps(run))(Pair(x, x), Settings())
    assert (result.first.tolist(), result.second) == ([2, 2], 7)


@pytest.mark.parametrize("offset", [0, 8])
def test_out_of_band_weights_are_shared_if_they_are_aligned(run, offset):
    buffers = []
    data = pickle.dumps(run, 5, buffer_callback=buffers.append)
    assert len(data) < model.WEIGHTS["w"].nbytes
    assert any(np.shares_memory(buffer.raw(), run._function.packed.block) for buffer in buffers)
    stored = [allocate_block(offset + b.raw().nbytes, "a test")[offset:] for b in buffers]
    for place, buffer in zip(stored, buffers, strict=True):
        place[:] = buffer.raw()
    copy = pickle.loads(data, buffers=stored)
    assert any(np.shares_memory(place, copy._function.packed.block) for place in stored) == (
        offset == 0
    )
    assert copy._function.packed.block.ctypes.data % 64 == 0
    check(call(copy))


def test_code_for_another_cpu_is_refused(run, monkeypatch):
    other = "x86-64" if "aarch64" in run._program.executable.code.target.triple else "aarch64"
    monkeypatch.setattr(machine_code, "detected_target", lambda: named_target(other))
    with pytest.raises(stagec.UnsupportedError, match="cannot run on this CPU"):
        call(pickle.loads(pickle.dumps(run)))


def work(run):
    before = stagec.cache.info().misses
    return call(run), stagec.cache.info().misses - before, "mlir" in sys.modules


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_run_it_without_compiling(run, method):
    call(run)  # The parent's threads are running when it forks.
    with multiprocessing.get_context(method).Pool(2) as pool:
        for result, compiled, has_mlir in pool.map_async(work, [run] * 3).get(timeout=60):
            check(result)
            assert (compiled, has_mlir) == (0, method == "fork")

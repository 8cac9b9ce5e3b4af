"""The thread pool, driven by small kernels."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from stagec.compiler.codegen.builder.pointers import PointerTo
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.thread_pool import ThreadPool, current_pool
from stagec.support import config
from tests.lowering.kernels import library_of, thread_pool_code
from tests.processes import run_alone

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

INTEGERS = PointerTo(DType.int64)
Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


@cache
def counter():
    """A kernel that counts the runs of each task, and the tasks of each worker."""

    def count(b, runs, task, scratch):
        runs[task] = runs[task] + 1
        scratch[0] = scratch[0] + 1

    return library_of([INTEGERS, DType.int64, INTEGERS], count)


@cache
def launcher():
    """Native code that launches a kernel many times in a row."""

    def repeat(b, entry, state, kernel, arguments, tasks, scratch, launches):
        with b.loop(0, launches):
            b.call(entry, state, kernel, arguments, tasks, scratch, 8)

    return library_of([*[INTEGERS] * 4, DType.int64, INTEGERS, DType.int64], repeat)


def launch(pool, kernel, tasks, launches=1):
    """Gives the kernel's array with an entry for each task, and that with one for each worker."""
    runs, shares = np.zeros(tasks, np.int64), np.zeros(pool.threads, np.int64)
    repeat = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(launcher().address("kernel"))
    repeat(pool.entry, pool.state, kernel, runs.ctypes.data, tasks, shares.ctypes.data, launches)
    return runs, shares


def check_counts(pool, tasks=13, launches=200):
    runs, shares = launch(pool, counter().address("kernel"), tasks, launches)
    assert runs.tolist() == [launches] * tasks
    assert shares.sum() == tasks * launches


def check_all_take_part(pool):
    """Launches tasks that can finish only if each has a thread, and a scratch, to itself."""
    barrier, scratches = threading.Barrier(pool.threads, timeout=30), set()

    @Kernel
    def meet(arguments, task, scratch):
        barrier.wait()
        scratches.add(scratch)

    _, shares = launch(pool, ctypes.cast(meet, ctypes.c_void_p).value, pool.threads)
    assert scratches == {shares.ctypes.data + 8 * worker for worker in range(pool.threads)}


def pool_of(threads):
    config.set_num_threads(threads)
    return current_pool(thread_pool_code())


def thread_ids():
    return set(os.listdir("/proc/self/task"))


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(config, "usable_cores", lambda: 1024)
    yield
    config.set_num_threads(None)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_every_task_runs_once(threads):
    pool = pool_of(threads)
    for tasks in (0, 1, 2, 3, 100):
        check_counts(pool, tasks, launches=3000)


@pytest.mark.parametrize("threads", [4, 24])
def test_sleeping_workers_wake_up(threads):
    pool = pool_of(threads)
    for pause in (0, 0.0001, 0.0002, 0.0003, 0.01):
        check_all_take_part(pool)
        time.sleep(pause)


def test_callers_share_a_pool_while_its_size_changes():
    check_counts(pool_of(2))
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda turn: check_counts(pool_of(2 + turn // 4 % 3)), range(60)))


def test_the_pool_follows_the_setting():
    assert pool_of(3) is pool_of(3)
    assert pool_of(2).threads == 2


@linux_only
def test_workers_start_late_block_signals_idle_and_end():
    pool, others = ThreadPool(thread_pool_code(), 3), thread_ids()
    check_counts(pool, tasks=1)
    assert thread_ids() <= others
    check_all_take_part(pool)
    workers = [Path("/proc/self/task", name) for name in thread_ids() - others]
    assert len(workers) == 2
    for worker in workers:
        blocked = int((worker / "status").read_text().split("SigBlk:")[1].split()[0], 16)
        assert blocked >> (signal.SIGINT - 1) & 1
        assert eventually(lambda worker=worker: "sleeping" in (worker / "status").read_text())
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    del pool
    assert eventually(lambda: not any(worker.exists() for worker in workers))


@linux_only
def test_a_launch_of_few_tasks_wakes_few_workers():
    pool, others = ThreadPool(thread_pool_code(), 16), thread_ids()
    check_all_take_part(pool)
    workers = [Path("/proc/self/task", name, "status") for name in thread_ids() - others]

    def switches_once_asleep():
        assert eventually(lambda: all("sleeping" in worker.read_text() for worker in workers))
        return [worker.read_text().partition("voluntary_ctxt")[2] for worker in workers]

    before = switches_once_asleep()
    check_counts(pool, tasks=3)
    assert sum(map(str.__ne__, before, switches_once_asleep())) <= 2


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def check_fork_and_exit_during_a_run():
    config.usable_cores = lambda: 1024
    check_counts(pool_of(3))
    threading.Thread(target=check_counts, args=(pool_of(3), 13, 10**12), daemon=True).start()
    for _ in range(3):
        child = os.fork()
        if child == 0:
            check_all_take_part(pool_of(3))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        check_counts(pool_of(3))


def test_fork_and_exit_during_a_run():
    run_alone(check_fork_and_exit_during_a_run)


def check_without_room_for_stacks():
    config.usable_cores = lambda: 1024
    check_counts(pool_of(1))
    pool, before = pool_of(200), len(thread_ids())
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (20 << 20),) * 2)
    check_counts(pool)
    assert len(thread_ids()) - before < 199


@linux_only
def test_workers_that_cannot_start_are_not_needed():
    run_alone(check_without_room_for_stacks)

"""A run never starts more threads than its process has cores."""

import os
import sys

import numpy as np
import pytest

import stagec
from stagec import compilation
from stagec.support import config
from tests.processes import run_alone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def threads():
    return set(os.listdir("/proc/self/task"))


def workers_started_by_a_run():
    x = np.ones((512, 512), np.float32)
    run, before = compilation.compile(lambda x: x @ x)(x), threads()
    assert run(x).to_numpy()[0, 0] == 512
    return len(threads() - before)


def check_more_threads_than_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    stagec.set_num_threads(64)
    assert workers_started_by_a_run() == config.usable_cores() - 1 <= 1
    assert stagec.get_num_threads() == 64

    if (child := os.fork()) == 0:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os._exit(workers_started_by_a_run())
    assert os.waitpid(child, 0)[1] == 0


def test_more_threads_than_cores_and_a_pinned_child():
    run_alone(check_more_threads_than_cores)


def test_a_process_that_is_pinned_later_follows(monkeypatch):
    now, cores = [0.0], [8]
    monkeypatch.setattr(config, "monotonic", lambda: now[0])
    monkeypatch.setattr(config, "usable_cores", lambda: cores[0])
    stagec.set_num_threads(4)
    try:
        assert config.threads_for_a_run() == 4
        now[0], cores[0] = 1.0, 1
        assert config.threads_for_a_run() == 1
    finally:
        stagec.set_num_threads(None)

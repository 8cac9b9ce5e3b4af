"""A long program is compiled in parts, on several threads, into one object file."""

import ctypes
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest

import stagec
from stagec import InternalError, compilation
from stagec import functional as F
from stagec.compiler import backend
from stagec.compiler.driver import compile_module
from stagec.compiler.lowering import machine
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.target import host_target, named_target
from stagec.support.llvm import llvm
from stagec.support.threads import Jobs
from tests.helpers import assert_close, sample

#: They call each other by name and by address, and use constants and the C library.
PARTS = [
    """
    declare double @fmod(double, double)

    define hidden double @wrap(double %x) {
      %y = call double @fmod(double %x, double 7.25)
      ret double %y
    }
    """,
    """
    define hidden double @apply(ptr %function, double %x) {
      %y = call double %function(double %x)
      %z = fadd double %y, 0.125
      ret double %z
    }
    """,
    """
    declare hidden double @wrap(double)
    declare hidden double @apply(ptr, double)

    define double @entry(double %x) {
      %y = fmul double %x, 1.5
      %z = call double @apply(ptr @wrap, double %y)
      ret double %z
    }
    """,
]


def object_file_of(parts):
    with machine.Parts(host_target()) as compiled:
        for part in parts:
            compiled.add(part)
        return compiled.object_file()


def test_the_joined_parts_run():
    library = Library(object_file_of(PARTS), ["entry"])
    entry = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("entry"))
    assert entry(10.0) == 15 % 7.25 + 0.125


def test_an_error_in_a_part_leaves_no_thread_behind():
    with pytest.raises(InternalError, match="LLVM rejects"):
        object_file_of([*PARTS, "no IR"])
    assert "stagec-helper" not in [thread.name for thread in threading.enumerate()]


X = sample(5, 5)


@pytest.fixture
def staged(monkeypatch):
    """A program whose two kernels are each cut off as a part, and share their register tiles."""
    monkeypatch.setattr(backend, "_OPS_OF_A_PART", 1)
    return compilation.stage(lambda x: F.abs(x @ x) @ x + 0.75)(X)


def test_a_program_in_parts_runs_and_shows_its_assembly(staged):
    run = staged.compile()
    assert_close(run(X), np.abs(X @ X) @ X + 0.75)
    assert all(name in run.assembly() for name in ("kernel0_", "kernel1_"))


@pytest.mark.parametrize("name", ["x86-64", "aarch64"])
def test_the_file_is_the_same_for_any_number_of_threads(staged, name):
    together = compile_module(staged._program, named_target(name)).code.object_file
    try:
        stagec.set_num_threads(1)
        assert compile_module(staged._program, named_target(name)).code.object_file == together
    finally:
        stagec.set_num_threads(None)
    sections = llvm.ObjectFileRef.from_data(together).sections()
    assert sum(section.name() == b".text" for section in sections) >= 3


def test_jobs_run_at_once():
    barrier, arrived = threading.Barrier(3, timeout=30), []
    with closing(Jobs(threads=3)) as jobs:
        for _ in range(3):
            jobs.add(lambda: arrived.append(barrier.wait()))
        jobs.finish()
    assert sorted(arrived) == [0, 1, 2]


def test_closing_waits_for_a_job_after_a_signal_has_ended_the_first_wait():
    """LLVM would otherwise go on in a module that has been freed."""
    started, interrupted, done = threading.Event(), threading.Event(), []

    def job():
        started.set()
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        interrupted.wait(30)
        time.sleep(0.05)
        done.append(True)

    def time_out(*_):
        interrupted.set()
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError), closing(Jobs(threads=2)) as jobs:
            jobs.add(job)
            started.wait(30)
            jobs.finish()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert done


def test_the_error_of_a_job_is_raised():
    jobs = Jobs(threads=2)
    jobs.add(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jobs.finish()

"""Both sides of a fork go on, whatever the parent's other threads were doing."""

import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import pytest

import stagec
from tests.stress import jobs
from tests.stress.children import attempt, in_child


def run_in_fork(chosen, seed):
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(90)
    for job in chosen:
        attempt(job, seed)


def fork(chosen, seed):
    if seed % 2:
        child = multiprocessing.get_context("fork").Process(target=run_in_fork, args=[chosen, seed])
        child.start()
        child.join()
        assert child.exitcode == 0
    elif child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        try:
            run_in_fork(chosen, seed)
        finally:
            os._exit(0)


def fork_amid_work(count):
    """Each child begins with the very jobs that the threads were in."""
    stagec.set_num_threads(4)
    choices = [*jobs.Shared().jobs, *jobs.FRESH, jobs.change_settings]
    doing, is_over, may_work = {}, False, threading.Event()

    def work(number):
        rng = random.Random(number)
        while may_work.wait() and not is_over:
            doing[number] = rng.choice(choices)
            attempt(doing[number], rng.randrange(10_000))

    os.register_at_fork(after_in_parent=may_work.clear)  # The child gets the cores.
    sys.setswitchinterval(1e-4)
    threads = [threading.Thread(target=work, args=[number], daemon=True) for number in range(4)]
    for thread in threads:
        thread.start()
    for seed in range(count):
        may_work.set()
        time.sleep(random.Random(seed).uniform(0.005, 0.05))
        fork([*doing.values(), jobs.compile_and_call], seed)
    is_over = True
    may_work.set()
    for thread in threads:
        thread.join()


def test_a_fork_amid_every_kind_of_work(share_of):
    in_child(fork_amid_work, 1 + share_of(60))


def fork_during_import(name, package):
    job = getattr(jobs, name)
    thread = threading.Thread(target=attempt, args=[job, 0])
    thread.start()
    while package not in sys.modules and thread.is_alive():
        time.sleep(0.001)
    fork([job], 0)
    thread.join()


IMPORTS = [
    ("compile_and_call", "mlir.ir"),
    ("compile_and_call", "llvmlite.binding"),
    ("compile_and_call", "stagec.functional"),
    ("compile_and_call", "stagec.compiler.codegen.builder"),
    ("jit_of_vmap", "stagec.frontend.jit.function"),
    ("through_onnx", "onnx"),
]


@pytest.mark.parametrize("number", range(len(IMPORTS)))
def test_a_fork_during_another_threads_import(number, share_of):
    if number >= share_of(len(IMPORTS)):
        pytest.skip("beyond this run's share")
    in_child(fork_during_import, *IMPORTS[number])

"""Signals reach a run that is in native code, and spare what they would break."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

from stagec import BufferType, TensorType, compilation
from stagec import functional as F
from stagec.extension import ExtensionOp, apply
from stagec.runtime.cpu.callbacks import Callback, handle_signals
from stagec.support.process import uninterrupted

pytestmark = pytest.mark.cpu_only

NUMBER = TensorType("int64", [])


@contextmanager
def alarm(handler=signal.default_int_handler, interval=0.5):
    """It rings again, as Python drops what is raised in a callback of the collector, like JAX's."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@dataclass(frozen=True)
class NextOnHost(ExtensionOp):
    family_id = "tests.next_on_host.v1"
    input_count = output_count = 1

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[0])]

    def host_reference(self, x):
        return [x + 1]


def count_to(end, step=lambda i: i + 1):
    return F.while_loop(lambda i: i < end, step, end * 0)


@pytest.mark.parametrize("way", ["__call__", "profile"])
@pytest.mark.parametrize("step", [lambda i: i + 1, lambda i: apply(NextOnHost(), [i])[0]])
def test_an_endless_loop_is_interrupted_and_runs_again(step, way):
    run = compilation.compile(lambda end: count_to(end, step))(NUMBER)
    with pytest.raises(KeyboardInterrupt), alarm():
        getattr(run, way)(2**62)
    assert run(5).item() == 5


def test_an_interrupted_run_makes_no_later_write():
    def write_around_a_loop(buffer, end):
        buffer[0] = 1
        buffer[1] = count_to(end)

    run = compilation.compile(write_around_a_loop)(BufferType("int64", [2]), NUMBER)
    buffer = np.full(2, -1)
    with pytest.raises(KeyboardInterrupt), alarm():
        run(buffer, 2**62)
    assert buffer.tolist() == [1, -1]


def test_a_handler_may_return_and_may_call_the_program():
    run, seen = compilation.compile(count_to)(NUMBER), []

    def handler(*_):
        seen.append(run(3).item())
        if len(seen) == 2:
            raise TimeoutError

    with pytest.raises(TimeoutError), alarm(handler, interval=0.03):
        run(2**62)
    assert seen[:2] == [3, 3]


@pytest.mark.parametrize(
    ("function", "rows", "polls"),
    [(lambda x: x @ x.T @ x, 8, False), (lambda x: x @ x.T @ x, "n", True), (abs, "n", False)],
)
def test_only_a_program_that_may_take_long_polls(function, rows, polls):
    run = compilation.compile(function)(TensorType("float32", [rows, 8]))
    assert run._program.executable.linkage.polls is polls


def test_an_interrupt_waits_for_the_end_of_an_uninterrupted_block():
    steps = []

    @uninterrupted()
    def work():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        steps.append("finished")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert steps == ["finished"]


def test_an_uninterrupted_block_runs_on_a_thread_that_is_taken_for_the_main_one(monkeypatch):
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(uninterrupted()(lambda: "finished")).result() == "finished"


def test_a_failure_that_an_earlier_run_left_behind_is_not_raised():
    failures = [RuntimeError("from an earlier run")]
    Callback(handle_signals, {}, failures)
    assert failures == []

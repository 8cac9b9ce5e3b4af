"""A process ends in silence, with status 0 and no child left, whatever is still going on."""

import atexit
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import stagec
from stagec import TensorType, compilation
from tests.stress import jobs
from tests.stress.children import in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def print_children():
    for thread in Path("/proc/self/task").iterdir():
        print((thread / "children").read_text(), end=" ")


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def check_exit(function, *arguments):
    children = in_child(function, *arguments, seconds=120).split()
    deadline = time.monotonic() + 30
    while any(map(is_running, children)):
        assert time.monotonic() < deadline, f"{function.__name__}{arguments} has left {children}"
        time.sleep(0.01)
    return children


def endless(body):
    def loop(x):
        return stagec.functional.while_loop(lambda x: x[0, 0] == x[0, 0], body, x)

    run = compilation.compile(loop)(jobs.ROWS)
    return lambda seed: run(jobs.numbers(seed, 2000, 64))


def compile_anew(seed):
    F = stagec.functional
    compilation.compile(lambda x: F.softmax(F.tanh(x @ x.T) + seed))(
        TensorType("float32", [99, 99])
    )


def parse(seed):
    compilation.parse(str(compilation.stage(jobs.layer(seed))(jobs.ROWS)))


BUSY = {
    "compile": lambda: compile_anew,
    "parse": lambda: parse,
    "native loop": lambda: endless(lambda x: -x),
    "host reference": lambda: endless(jobs.host_op()),
    "lazy": lambda: jobs.lazy_ops,
}


def exit_amid(kinds, seed):
    stagec.set_num_threads(4)
    jobs.print_and_parse(0)
    for job in [BUSY[kind]() for kind in kinds]:
        calls = map(job, itertools.count())
        threading.Thread(target=lambda calls=calls: [*calls], daemon=True).start()
    time.sleep(random.Random(seed).uniform(0.05, 0.3))
    print_children()


def test_exit_with_busy_daemon_threads(share_of):
    cases = itertools.cycle([list(BUSY), *([kind] for kind in BUSY)])
    for seed in range(share_of(12)):
        check_exit(exit_amid, next(cases), seed)


def work_at_exit():
    """Handlers run last to first, so one runs before stagec's own and one after."""
    stagec.set_num_threads(4)
    atexit.register(print_children)
    atexit.register(jobs.print_and_parse, 1)
    jobs.print_and_parse(0)
    atexit.register(jobs.compile_and_call, 2)


def test_exit_handlers_may_compile_and_run():
    check_exit(work_at_exit)


def leave_a_fork_behind():
    """The parent's helper must not wait for a child that has inherited its pipes."""
    parse(0)
    print_children()
    (helper,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    if os.fork():
        sys.stdout.flush()
        os._exit(0)
    signal.alarm(60)
    while is_running(helper):
        time.sleep(0.01)
    parse(1)
    print_children()
    print("0", flush=True)
    os._exit(0)


def test_a_fork_has_a_parser_of_its_own():
    assert check_exit(leave_a_fork_behind)[-1] == "0"

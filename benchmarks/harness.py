"""Measures contenders in turns, each in a process of its own, and checks that they agree."""

from __future__ import annotations

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

#: Long enough for the threads of the last contender to stop spinning and go to sleep.
PAUSE_SECONDS = 0.5

_THREAD_SETTINGS = ("STAGEC_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_TELEMETRY_SETTINGS = ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY")

Output: TypeAlias = npt.NDArray[Any]


class Task(NamedTuple):
    """`run` is timed. `prepare` comes before each run, and is not."""

    run: Callable[[], Output]
    prepare: Callable[[], object] = lambda: None


#: Sets up one runtime for a number of threads, and gives its tasks by name. It must pickle.
Contender: TypeAlias = Callable[[int], Mapping[str, Task]]


@dataclass
class Result:
    """What was measured of one contender."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    peak_bytes: int = 0


def measure(
    contenders: Mapping[str, Contender], *, threads: int, rounds: int, tolerance: float
) -> dict[str, Result]:
    """Times every task of every contender once a round.

    No output may differ from the first contender's by more than `tolerance`.
    """
    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, str(threads)))
    os.environ.update(dict.fromkeys(_TELEMETRY_SETTINGS, "1"))
    results = {name: Result() for name in contenders}
    expected: dict[str, Output] = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_new_worker()) for name in contenders}
        for name, worker in workers.items():
            _report(f"Setting up {name}")
            task_names = worker.submit(_set_up, contenders[name], threads).result()
        for number in range(rounds):
            _report(f"Round {number + 1} of {rounds}")
            for task in task_names:
                for name, worker in workers.items():
                    time.sleep(PAUSE_SECONDS)
                    seconds, output = worker.submit(_time, task).result()
                    _check(
                        f"{task} of {name}", output, expected.setdefault(task, output), tolerance
                    )
                    results[name].seconds.setdefault(task, []).append(seconds)
        for name, worker in workers.items():
            results[name].peak_bytes = worker.submit(_peak_bytes).result()
    return results


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _report(progress: str) -> None:
    print(progress, file=sys.stderr)


def _check(role: str, output: Output, expected: Output, tolerance: float) -> None:
    np.testing.assert_allclose(
        output, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=role, strict=True
    )


# What follows runs in the workers.

_tasks: dict[str, Task] = {}


def _set_up(contender: Contender, threads: int) -> list[str]:
    _tasks.update(contender(threads))
    return list(_tasks)


def _time(name: str) -> tuple[float, Output]:
    """Times the second of two runs: the first wakes the threads and warms the allocator."""
    task = _tasks[name]
    task.prepare()
    task.run()
    task.prepare()
    started = time.perf_counter()
    output = task.run()
    return time.perf_counter() - started, output


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

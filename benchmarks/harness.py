"""Measures a suite's contenders in turns, and checks that they agree."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from benchmarks.results import Result, Times
from benchmarks.suite import Case, Suite
from benchmarks.worker import BenchmarkError, Worker


def measure(suite: Suite, cases: Sequence[Case], peers: Sequence[str], rounds: int) -> Result:
    """Gives each contender one turn a round at each of `cases`."""
    contenders = {**suite.ours, **suite.peers}
    entrants = {case.name: suite.entrants(case, peers) for case in cases}
    needed = dict.fromkeys(name for names in entrants.values() for name in names)
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(name, contenders[name]))) for name in needed
        }
        seconds = {}
        for case, names in entrants.items():
            print(f"Measuring {case}", file=sys.stderr)
            present = {name: workers[name] for name in names}
            outputs = {name: worker.set_up(case) for name, worker in present.items()}
            check_agreement(case, outputs, suite.tolerance)
            seconds[case] = _take_turns(present, rounds)
        return Result(seconds, {name: worker.peak_bytes() for name, worker in workers.items()})


def _take_turns(workers: Mapping[str, Worker], rounds: int) -> Times:
    """Each round starts with another contender, so that none always has the same place."""
    names = list(workers)
    times: Times = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(workers[name].time())
    return times


def check_agreement(case: str, outputs: Mapping[str, Any], tolerance: float) -> None:
    """Refuses an output that differs from the first by over `tolerance` of its largest value."""
    (first, expected), *others = outputs.items()
    if expected is None:
        return
    allowed = tolerance * np.abs(expected).max()
    for name, output in others:
        if (output.shape, output.dtype) != (expected.shape, expected.dtype):
            raise BenchmarkError(
                f"{case}: {name} gives {output.dtype}{list(output.shape)}, "
                f"but {first} gives {expected.dtype}{list(expected.shape)}"
            )
        error = np.abs(output - expected).max()
        if not error <= allowed < np.inf:
            raise BenchmarkError(
                f"{case}: {name} differs from {first} by {error:.3g}, and {allowed:.3g} is allowed"
            )

"""Measures a suite's contenders in turns, and checks that they agree."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from benchmarks.results import Result, Times
from benchmarks.suite import STAGEC, Case, Suite
from benchmarks.worker import BenchmarkError, ContenderError, Worker


def measure(suite: Suite, cases: Sequence[Case], peers: Sequence[str], rounds: int) -> Result:
    """Gives each contender one turn a round at each of `cases`."""
    contenders = {**suite.ours, **suite.peers}
    entrants = {case.name: suite.entrants(case, peers) for case in cases}
    needed = dict.fromkeys(name for names in entrants.values() for name in names)
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(name, contenders[name]))) for name in needed
        }
        result = Result({}, {})
        for case, names in entrants.items():
            print(f"Measuring {case}", file=sys.stderr)
            present = {name: workers[name] for name in names}
            _measure_case(suite, case, present, rounds, result)
        result.peak_bytes = {name: worker.peak_bytes() for name, worker in workers.items()}
        return result


def _measure_case(
    suite: Suite, case: str, workers: Mapping[str, Worker], rounds: int, result: Result
) -> None:
    """Adds a case to `result`. A contender that fails drops out; without stagec none is timed."""
    failures: dict[str, str] = {}

    def drop(error: ContenderError) -> None:
        if error.name in suite.ours and not suite.is_survey:
            raise error
        print(error, file=sys.stderr)
        failures[error.name] = error.reason
        workers[error.name].restart()

    outputs = {}
    for name, worker in workers.items():
        try:
            outputs[name] = worker.set_up(case)
        except ContenderError as error:
            drop(error)
    if not suite.is_survey:
        check_agreement(case, outputs, suite.tolerance)
    elif STAGEC in outputs:
        failures.update(wrong_outputs(outputs, suite.tolerance))
    while STAGEC not in failures:
        sound = {name: worker for name, worker in workers.items() if name not in failures}
        try:
            times = _take_turns(sound, rounds)
            profile = sound[STAGEC].profile() if STAGEC in sound else ""
            weights = {name: found for name, worker in sound.items() if (found := worker.weights())}
        except ContenderError as error:
            drop(error)
            continue
        result.seconds[case] = times
        if profile:
            result.profiles[case] = profile
        if weights:
            result.weights[case] = dict(weights)
        break
    if failures:
        result.failures[case] = failures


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
    for name, output in others:
        if difference := _difference(output, expected, first, tolerance):
            raise BenchmarkError(f"{case}: {name} {difference}")


def wrong_outputs(outputs: Mapping[str, Any], tolerance: float) -> dict[str, str]:
    """Who is wrong, and how: stagec if no peer agrees with it, and else each peer that does not."""
    ours = outputs[STAGEC]
    peers = {name: output for name, output in outputs.items() if name != STAGEC}
    ours_against = [_difference(ours, output, name, tolerance) for name, output in peers.items()]
    if peers and all(ours_against):
        return {STAGEC: "; ".join(ours_against)}
    return {
        name: difference
        for name, output in peers.items()
        if (difference := _difference(output, ours, STAGEC, tolerance))
    }


def _difference(output: Any, expected: Any, source: str, tolerance: float) -> str:
    """How `output` differs from what the contender `source` gives. Empty if they agree."""
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return (
            f"gives {output.dtype}{list(output.shape)}, "
            f"but {source} gives {expected.dtype}{list(expected.shape)}"
        )
    if expected.dtype == np.bool_:
        output, expected = output.astype(np.int8), expected.astype(np.int8)
    error, allowed = np.abs(output - expected).max(), tolerance * np.abs(expected).max()
    if error <= allowed < np.inf:
        return ""
    return f"differs from {source} by {error:.3g}, and {allowed:.3g} is allowed"

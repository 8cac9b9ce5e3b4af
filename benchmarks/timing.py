"""Makes turns out of functions."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from time import perf_counter

from benchmarks.suite import Sample, Turn

WARM_UP_SECONDS = 0.01
#: Calls are timed in batches that last this long, beside which reading the clock costs nothing.
BATCH_SECONDS = 0.0005


def repeated(run: Callable[[], object], seconds: float = 0.15) -> Turn:
    """A turn that calls `run` for `seconds`, at least once, and gives the median time of a call.

    Untimed calls of `run` come first, to wake the threads and to fill the caches.
    """

    def turn() -> Sample:
        calls, started = 0, perf_counter()
        while (elapsed := perf_counter() - started) < WARM_UP_SECONDS:
            run()
            calls += 1
        batch = math.ceil(BATCH_SECONDS * calls / elapsed)
        times: list[float] = []
        deadline = perf_counter() + seconds
        while True:
            started = perf_counter()
            for _ in range(batch - 1):
                run()
            output = run()
            ended = perf_counter()
            times.append((ended - started) / batch)
            if ended >= deadline:
                return Sample(statistics.median(times), output)
            del output  # As in a loop that drops its results, the next call can reuse the memory.

    return turn


def after(prepare: Callable[[], object], run: Callable[[], object]) -> Turn:
    """A turn that times one call of `run`, for work that needs `prepare` before every call."""

    def turn() -> Sample:
        prepare()
        started = perf_counter()
        output = run()
        return Sample(perf_counter() - started, output)

    return turn


def briefly(run: Callable[[], object]) -> Turn:
    """A short turn of `repeated`, for a suite of many single operators."""
    return repeated(run, seconds=0.015)


def fastest(*turns: Turn) -> Turn:
    """The best of several ways to do the same work, by a few trials of each."""
    return min(turns, key=lambda turn: min(turn().seconds for _ in range(2)))

"""Where the time of one run went, kernel by kernel."""

from __future__ import annotations

import ctypes
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stagec.errors import Location
from stagec.ir import dims
from stagec.ir.locations import shareable
from stagec.runtime.program import FILLED_KEYS, Launch
from stagec.support.files import as_path, write_atomically
from stagec.support.formats import Format, check_output


@dataclass(frozen=True)
class KernelTime:
    """One or more launches of a kernel from one place in the program.

    Work is counted as the program states it. A transcendental function is one operation, and what
    Winograd or a causal mask saves is not taken off, so a rate may exceed the machine's limit.
    """

    #: The ops that it runs, as they were written or recognized, such as `matmul+add+gelu`.
    name: str
    #: The function or the shared body that launches it.
    body: str
    #: The user's line that it comes from.
    location: Location | None
    #: The number of launches.
    calls: int
    #: The seconds from the run's first launch to the first of these.
    start: float
    #: The time of all these launches. Each includes about a microsecond of measuring.
    seconds: float
    #: The arithmetic operations of all these launches.
    flops: int
    #: The bytes that they read and write. Each element counts once, wherever it is cached.
    bytes: int

    @property
    def gflops(self) -> float:
        """Billions of operations a second."""
        return self.flops / self.seconds / 1e9

    @property
    def gbps(self) -> float:
        """Billions of bytes a second, from memory or from a cache."""
        return self.bytes / self.seconds / 1e9


@dataclass(frozen=True, eq=False)
class Profile:
    """What `run.profile` gives. `str()` of it is a table, from the slowest kernel to the total.

    A function's first call also pays for fresh memory, so profile a later one.
    """

    #: Every launch, in order.
    events: tuple[KernelTime, ...]
    #: The launches from each place in the program, taken together, the slowest first.
    kernels: tuple[KernelTime, ...]
    #: What the call returned.
    result: Any

    @property
    def seconds(self) -> float:
        """The time spent in kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        rows = [("kernel", "body", "calls", "ms", "%", "GFLOP/s", "GB/s", "source")]
        total = self.seconds
        for k in (*self.kernels, *self._total()):
            milliseconds, percent = f"{1e3 * k.seconds:.3f}", f"{100 * k.seconds / total:.1f}"
            rates, source = (f"{k.gflops:.1f}", f"{k.gbps:.1f}"), str(k.location or "")
            rows.append((k.name, k.body, str(k.calls), milliseconds, percent, *rates, source))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layouts = [f"{side}{width}" for side, width in zip("<<>>>>><", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, layouts)).rstrip() for row in rows)

    __repr__ = __str__

    def _total(self) -> list[KernelTime]:
        """The table's last row, if any kernel has run."""
        if not self.kernels:
            return []
        return [replace(_together(self.kernels), name="total", body="", location=None)]

    def chrome_trace(self) -> dict[str, Any]:
        """The launches in the Trace Event format of Perfetto and `chrome://tracing`."""
        events = [
            {
                "name": event.name,
                "cat": event.body,
                "ph": "X",
                "ts": 1e6 * event.start,
                "dur": 1e6 * event.seconds,
                "pid": 0,
                "tid": 0,
                "args": {
                    "GFLOP/s": event.gflops,
                    "GB/s": event.gbps,
                    "source": str(shareable(event.location) or ""),
                },
            }
            for event in self.events
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes `chrome_trace()` as a JSON file."""
        file = as_path(path)
        check_output(file, Format.JSON)
        write_atomically(file, json.dumps(self.chrome_trace()).encode())


class Recorder:
    """Observes the launches of one run."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        #: The present values of the run's dims, which the caller provides before the run.
        self.values: Mapping[str, int] = {}
        #: For each launch: its number, the dims and its mean `kv_length`, and when it began.
        self._begun: list[tuple[int, Mapping[str, int], int]] = []
        self._ended: list[int] = []

    def add(self, number: int, keys: int, start: int, end: int) -> None:
        """Takes a launch that another clock has timed, in nanoseconds."""
        self._begun.append((number, {**self.values, FILLED_KEYS: keys}, start))
        self._ended.append(end)

    def mean_length(self, number: int, read: Callable[[int, int], bytes]) -> int:
        """The `kv_length` of a launch, whose memory `read(operand, nbytes)` gives."""
        filled = self._launches[number].filled
        if filled is None:
            return 0
        count = dims.evaluate(filled.size, self.values)
        if filled.operand is None:
            return count
        data = read(filled.operand, count * filled.dtype.itemsize)
        return int(np.frombuffer(data, filled.dtype.dtype).mean())

    def observe(self, number: int, words: Any) -> None:
        """What a run on the CPU calls before each launch, and with -1 after it."""
        if number < 0:
            self._ended.append(time.perf_counter_ns())
        else:
            keys = self.mean_length(number, lambda i, size: ctypes.string_at(words[1 + i], size))
            self._begun.append((number, {**self.values, FILLED_KEYS: keys}, time.perf_counter_ns()))

    def profile(self, result: Any) -> Profile:
        events = []
        by_launch: dict[int, list[KernelTime]] = defaultdict(list)
        for (number, values, start), end in zip(self._begun, self._ended, strict=True):
            launch = self._launches[number]
            event = KernelTime(
                launch.kernel,
                launch.body,
                launch.location,
                calls=1,
                start=(start - self._begun[0][2]) / 1e9,
                seconds=max(end - start, 1) / 1e9,
                flops=dims.evaluate(launch.flops, values),
                bytes=dims.evaluate(launch.bytes, values),
            )
            events.append(event)
            by_launch[number].append(event)
        kernels = sorted(map(_together, by_launch.values()), key=lambda kernel: -kernel.seconds)
        return Profile(tuple(events), tuple(kernels), result)


def _together(events: Sequence[KernelTime]) -> KernelTime:
    return replace(
        events[0],
        calls=sum(event.calls for event in events),
        seconds=sum(event.seconds for event in events),
        flops=sum(event.flops for event in events),
        bytes=sum(event.bytes for event in events),
    )

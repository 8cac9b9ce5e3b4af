"""What a timing of a graph is told, and what it finds."""

from __future__ import annotations

import os
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stagec.frontend.functions.arguments import as_float
from stagec.graph.errors import InvalidArgumentError
from stagec.ir.types import DeviceRef
from stagec.runtime.feeds import FeedFill


@dataclass
class BenchOptions:
    """How `ModelGraph.bench` times a graph."""

    warmup: int = 3
    iterations: int = 20
    fill: FeedFill = FeedFill.Zeros
    #: Another device to time a copy of the graph on.
    device: DeviceRef | str | None = None
    #: If False, every run's outputs are held to the end, so each run writes fresh memory.
    reuse_output_buffers: bool = True
    #: The axis of the first input that counts samples, for `BenchReport.throughput`.
    batch_axis: int | None = None
    #: A folder for `profile.txt` and `trace.json`, which describe one further run.
    profile_dir: str | os.PathLike[str] | None = None


class DeviceMemory(NamedTuple):
    """A device's memory: all of it, and what stagec holds for reuse."""

    total_bytes: int
    cached_bytes: int


@dataclass(frozen=True)
class BenchReport:
    """The milliseconds of each timed run, and the memory after the last."""

    times_ms: list[float]
    warmup: int
    batch_size: int
    device: DeviceRef
    #: The most that the process has had resident since it started.
    peak_rss_bytes: int
    device_memory: DeviceMemory

    @property
    def iterations(self) -> int:
        return len(self.times_ms)

    @property
    def min_ms(self) -> float:
        return min(self.times_ms)

    @property
    def max_ms(self) -> float:
        return max(self.times_ms)

    @property
    def mean_ms(self) -> float:
        return statistics.fmean(self.times_ms)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.times_ms)

    @property
    def stddev_ms(self) -> float:
        return statistics.pstdev(self.times_ms)

    def percentile_ms(self, percent: float) -> float:
        """The time that this share of the runs, from 0 to 100, stayed within."""
        if not 0 <= as_float(percent, "percent") <= 100:
            raise InvalidArgumentError(f"percent must be from 0 to 100, not {percent}")
        return float(np.percentile(self.times_ms, percent))

    @property
    def throughput(self) -> float:
        """Samples a second, at the mean time. Without a `batch_axis`, a run is one sample."""
        return 1e3 * self.batch_size / self.mean_ms

    def __str__(self) -> str:
        return (
            f"{self.iterations} runs on {self.device}: median {self.median_ms:.3f} ms, "
            f"from {self.min_ms:.3f} to {self.max_ms:.3f}; {self.throughput:.1f} samples/s; "
            f"peak memory {self.peak_rss_bytes / 1e6:.0f} MB"
        )

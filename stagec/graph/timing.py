"""`ModelGraph.bench`, which times a finalized graph, with its options and its report."""

from __future__ import annotations

import os
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.functions.arguments import as_float
from stagec.frontend.tensor import Tensor
from stagec.graph import running
from stagec.graph.core.kv_buffers import KVCache, with_cache
from stagec.graph.errors import InvalidArgumentError, check_type, checked_int
from stagec.ir.locations import shareable
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime.arrays import recycling
from stagec.runtime.arrays.host import FeedFill, is_array, made_up
from stagec.runtime.arrays.placement import synchronize
from stagec.runtime.cuda import allocator, devices
from stagec.runtime.profile import Profile
from stagec.support.files import as_path, reason_of, write_atomically

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


@dataclass
class BenchOptions:
    """How `ModelGraph.bench` times a graph."""

    #: The runs before the timed ones.
    warmup: int = 3
    #: The timed runs.
    iterations: int = 20
    #: What the inputs hold that are given only as shapes.
    fill: FeedFill = FeedFill.Zeros
    #: Another device to time a copy of the graph on.
    device: DeviceRef | str | None = None
    #: If False, every run's outputs are held to the end, so each run writes fresh memory.
    reuse_output_buffers: bool = True
    #: The axis of the first input that counts samples, for `BenchReport.throughput`.
    batch_axis: int | None = None
    #: A folder for the kernel table `profile.txt` and the trace `trace.json` of one further run.
    profile_dir: str | os.PathLike[str] | None = None


class DeviceMemory(NamedTuple):
    """A device's memory: all of it, and what stagec holds for reuse."""

    total_bytes: int
    cached_bytes: int


@dataclass(frozen=True)
class BenchReport:
    """What `ModelGraph.bench` measured. `str` of it is a summary."""

    #: The milliseconds of each timed run.
    times_ms: list[float]
    #: The runs before those.
    warmup: int
    #: The samples of one run, by `BenchOptions.batch_axis`.
    batch_size: int
    #: Where the graph ran.
    device: DeviceRef
    #: The most that the process has had resident since it started.
    peak_rss_bytes: int
    #: The device's memory after the last run.
    device_memory: DeviceMemory

    @property
    def iterations(self) -> int:
        """The number of timed runs."""
        return len(self.times_ms)

    @property
    def min_ms(self) -> float:
        """The shortest time."""
        return min(self.times_ms)

    @property
    def max_ms(self) -> float:
        """The longest time."""
        return max(self.times_ms)

    @property
    def mean_ms(self) -> float:
        """The mean time."""
        return statistics.fmean(self.times_ms)

    @property
    def median_ms(self) -> float:
        """The median time."""
        return statistics.median(self.times_ms)

    @property
    def stddev_ms(self) -> float:
        """The standard deviation of the times."""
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


def bench(
    graph: ModelGraph, shapes: running.ShapesLike, options: BenchOptions | None = None
) -> BenchReport:
    """Times runs of a finalized graph, on made-up inputs of these shapes.

    `shapes` is as for `validate_shapes`. A tensor in place of a shape is fed as it is. An attached
    KV cache is left as it is.
    """
    options = BenchOptions() if options is None else options
    check_type(options, BenchOptions, "options")
    checked_int(options.warmup, "warmup")
    checked_int(options.iterations, "iterations", 1)
    check_type(options.fill, FeedFill, "fill")
    program = graph._program
    with program.guard.reading("bench()"), program.stream or nullcontext():
        entries = running.shapes_by_input(graph, shapes)
        sizes = running.validated_shapes(graph, entries)
        batch_size = _batch_size(sizes, options.batch_axis)
        folder = None if options.profile_dir is None else _folder(options.profile_dir)
        device = program.device if options.device is None else options.device
        run = running.compiled_for(graph, running.device_named(device))
        types = [node.outputs[0].type for node in graph._store.fed_inputs]
        inputs = [
            entry
            if is_array(entry)
            else Tensor(made_up(shape, type.dtype, options.fill), device=run.device)
            for entry, shape, type in zip(entries, sizes, types, strict=True)
        ]
        if (cache := program.kv_cache) is not None:
            scratch = KVCache(cache.layout, cache.length)
            inputs, _ = with_cache(graph._store, scratch, inputs, run.device)
        inputs = program.with_seeds(inputs)
        with running.refusing_inputs():
            times = _times_ms(run, inputs, options)
        if folder is not None:
            _save(run.profile(*inputs), folder)
    memory = _peak_rss_bytes(), _device_memory(run.device)
    return BenchReport(times, options.warmup, batch_size, run.device, *memory)


def _batch_size(shapes: Sequence[Sequence[int]], axis: int | None) -> int:
    if axis is None:
        return 1
    first = shapes[0] if shapes else ()
    return first[checked_int(axis, "batch_axis", -len(first), len(first) - 1)]


def _folder(path: object) -> Path:
    folder = as_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"the folder {str(folder)!r} cannot be made: {reason_of(error)}"
        ) from error
    return folder


def _save(profile: Profile, folder: Path) -> None:
    kernels = tuple(replace(k, location=shareable(k.location)) for k in profile.kernels)
    table = f"{replace(profile, kernels=kernels)}\n"
    write_atomically(folder / "profile.txt", table.encode(errors="replace"))
    profile.save_chrome_trace(folder / "trace.json")


def _times_ms(run: CompiledFunction, inputs: list[object], options: BenchOptions) -> list[float]:
    times, held, device = [], [], run.device
    for _ in range(options.warmup + options.iterations):
        started = time.perf_counter()
        held.append(run(*inputs))
        synchronize(device)
        times.append(1e3 * (time.perf_counter() - started))
        if options.reuse_output_buffers:
            held.clear()
    return times[options.warmup :]


def _peak_rss_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _device_memory(device: DeviceRef) -> DeviceMemory:
    if not isinstance(device, Accelerator):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return DeviceMemory(total, recycling.waiting_bytes())
    driver = devices.driver_for(device.id)
    return DeviceMemory(driver.properties.memory_bytes, allocator.cached_bytes(driver))

"""Timing a finalized graph."""

from __future__ import annotations

import os
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from stagec.errors import InvalidTypeError
from stagec.frontend.programs.compiled import CompiledFunction
from stagec.frontend.tensor import Tensor
from stagec.graph.arguments import check_type, checked_int
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.kv_cache.feeding import with_state
from stagec.graph.serving.reports import BenchOptions, BenchReport, DeviceMemory
from stagec.graph.serving.running import Running, device_named, refusing_inputs
from stagec.graph.serving.shapes import Shapes, ShapesLike
from stagec.ir.locations import shareable
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime import recycling
from stagec.runtime.arrays import is_array
from stagec.runtime.feeds import FeedFill, made_up
from stagec.runtime.placement import synchronize
from stagec.runtime.profile import Profile
from stagec.support.files import as_path, reason_of, write_atomically
from stagec.support.forks import importing


class Benching(Running, Shapes):
    """The timing of `ModelGraph`."""

    def bench(self, shapes: ShapesLike, options: BenchOptions | None = None) -> BenchReport:
        """Times runs on inputs of these shapes. A tensor in place of a shape is fed as it is."""
        options = _checked(options)
        with self._program.guard.reading("bench()"), self._program.stream or nullcontext():
            entries = self._by_input(shapes)
            sizes = self._validated(entries)
            batch_size = _batch_size(sizes, options.batch_axis)
            folder = None if options.profile_dir is None else _folder(options.profile_dir)
            device = self._program.device if options.device is None else options.device
            run = self._compiled_for(device_named(device))
            types = [node.outputs[0].type for node in self._store.fed_inputs]
            inputs = [
                entry
                if is_array(entry)
                else Tensor(made_up(shape, type.dtype, options.fill), device=run.device)
                for entry, shape, type in zip(entries, sizes, types, strict=True)
            ]
            if (state := self._program.kv_cache) is not None:
                inputs, _ = with_state(self._store, state.scratch(), inputs, run.device)
            with refusing_inputs():
                times = _times_ms(run, inputs, options)
            if folder is not None:
                _save(run.profile(*inputs), folder)
        memory = _peak_rss_bytes(), _device_memory(run.device)
        return BenchReport(times, options.warmup, batch_size, run.device, *memory)


def _checked(options: BenchOptions | None) -> BenchOptions:
    if not isinstance(options, BenchOptions | None):
        raise InvalidTypeError(f"options must be a BenchOptions, not {options!r:.80}")
    options = options or BenchOptions()
    checked_int(options.warmup, "warmup")
    checked_int(options.iterations, "iterations", 1)
    check_type(options.fill, FeedFill, "fill")
    return options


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
    with importing:
        from stagec.runtime.cuda import allocator, devices

    driver = devices.driver_for(device.id)
    return DeviceMemory(driver.properties.memory_bytes, allocator.cached_bytes(driver))

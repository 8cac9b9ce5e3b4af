"""Finds a module's executable in memory, else on disk, else by compiling it."""

from __future__ import annotations

import time
from dataclasses import replace

from stagec.compiler.cache import compiler, disk, memory
from stagec.compiler.cache.key import key_of
from stagec.compiler.cache.labels import Labels
from stagec.errors import ArtifactError, StagecError
from stagec.ir import dims
from stagec.ir.graph import Module
from stagec.runtime.cpu import arenas
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.format import container
from stagec.runtime.format.executables import read_executable, write_executable
from stagec.runtime.target import Target
from stagec.runtime.targets import device_for, target_for
from stagec.support import config
from stagec.support.collector import collector_paused
from stagec.support.forks import importing

memory.on_clear(arenas.clear)


@dims.by_form
@collector_paused()
def executable_for(module: Module, target: Target | None = None) -> Executable:
    """Machine code for `target`, by default the module's device. A hit imports no MLIR."""
    started = time.perf_counter()
    target = target or target_for(module)
    device = device_for(module, target)
    if config.get_dump_dir() is not None:  # Dumps need every step, and the user's own labels.
        return replace(_compile(module, target), device=device)
    key, labels = key_of(module, target), Labels(module)
    with memory.lock_for(key):
        executable = memory.get(key) or _read(key, target)
        is_hit = executable is not None
        if executable is None:
            executable = _compile_numbered(labels, target)
            _write(key, executable)
        else:
            memory.count_hit()
        memory.put(key, executable)
    executable = labels.restore(executable)
    steps = {} if is_hit else executable.stats.times
    times = {**steps, "cache": time.perf_counter() - started - sum(steps.values())}
    return replace(executable, stats=Stats(executable.stats.kernels, is_hit, times), device=device)


def _compile(module: Module, target: Target) -> Executable:
    """The time that importing the compiler takes is counted to its first step."""
    started = time.perf_counter()
    with importing:
        from stagec.compiler.driver import compile_module

    memory.count_miss()
    imported = time.perf_counter()
    executable = compile_module(module, target)
    times = dict(executable.stats.times)
    times["stage"] += imported - started
    return replace(executable, stats=replace(executable.stats, times=times))


def _compile_numbered(labels: Labels, target: Target) -> Executable:
    try:
        return _compile(labels.numbered_module(), target)
    except StagecError as error:
        error.message, error.location = labels.text(error.message), labels.location(error.location)
        raise


def _read(key: str, target: Target) -> Executable | None:
    data = disk.read(key)
    if data is None or not compiler.is_as_imported():
        return None
    try:
        contents = container.unpack(memoryview(data))
        executable = read_executable(contents)
    except ArtifactError:
        return None
    is_ours = contents.header.get("key") == key and executable.target == target
    return executable if is_ours else None


def _write(key: str, executable: Executable) -> None:
    if config.get_cache_bytes() and compiler.is_as_imported():
        header, sections = write_executable(executable)
        disk.write(key, container.pack(container.Contents({"key": key, **header}, sections)))

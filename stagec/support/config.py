"""Settings. Each comes from an environment variable, unless it is set from Python."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from time import monotonic

from stagec.errors import InvalidValueError
from stagec.support.system import usable_cores

CPU_LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")
_MAX_THREADS = 1024
#: A process may be pinned at any time, but counting its cores would slow each small run.
_RECOUNT_SECONDS = 0.05

_cpu_level: str | None = None
_level_listeners: list[Callable[[], object]] = []
_num_threads: int | None = None
#: What `threads_for_a_run` last counted, and the time until which that holds.
_threads_in_use = 1, -math.inf
_dump_dir: Path | None = None
_cache_dir: Path | None = None
_cache_programs: int | None = None
_cache_bytes: int | None = None


def get_cpu_level() -> str | None:
    """The cap on the instructions of CPU code: as set, else `STAGEC_CPU_LEVEL`, else None."""
    return _cpu_level or _level_from_environment()


def set_cpu_level(level: str | None) -> None:
    """Caps the instructions of CPU code. None goes back to `STAGEC_CPU_LEVEL`, or to no cap.

    The levels are "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4" and "aarch64". Later compiles,
    `jit`, lazy tensors, `export` and `load` act as on a CPU of that level, and a callable that
    exists keeps its code. A level that this CPU does not reach changes nothing.
    """
    global _cpu_level
    _cpu_level = None if level is None else _check_level(level, "the CPU level")
    _level_from_environment.cache_clear()
    for listener in _level_listeners:
        listener()


def on_new_cpu_level(listener: Callable[[], object]) -> None:
    """Has each `set_cpu_level` call `listener`, which drops code whose key lacks the target."""
    _level_listeners.append(listener)


def get_num_threads() -> int:
    """The most threads that a run uses.

    That is as set, else `STAGEC_NUM_THREADS`, else the first number in `OMP_NUM_THREADS`, else the
    number of cores that the process may use.
    """
    return _num_threads or _threads_from_environment() or usable_cores()


def set_num_threads(count: int | None) -> None:
    """Sets the most threads of later runs, from 1 to 1024. None goes back to the default.

    A run never uses more threads than the cores that the process may use, within its CPU quota.
    """
    global _num_threads
    _num_threads = None if count is None else _check_int(count, "the thread count", 1, _MAX_THREADS)
    _forget_threads()


#: The most threads of the runs that this thread starts, where a caller has a count of its own.
callers_thread_limit = ContextVar("callers_thread_limit", default=_MAX_THREADS)


def threads_for_a_run() -> int:
    """`get_num_threads`, within the cores. Threads that shared a core would wait for each other."""
    global _threads_in_use
    count, expiry = _threads_in_use
    if (now := monotonic()) >= expiry:
        count = min(get_num_threads(), usable_cores())
        _threads_in_use = count, now + _RECOUNT_SECONDS
    return min(count, callers_thread_limit.get())


def _forget_threads() -> None:
    global _threads_in_use
    _threads_in_use = 1, -math.inf


os.register_at_fork(after_in_child=_forget_threads)


def get_dump_dir() -> Path | None:
    """The folder that gets the IR after each step: as set, else `STAGEC_DUMP_DIR`, else None."""
    named = os.environ.get("STAGEC_DUMP_DIR")
    return _dump_dir or (Path(named) if named else None)


def set_dump_dir(folder: str | os.PathLike[str] | None) -> None:
    """Has later compiles write their IR after each step, and their assembly, into `folder`.

    Meanwhile every program is compiled, so that it is dumped, and the cache stores none. None goes
    back to `STAGEC_DUMP_DIR`, or to no dumps.
    """
    global _dump_dir
    _dump_dir = _check_folder(folder, "the dump folder")


def get_cache_dir() -> Path:
    """The folder of the cache on disk.

    That is as set, else `STAGEC_CACHE_DIR`, else `stagec` in `$XDG_CACHE_HOME` or in `~/.cache`.
    """
    if named := _cache_dir or os.environ.get("STAGEC_CACHE_DIR"):
        return Path(os.path.expanduser(named))
    caches = os.environ.get("XDG_CACHE_HOME", "")
    return Path(caches if os.path.isabs(caches) else os.path.expanduser("~/.cache"), "stagec")


def set_cache_dir(folder: str | os.PathLike[str] | None) -> None:
    """Sets the folder of the cache on disk. None goes back to the default.

    Its entries are machine code, so a folder that another user owns or can write to is not used.
    """
    global _cache_dir
    _cache_dir = _check_folder(folder, "the cache folder")


def get_cache_programs() -> int:
    """How many programs stay in memory: as set, else `STAGEC_CACHE_PROGRAMS`, else 128."""
    return _bound(_cache_programs, "STAGEC_CACHE_PROGRAMS", 128)


def set_cache_programs(count: int | None) -> None:
    """Sets how many programs stay in memory. None goes back to the default.

    Machine code is unmapped once it has left the cache and its last callable is dropped.
    """
    global _cache_programs
    _cache_programs = None if count is None else _check_int(count, "the number of programs")


def get_cache_bytes() -> int:
    """The bound of the cache on disk: as set, else `STAGEC_CACHE_BYTES`, else 256 MiB."""
    return _bound(_cache_bytes, "STAGEC_CACHE_BYTES", 256 << 20)


def set_cache_bytes(count: int | None) -> None:
    """Sets the bound of the cache on disk. 0 switches it off, and None goes back to the default.

    Several processes that write at once may each pass the bound by a sixteenth for a while.
    """
    global _cache_bytes
    _cache_bytes = None if count is None else _check_int(count, "the cache's size")


def _check_level(level: object, role: str) -> str:
    if not isinstance(level, str) or level not in CPU_LEVELS:
        raise InvalidValueError(f"{role} must be one of {', '.join(CPU_LEVELS)}, not {level!r}")
    return level


def _check_folder(folder: object, role: str) -> Path | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fsdecode(folder):
        raise InvalidValueError(f"{role} must be a path or None, not {folder!r}")
    return Path(os.fsdecode(folder))


def _check_int(count: object, role: str, low: int = 0, high: float = math.inf) -> int:
    if type(count) is not int or not low <= count <= high:
        upper = f" to {high}" if high < math.inf else ""
        raise InvalidValueError(f"{role} must be an int from {low}{upper}, not {count!r}")
    return count


def _bound(as_set: int | None, variable: str, default: int) -> int:
    given = _number_from_environment(variable) if as_set is None else as_set
    return default if given == "" else _check_int(given, variable)


@cache
def _level_from_environment() -> str | None:
    given = os.environ.get("STAGEC_CPU_LEVEL", "").strip()
    return _check_level(given, "STAGEC_CPU_LEVEL") if given else None


def _threads_from_environment() -> int | None:
    if (given := _number_from_environment("STAGEC_NUM_THREADS")) != "":
        return _check_int(given, "STAGEC_NUM_THREADS", 1, _MAX_THREADS)
    # OpenMP's variable has a count for each level of nesting. It is not ours to refuse a bad one.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), _MAX_THREADS) if outermost.isdecimal() else None


def _number_from_environment(name: str) -> int | str:
    """The variable's value, as text if it is no number."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else text

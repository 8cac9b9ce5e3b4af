"""Settings. Each comes from an environment variable, unless it is set from Python."""

from __future__ import annotations

import math
import os
from functools import cache
from pathlib import Path

from stagec.errors import InvalidValueError

MAX_THREADS = 1024

_num_threads: int | None = None
_dump_dir: Path | None = None


def get_num_threads() -> int:
    """How many threads a run uses: as set, else `STAGEC_NUM_THREADS`, else all that it may."""
    return _num_threads or _threads_from_environment()


def set_num_threads(count: int | None) -> None:
    """Sets how many threads later runs use. None goes back to the default."""
    global _num_threads
    _num_threads = None if count is None else _check_thread_count(count, "the thread count")
    _threads_from_environment.cache_clear()


def get_dump_dir() -> Path | None:
    """The folder that gets the IR after each step: as set, else `STAGEC_DUMP_DIR`, else none."""
    named = os.environ.get("STAGEC_DUMP_DIR")
    return _dump_dir or (Path(named) if named else None)


def set_dump_dir(folder: str | os.PathLike[str] | None) -> None:
    """Sets the folder that later compiles dump their IR into. None goes back to the default."""
    global _dump_dir
    if not isinstance(folder, str | os.PathLike | None):
        raise InvalidValueError(f"the dump folder must be a path or None, not {folder!r}")
    _dump_dir = None if folder is None else Path(folder)


def _check_thread_count(count: object, role: str) -> int:
    if type(count) is not int or not 1 <= count <= MAX_THREADS:
        raise InvalidValueError(f"{role} must be an int from 1 to {MAX_THREADS}, not {count!r}")
    return count


@cache
def _threads_from_environment() -> int:
    text = os.environ.get("STAGEC_NUM_THREADS", "").strip()
    if not text:
        return usable_cores()
    return _check_thread_count(int(text) if text.isdecimal() else text, "STAGEC_NUM_THREADS")


def usable_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores that this process may run on, or its CPU quota if that is smaller."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()}
    folders = {Path(), *groups, *(parent for group in groups for parent in group.parents)}
    return max(1, math.floor(min(cores, *(_quota(cgroups, folder) for folder in folders))))


def _quota(cgroups: Path, group: Path) -> float:
    """The CPUs that a control group allows, under version 2 or version 1 of the interface."""
    legacy = cgroups / "cpu" / group
    fields = _read(cgroups / group / "cpu.max").split() or [
        _read(legacy / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

"""The cores and the memory that Linux and its control groups leave to this process.

Neither the standard library nor psutil reads the limits of a container, which are those that count.
"""

from __future__ import annotations

import math
import os
import re
from functools import cache
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that this process may run on, or its CPU quota if that is smaller."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.floor(min(cores, _cpu_quota(cgroups, membership))))


def available_bytes(
    cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP, meminfo: Path = Path("/proc/meminfo")
) -> float:
    """How much more this process can fill before it is killed. Infinite where that is unknown.

    Free swap counts, and so do cached files, which the system drops when it must.
    """
    kibibytes = _statistics(meminfo)
    swap = 1024 * kibibytes.get("SwapFree", 0)
    room = 1024 * kibibytes.get("MemAvailable", math.inf) + swap
    for group in _groups(membership, "memory"):
        v2, v1 = cgroups / group, cgroups / "memory" / group
        if (limit := _limit(v2 / "memory.max")) < math.inf:
            limit += min(swap, _limit(v2 / "memory.swap.max"))
            room = min(room, limit - _resident(v2, "anon", "shmem"))
        elif (limit := _limit(v1 / "memory.limit_in_bytes")) < math.inf:
            limit = min(limit + swap, _limit(v1 / "memory.memsw.limit_in_bytes"))
            room = min(room, limit - _resident(v1, "total_rss", "total_shmem"))
    return max(0, room)


@cache
def _cpu_quota(cgroups: Path, membership: Path) -> float:
    quota = math.inf
    for group in _groups(membership, "cpu"):
        v2, v1 = cgroups / group, cgroups / "cpu" / group
        v1_files = v1 / "cpu.cfs_quota_us", v1 / "cpu.cfs_period_us"
        numbers = (_read(v2 / "cpu.max") or " ".join(map(_read, v1_files))).split()
        if len(numbers) == 2 and all(number.isdecimal() for number in numbers):
            quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def _groups(membership: Path, controller: str) -> set[Path]:
    """This process's control group, and those above it. Version 1 has one for each controller."""
    lines = re.findall(r"^[0-9]+:([^:]*):/(.*)", _read(membership), re.MULTILINE)
    paths = {name: path for names, path in lines for name in names.split(",")}
    group = Path(paths.get(controller, paths.get("", "")))
    return {group, *group.parents}


def _limit(path: Path) -> float:
    """Version 2 of control groups spells no limit as "max", and version 1 as a huge number."""
    text = _read(path).strip()
    return int(text) if text.isdecimal() and int(text) < 2**62 else math.inf


def _resident(group: Path, *kinds: str) -> int:
    statistics = _statistics(group / "memory.stat")
    return sum(statistics.get(kind, 0) for kind in kinds)


def _statistics(path: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+):? +([0-9]+)", _read(path), re.MULTILINE)
    return {name: int(number) for name, number in lines}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # A control group's name may be any bytes.
    except OSError:
        return ""

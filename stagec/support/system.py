"""The cores and the memory that the system and its control groups leave to this process."""

from __future__ import annotations

import math
import os
import re
from functools import cache
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
#: Version 1 of the interface spells "no limit" as a number above this.
_UNLIMITED = 2**62


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that this process may run on, or its CPU quota if that is smaller."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.floor(min(cores, _least_quota(cgroups, membership))))


def available_bytes(
    cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP, meminfo: Path = Path("/proc/meminfo")
) -> float:
    """How much more this process can fill before it is killed. Infinite where that is unknown.

    Free swap counts, and so do cached files, which the system drops when it must.
    """
    kibibytes = _statistics(meminfo, "MemAvailable", "SwapFree")
    swap = 1024 * kibibytes.get("SwapFree", 0)
    room = 1024 * kibibytes.get("MemAvailable", math.inf) + swap
    rooms = (_room(cgroups, group, swap) for group in _groups(membership, "memory"))
    return max(0, min(room, *rooms))


def _groups(membership: Path, controller: str) -> set[Path]:
    """This process's control group, and those above it. Version 1 has one for each controller."""
    paths = {
        name: path
        for names, path in re.findall(r"^[0-9]+:([^:]*):(.*)", _read(membership), re.MULTILINE)
        for name in names.split(",")
    }
    group = Path(paths.get(controller, paths.get("", "")).lstrip("/"))
    return {group, *group.parents}


@cache
def _least_quota(cgroups: Path, membership: Path) -> float:
    return min(_quota(cgroups, group) for group in _groups(membership, "cpu"))


def _quota(cgroups: Path, group: Path) -> float:
    """The CPUs that a control group allows, under version 2 or version 1 of the interface."""
    legacy = cgroups / "cpu" / group
    fields = _read(cgroups / group / "cpu.max").split() or [
        _read(legacy / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return math.inf


def _room(cgroups: Path, group: Path, swap: float) -> float:
    """The bytes that a control group has left, under either version."""
    folder, prefix, usage = cgroups / group, "", "memory.current"
    if (room := _unused(folder, "memory.max", usage)) < math.inf:
        room += min(swap, _unused(folder, "memory.swap.max", "memory.swap.current"))
    else:
        folder, prefix, usage = cgroups / "memory" / group, "total_", "memory.usage_in_bytes"
        room = _unused(folder, "memory.limit_in_bytes", usage) + swap
        if room == math.inf:
            return room
        with_swap = _unused(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        room = min(room, with_swap)
    kinds = (f"{prefix}active_file", f"{prefix}inactive_file", "slab_reclaimable")
    if cached := _statistics(folder / "memory.stat", *kinds):
        return room + sum(cached.values())
    return room + _number(folder / usage)  # For all that is known, it is all cached files.


def _unused(folder: Path, limit_file: str, usage_file: str) -> float:
    limit = _read(folder / limit_file).strip()
    if not limit.isdecimal() or int(limit) > _UNLIMITED:
        return math.inf
    return int(limit) - _number(folder / usage_file)


def _number(path: Path) -> int:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else 0


def _statistics(path: Path, *names: str) -> dict[str, float]:
    found = re.findall(rf"^({'|'.join(names)}):? +([0-9]+)", _read(path), re.MULTILINE)
    return {name: int(number) for name, number in found}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # A control group's name may be any bytes.
    except OSError:
        return ""

"""The cache on disk: a private folder with one file for each key. A failure is at most a warning.

Files are reached through the folder's descriptor, so the folder that was checked is the one used.
"""

from __future__ import annotations

import os
import re
import stat
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from stagec.compiler.cache import fingerprint
from stagec.runtime.arrays.memory import allocating
from stagec.support import config

_SUFFIX = ".entry"
#: The names of entries and of their drafts. No other file in the folder is ever touched.
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.draft)")
#: A draft of this age has lost its writer.
_ABANDONED_SECONDS = 600
#: Eviction frees this part of the bound, and a process lists the folder after writing as much.
_SLACK = 1 / 16

#: The bytes that this process may write to a folder with a bound before it lists it again.
_allowances: dict[tuple[Path, int], float] = {}


class CacheWarning(RuntimeWarning):
    """The cache's folder is read-only, full or open to other users, so a program is not stored."""


def is_enabled() -> bool:
    """The disk is not used once stagec's sources are edited: the key would misname the code."""
    return config.get_cache_bytes() > 0 and fingerprint.is_as_imported()


def read(key: str) -> bytes | None:
    """The entry for `key`, if there is one that only this user can have written."""
    with (
        suppress(OSError, MemoryError),
        _opened(config.get_cache_dir()) as folder,
        _open_in(folder, key + _SUFFIX, "rb") as file,
    ):
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _is_private(status) and is_enabled():
            with suppress(OSError):
                os.utime(file.fileno())  # Eviction goes by the time of the last use.
            with allocating(status.st_size, "an entry"):
                return file.read()
    return None


def write(key: str, pieces: Sequence[bytes | memoryview]) -> None:
    """Stores an entry atomically, and evicts others if the folder has outgrown its bound."""
    path, bound = config.get_cache_dir(), config.get_cache_bytes()
    data = b"".join(pieces)
    if len(data) > bound:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        with _opened(path) as folder:
            _replace(folder, key, data)
            allowance = _allowances.get((path, bound), 0) - len(data)
            _allowances[path, bound] = allowance if allowance > 0 else _evict(folder, bound)
    except OSError as error:
        _warn(path, error)


def entry_sizes() -> list[int]:
    with suppress(OSError), _opened(config.get_cache_dir()) as folder:
        return [status.st_size for name, status in _files(folder) if name.endswith(_SUFFIX)]
    return []


def clear() -> None:
    path = config.get_cache_dir()
    try:
        with suppress(FileNotFoundError), _opened(path) as folder:
            for name, _ in _files(folder):
                _remove(folder, name)
    except OSError as error:
        _warn(path, error)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(folder)):
            raise PermissionError(
                "others can write to it, so code in it is not trusted; "
                "use a folder of your own, with mode 700"
            )
        yield folder
    finally:
        os.close(folder)


def _open_in(folder: int, name: str, mode: Literal["rb", "xb"]) -> BinaryIO:
    """Opens a file of the folder. It follows no link, and waits for no pipe."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    return open(name, mode, opener=opener)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _replace(folder: int, key: str, data: bytes) -> None:
    """It does not wait for the disk: an entry that a power cut tears fails its checksum."""
    draft = f"{key}.{os.urandom(8).hex()}.draft"
    try:
        with _open_in(folder, draft, "xb") as file:
            file.write(data)
        with suppress(FileNotFoundError):  # Another process has cleared the folder meanwhile.
            os.replace(draft, key + _SUFFIX, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        _remove(folder, draft)


def _evict(folder: int, bound: int) -> float:
    """Removes abandoned drafts and the oldest entries. Gives the next of `_allowances`."""
    entries = []
    for name, status in _files(folder):
        if name.endswith(_SUFFIX):
            entries.append((status.st_mtime_ns, name, status.st_size))
        elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(folder, name)
    total = sum(size for _, _, size in entries)
    if total > bound:
        for _, name, size in sorted(entries)[:-1]:
            if total > bound * (1 - _SLACK):
                _remove(folder, name)
                total -= size
    return min(bound - total, bound * _SLACK)


def _files(folder: int) -> list[tuple[str, os.stat_result]]:
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if not stat.S_ISDIR(status.st_mode):
                found.append((name, status))
    return found


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _warn(path: Path, error: OSError) -> None:
    message = f"stagec cannot write to its cache in {path}: {error.strerror or error}"
    warnings.warn(message, CacheWarning, stacklevel=1)

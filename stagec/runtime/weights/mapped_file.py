"""A file of weights, whose parts are mapped into memory one at a time."""

from __future__ import annotations

import mmap
import os
import weakref
from pathlib import Path

from stagec.errors import WeightError
from stagec.runtime.memory import allocating

# One system call maps all the pages, which is much faster than a fault for each.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class MappedFile:
    """An open file, which stays readable after it is renamed, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: The notes that the file's format keeps beside the weights.
        self.metadata: dict[str, str] = {}
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_version = self._version()
        self.size = self._opened_version[0]

    def check_unchanged(self) -> None:
        """Touching a mapped page past the end of a file that has shrunk would kill the process."""
        if self._version() != self._opened_version:
            raise WeightError(f"{self.path} has changed since it was opened; load it again")

    def view(self, offset: int, length: int) -> memoryview:
        """Bytes of the file, over a mapping of their own."""
        self.check_unchanged()
        if length < mmap.PAGESIZE:
            return self._copy(offset, length)
        padding = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(
                self._descriptor,
                padding + length,
                flags=_MAP_FLAGS,
                prot=mmap.PROT_READ,
                offset=offset - padding,
            )
        except OSError:
            # Each live mapping holds a descriptor, and a process has only so many.
            return self._copy(offset, length)
        return memoryview(pages)[padding:]

    def _copy(self, offset: int, length: int) -> memoryview:
        with allocating(length, f"a part of {self.path}"):
            data = memoryview(bytearray(length))
        done = 0
        while done < length:
            count = os.preadv(self._descriptor, [data[done:]], offset + done)
            if not count:
                raise WeightError(f"{self.path} was cut short while it was being read")
            done += count
        return data.toreadonly()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

"""Brings the arguments that a call passes from the host to fixed places on the GPU."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stagec.runtime.cuda.unrolling import IndexRange
from stagec.runtime.cuda.work import Work
from stagec.runtime.memory import address_of
from stagec.runtime.program import aligned

#: Arrays up to this size, such as a token or a position, travel together in one copy.
_SMALL_BYTES = 1024


class Inbox:
    """Room for host arrays of `sizes` bytes, by their positions among the arguments."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.offsets: dict[int, int] = {}
        self.nbytes = self.small_bytes = 0
        self._small: list[tuple[int, slice]] = []
        self._large: list[int] = []
        for position, size in sorted(sizes.items(), key=lambda item: item[1]):
            self.offsets[position] = start = self.nbytes
            self.nbytes += aligned(size)
            if size <= _SMALL_BYTES:
                self._small.append((position, slice(start, start + size)))
                self.small_bytes = self.nbytes
            else:
                self._large.append(position)
        self._staged = ctypes.create_string_buffer(self.small_bytes)
        self._bytes = memoryview(self._staged).cast("B")
        self._ranges: list[tuple[Callable[..., tuple[int, ...]], int, range, range]] = []

    def watch(self, ranges: Iterable[IndexRange]) -> None:
        """Takes on checks of indices in its small arrays."""
        for indices in ranges:
            read = struct.Struct(f"{indices.size}{indices.dtype.dtype.char}").unpack_from
            # A sum that overflows its dtype is left to the GPU.
            limits = np.iinfo(indices.dtype.dtype.name)
            low = max(-indices.wrap, limits.min) - indices.shift
            high = min(indices.highest, limits.max) - indices.shift
            # Counted from the end, an index may leave too little room for a slice.
            gap = range(indices.highest - indices.wrap + 1 - indices.shift, -indices.shift)
            self._ranges.append((read, indices.address.offset, range(low, high + 1), gap))

    def fill(self, arguments: Sequence[Any]) -> bool:
        """Gathers the small arrays. False if one may hold an index that is out of range."""
        staged = self._bytes
        for position, place in self._small:
            staged[place] = arguments[position].tobytes()
        for read, start, allowed, gap in self._ranges:
            for value in read(staged, start):
                if value not in allowed or value in gap:
                    return False
        return True

    def send(self, work: Work, address: int, arguments: Sequence[Any]) -> None:
        """Uploads what `fill` has gathered, and the other arrays."""
        if self.small_bytes:
            work.upload(address, ctypes.addressof(self._staged), self.small_bytes)
        for position in self._large:
            array = arguments[position]
            work.upload(address + self.offsets[position], address_of(array), array.nbytes)

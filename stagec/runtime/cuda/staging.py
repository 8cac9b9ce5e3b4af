"""The way to the GPU of the arguments that are host arrays, and the checks of their indices."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import address_of, aligned
from stagec.runtime.cuda.operations import Address
from stagec.runtime.cuda.submission import Submission

#: Arrays up to this size, such as a token or a position, travel together in one copy.
_SMALL_BYTES = 1024


class IndexRange(NamedTuple):
    """`size` values at `address`, which give indices when `shift` is added.

    Each index, plus `wrap` if it is negative, must be from 0 to `highest`.
    """

    address: Address
    dtype: DType
    size: int
    shift: int
    wrap: int
    highest: int


class StagingBuffer:
    """Fixed places on the GPU for the arguments of a call that are host arrays.

    A CUDA graph thus needs no update for them, and the host can check the indices in small ones.
    `sizes` has their bytes, by their positions among the arguments.
    """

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
        self._gathered = ctypes.create_string_buffer(self.small_bytes)
        self._bytes = memoryview(self._gathered).cast("B")
        self._checks: dict[IndexRange, tuple[Callable[..., Any], int, range, range]] = {}

    def add_check(self, indices: IndexRange) -> None:
        """Has `gather` check indices that lie in its small arrays."""
        address, dtype, size, shift, wrap, highest = indices
        read = struct.Struct(f"{size}{dtype.dtype.char}").unpack_from
        # A sum that overflows its dtype is left to the GPU.
        limits = np.iinfo(dtype.dtype.name)
        allowed = range(max(-wrap, limits.min) - shift, min(highest, limits.max) - shift + 1)
        # Counted from the end, an index may leave too little room for a slice.
        too_near_end = range(highest - wrap + 1 - shift, -shift)
        self._checks[indices] = read, int(address.offset), allowed, too_near_end

    def gather(self, arguments: Sequence[Any]) -> bool:
        """Gathers the small arrays. False if one may hold an index that is out of range."""
        gathered = self._bytes
        for position, place in self._small:
            gathered[place] = arguments[position].tobytes()
        for read, start, allowed, too_near_end in self._checks.values():
            for value in read(gathered, start):
                if value not in allowed or value in too_near_end:
                    return False
        return True

    def upload(self, submission: Submission, address: int, arguments: Sequence[Any]) -> None:
        """Uploads the gathered arrays, and the large ones."""
        if self.small_bytes:
            submission.upload(address, ctypes.addressof(self._gathered), self.small_bytes)
        for position in self._large:
            array = arguments[position]
            submission.upload(address + self.offsets[position], address_of(array), array.nbytes)

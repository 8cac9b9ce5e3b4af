"""The values of the concrete tensors and arrays that a capture has used."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from stagec.ir.dtypes import Array
from stagec.runtime.arrays import dense_copy
from stagec.runtime.placement import Memory, on_host

#: An array of more bytes than this becomes an unnamed weight rather than a constant in the code.
LARGEST_CONSTANT = 1024


class Snapshots:
    """Read-only copies of memory that others may write. Unchanged memory is copied once."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Array] = {}

    def take(self, memory: Memory) -> Array:
        """What `memory` holds now, on the host."""
        array = on_host(memory)
        address = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.address
        place = address, memory.shape, memory.strides, memory.dtype
        snapshot = self._latest.get(place)
        if snapshot is None or not _same_bits(snapshot, array):
            snapshot = self._latest[place] = dense_copy(array) if array is memory else array
            snapshot.flags.writeable = False
        return snapshot


def _same_bits(snapshot: Array, array: Array) -> bool:
    bits = np.dtype(f"u{array.itemsize}")
    stored_bits = bits if array.dtype.isnative else bits.newbyteorder()
    return np.array_equal(snapshot.view(bits), array.view(stored_bits))

"""The address space of all simulated devices, and the table by which each access is checked."""

import ctypes
import mmap
import threading
from functools import cache

import numpy as np

from tests.gpu.simulator.faults import SimulatorError

#: An allocation has its granules to itself, and an unused one after them.
GRANULE_BITS = 18
GRANULE = 1 << GRANULE_BITS
GRANULES = 1 << 19
SHARED_GRANULES = 64

#: Owners of memory, besides the numbers of devices.
OWNER_BLOCK, OWNER_ANY = -1, -2

#: Repeated, this byte is a NaN in every float type.
POISON = 0xFF
#: Larger allocations are poisoned only this far from each end, so that they can stay untouched.
POISONED_BYTES = 64 << 20

_MAP_NORESERVE = 0x4000


def reserve(size):
    """Zeroed memory that costs nothing until it is touched."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def address_of(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


class AddressSpace:
    """Addresses are used again as late as possible, so that a use after a free is seen."""

    def __init__(self):
        self._pages = reserve((GRANULES + 1) * GRANULE)
        self._skipped = -address_of(self._pages) % GRANULE
        #: A multiple of `GRANULE`, so that the low bits of a shared address are a GPU's.
        self.base = address_of(self._pages) + self._skipped
        #: For each granule, the start, end and owner of the allocation that covers it.
        self.table = np.frombuffer(reserve(GRANULES * 24), np.int64).reshape(GRANULES, 3)
        self._next = SHARED_GRANULES + 1
        self._shared_arrays = 0
        self._lock = threading.RLock()

    def allocate(self, size, owner, poisoned=True):
        count = size // GRANULE + 1
        with self._lock:
            while True:
                if self._next + count >= GRANULES:
                    self._next = SHARED_GRANULES + 1
                first = self._next
                self._next += count + 1
                if not self.table[first - 1 : first + count + 1, 0].any():
                    break
            start = self.base + first * GRANULE
            self.table[first : first + count] = start, start + size, owner
        if poisoned:
            edge = min(size, POISONED_BYTES)
            for offset in {0, size - edge}:
                ctypes.memset(start + offset, POISON, edge)
        return start

    def free(self, address):
        start, end, _ = self.find(address)
        first, count = (start - self.base) // GRANULE, (end - start) // GRANULE + 1
        self._pages.madvise(mmap.MADV_DONTNEED, self._skipped + first * GRANULE, count * GRANULE)
        self.table[first : first + count] = 0

    def shared_address(self, number, alignment):
        """Where a kernel's shared array lies. It is aligned no better than it asks to be."""
        if number >= SHARED_GRANULES:
            raise SimulatorError(f"a kernel has over {SHARED_GRANULES} shared arrays")
        return self.base + number * GRANULE + alignment

    def map_shared(self, arrays):
        """Makes these pairs of an address and a size the only shared memory."""
        self.table[: self._shared_arrays] = 0
        self._shared_arrays = len(arrays)
        for number, (start, size) in enumerate(arrays):
            self.table[number] = start, start + size, OWNER_BLOCK

    def find(self, address):
        """The start, end and owner of the allocation at or just before `address`, or zeros."""
        granule = (address - self.base) // GRANULE
        return self.table[granule].tolist() if 0 <= granule < GRANULES else [0, 0, 0]

    def describe(self, address):
        start, end, owner = self.find(address)
        if not start:
            start, end, owner = self.find(address + GRANULE)
        if not start:
            return f"{address:#x}, which is not allocated"
        kinds = {OWNER_BLOCK: "shared memory", OWNER_ANY: "host memory"}
        kind = kinds.get(owner, f"device {owner}'s memory")
        return f"offset {address - start} in {end - start} bytes of {kind}"


address_space = cache(AddressSpace)

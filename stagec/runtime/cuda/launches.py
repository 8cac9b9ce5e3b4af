"""What the runtime knows about a GPU kernel, and the layout that it shares with the code."""

from __future__ import annotations

import ctypes
import enum
from typing import NamedTuple

from stagec.ir.dims import Size

#: Every operand, result and scratch pointer that a kernel gets is a multiple of this.
OPERAND_ALIGNMENT = 16


class Status(enum.IntEnum):
    """The 64-bit words at a kernel's first parameter. They are zero when a run begins."""

    #: 0, or one more than the number of the check that failed. Later kernels then return at once.
    FAILED_CHECK = 0
    BAD_INDEX = 1


StatusWords = ctypes.c_int64 * len(Status)


class KernelLaunch(NamedTuple):
    """How to launch the function `symbol(status, *operands, *results, scratch, *dims)`.

    An empty grid is not launched.
    """

    symbol: str
    grid: tuple[Size, Size, Size]
    block: tuple[int, int, int]
    #: The dynamic shared memory of each block.
    shared_bytes: int
    #: The names of the dims that it takes, each as an int64.
    dims: tuple[str, ...]
    #: Whether it may start before the previous launch has ended, as it waits for that itself.
    overlaps: bool = False


class DeviceKernel(NamedTuple):
    """A scheduled kernel: launches in order, which share uninitialized global scratch memory."""

    launches: tuple[KernelLaunch, ...]
    scratch_bytes: Size

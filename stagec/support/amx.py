"""Asks the system for the use of AMX, the matrix unit of x86-64."""

from __future__ import annotations

import ctypes
import sys

#: The system call `arch_prctl`, its request for a permission, and the state of the tile registers.
AMX_REQUEST = 158, 0x1023, 18


def request_amx() -> bool:
    """Whether all threads of this process, and its forks, may use the tile registers from now on.

    Linux refuses if it is older than 5.16, or if a stack for signals has no room for the registers.
    Without its consent, an instruction that touches them would end the process.
    """
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0)

"""The dot-product features of an AArch64 CPU, which LLVM leaves out of its list of the host's."""

from __future__ import annotations

import ctypes
import sys

_HWCAP, _HWCAP2 = 16, 26
#: For each of LLVM's names: the entry of Linux's auxiliary vector that tells of it, and its bit.
DOT_FEATURES = {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}


def dot_features() -> list[str]:
    """Those of `DOT_FEATURES` that this AArch64 CPU has. Only Linux tells."""
    if sys.platform != "linux":
        return []
    entry = ctypes.CDLL(None).getauxval
    entry.argtypes, entry.restype = [ctypes.c_ulong], ctypes.c_ulong
    return [name for name, (number, bit) in DOT_FEATURES.items() if entry(number) >> bit & 1]

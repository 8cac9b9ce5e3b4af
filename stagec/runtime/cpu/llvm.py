"""llvmlite's binding, with its code generators registered and made safe across `fork`."""

from __future__ import annotations

import os

import llvmlite.binding as llvm

__all__ = ["llvm"]

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

# Every call into LLVM holds this lock. A child that was forked during another thread's call would
# find it taken for ever, so a fork waits for that call.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

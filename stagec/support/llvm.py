"""llvmlite's binding, with its code generators registered and made safe across `fork`.

Use it `uninterrupted`: its lock and its objects' lifetimes do not survive a `KeyboardInterrupt`.
"""

from __future__ import annotations

from stagec.support.process import fork_waits_for, uninterrupted

with uninterrupted():
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()

__all__ = ["llvm"]

# Every call into LLVM holds this lock. A child that was forked during another thread's call would
# find it taken for ever, so a fork waits for that call.
fork_waits_for(llvm.ffi.lib._lock._lock)

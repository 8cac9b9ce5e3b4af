"""llvmlite's binding, with its code generators registered and made safe across `fork`.

Use it `uninterrupted`: its lock and its objects' lifetimes do not survive a `KeyboardInterrupt`.
"""

from __future__ import annotations

import ctypes
from typing import Any

from stagec.support.process import fork_waits_for, uninterrupted

with uninterrupted():
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()

__all__ = ["emit_beside_others", "llvm"]

# Every call into LLVM holds this lock. A child that was forked during another thread's call would
# find it taken for ever, so a fork waits for that call.
fork_waits_for(llvm.ffi.lib._lock._lock)


def emit_beside_others(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)` without that lock, so that several threads can emit at once.

    No other thread may use the machine or the module's context, and the caller must delay forks.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)

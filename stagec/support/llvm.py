"""llvmlite's binding, with its code generators registered and made safe across `fork`.

Use it `uninterrupted`: its lock and its objects' lifetimes do not survive a `KeyboardInterrupt`.
"""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

from stagec.support.process import (
    delaying_fork,
    fork_waits_for,
    making_lasting_objects,
    uninterrupted,
)

with uninterrupted(), making_lasting_objects():
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # LLVM 22 aborts in this pass of x86 if a part of a split masked load is stored unchanged. An
    # LLVM without that target would exit at the option.
    with suppress(RuntimeError):
        llvm.Target.from_triple("x86_64-unknown-linux-gnu")
        llvm.set_option("stagec", "-x86-disable-avoid-SFB")

__all__ = ["Emission", "llvm"]

# Every call into LLVM holds this lock. A child that was forked during another thread's call would
# find it taken for ever, so a fork waits for that call.
fork_waits_for(llvm.ffi.lib._lock._lock)


class Emission:
    """`machine.emit_object(module)` without that lock, so that several threads can emit at once.

    Any thread may call `run`, while no other uses the machine or the module's context. It is one
    native call, since a thread has to wait for the GIL after each.
    """

    def __init__(self, machine: Any, module: Any) -> None:
        self._machine, self._module, self._error = machine, module, llvm.ffi.OutputString()
        self._buffer: Any = None
        self.has_run = False

    def run(self) -> None:
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        with delaying_fork:
            self._buffer = emit(self._machine, self._module, True, self._error)
        self.has_run = True

    def object_file(self) -> bytes:
        if not self._buffer:
            raise RuntimeError(str(self._error))
        start = llvm.ffi.lib.LLVMPY_GetBufferStart(self._buffer)
        return ctypes.string_at(start, llvm.ffi.lib.LLVMPY_GetBufferSize(self._buffer))

    def close(self) -> None:
        self._error.close()
        if self._buffer:
            llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)

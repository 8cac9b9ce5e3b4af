"""Links object code into this process, without a system linker."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from stagec.errors import InternalError
from stagec.support.exits import delaying_exit
from stagec.support.interrupts import uninterrupted
from stagec.support.llvm import llvm


class Library:
    """The functions `names` of an object file, mapped for as long as this object lives.

    Symbols that the code leaves undefined, such as `memcpy` and `fmod`, come from the process.
    """

    @uninterrupted()
    @delaying_exit()
    def __init__(self, object_code: bytes, names: Iterable[str]) -> None:
        names = list(names)
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        # A JIT remembers each library that it ever linked, so every library has its own.
        jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        try:
            code = builder.link(jit, "stagec")
        except RuntimeError as error:
            jit.close()
            raise InternalError(f"compiled code cannot be linked: {error}") from error
        self._addresses: dict[str, int] = {name: code[name] for name in names}
        # Other threads may still be running the code while the interpreter exits.
        weakref.finalize(self, _unmap, code, jit).atexit = False

    def address(self, name: str) -> int:
        """Where the function `name` starts."""
        return self._addresses[name]


@uninterrupted()
def _unmap(code: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    code.close()
    jit.close()

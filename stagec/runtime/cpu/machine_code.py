"""A program's object code, which is linked on first use, if this CPU can run it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from stagec.errors import InternalError, UnsupportedError
from stagec.ir.caching import computed_once
from stagec.runtime.target import CpuTarget, detected_target
from stagec.support.llvm import llvm
from stagec.support.process import delaying_exit, uninterrupted


class Library:
    """The functions `names` of an object file, mapped for as long as this object lives.

    Symbols that the code leaves undefined, such as `memcpy` and `fmod`, come from the process,
    or else from `imports`, which has their addresses.
    """

    @uninterrupted()
    @delaying_exit()
    def __init__(self, object_code: bytes, names: Iterable[str], **imports: int) -> None:
        names = list(names)
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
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


#: An entry. A recipe has no third parameter, and ignores that argument.
Entry: TypeAlias = Callable[[int, int | bytes, int], None]
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True, eq=False, repr=False)
class MachineCode:
    """What all programs with one cache key share."""

    target: CpuTarget
    object_file: bytes
    #: The names of the exported functions, by the numbers of their frames.
    symbols: Mapping[int, str]
    #: The thread pool's object file, if any kernel is parallel.
    pool: bytes | None
    #: The LLVM IR as a zlib stream. It serves only to show the assembly.
    compressed_ir: bytes

    @computed_once
    def library(self) -> Library:
        """The code, linked into this process."""
        if obstacle := self.target.obstacle_on(detected_target()):
            raise UnsupportedError(
                f"the program cannot run on this CPU: {obstacle}; "
                "compile it here, or export it with a target that this CPU meets"
            )
        return Library(self.object_file, self.symbols.values())

    @computed_once
    def entries(self) -> dict[int, Entry]:
        """The exported functions by frame. They are valid for as long as this object lives."""
        return {frame: _ENTRY(self.library.address(name)) for frame, name in self.symbols.items()}

"""A program's object code, which is linked on first use, and only on a CPU that can run it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stagec.errors import UnsupportedError
from stagec.runtime.cpu.linker import Library
from stagec.runtime.target import CpuTarget, detected_target

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


@dataclass(frozen=True, eq=False, repr=False)
class MachineCode:
    """What all programs with one cache key share."""

    target: CpuTarget
    object_file: bytes
    #: The exported functions, by the numbers of their frames.
    symbols: Mapping[int, str]
    #: The thread pool's object file, if any kernel is parallel.
    pool: bytes | None
    #: The LLVM IR as a zlib stream. It serves only to show the assembly.
    compressed_ir: bytes
    _entries: dict[int, Callable[[int, bytes], None]] = field(default_factory=dict)
    _linked: list[Library] = field(default_factory=list)

    def entry(self, frame: int) -> Callable[[int, bytes], None]:
        """An exported function. It is valid for as long as this object lives."""
        if frame not in self._entries:
            self._entries[frame] = _ENTRY(self.link().address(self.symbols[frame]))
        return self._entries[frame]

    def link(self) -> Library:
        """Threads that race here each link the code, and then all use the first one's."""
        if not self._linked:
            if obstacle := self.target.obstacle_on(detected_target()):
                raise UnsupportedError(
                    f"the program cannot run on this CPU: {obstacle}; "
                    "compile it here, or export it with a target that this CPU meets"
                )
            self._linked.append(Library(self.object_file, self.symbols.values()))
        return self._linked[0]

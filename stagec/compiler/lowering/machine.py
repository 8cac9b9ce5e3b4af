"""Turns LLVM IR into machine code for a CPU, or into PTX.

Only LLVM's code generator runs. Kernels arrive tiled, with their values shared and hoisted, so
the passes of its middle end would cost compile time and leave the loops as they are.
"""

from __future__ import annotations

import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from stagec.compiler.lowering import elf
from stagec.errors import ArtifactError, InternalError, UnsupportedError
from stagec.runtime.executable import Executable
from stagec.runtime.program import symbol_for
from stagec.runtime.target import CpuTarget, GpuTarget
from stagec.support import config
from stagec.support.llvm import Emission, llvm
from stagec.support.process import delaying_exit, uninterrupted
from stagec.support.threads import Jobs

if TYPE_CHECKING:
    from stagec.runtime.cuda.executable import GpuExecutable

#: The symbol of a function whose graph the cache has named by its number.
_NUMBERED_FUNCTION = re.compile(r"\bfunction([0-9]+)_graph_([0-9]+)")
#: The IR of a program that was compiled in parts has their modules one after another.
_NEXT_MODULE = re.compile("\n(?=; ModuleID = )")


class Processor(NamedTuple):
    """LLVM's name for what runs the code."""

    triple: str
    cpu: str
    features: str


@uninterrupted()
@delaying_exit()
def emit_object(llvm_ir: str, target: CpuTarget, *, optimize: bool = True) -> bytes:
    """A relocatable object file, for `runtime.cpu.machine_code.Library` or a system linker."""

    with _prepare(llvm_ir, target, optimize) as (machine, module):
        return bytes(machine.emit_object(module))


class Parts:
    """Compiles the parts of a program on idle cores, while the caller makes the next ones.

    Use it in a `with` block that delays the exit.
    """

    def __init__(self, target: CpuTarget) -> None:
        self._target, self._jobs = target, Jobs(config.threads_for_a_run())
        self._files: list[bytes] = []
        #: The parts after those of `_files`, each with what LLVM holds for it.
        self._open: deque[tuple[Emission, ExitStack]] = deque()
        self.llvm_ir = ""

    def __enter__(self) -> Self:
        return self

    @uninterrupted()
    def __exit__(self, *error: object) -> None:
        self._jobs.close()
        for _, held in self._open:
            held.close()

    @uninterrupted()
    def add(self, llvm_ir: str) -> None:
        """Starts to compile a module, which may call the functions of earlier ones."""
        self._collect()
        with ExitStack() as held:
            prepared = held.enter_context(_prepare(llvm_ir, self._target, optimize=True))
            emission = held.enter_context(closing(Emission(*prepared)))
            self._open.append((emission, held.pop_all()))
        self._jobs.add(partial(self._emit, emission))
        self.llvm_ir += llvm_ir

    @uninterrupted()
    def object_file(self) -> bytes:
        """The code of all parts, in a file like that of `emit_object`."""
        self._jobs.finish()
        self._collect()
        return elf.join(self._files) if len(self._files) > 1 else self._files[0]

    def _emit(self, emission: Emission) -> None:
        """As a method, it keeps the open parts alive even if `__exit__` is broken off."""
        emission.run()

    def _collect(self) -> None:
        while self._open and self._open[0][0].has_run:
            emission, held = self._open.popleft()
            with held:
                self._files.append(emission.object_file())


@uninterrupted()
@delaying_exit()
def emit_assembly(llvm_ir: str, target: CpuTarget | Processor) -> str:
    """The code of `emit_object`, as text."""
    with _prepare(llvm_ir, target, optimize=True) as (machine, module):
        return str(machine.emit_assembly(module))


def assembly_of(executable: Executable) -> str:
    """The CPU's assembly, made again from the stored LLVM IR, or a GPU's PTX. It needs no MLIR."""
    if isinstance(executable.target, GpuTarget):
        return cast("GpuExecutable", executable).gpu_code.code.ptx

    def with_users_name(symbol: re.Match[str]) -> str:
        function, graph = int(symbol[1]), int(symbol[2])
        if graph >= len(executable.graph_names):
            return symbol[0]
        return symbol_for("function", function, executable.graph_names[graph])

    try:
        llvm_ir = zlib.decompress(executable.code.compressed_ir).decode()
    except (zlib.error, UnicodeError) as error:
        raise ArtifactError(f"the program's LLVM IR cannot be read: {error}") from None
    return emit_assembly(_NUMBERED_FUNCTION.sub(with_users_name, llvm_ir), executable.target)


@contextmanager
def _prepare(
    llvm_ir: str, target: CpuTarget | Processor, optimize: bool
) -> Iterator[tuple[Any, Any]]:
    """A target machine and its input, in an LLVM context that is freed afterwards."""
    with _target_machine(target, optimize) as machine, llvm.create_context() as context:
        first, *others = _NEXT_MODULE.split(llvm_ir)
        with _parse(first, context) as module:
            for text in others:
                module.link_in(_parse(text, context))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            yield machine, module


def _parse(llvm_ir: str, context: Any) -> Any:
    try:
        return llvm.parse_assembly(llvm_ir, context)
    except RuntimeError as error:
        raise InternalError(f"LLVM rejects the generated IR: {error}") from error


@contextmanager
def _target_machine(target: CpuTarget | Processor, optimize: bool) -> Iterator[Any]:
    """A machine that no other thread uses meanwhile."""
    idle = _idle_machines(target, optimize)
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target, optimize)
    yield machine
    idle.append(machine)


@lru_cache(maxsize=8)
def _idle_machines(target: CpuTarget | Processor, optimize: bool) -> list[Any]:
    return []


def _new_machine(target: CpuTarget | Processor, optimize: bool) -> Any:
    try:
        architecture = llvm.Target.from_triple(target.triple)
    except RuntimeError as error:
        raise UnsupportedError(f"LLVM cannot generate code for {target.triple!r}") from error
    return architecture.create_target_machine(
        target.cpu, target.features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )

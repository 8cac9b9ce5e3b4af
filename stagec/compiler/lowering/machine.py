"""Turns LLVM IR into machine code for a CPU, or into PTX.

Only LLVM's code generator runs. Kernels arrive tiled, with their values shared and hoisted, so
the passes of its middle end would cost compile time and leave the loops as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from stagec.errors import InternalError, UnsupportedError
from stagec.runtime.target import CpuTarget
from stagec.support.llvm import llvm
from stagec.support.process import delaying_exit, uninterrupted


class Processor(NamedTuple):
    """LLVM's name for what runs the code."""

    triple: str
    cpu: str
    features: str


@uninterrupted()
@delaying_exit()
def emit_object(llvm_ir: str, target: CpuTarget, *, optimize: bool = True) -> bytes:
    """A relocatable object file, for `runtime.cpu.linker.Library` or a system linker."""
    with _prepare(llvm_ir, target, optimize) as (machine, module):
        return bytes(machine.emit_object(module))


@uninterrupted()
@delaying_exit()
def emit_assembly(llvm_ir: str, target: CpuTarget | Processor) -> str:
    """The code of `emit_object`, as text."""
    with _prepare(llvm_ir, target, optimize=True) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _prepare(
    llvm_ir: str, target: CpuTarget | Processor, optimize: bool
) -> Iterator[tuple[Any, Any]]:
    """A target machine and its input, in an LLVM context that is freed afterwards."""
    machine = _target_machine(target, optimize)
    with llvm.create_context() as context, _parse(llvm_ir, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        yield machine, module


@lru_cache(maxsize=8)
def _target_machine(target: CpuTarget | Processor, optimize: bool) -> Any:
    try:
        architecture = llvm.Target.from_triple(target.triple)
    except RuntimeError as error:
        raise UnsupportedError(f"LLVM cannot generate code for {target.triple!r}") from error
    return architecture.create_target_machine(
        target.cpu, target.features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


def _parse(llvm_ir: str, context: Any) -> Any:
    try:
        return llvm.parse_assembly(llvm_ir, context)
    except RuntimeError as error:
        raise InternalError(f"LLVM rejects the generated IR: {error}") from error

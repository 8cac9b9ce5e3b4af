"""A compiled program's code and packed weights for another CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from stagec.cache.lookup import executable_for
from stagec.errors import InternalError, UnsupportedError, WeightError
from stagec.frontend.program import Program
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.runtime.executable import Executable, Packed
from stagec.target import CpuTarget, host_target


def retarget(
    program: Program, target: CpuTarget, packed: Packed | None, weights: Mapping[str, Array] | None
) -> tuple[Executable, Packed | None]:
    """The code for `target`, with `weights` packed for it, or else with `packed` if that fits."""
    own = program.executable
    executable = own if target == own.code.target else executable_for(_module(program), target)
    if weights is not None:
        return executable, _packer(program, executable).bind(program.with_snapshots(weights)).packed
    if packed is not None and not _pack_alike(own, executable):
        raise WeightError(
            f"{target.cpu} packs weights in another layout than {own.code.target.cpu}, and a "
            "callable keeps only the packed ones; pass the weights again as weights=, or leave "
            "them out with weights=False"
        )
    return executable, packed


def module_text(program: Program) -> str | None:
    """The text of the staged module, which names unnamed weights by digest."""
    if not isinstance(program.source, Module):
        return program.source
    from stagec.ir.mlir import to_mlir, to_text

    return to_text(to_mlir(program.source))


def _packer(program: Program, executable: Executable) -> Executable:
    """An executable that runs here, and packs weights as `executable` does."""
    target, host = executable.code.target, host_target()
    if target.obstacle_on(host) is None:
        return executable
    imitation = replace(
        host, vector_bytes=target.vector_bytes, vector_registers=target.vector_registers
    )
    packer = executable_for(_module(program), imitation)
    if not _pack_alike(packer, executable):
        raise InternalError(f"weights for {target.cpu} cannot be packed on {host.cpu}")
    return packer


def _pack_alike(first: Executable, second: Executable) -> bool:
    """Layouts depend only on a target's vector registers."""
    ours, theirs = (
        (e.code.target.vector_bytes, e.code.target.vector_registers, e.program.stored)
        for e in (first, second)
    )
    return ours == theirs


def _module(program: Program) -> Module:
    """The staged module, with the options that it was compiled with."""
    if isinstance(program.source, Module):
        return program.source
    if program.source is None:
        raise UnsupportedError(
            "a pickled callable holds only machine code, so it cannot be compiled for another "
            "target; export the callable that was pickled"
        )
    try:
        from stagec.ir.mlir import declare_snapshot, from_mlir
    except ImportError as error:
        raise UnsupportedError(f"compiling for another target needs MLIR: {error}") from error

    for array in program.snapshots.values():
        declare_snapshot(array)
    return replace(from_mlir(program.source), quantization=program.quantization)

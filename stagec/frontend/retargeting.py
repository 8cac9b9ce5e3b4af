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
from stagec.runtime.unpacking import recover_weights
from stagec.target import CpuTarget, host_target


def retarget(program: Program, target: CpuTarget) -> Executable:
    """The program's code for `target`."""
    own = program.executable
    return own if target == own.code.target else executable_for(_module(program), target)


def pack_for(executable: Executable, program: Program, weights: Mapping[str, Array]) -> Packed:
    """`weights` in the layout of `executable`, which is the program's code for any target."""
    return _packer(program, executable).bind(program.with_snapshots(weights)).packed


def repack_for(
    executable: Executable, program: Program, packed: Packed, origin: Mapping[str, object]
) -> Packed:
    """The program's own `packed` weights, which came from `origin`, in that layout."""
    own = program.executable
    if _pack_alike(own, executable):
        return packed
    weights = recover_weights(own, packed, program.weights, program.snapshots, origin)
    if weights is None:
        raise WeightError(
            "the target packs weights in another layout, but this callable holds them only "
            "quantized or computed on, and their source is gone or has changed; pass the weights "
            "again as weights= (--weights in a shell), or leave them out with weights=False"
        )
    return pack_for(executable, program, weights)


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
    """Layouts depend only on a target's vector registers, and plain copies have none."""
    if all(item.recipe is None for item in first.program.stored):
        return first.program.stored == second.program.stored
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

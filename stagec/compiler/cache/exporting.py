"""Writes a compiled function as an artifact, with code and weights for any CPU or GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stagec.compiler.cache.lookup import executable_for
from stagec.errors import InternalError, InvalidTypeError, UnsupportedError, WeightError
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.locations import shareable_text
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.functions import Artifact, write_artifact
from stagec.runtime.executable import Executable
from stagec.runtime.function import ArrayFunction, UnboundFunction
from stagec.runtime.target import GpuTarget, Target, host_target, is_gpu_arch, named_target
from stagec.runtime.weights.checkpoint import files_of
from stagec.runtime.weights.unpacking import recover_weights
from stagec.support.files import check_is_no_input, write_atomically
from stagec.support.formats import Format, check_output
from stagec.support.process import importing


def export(
    function: ArrayFunction, path: Path, weights: bool | Mapping[str, object], target: str | None
) -> None:
    """Carries out `CompiledFunction.export`."""
    if not isinstance(weights, bool | Mapping):
        raise InvalidTypeError(f"weights is True, False or a mapping, not {type(weights).__name__}")
    check_is_no_input(path, files_of(function.origin) + files_of(weights))
    check_output(path, Format.ARTIFACT)
    program = function.program
    given = None if isinstance(weights, bool) else program.checked(weights)
    executable = program.executable if target is None else _retarget(program, target)
    packed = function.packed if weights is True and program.weights else None
    if packed is not None and not _pack_alike(program.executable, executable):
        given = bound_weights(function, function.origin)
    if given is not None and program.weights:
        packed = _local_twin(program, executable).packer().pack(program.with_snapshots(given))
    exported = replace(program, executable=executable, source=_module_text(program))
    write_atomically(path, *container.pack(write_artifact(Artifact(exported, packed))))


def _retarget(program: UnboundFunction, name: str) -> Executable:
    """The program's code for a level of CPUs, or for a GPU's arch."""
    own = program.executable
    asked = program.source if isinstance(program.source, Module) else own.target
    tf32 = isinstance(asked, Module | GpuTarget) and asked.tf32
    target: Target = GpuTarget(name, tf32) if is_gpu_arch(name) else named_target(name)
    return own if target == own.target else executable_for(_module(program), target)


def bound_weights(function: ArrayFunction, origin: Mapping[str, object]) -> Mapping[str, Array]:
    """The function's weights: those of `origin` if they still pack the same, or else unpacked."""
    function.check_is_bound()
    packed = function.packed
    assert packed is not None
    weights = recover_weights(function.program, packed, origin)
    if weights is None:
        raise WeightError(
            "the target packs weights in another layout, but this callable holds them only "
            "quantized or computed on, and their source is gone or has changed; pass the weights "
            "again as weights= (--weights in a shell), or leave them out with weights=False"
        )
    return weights


def _module_text(program: UnboundFunction) -> str | None:
    """The text of the staged module, which names unnamed weights by digest."""
    if not isinstance(program.source, Module):
        return program.source and shareable_text(program.source)
    with importing:
        from stagec.ir.mlir import to_mlir, to_text

    return to_text(to_mlir(program.source, for_sharing=True))


def _local_twin(program: UnboundFunction, executable: Executable) -> Executable:
    """An executable that runs here, and packs weights as `executable` does."""
    target, host = executable.code.target, host_target()
    if target.obstacle_on(host) is None:
        return executable
    if isinstance(gpu := executable.target, GpuTarget):
        return executable_for(_module(program), GpuTarget(gpu.arch, gpu.tf32))
    # Code for this CPU with the vectors of the other one packs as that one's code does.
    imitation = replace(
        host, vector_bytes=target.vector_bytes, vector_registers=target.vector_registers
    )
    twin = executable_for(_module(program), imitation)
    if not _pack_alike(twin, executable):
        raise InternalError(f"weights for {target.cpu} cannot be packed on {host.cpu}")
    return twin


def _pack_alike(first: Executable, second: Executable) -> bool:
    """Whether two executables pack equal weights to equal bytes."""
    if first.program.stored != second.program.stored:
        return False
    are_copies = all(item.recipe is None for item in first.program.stored)
    return are_copies or _layout_facts(first.target) == _layout_facts(second.target)


def _layout_facts(target: Target) -> tuple[object, ...]:
    """All that the layouts of weights depend on."""
    if isinstance(target, GpuTarget):
        return target.arch, target.tf32
    return target.vector_bytes, target.vector_registers


def _module(program: UnboundFunction) -> Module:
    """The staged module, with the options that it was compiled with."""
    if isinstance(program.source, Module):
        return program.source
    if program.source is None:
        raise UnsupportedError(
            "a pickled callable holds only machine code, so it cannot be compiled for another "
            "target; export the callable that was pickled"
        )
    try:
        with importing:
            from stagec.ir.mlir import declare_snapshot, from_mlir
    except ImportError as error:
        raise UnsupportedError(f"compiling for another target needs MLIR: {error}") from error

    for array in program.snapshots.values():
        declare_snapshot(array)
    device = program.executable.device
    return replace(from_mlir(program.source), quantization=program.quantization, device=device)

"""Gives a compiled function code and weights for any CPU or GPU, and writes it as an artifact."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stagec.compiler.cache.lookup import executable_for
from stagec.errors import InternalError, InvalidTypeError, UnsupportedError, WeightError
from stagec.ir.block_formats import split_source
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.locations import shareable_text
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.functions import Artifact, write_artifact
from stagec.runtime.executable import Executable
from stagec.runtime.function import ArrayFunction, UnboundFunction
from stagec.runtime.target import GpuTarget, Target, host_target, is_gpu_arch, named_target
from stagec.runtime.weights.binding import Packed
from stagec.runtime.weights.checkpoint import files_of
from stagec.runtime.weights.unpacking import recover_weights
from stagec.support.files import check_is_no_input, write_atomically
from stagec.support.formats import Format, check_output
from stagec.support.process import importing

_PASS_AGAIN = (
    "pass the weights again as weights= (--weights in a shell), "
    "or leave them out with weights=False"
)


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
    executable = program.executable if target is None else retarget(program, target)
    packed = None
    if program.weights and given is not None:
        packed = _pack(program, executable, given)
    elif program.weights and weights is True and function.packed is not None:
        packed = packed_for(function, executable, _PASS_AGAIN)
    exported = replace(program, executable=executable, source=_module_text(program))
    write_atomically(path, *container.pack(write_artifact(Artifact(exported, packed))))


def retarget(program: UnboundFunction, name: str) -> Executable:
    """The program's code for a level of CPUs, or for a GPU's arch."""
    own = program.executable
    asked = program.source if isinstance(program.source, Module) else own.target
    tf32 = isinstance(asked, Module | GpuTarget) and asked.tf32
    target: Target = GpuTarget(name, tf32) if is_gpu_arch(name) else named_target(name)
    return own if target == own.target else compile_again(program, target)


def compile_again(program: UnboundFunction, target: Target) -> Executable:
    """The code that this release of stagec makes of the program."""
    return executable_for(_module(program), target)


def packed_for(function: ArrayFunction, executable: Executable, advice: str) -> Packed:
    """The bound weights of `function`, in the layout of its code for another target."""
    program, packed = function.program, function.packed
    if packed is not None and _keeps_layout(program, executable):
        return packed
    weights = bound_weights(function, function.origin, advice) if program.weights else {}
    return _pack(program, executable, weights)


def _keeps_layout(program: UnboundFunction, executable: Executable) -> bool:
    """Whether `executable` reads the weights as the program's own code has packed them."""
    own = program.executable
    if own.program.stored != executable.program.stored:
        return False
    if executable is own or all(item.recipe is None for item in own.program.stored):
        return True
    # An artifact may come from a release with other layouts, whose code then differs from ours.
    is_loaded = not isinstance(program.source, Module)
    if is_loaded and compile_again(program, own.target).code.object_file != own.code.object_file:
        return False
    with importing:
        from stagec.compiler.cache.layouts import pack_alike

    return pack_alike(_module(program), own.target, executable.target)


def _pack(program: UnboundFunction, executable: Executable, weights: Mapping[str, Array]) -> Packed:
    return _local_twin(program, executable).packer().pack(program.with_snapshots(weights))


def bound_weights(
    function: ArrayFunction, origin: Mapping[str, object], advice: str = _PASS_AGAIN
) -> Mapping[str, Array]:
    """The function's weights: those of `origin` if they still pack the same, or else unpacked."""
    function.check_is_bound()
    packed = function.packed
    assert packed is not None
    weights = recover_weights(function.program, packed, origin)
    if weights is None:
        raise WeightError(
            "the target packs weights in another layout, but this callable holds them only "
            f"quantized or computed on, and their source is gone or has changed; {advice}"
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
        return compile_again(program, GpuTarget(gpu.arch, gpu.tf32))
    with importing:
        from stagec.compiler.cache.layouts import packer_here

    twin = packer_here(_module(program), target)
    if twin.program.stored != executable.program.stored:
        raise InternalError(f"weights for {target.cpu} cannot be packed on {host.cpu}")
    return twin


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
    sources = (source for item in program.executable.program.stored for source in item.sources)
    named = (x for x in sources if isinstance(x, str) and x not in program.weights)
    formats = {(weight, format) for weight, format in map(split_source, named) if format}
    return replace(
        from_mlir(program.source),
        quantization=program.quantization,
        device=program.executable.device,
        block_weights=tuple(sorted(formats)),
    )

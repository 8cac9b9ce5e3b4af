"""Artifact files: `run.export` and `stagec.load`."""

from __future__ import annotations

import mmap
import os
import stat
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stagec.compiler.exporting import module_text, pack_for, repack_for, retarget
from stagec.errors import ArtifactError, InvalidTypeError, UnsupportedError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.programs.reuse import adopt
from stagec.frontend.tracing.static_objects import as_stored
from stagec.ir.dims import by_form
from stagec.runtime.arrays.memory import allocate_block
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.artifacts import Artifact, read_artifact, write_artifact
from stagec.runtime.executable import Packed
from stagec.runtime.target import CpuTarget, host_target
from stagec.runtime.unbound import UnboundFunction
from stagec.runtime.weights.checkpoint import files_of
from stagec.support.files import as_path, check_is_no_input, reason_of, write_atomically
from stagec.support.formats import Format, check_input, check_output

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@by_form
def export(
    program: UnboundFunction,
    packed: Packed | None,
    origin: Mapping[str, object],
    path: Path,
    weights: bool | Mapping[str, object],
    target: str | None,
) -> None:
    """Writes a program whose own weights, if it is bound, are `packed` and came from `origin`."""
    if not isinstance(weights, bool | Mapping):
        raise InvalidTypeError(f"weights is True, False or a mapping, not {type(weights).__name__}")
    check_is_no_input(path, files_of(origin) + files_of(weights))
    check_output(path, Format.ARTIFACT)
    given = None if isinstance(weights, bool) else program.checked(weights)
    if weights is not True or not program.weights:
        packed = None
    executable = program.executable if target is None else retarget(program, target)
    if given is not None and program.weights:
        packed = pack_for(executable, program, given)
    elif packed is not None:
        packed = repack_for(executable, program, packed, origin)
    artifact = Artifact(
        replace(program, executable=executable, source=module_text(program)), packed
    )
    write_atomically(path, *container.pack(write_artifact(artifact)))


@by_form
def load(
    path: str | os.PathLike[str], weights: Mapping[str, object] | None = None
) -> CompiledFunction:
    """The callable that `run.export` wrote. `weights` take the place of any that the file holds.

    It needs no MLIR. An artifact is machine code: load only one that you would run as a program.
    """
    started, file = time.perf_counter(), as_path(path)
    program, packed = read_file(file)
    target = program.executable.target
    if isinstance(target, CpuTarget) and (obstacle := target.obstacle_on(host_target())):
        raise UnsupportedError(
            f"{str(file)!r} cannot run on this CPU: {obstacle}; "
            "export it with a target that this CPU meets"
        )
    program.executable.host_references()  # A missing family is named now, even without weights.
    program = replace(program.loaded_since(started), signature=as_stored(program.signature))
    if weights is None:
        return adopt(program, packed)
    return CompiledFunction(program, program.checked(weights))


def read_file(path: Path) -> Artifact:
    """What an artifact holds, checked. None of its code is linked or run."""
    check_input(path, "a stagec artifact", ArtifactError, Format.ARTIFACT)
    try:
        return read_artifact(container.unpack(_contents(path)))
    except ArtifactError as error:
        raise ArtifactError(f"{str(path)!r} cannot be loaded: {error.message}") from None


def _contents(path: Path) -> memoryview:
    """Maps only a read-only file: a write to a mapped one would change weights, or kill us."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_on_read_only_mount = os.fstatvfs(file.fileno()).f_flag & os.ST_RDONLY
            if status.st_size and (is_on_read_only_mount or not status.st_mode & _WRITABLE):
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            data = allocate_block(status.st_size, "an artifact").data
            return data[: file.readinto(data)]
    except (OSError, ValueError) as error:
        raise ArtifactError(reason_of(error)) from error

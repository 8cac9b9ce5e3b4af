"""Reads artifacts from files, and takes programs apart for pickles.

A pickle holds the fields and sections of an artifact, so unpickling never compiles. Each section is
an array, which protocol 5 can pass out of band, without a copy.
"""

from __future__ import annotations

import mmap
import os
import pickle
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stagec.errors import ArtifactError, UnsupportedError
from stagec.ir import families
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.memory import allocate_block
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.functions import Artifact, read_artifact, write_artifact
from stagec.runtime.function import UnboundFunction
from stagec.runtime.host_calls import host_references
from stagec.runtime.target import CpuTarget, host_target
from stagec.runtime.weights.binding import Packed
from stagec.support.files import reason_of
from stagec.support.formats import Format, check_input

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
#: What `pickle` raises for a class or an object that it cannot name, or cannot find again.
_NOT_BY_NAME = (pickle.PickleError, AttributeError, ImportError, TypeError)


def read_to_run(path: Path) -> Artifact:
    """Like `read_file`, but it refuses a program that cannot run in this process."""
    artifact = read_file(path)
    executable = artifact.function.executable
    target = executable.target
    if isinstance(target, CpuTarget) and (obstacle := target.obstacle_on(host_target())):
        raise UnsupportedError(
            f"{str(path)!r} cannot run on this CPU: {obstacle}; "
            "export it with a target that this CPU meets"
        )
    host_references(executable.linkage)  # A missing family is named now, even without weights.
    return artifact


def read_file(path: Path) -> Artifact:
    """What an artifact holds, checked. None of its code is linked or run."""
    check_input(path, "a stagec artifact", ArtifactError, Format.ARTIFACT)
    try:
        return read_artifact(container.unpack(_contents(path)))
    except ArtifactError as error:
        raise ArtifactError(f"{str(path)!r} cannot be loaded: {error.message}") from None


def _contents(path: Path) -> memoryview:
    """Only a read-only file is mapped: a write could change weights, or crash the process."""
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


def to_pickle(program: UnboundFunction, packed: Packed | None) -> tuple[Any, ...]:
    """The arguments for `from_pickle`."""
    header, sections = write_artifact(Artifact(program, packed))
    arrays = {name: np.frombuffer(data, np.uint8) for name, data in sections.items()}
    # The header only describes the classes and objects in a result. A pickle can often hold them.
    result = None
    with suppress(*_NOT_BY_NAME):
        result = pickle.dumps(program.signature.result)
    # Unpickling the class of a host reference imports it, which registers its family.
    host_classes = []
    for family in {call.family for call in program.executable.linkage.host_calls.values()}:
        with suppress(*_NOT_BY_NAME):
            host_classes.append(pickle.dumps(families.classes.get(family)))
    return container.FORMAT_VERSION, header, arrays, result, host_classes


def from_pickle(
    version: int,
    header: dict[str, Any],
    arrays: Mapping[str, Array],
    result: bytes | None,
    host_classes: list[bytes],
) -> Artifact:
    container.check_version(version)
    for cls in host_classes:
        with suppress(*_NOT_BY_NAME):
            pickle.loads(cls)
    sections = {name: array.data for name, array in arrays.items()}
    program, packed = read_artifact(container.Contents(header, sections))
    if result is not None:
        with suppress(*_NOT_BY_NAME):
            signature = replace(program.signature, result=pickle.loads(result))
            program = replace(program, signature=signature)
    return Artifact(program, packed)

"""The fields and sections that make an executable a whole callable."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from stagec.errors import ArtifactError, StagecError
from stagec.ir.block_formats import split_source
from stagec.ir.dtypes import Array
from stagec.ir.quantization import Quantization
from stagec.ir.types import HOST, ShapedType, TensorType
from stagec.runtime import records
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.artifacts.executables import read_executable, write_executable
from stagec.runtime.artifacts.older import with_unreserved_dims
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.executable import Executable
from stagec.runtime.function import UnboundFunction
from stagec.runtime.program import Program
from stagec.runtime.records import Count, Reader, to_json
from stagec.runtime.weights.binding import Packed


class _Header(Struct):
    device: Literal["cpu", "cuda"]
    name: str
    signature: Any
    parameters: tuple[records.Type, ...]
    weights: dict[str, records.Type]
    snapshots: dict[str, records.Type]
    quantization: Quantization | None
    #: Where each stored item begins in the packed weights, if the file holds those.
    offsets: tuple[Count, ...] | None
    omitted_weights: tuple[str, ...] = ()


class Artifact(NamedTuple):
    """A function and its packed weights, if any. Its `source` is written only if that is text."""

    function: UnboundFunction
    packed: Packed | None


def write_artifact(artifact: Artifact) -> Contents:
    """The header and the sections of an artifact. The sections are views of its arrays."""
    function, packed = artifact
    own = _Header(
        device=_device_kind(function.executable),
        name=function.name,
        signature=json.loads(function.signature.to_json()),
        parameters=tuple(function.parameters.types),
        weights=dict(function.weights),
        snapshots={name: TensorType(a.dtype, a.shape) for name, a in function.snapshots.items()},
        quantization=function.quantization,
        offsets=None if packed is None else tuple(packed.offsets),
        omitted_weights=tuple(sorted(function.omitted_weights)),
    )
    header, sections = write_executable(function.executable)
    if isinstance(function.source, str):
        sections["module"] = memoryview(function.source.encode())
    for name, array in function.snapshots.items():
        sections[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if packed is not None:
        sections["weights"] = packed.block.data
    return Contents(header | to_json(own), sections)


def _device_kind(executable: Executable) -> Literal["cpu", "cuda"]:
    return "cpu" if executable.device == HOST else "cuda"


def read_artifact(contents: Contents) -> Artifact:
    """The inverse of `write_artifact`. Its arrays are views of the sections."""
    try:
        return _read(Contents(with_unreserved_dims(contents.header), contents.sections))
    except StagecError as error:
        raise ArtifactError(f"it is malformed: {error.message}") from None
    except RecursionError:
        raise ArtifactError("it is malformed: its header nests too deep") from None


def _read(contents: Contents) -> Artifact:
    header, executable = Reader().read(contents.header, _Header), read_executable(contents)
    program, types = executable.program, header.parameters
    if header.device != _device_kind(executable):
        raise ArtifactError(f"it names the device {header.device!r}, but holds code for another")
    text = json.dumps(header.signature)
    signature = Signature.parse(text, header.name, len(types), program.results)
    parameters = Parameters(types, signature.paths)
    if unknown := set(program.dims) - parameters.dim_names:
        raise ArtifactError(f"no parameter gives the dim {min(unknown)!r} a value")
    _check_sources(program, {**header.weights, **header.snapshots})
    module, offsets = contents.sections.get("module"), header.offsets
    function = UnboundFunction(
        header.name,
        executable,
        signature,
        parameters,
        {name: TensorType(type.dtype, type.shape) for name, type in header.weights.items()},
        {name: _array(contents, name, type) for name, type in header.snapshots.items()},
        header.quantization,
        None if module is None else str(module, "utf-8", "replace"),
        frozenset(header.omitted_weights),
    )
    return Artifact(function, None if offsets is None else _packed(contents, program, offsets))


def _check_sources(program: Program, declared: Mapping[str, ShapedType]) -> None:
    for item in program.stored:
        for source in item.sources:
            if isinstance(source, str) and source not in declared:
                if item.recipe is not None and split_source(source)[0] in declared:
                    continue
                raise ArtifactError(f"the weight {source!r} is used, but not declared")
            size = len(source) if isinstance(source, bytes) else declared[source].nbytes
            if item.recipe is None and item.nbytes != size:
                raise ArtifactError("a stored item differs in size from its source")


def _packed(contents: Contents, program: Program, offsets: tuple[int, ...]) -> Packed:
    block = np.frombuffer(contents.section("weights").toreadonly(), np.uint8)
    if len(offsets) != len(program.stored) or any(
        start != aligned(start) or start + item.nbytes > block.size
        for start, item in zip(offsets, program.stored, strict=True)
    ):
        raise ArtifactError("the offsets of the stored items do not fit the packed weights")
    return Packed(block, offsets)


def _array(contents: Contents, name: str, type: ShapedType) -> Array:
    data = contents.section(name).toreadonly()
    if not type.is_static or data.nbytes != type.nbytes:
        raise ArtifactError(f"the {data.nbytes} bytes of the section {name!r} do not fill {type}")
    return np.frombuffer(data, type.dtype.dtype).reshape(type.shape)

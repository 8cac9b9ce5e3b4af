"""The fields and sections that make an executable a whole callable."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stagec.errors import StagecError
from stagec.ir.dtypes import Array
from stagec.ir.quantization import Quantization
from stagec.ir.types import HOST, ShapedType, TensorType
from stagec.runtime.artifacts.codecs import (
    COUNT,
    TEXT,
    Added,
    Choice,
    Codec,
    Dictionary,
    Listed,
    Malformed,
    Nullable,
    Record,
    read_fields,
    write_fields,
)
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.artifacts.executables import read_executable, write_executable
from stagec.runtime.artifacts.values import TYPE
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.executable import Executable, Packed
from stagec.runtime.program import Program, aligned
from stagec.runtime.unbound import UnboundFunction

_QUANTIZATION = Record(Quantization, format=TEXT, group_size=Nullable(COUNT), skip=Listed(TEXT))
_FIELDS: dict[str, Codec] = {
    "device": Choice({"cpu": "cpu", "cuda": "cuda"}),
    "name": TEXT,
    "parameters": Listed(TYPE),
    "weights": Dictionary(TYPE),
    "omitted_weights": Added(Listed(TEXT), ()),
    "snapshots": Dictionary(TYPE),
    "quantization": Nullable(_QUANTIZATION),
    "offsets": Nullable(Listed(COUNT)),
}


class Artifact(NamedTuple):
    """All that a compiled function is. Its `source` is written only if that is text."""

    function: UnboundFunction
    packed: Packed | None

    @property
    def module_text(self) -> str | None:
        """The `stage` module. Running does not need it."""
        source = self.function.source
        return source if isinstance(source, str) else None


def write_artifact(artifact: Artifact) -> Contents:
    """No array is copied."""
    function, packed = artifact
    header, sections = map(dict, write_executable(function.executable))
    header |= write_fields(
        _FIELDS,
        device=_device_kind(function.executable),
        name=function.name,
        parameters=function.parameters.types,
        weights=function.weights,
        omitted_weights=sorted(function.omitted_weights),
        snapshots={name: TensorType(a.dtype, a.shape) for name, a in function.snapshots.items()},
        quantization=function.quantization,
        offsets=None if packed is None else packed.offsets,
    )
    header["signature"] = json.loads(function.signature.to_json())
    if artifact.module_text is not None:
        sections["module"] = memoryview(artifact.module_text.encode())
    for name, array in function.snapshots.items():
        sections[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if packed is not None:
        sections["weights"] = packed.block.data
    return Contents(header, sections)


def _device_kind(executable: Executable) -> str:
    return "cpu" if executable.device == HOST else "cuda"


def read_artifact(contents: Contents) -> Artifact:
    """The inverse of `write_artifact`. Its arrays are views of the sections."""
    try:
        return _read(contents)
    except StagecError as error:
        raise Malformed(f"it is malformed: {error.message}") from None


def _read(contents: Contents) -> Artifact:
    fields, executable = read_fields(contents.header, _FIELDS), read_executable(contents)
    program, types = executable.program, fields["parameters"]
    if fields["device"] != _device_kind(executable):
        raise Malformed(f"it names the device {fields['device']!r}, but holds code for another")
    text = json.dumps(contents.header.get("signature"))
    signature = Signature.parse(text, fields["name"], len(types), program.results)
    parameters = Parameters(types, signature.paths)
    if unknown := set(program.dims) - parameters.dim_names:
        raise Malformed(f"no parameter gives the dim {min(unknown)!r} a value")
    _check_sources(program, {**fields["weights"], **fields["snapshots"]})
    module, offsets = contents.sections.get("module"), fields["offsets"]
    function = UnboundFunction(
        fields["name"],
        executable,
        signature,
        parameters,
        fields["weights"],
        {name: _array(contents, name, type) for name, type in fields["snapshots"].items()},
        fields["quantization"],
        None if module is None else str(module, "utf-8", "replace"),
        frozenset(fields["omitted_weights"]),
    )
    return Artifact(function, None if offsets is None else _packed(contents, program, offsets))


def _check_sources(program: Program, declared: Mapping[str, ShapedType]) -> None:
    for item in program.stored:
        for source in item.sources:
            if isinstance(source, str) and source not in declared:
                raise Malformed(f"the weight {source!r} is used, but not declared")
            size = len(source) if isinstance(source, bytes) else declared[source].nbytes
            if item.recipe is None and item.nbytes != size:
                raise Malformed("a stored item differs in size from its source")


def _packed(contents: Contents, program: Program, offsets: tuple[int, ...]) -> Packed:
    block = np.frombuffer(contents.section("weights").toreadonly(), np.uint8)
    if len(offsets) != len(program.stored) or any(
        start != aligned(start) or start + item.nbytes > block.size
        for start, item in zip(offsets, program.stored, strict=True)
    ):
        raise Malformed("the offsets of the stored items do not fit the packed weights")
    return Packed(block, offsets)


def _array(contents: Contents, name: str, type: ShapedType) -> Array:
    data = contents.section(name).toreadonly()
    if not type.is_static or data.nbytes != type.nbytes:
        raise Malformed(f"the {data.nbytes} bytes of the section {name!r} do not fill {type}")
    return np.frombuffer(data, type.dtype.dtype).reshape(type.shape)

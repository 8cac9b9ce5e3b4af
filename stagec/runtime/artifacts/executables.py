"""The fields and sections that hold an executable."""

from __future__ import annotations

import re

from msgspec import Struct

from stagec.errors import ArtifactError
from stagec.ir.types import HOST
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.artifacts.older import OlderExecutable
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import FILLED_KEYS, Linkage, Program
from stagec.runtime.records import Reader, to_json
from stagec.runtime.target import CpuTarget
from stagec.support.process import importing

_WORD = "[A-Za-z0-9_.-]+"
#: How each part of a target is spelled. LLVM aborts on any other spelling.
_SPELLINGS = {
    "triple": _WORD,
    "cpu": f"({_WORD})?",
    "features": f"([+-]{_WORD}(,[+-]{_WORD})*)?",
}


class _Header(Struct):
    target: CpuTarget
    program: Program
    linkage: Linkage
    graph_names: tuple[str, ...] = ()


def write_executable(executable: Executable) -> Contents:
    code = executable.code
    header = _Header(code.target, executable.program, executable.linkage, executable.graph_names)
    sections = {"code": code.object_file, "pool": code.pool, "llvm-ir": code.compressed_ir}
    views = {name: memoryview(data) for name, data in sections.items() if data is not None}
    contents = Contents(to_json(header), views)
    if executable.device != HOST:
        with importing:
            from stagec.runtime.artifacts.gpu import add_gpu_part

        add_gpu_part(executable, contents)
    return contents


def read_executable(contents: Contents) -> Executable:
    """The inverse of `write_executable`. It links nothing."""
    reader = Reader()
    header = reader.read(contents.header, _Header)
    program, linkage, is_for_gpu = header.program, header.linkage, "gpu" in contents.header
    reader.check_dims([*program.all_dims, FILLED_KEYS])
    _check_target(header.target)
    _check_references(program, linkage, exports_entry=not is_for_gpu)
    pool = bytes(contents.section("pool")) if linkage.is_parallel else None
    object_file, llvm_ir = (bytes(contents.section(name)) for name in ("code", "llvm-ir"))
    code = MachineCode(header.target, object_file, linkage.entries, pool, llvm_ir)
    fields = program, linkage, code, Stats(linkage.kernels), header.graph_names
    if not is_for_gpu:
        return OlderExecutable(*fields) if linkage.size_words is None else Executable(*fields)
    with importing:
        from stagec.runtime.artifacts.gpu import with_gpu_part

    return with_gpu_part(Executable(*fields), contents)


def _check_target(target: CpuTarget) -> None:
    for part, spelling in _SPELLINGS.items():
        if not re.fullmatch(spelling, text := getattr(target, part)):
            raise ArtifactError(f"{text!r:.80} cannot be the {part} of a target")
    if target.vector_bytes <= 0 or target.vector_registers <= 0:
        raise ArtifactError("the target has no vector registers")


def _check_references(program: Program, linkage: Linkage, exports_entry: bool) -> None:
    for number, frame in enumerate(program.frames):
        if any(callee >= number for slot in frame.slots for callee in slot.frames):
            raise ArtifactError(f"frame {number} holds a frame that does not come before it")
    if any(position >= len(program.stored) for position in program.table):
        raise ArtifactError("the table of weights points past the stored items")
    if any(item.recipe is None and len(item.sources) != 1 for item in program.stored):
        raise ArtifactError("a stored item has neither a recipe nor exactly one source")
    for position, block in program.late_results.items():
        if position >= len(program.results) or block >= program.blocks:
            raise ArtifactError("a late result refers to a result or a block that is not there")
    recipes = {item.recipe for item in program.stored if item.recipe is not None}
    frames = set(range(len(program.frames)))
    needed = {*recipes, len(frames) - 1} if exports_entry else recipes
    if not frames or not needed <= linkage.entries.keys() <= frames:
        raise ArtifactError("the exported functions do not match the entry and the recipes")

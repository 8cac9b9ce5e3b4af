"""The fields and sections that hold an executable."""

from __future__ import annotations

from typing import Any

from stagec.errors import Location, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.locations import shareable
from stagec.ir.rules import Check
from stagec.ir.types import HOST
from stagec.runtime.artifacts.codecs import (
    COUNT,
    FLAG,
    TEXT,
    Added,
    Choice,
    Codec,
    Dictionary,
    Listed,
    Malformed,
    Nullable,
    Record,
    Spelled,
    Tagged,
    read_fields,
    write_fields,
)
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.artifacts.values import DTYPE, SIZE, SOURCE, TYPE, check_dims
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import (
    FILLED_KEYS,
    FilledKeys,
    Frame,
    HostCall,
    IndexCheck,
    Launch,
    Linkage,
    Program,
    SizeCheck,
    Slot,
    Stored,
)
from stagec.runtime.target import CpuTarget
from stagec.support.process import importing


class _SharedLocation(Record):
    """A location without the author's folders."""

    def write(self, value: Location) -> dict[str, Any]:
        return super().write(shareable(value))


# LLVM aborts on a target that is spelled in any other way.
_WORD = "[A-Za-z0-9_.-]+"
_TARGET = Record(
    CpuTarget,
    triple=Spelled(_WORD, "a triple"),
    cpu=Spelled(f"({_WORD})?", "the name of a CPU"),
    features=Spelled(f"([+-]{_WORD}(,[+-]{_WORD})*)?", "a list of features"),
    vector_bytes=COUNT,
    vector_registers=COUNT,
    has_fma=FLAG,
    has_float16=FLAG,
)
_LOCATION = Nullable(_SharedLocation(Location, file=TEXT, line=COUNT))
_RELATION = Record(
    Check,
    left=SIZE,
    relation=Choice({"==": "==", ">=": ">="}),
    right=SIZE,
    reason=TEXT,
    error=Choice({"shape": ShapeError, "range": OutOfRangeError}),
)
_SIZE_CHECK = Record(SizeCheck, check=_RELATION, location=_LOCATION)
_INDEX_CHECK = Record(
    IndexCheck, extent=SIZE, span=SIZE, is_length=FLAG, is_signed=FLAG, location=_LOCATION
)
_HOST_CALL = Record(
    HostCall,
    family=TEXT,
    payload=TEXT,
    operands=Listed(TYPE),
    results=Listed(TYPE),
    location=_LOCATION,
)
_SLOT = Record(Slot, sizes=Listed(SIZE, frozenset), frames=Listed(COUNT, frozenset))
_PROGRAM = Record(
    Program,
    dims=Listed(TEXT),
    checks=Listed(_SIZE_CHECK),
    results=Listed(TYPE),
    frames=Listed(Record(Frame, slots=Listed(_SLOT))),
    stored=Listed(Record(Stored, nbytes=COUNT, recipe=Nullable(COUNT), sources=Listed(SOURCE))),
    table=Listed(COUNT),
)
_LAUNCH = Record(
    Launch,
    kernel=TEXT,
    body=TEXT,
    location=_LOCATION,
    flops=SIZE,
    bytes=SIZE,
    filled=Nullable(Record(FilledKeys, operand=Nullable(COUNT), dtype=DTYPE, size=SIZE)),
)
_LINKAGE = Record(
    Linkage,
    entries=Dictionary(TEXT, key=int),
    scratch=Listed(SIZE, frozenset),
    checks=Listed(Tagged(index=_INDEX_CHECK, size=_SIZE_CHECK, host=_HOST_CALL)),
    launches=Listed(_LAUNCH),
    is_parallel=FLAG,
    kernels=COUNT,
    polls=Added(FLAG, default=False),
)
_FIELDS: dict[str, Codec] = {
    "target": _TARGET,
    "program": _PROGRAM,
    "linkage": _LINKAGE,
    "graph_names": Added(Listed(TEXT), default=()),
}


def write_executable(executable: Executable) -> Contents:
    code = executable.code
    header = write_fields(
        _FIELDS,
        target=code.target,
        program=executable.program,
        linkage=executable.linkage,
        graph_names=executable.graph_names,
    )
    sections = {"code": code.object_file, "pool": code.pool, "llvm-ir": code.compressed_ir}
    views = {name: memoryview(data) for name, data in sections.items() if data is not None}
    if executable.device == HOST:
        return Contents(header, views)
    with importing:
        from stagec.runtime.artifacts import (
            gpu,  # A program for the CPU need not import all of that.
        )

    part = gpu.write_gpu_part(executable)
    return Contents({**header, **part.header}, {**views, **part.sections})


def read_executable(contents: Contents) -> Executable:
    """The inverse of `write_executable`. It links nothing."""
    target, program, linkage, names = read_fields(contents.header, _FIELDS).values()
    is_for_gpu = "gpu" in contents.header
    _check_references(program, linkage, exports_entry=not is_for_gpu)
    _check_sizes(program, linkage)
    pool = bytes(contents.section("pool")) if linkage.is_parallel else None
    object_file, llvm_ir = (bytes(contents.section(name)) for name in ("code", "llvm-ir"))
    code = MachineCode(target, object_file, linkage.entries, pool, llvm_ir)
    executable = Executable(program, linkage, code, Stats(linkage.kernels), names)
    if not is_for_gpu:
        return executable
    with importing:
        from stagec.runtime.artifacts import gpu

    return gpu.with_gpu_part(executable, contents)


def _check_references(program: Program, linkage: Linkage, exports_entry: bool) -> None:
    for number, frame in enumerate(program.frames):
        if any(callee >= number for slot in frame.slots for callee in slot.frames):
            raise Malformed(f"frame {number} holds a frame that does not come before it")
    if any(position >= len(program.stored) for position in program.table):
        raise Malformed("the table of weights points past the stored items")
    if any(item.recipe is None and len(item.sources) != 1 for item in program.stored):
        raise Malformed("a stored item has neither a recipe nor exactly one source")
    recipes = {item.recipe for item in program.stored if item.recipe is not None}
    frames = set(range(len(program.frames)))
    needed = {*recipes, len(frames) - 1} if exports_entry else recipes
    if not frames or not needed <= linkage.entries.keys() <= frames:
        raise Malformed("the exported functions do not match the entry and the recipes")


def _check_sizes(program: Program, linkage: Linkage) -> None:
    sizes: list[Size] = [*linkage.scratch]
    sizes += [size for result in program.results for size in result.shape]
    sizes += [size for frame in program.frames for slot in frame.slots for size in slot.sizes]
    sizes += [size for launch in linkage.launches for size in (launch.flops, launch.bytes)]
    for check in (*program.checks, *linkage.checks):
        if isinstance(check, IndexCheck):
            sizes += [check.extent, check.span]
        elif isinstance(check, HostCall):
            sizes += [size for type in (*check.operands, *check.results) for size in type.shape]
        else:
            sizes += [check.check.left, check.check.right]
    check_dims(dims.symbols(*sizes), [*program.dims, FILLED_KEYS], "a size")

"""The fields and sections that a GPU's executable has beside those of every executable."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stagec.errors import InvalidValueError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.types import Accelerator
from stagec.runtime.artifacts.codecs import (
    COUNT,
    FLAG,
    TEXT,
    Added,
    Choice,
    Codec,
    Listed,
    Malformed,
    Nullable,
    Record,
    Tagged,
    read_fields,
    write_fields,
)
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.artifacts.values import DTYPE, SIZE, check_dims
from stagec.runtime.cuda import steps
from stagec.runtime.cuda.executable import GpuCode, GpuExecutable
from stagec.runtime.cuda.interface import DeviceCode
from stagec.runtime.cuda.steps import DeviceKernel, KernelLaunch
from stagec.runtime.executable import Executable
from stagec.runtime.program import IndexCheck, Place, SizeCheck
from stagec.runtime.target import GpuTarget

_KINDS = Choice({kind: kind for kind in ("parameter", "result", "slot", "weight")})
_PLACE = Record(Place, kind=_KINDS, number=COUNT, offset=SIZE)
_PLACES = Listed(_PLACE)
_COPY = Record(steps.Copy, target=_PLACE, source=_PLACE, nbytes=SIZE)
_CALL = Record(
    steps.Call, function=COUNT, frame=_PLACE, table_start=COUNT, parameters=_PLACES, results=_PLACES
)
_STEP = Tagged(
    kernel=Record(
        steps.RunKernel, kernel=COUNT, places=_PLACES, launch=COUNT, may_fail=Added(FLAG, False)
    ),
    check_indices=Record(
        steps.CheckIndices,
        kernel=COUNT,
        place=_PLACE,
        dtype=DTYPE,
        size=SIZE,
        check=COUNT,
        origin=_PLACE,
        shift=SIZE,
    ),
    check_sizes=Record(steps.CheckSizes, check=COUNT),
    host=Record(steps.CallHost, check=COUNT, places=_PLACES, launch=COUNT),
    copy=_COPY,
    call=_CALL,
    cond=Record(steps.Cond, predicate=_PLACE, if_true=_CALL, if_false=_CALL),
    loop=Record(steps.While, test=_CALL, predicate=_PLACE, step=_CALL, carry=Listed(_COPY)),
)
_LAUNCH = Record(
    KernelLaunch,
    symbol=TEXT,
    grid=Listed(SIZE),
    block=Listed(COUNT),
    shared_bytes=COUNT,
    dims=Listed(TEXT),
    overlaps=Added(FLAG, False),
)
_FIELDS: dict[str, Codec] = {
    "arch": TEXT,
    "tf32": FLAG,
    "accelerator": Record(Accelerator, id=COUNT, arch=Nullable(TEXT)),
    "host": Record(
        steps.HostProgram,
        functions=Listed(Listed(_STEP)),
        kernels=Listed(Record(DeviceKernel, launches=Listed(_LAUNCH), scratch_bytes=SIZE)),
        is_buffer=Listed(FLAG),
    ),
}


def write_gpu_part(executable: Executable) -> Contents:
    assert isinstance(executable, GpuExecutable)
    target, code = executable.target, executable.gpu_code.code
    fields = write_fields(
        _FIELDS,
        arch=target.arch,
        tf32=target.tf32,
        accelerator=executable.device,
        host=executable.host,
    )
    sections = {"ptx": memoryview(code.ptx.encode()), "nvvm-ir": memoryview(code.compressed_ir)}
    return Contents({"gpu": fields}, sections)


def with_gpu_part(common: Executable, contents: Contents) -> GpuExecutable:
    """The inverse of `write_gpu_part`. It needs no GPU."""
    try:
        arch, tf32, device, host = read_fields(contents.header["gpu"], _FIELDS).values()
        target = GpuTarget(arch, tf32, common.code.target)
    except InvalidValueError as error:
        raise Malformed(f"gpu: {error.message}") from None
    _check_kernels(common, host)
    _check_functions(common, host)
    ptx = str(contents.section("ptx"), "utf-8", "replace")
    code = GpuCode(target, DeviceCode(ptx, bytes(contents.section("nvvm-ir"))))
    shared = common.program, common.linkage, common.code, common.stats, common.graph_names
    return GpuExecutable(*shared, gpu_code=code, host=host, device=device)


def _check_kernels(common: Executable, host: steps.HostProgram) -> None:
    launches = [launch for kernel in host.kernels for launch in kernel.launches]
    if any(len(launch.grid) != 3 or len(launch.block) != 3 for launch in launches):
        raise Malformed("a grid or a block does not have three sizes")
    in_sizes = dims.symbols(*_held((host.kernels, host.functions), dims.Dim))
    passed = [name for launch in launches for name in launch.dims]
    check_dims([*in_sizes, *passed], common.program.dims, "a launch or a step")


def _check_functions(common: Executable, host: steps.HostProgram) -> None:
    program = common.program
    if len(host.functions) != len(program.frames):
        raise Malformed("the functions of the host do not match the frames")
    # What each function takes, with its callees: parameters, results and entries of the table.
    needs: list[tuple[int, int, int]] = []
    for body, frame in zip(host.functions, program.frames, strict=True):
        counts = dict.fromkeys(("slot", "parameter", "result", "weight"), 0)
        for place in _held(body, Place):
            counts[place.kind] = max(counts[place.kind], place.number + 1)
        for step in steps.with_nested(body):
            if not _refers_within(step, common, host, needs):
                raise Malformed(f"a step of function {len(needs)} refers to what is not there")
            if isinstance(step, steps.Call):
                counts["weight"] = max(counts["weight"], step.table_start + needs[step.function][2])
        if counts["slot"] > len(frame.slots):
            raise Malformed(f"function {len(needs)} uses a slot that its frame lacks")
        needs.append((counts["parameter"], counts["result"], counts["weight"]))
    given = len(host.is_buffer), len(program.results), len(program.table)
    if any(needed > count for needed, count in zip(needs[-1], given, strict=True)):
        raise Malformed("the entry uses an argument or a weight that is not there")


def _refers_within(
    step: steps.Step, common: Executable, host: steps.HostProgram, needs: list[tuple[int, int, int]]
) -> bool:
    def is_check(number: int, kind: type) -> bool:
        checks = common.linkage.checks
        return number < len(checks) and isinstance(checks[number], kind)

    match step:
        case steps.RunKernel(kernel, _, launch):
            return kernel < len(host.kernels) and launch < len(common.linkage.launches)
        case steps.CheckIndices(kernel, _, dtype, _, check):
            is_index = dtype.dtype.kind in "iu"
            return kernel < len(host.kernels) and is_index and is_check(check, IndexCheck)
        case steps.CheckSizes(check):
            return is_check(check, SizeCheck)
        case steps.CallHost(check, places, launch):
            call = common.linkage.host_calls.get(check)
            fits = call is not None and len(places) == len(call.operands) + len(call.results)
            return fits and launch < len(common.linkage.launches)
        case steps.Call(function, _, _, parameters, results):
            if function >= len(needs):
                return False
            return needs[function][0] <= len(parameters) and needs[function][1] <= len(results)
    return True


def _held(value: object, kind: type[Place | Size]) -> Iterator[Any]:
    """Each `kind` within nested tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _held(member, kind)

"""The fields and sections that a GPU's executable has beside those of every executable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple

from stagec.errors import ArtifactError, InvalidValueError
from stagec.ir.types import Accelerator
from stagec.runtime import steps
from stagec.runtime.artifacts import older
from stagec.runtime.artifacts.container import Contents
from stagec.runtime.cuda.executable import GpuCode, GpuExecutable
from stagec.runtime.cuda.interface import DeviceCode
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.executable import Executable
from stagec.runtime.program import ArithmeticCheck, IndexCheck, Place, ReadCheck, SizeCheck
from stagec.runtime.records import Reader, to_json
from stagec.runtime.target import GpuTarget


class _Header(Struct):
    arch: str
    tf32: bool
    accelerator: Accelerator
    host: HostProgram


def add_gpu_part(executable: Executable, contents: Contents) -> None:
    assert isinstance(executable, GpuExecutable)
    target, code = executable.target, executable.gpu_code.code
    header = _Header(target.arch, target.tf32, executable.device, executable.host)
    contents.header["gpu"] = to_json(header)
    contents.sections["ptx"] = memoryview(code.ptx.encode())
    contents.sections["nvvm-ir"] = memoryview(code.compressed_ir)


def with_gpu_part(common: Executable, contents: Contents) -> GpuExecutable:
    """The inverse of `add_gpu_part`. It needs no GPU."""
    reader = Reader()
    header = reader.read(older.with_todays_steps(contents.header["gpu"]), _Header)
    for kernel in header.host.kernels:
        reader.dim_names.update(*(launch.dims for launch in kernel.launches))
    reader.check_dims(common.program.all_dims)
    _check_functions(common, header.host)
    try:
        target = GpuTarget(header.arch, header.tf32, common.code.target)
    except InvalidValueError as error:
        raise ArtifactError(error.message) from None
    ptx = str(contents.section("ptx"), "utf-8", "replace")
    code = GpuCode(target, DeviceCode(ptx, bytes(contents.section("nvvm-ir"))))
    shared = common.program, common.linkage, common.code, common.stats, common.graph_names
    return GpuExecutable(*shared, gpu_code=code, host=header.host, device=header.accelerator)


def _check_functions(common: Executable, host: HostProgram) -> None:
    """Refuses a step that refers to a kernel, a check, a function or a place that is not there."""
    program = common.program
    if len(host.functions) != len(program.frames):
        raise ArtifactError("the functions of the host do not match the frames")
    # For each function so far, how many places of each kind it uses, with its callees.
    needs: list[Counter[str]] = []
    for number, (body, frame) in enumerate(zip(host.functions, program.frames, strict=True)):
        used: Counter[str] = Counter()
        for place in _places_in(body):
            used[place.kind] = max(used[place.kind], place.number + 1)
        for step in steps.with_nested(body):
            if not _refers_within(step, common, host, needs):
                raise ArtifactError(f"a step of function {number} refers to what is not there")
            if isinstance(step, steps.Call):
                end = step.table_start + needs[step.function]["weight"]
                used["weight"] = max(used["weight"], end)
        if used.pop("block", 0) > program.blocks:
            raise ArtifactError(f"function {number} uses a block that the program lacks")
        if used.pop("slot", 0) > len(frame.slots):
            raise ArtifactError(f"function {number} uses a slot that its frame lacks")
        needs.append(used)
    given = Counter(
        parameter=len(host.is_buffer), result=len(program.results), weight=len(program.table)
    )
    if not needs[-1] <= given:
        raise ArtifactError("the entry uses an argument or a weight that is not there")


def _refers_within(
    step: steps.Step, common: Executable, host: HostProgram, needs: list[Counter[str]]
) -> bool:
    program, checks, launches = common.program, common.linkage.checks, common.linkage.launches

    def is_check(number: int, kind: type) -> bool:
        return number < len(checks) and isinstance(checks[number], kind)

    match step:
        case steps.RunKernel(kernel=kernel, launch=launch):
            return kernel < len(host.kernels) and launch < len(launches)
        case steps.CheckIndices(kernel=kernel, dtype=dtype, check=check):
            return kernel < len(host.kernels) and dtype.is_integer and is_check(check, IndexCheck)
        case steps.CheckSizes(check=check):
            return is_check(check, SizeCheck)
        case steps.CallHost(check=check, places=places, launch=launch):
            call = common.linkage.host_calls.get(check)
            fits = call is not None and len(places) == len(call.operands) + len(call.results)
            return fits and launch < len(launches)
        case steps.Call(function=function, parameters=parameters, results=results):
            return (
                function < len(needs)
                and needs[function]["parameter"] <= len(parameters)
                and needs[function]["result"] <= len(results)
            )
        case steps.ReadSize(dim=dim, check=check):
            return dim in program.late_dims and is_check(check, ReadCheck)
        case steps.SetSizes(dims=names, sizes=sizes):
            return len(names) == len(sizes) and set(names) <= set(program.late_dims)
        case steps.CheckArithmetic(check=check):
            return is_check(check, ArithmeticCheck)
        case steps.Allocate(block=block, check=int(check)):
            return block < program.blocks and is_check(check, ArithmeticCheck)
        case steps.Allocate(block=block) | steps.Free(block=block):
            return block < program.blocks
        case steps.Move(target=target, source=source):
            return max(target, source) < program.blocks
    return True


def _places_in(value: object) -> Iterator[Place]:
    if isinstance(value, Place):
        yield value
    elif isinstance(value, tuple | Struct):
        for member in astuple(value) if isinstance(value, Struct) else value:
            yield from _places_in(member)

"""The last steps of the pipeline, which differ by target: from a schedule to an executable."""

from __future__ import annotations

import zlib
from functools import partial

from stagec.compiler.codegen.cpu import host as cpu_host
from stagec.compiler.log import StepLog
from stagec.compiler.lowering import cpu, machine
from stagec.compiler.schedule.plan import Schedule
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import Linkage
from stagec.runtime.target import CpuTarget, GpuTarget
from stagec.support.forks import importing


def compile_for_cpu(plan: Schedule, target: CpuTarget, done: StepLog) -> Executable:
    with cpu.kernel_context():
        kernels, linkage = cpu_host.generate(plan, target)
        done("codegen", kernels)
        cpu.lower_to_llvm_dialect(kernels)
        done("llvm", kernels)
        llvm_ir = done("llvm-ir", cpu.translate(kernels))
    code = _machine_code(llvm_ir, linkage, target)
    done("assembly", partial(machine.emit_assembly, llvm_ir, target))
    return Executable(plan.program, linkage, code, Stats(linkage.kernels, times=done.times))


def compile_for_gpu(plan: Schedule, target: GpuTarget, done: StepLog) -> Executable:
    # Imported here, so that a compile for the CPU does not pay for them.
    with importing:
        from stagec.compiler.codegen.gpu import host as gpu_host
        from stagec.compiler.lowering import nvvm
        from stagec.runtime.cuda.executable import GpuExecutable
        from stagec.runtime.cuda.interface import DeviceCode
        from stagec.runtime.cuda.modules import GpuCode

    recipes, linkage = _compile_recipes(plan, target.host)
    with nvvm.kernel_context():
        kernels, host, linkage = gpu_host.generate(plan, target, linkage)
        done("codegen", kernels)
        nvvm.lower_to_llvm_dialect(kernels)
        done("llvm", kernels)
        llvm_ir = done("llvm-ir", nvvm.translate(kernels))
    ptx = done("assembly", nvvm.emit_ptx(llvm_ir, target))
    code = GpuCode(target, DeviceCode(ptx, _compressed(llvm_ir)))
    stats = Stats(linkage.kernels, times=done.times)
    return GpuExecutable(plan.program, linkage, recipes, stats, gpu_code=code, host=host)


def _compile_recipes(plan: Schedule, target: CpuTarget) -> tuple[MachineCode, Linkage]:
    """The CPU prepares a GPU's weights, so that binding and exporting need no GPU."""
    with cpu.kernel_context():
        kernels, linkage = cpu_host.generate(plan, target, only_recipes=True)
        if not linkage.entries:
            return MachineCode(target, b"", {}, None, b""), linkage
        cpu.lower_to_llvm_dialect(kernels)
        llvm_ir = cpu.translate(kernels)
    return _machine_code(llvm_ir, linkage, target), linkage


def _machine_code(llvm_ir: str, linkage: Linkage, target: CpuTarget) -> MachineCode:
    object_file = machine.emit_object(llvm_ir, target)
    pool = cpu.compile_thread_pool(target.triple) if linkage.is_parallel else None
    return MachineCode(target, object_file, linkage.entries, pool, _compressed(llvm_ir))


def _compressed(llvm_ir: str) -> bytes:
    return zlib.compress(llvm_ir.encode(), level=1)

"""The steps from a schedule to machine code, which are those that need MLIR."""

from __future__ import annotations

import zlib

from stagec.compiler.codegen.cpu import host as cpu_host
from stagec.compiler.lowering import cpu, machine
from stagec.compiler.schedule.plan import Schedule
from stagec.compiler.step_log import StepLog
from stagec.ir.graph import Module
from stagec.ir.mlir import to_mlir
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import Linkage
from stagec.runtime.target import CpuTarget, GpuTarget, Target
from stagec.support.process import importing


def compile_schedule(module: Module, plan: Schedule, target: Target, log: StepLog) -> Executable:
    """Machine code for the schedule of `module`. No code is made unless MLIR verifies `module`."""
    to_mlir(module, hash_snapshots=False)  # Building a module verifies it.
    if isinstance(target, CpuTarget):
        return _compile_for_cpu(plan, target, log)
    return _compile_for_gpu(plan, target, log)


def _compile_for_cpu(plan: Schedule, target: CpuTarget, log: StepLog) -> Executable:
    with cpu.kernel_context():
        kernels, linkage = cpu_host.generate(plan, target)
        log.done("codegen", kernels)
        cpu.lower_to_llvm_dialect(kernels)
        log.done("llvm", kernels)
        llvm_ir = cpu.translate(kernels)
        log.done("llvm-ir", llvm_ir, suffix="ll")
    code = _machine_code(llvm_ir, linkage, target)
    # The text takes a second run of LLVM, so it is made only if it is asked for.
    log.done("assembly", lambda: machine.emit_assembly(llvm_ir, target), suffix="s")
    return Executable(plan.program, linkage, code, Stats(linkage.kernels, times=log.times))


def _compile_for_gpu(plan: Schedule, target: GpuTarget, log: StepLog) -> Executable:
    # Imported here, so that a compile for the CPU does not pay for them.
    with importing:
        from stagec.compiler.codegen.gpu import host as gpu_host
        from stagec.compiler.lowering import nvvm
        from stagec.runtime.cuda.executable import GpuCode, GpuExecutable
        from stagec.runtime.cuda.interface import DeviceCode

    recipes, linkage = _compile_recipes(plan, target.host)
    with nvvm.kernel_context():
        kernels, host, linkage = gpu_host.generate(plan, target, linkage)
        log.done("codegen", kernels)
        nvvm.lower_to_llvm_dialect(kernels)
        log.done("llvm", kernels)
        llvm_ir = nvvm.translate(kernels)
        log.done("llvm-ir", llvm_ir, suffix="ll")
    ptx = nvvm.emit_ptx(llvm_ir, target)
    log.done("assembly", ptx, suffix="ptx")
    code = GpuCode(target, DeviceCode(ptx, _compressed(llvm_ir)))
    stats = Stats(linkage.kernels, times=log.times)
    return GpuExecutable(plan.program, linkage, recipes, stats, gpu_code=code, host=host)


def _compile_recipes(plan: Schedule, target: CpuTarget) -> tuple[MachineCode, Linkage]:
    """Compiles the recipes, which prepare the weights, for the CPU: binding needs no GPU."""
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

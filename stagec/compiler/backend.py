"""The steps from a schedule to machine code, which are those that need MLIR."""

from __future__ import annotations

import zlib

from stagec.compiler.codegen.builder.builder import Unit
from stagec.compiler.codegen.cpu.host import module as cpu_host
from stagec.compiler.lowering import cpu, machine, parts
from stagec.compiler.schedule.plan import Schedule
from stagec.compiler.step_log import StepLog
from stagec.ir.graph import Module
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import Linkage
from stagec.runtime.target import CpuTarget, GpuTarget, Target
from stagec.support.process import delaying_exit, importing

#: LLVM takes about ten times as long for so many ops as it does to get ready for a part.
_OPS_OF_A_PART = 400


def compile_schedule(module: Module, plan: Schedule, target: Target, log: StepLog) -> Executable:
    """Machine code for the schedule of `module`, if MLIR also verifies that module."""
    if isinstance(target, CpuTarget):
        return _compile_for_cpu(module, plan, target, log)
    _verify(module)
    return _compile_for_gpu(plan, target, log)


def _verify(module: Module) -> None:
    with importing:
        from stagec.ir.mlir import to_mlir

    to_mlir(module, hash_snapshots=False)  # Building a module verifies it.


def _compile_for_cpu(module: Module, plan: Schedule, target: CpuTarget, log: StepLog) -> Executable:
    """LLVM takes about as long as the generators, so it starts on their first kernels at once."""
    may_split = "-linux" in target.triple and not log.needs_whole_results
    ops_taken = declared = 0

    def take_part_if_due(unit: Unit) -> None:
        nonlocal ops_taken, declared
        if may_split and unit.op_count >= ops_taken + _OPS_OF_A_PART:
            part = parts.split_off(unit.module, declared)
            ops_taken, declared = unit.op_count, len(unit.body.operations)
            cpu.lower_to_llvm_dialect(part)
            compiled.add(cpu.translate(part))

    with delaying_exit(), machine.Parts(target) as compiled:
        with cpu.kernel_context():
            kernels, linkage = cpu_host.generate(plan, target, after_kernel=take_part_if_due)
            log.done("codegen", kernels)
            cpu.lower_to_llvm_dialect(kernels)
            log.done("llvm", kernels)
            llvm_ir = cpu.translate(kernels)
            log.done("llvm-ir", llvm_ir, suffix="ll")
        compiled.add(llvm_ir)
        _verify(module)  # LLVM works on meanwhile.
        code = _machine_code(compiled, linkage, target)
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

    recipes, linkage = compile_recipes(plan, target.host)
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


def compile_recipes(plan: Schedule, target: CpuTarget) -> tuple[MachineCode, Linkage]:
    """Compiles the recipes, which prepare the weights, for the CPU: binding needs no GPU."""
    with cpu.kernel_context(), machine.Parts(target) as compiled:
        kernels, linkage = cpu_host.generate(plan, target, only_recipes=True)
        if not linkage.entries:
            return MachineCode(target, b"", {}, None, b""), linkage
        cpu.lower_to_llvm_dialect(kernels)
        compiled.add(cpu.translate(kernels))
        return _machine_code(compiled, linkage, target), linkage


def _machine_code(compiled: machine.Parts, linkage: Linkage, target: CpuTarget) -> MachineCode:
    pool = cpu.compile_thread_pool(target.triple) if linkage.is_parallel else None
    llvm_ir = _compressed(compiled.llvm_ir)
    return MachineCode(target, compiled.object_file(), linkage.entries, pool, llvm_ir)


def _compressed(llvm_ir: str) -> bytes:
    return zlib.compress(llvm_ir.encode(), level=1)

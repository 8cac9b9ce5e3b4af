"""The way from a staged module to machine code."""

from __future__ import annotations

import zlib
from functools import partial

from stagec.codegen.cpu.host import generate
from stagec.errors import InvalidValueError, UnsupportedError
from stagec.ir.graph import Module
from stagec.ir.mlir import to_mlir
from stagec.ir.types import HOST
from stagec.lowering import cpu, machine
from stagec.passes.decompose import decompose
from stagec.passes.index_checks import insert_index_checks
from stagec.passes.recognize import recognize
from stagec.passes.rewrite import simplify
from stagec.passes.sink_weights import sink_weights
from stagec.passes.size_checks import place_size_checks
from stagec.progress import showing_progress
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.machine_code import MachineCode
from stagec.schedule.fusion import fuse
from stagec.schedule.plan import schedule
from stagec.schedule.prepare import prepare_weights
from stagec.schedule.split_reductions import split_reductions
from stagec.schedule.winograd import choose_winograd
from stagec.steps import STEP_NAMES, StepLog, StepReached
from stagec.target import CpuTarget, host_target

__all__ = ["STEP_NAMES", "compile_module", "lower_to"]


def _run(module: Module, target: CpuTarget, done: StepLog) -> Executable:
    """Every step in order. `done` times each, and dumps what it has made."""
    to_mlir(module, hash_snapshots=False)  # Verifies it.
    graph, checks = place_size_checks(done("stage", module.entry))
    graph = done("simplify", sink_weights(simplify(graph)))
    graph = done("recognize", recognize(graph))
    if module.device != HOST:
        raise UnsupportedError(f"there is no back end for {module.device}; use CPU()")
    graph = split_reductions(decompose(choose_winograd(graph, target)))
    graph = done("decompose", insert_index_checks(graph))
    graph = done("prepare", prepare_weights(graph, target, module.quantization))
    graph = done("fuse", fuse(graph))
    plan = done("schedule", schedule(graph, checks))
    with cpu.kernel_context():
        kernels, linkage = generate(plan, target)
        done("codegen", kernels)
        cpu.lower_to_llvm_dialect(kernels)
        done("llvm", kernels)
        llvm_ir = done("llvm-ir", cpu.translate(kernels))
    code = MachineCode(
        target,
        machine.emit_object(llvm_ir, target),
        linkage.entries,
        cpu.compile_thread_pool(target.triple) if linkage.is_parallel else None,
        zlib.compress(llvm_ir.encode(), level=1),
    )
    done("assembly", partial(machine.emit_assembly, llvm_ir, target))
    return Executable(plan.program, linkage, code, Stats(linkage.kernels, times=done.times))


def compile_module(module: Module, target: CpuTarget | None = None) -> Executable:
    """Machine code for `target`, which is this CPU by default. `stagec.cache` stands before it."""
    log = StepLog(module)
    with showing_progress(log.describe):
        return _run(module, target or host_target(), log)


def lower_to(module: Module, step: str, target: CpuTarget | None = None) -> str:
    """The text of the program after `step`."""
    if step not in STEP_NAMES:
        raise InvalidValueError(f"{step!r} is no step; the steps are {', '.join(STEP_NAMES)}")
    try:
        _run(module, target or host_target(), StepLog(module, last_step=step))
    except StepReached as reached:
        return reached.text
    raise AssertionError(f"the pipeline has no step {step!r}")

"""The way from a staged module to machine code."""

from __future__ import annotations

from stagec.compiler.backends import compile_for_cpu, compile_for_gpu
from stagec.compiler.log import StepLog, StepReached
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.extensions import implement_extensions
from stagec.compiler.passes.half_factors import round_factors, widen_last
from stagec.compiler.passes.index_checks import insert_index_checks
from stagec.compiler.passes.recognize import recognize
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.passes.sink_weights import sink_weights
from stagec.compiler.passes.size_checks import place_size_checks
from stagec.compiler.schedule.fusion import fuse
from stagec.compiler.schedule.plan import schedule
from stagec.compiler.schedule.prepare import prepare_weights
from stagec.compiler.schedule.split_reductions import split_reductions
from stagec.compiler.schedule.winograd import choose_winograd
from stagec.compiler.steps import STEP_NAMES
from stagec.errors import InvalidValueError
from stagec.ir.graph import Module
from stagec.ir.mlir import to_mlir
from stagec.runtime.cuda.launches import OPERAND_ALIGNMENT
from stagec.runtime.executable import Executable
from stagec.runtime.target import GpuTarget, Target
from stagec.runtime.targets import target_for
from stagec.support.progress import showing_progress


def _run(module: Module, target: Target, done: StepLog) -> Executable:
    """Every step in order. `done` times each, and dumps and checks what it has made."""
    to_mlir(module, hash_snapshots=False)  # Verifies it.
    graph, checks = place_size_checks(implement_extensions(done("stage", module.entry), target))
    graph = done("simplify", sink_weights(simplify(graph)))
    graph = done("recognize", recognize(graph))
    if isinstance(target, GpuTarget):
        graph, alignment = widen_last(decompose(round_factors(graph))), OPERAND_ALIGNMENT
    else:
        graph, alignment = split_reductions(decompose(choose_winograd(graph, target))), 1
    graph = done("decompose", insert_index_checks(graph))
    graph = done("prepare", prepare_weights(graph, target, module.quantization))
    graph = done("fuse", fuse(graph, alignment))
    plan = done("schedule", schedule(graph, checks))
    if isinstance(target, GpuTarget):
        return compile_for_gpu(plan, target, done)
    return compile_for_cpu(plan, target, done)


def compile_module(module: Module, target: Target | None = None) -> Executable:
    """Code for `target`, by default the module's device. `stagec.cache` stands before it."""
    log = StepLog(module)
    with showing_progress(log.describe):
        return _run(module, target or target_for(module), log)


def lower_to(module: Module, step: str, target: Target | None = None) -> str:
    """The text of the program after `step`."""
    if step not in STEP_NAMES:
        raise InvalidValueError(f"{step!r} is no step; the steps are {', '.join(STEP_NAMES)}")
    try:
        _run(module, target or target_for(module), StepLog(module, last_step=step))
    except StepReached as reached:
        return reached.text
    raise AssertionError(f"the pipeline has no step {step!r}")

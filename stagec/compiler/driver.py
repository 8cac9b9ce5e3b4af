"""The pipeline from a staged module to machine code. `_schedule` lists the steps in order."""

from __future__ import annotations

from stagec.compiler import STEP_NAMES
from stagec.compiler.passes.bfloat16 import round_operands
from stagec.compiler.passes.channel_norms import expand_channel_norms
from stagec.compiler.passes.checks import insert_index_checks, place_size_checks
from stagec.compiler.passes.coded import keep_codes
from stagec.compiler.passes.contracts import check_input
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.depthwise import choose_depthwise
from stagec.compiler.passes.dot_attention import choose_dot_attention
from stagec.compiler.passes.extensions import implement_extensions
from stagec.compiler.passes.few_filters import spread_few_filters
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.listings import choose_listings
from stagec.compiler.passes.phases import choose_phases
from stagec.compiler.passes.prepare import prepare_weights
from stagec.compiler.passes.quantize import outruns_winograd
from stagec.compiler.passes.recognize import recognize
from stagec.compiler.passes.recurrences import choose_recurrences
from stagec.compiler.passes.resize_layout import choose_resize_layouts
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.passes.separable import join_separable
from stagec.compiler.passes.sink_weights import sink_weights
from stagec.compiler.passes.split_pools import split_pools
from stagec.compiler.passes.split_reductions import split_reductions
from stagec.compiler.passes.split_scans import split_scans
from stagec.compiler.passes.split_sorts import split_sorts
from stagec.compiler.passes.winograd import choose_winograd
from stagec.compiler.schedule.plan import Schedule, schedule
from stagec.compiler.step_log import StepLog, StepReached
from stagec.errors import InvalidValueError
from stagec.ir.graph import Module
from stagec.runtime.executable import Executable
from stagec.runtime.target import CpuTarget, Target, target_for
from stagec.support.process import importing
from stagec.support.progress import showing_progress


def compile_module(module: Module, target: Target | None = None) -> Executable:
    """Compiles for `target`, by default the module's device. It does not ask the cache."""
    log = StepLog(module)
    with showing_progress(log.describe):
        return _run(module, target or target_for(module), log)


def schedule_for(module: Module, target: Target) -> Schedule:
    """What the code for `target` would be generated from."""
    return _schedule(module, target, StepLog(module))


def _run(module: Module, target: Target, log: StepLog) -> Executable:
    """Runs every step. Each ends in `log.done`, which times it, and dumps and checks its result."""
    plan = _schedule(module, target, log)
    with importing:  # Not sooner, since a first compile loads MLIR while the passes run.
        from stagec.compiler.backend import compile_schedule

    return compile_schedule(module, plan, target, log)


def _schedule(module: Module, target: Target, log: StepLog) -> Schedule:
    """The steps that need no MLIR."""
    graph = module.entry
    log.done("stage", graph)

    check_input(graph, is_for_gpu=not isinstance(target, CpuTarget))
    graph = implement_extensions(graph, target)
    graph, size_checks = place_size_checks(graph)
    graph = simplify(graph)
    graph = sink_weights(graph)
    log.done("simplify", graph)

    graph = recognize(graph)
    log.done("recognize", graph)

    graph = choose_resize_layouts(graph)
    graph = choose_recurrences(graph, target)
    graph = keep_codes(graph, target)
    graph = round_operands(graph, module.quantization)
    if isinstance(target, CpuTarget):
        if not outruns_winograd(module.quantization, target):
            graph = choose_winograd(graph, target)
        graph = choose_dot_attention(graph, target, module.quantization)
        graph = choose_depthwise(graph, target)
        graph = spread_few_filters(graph, target)
        graph = choose_phases(graph, target, module.quantization is not None)
        graph = expand_channel_norms(graph)
        graph = split_pools(graph)
        graph = split_sorts(graph)
        graph = choose_listings(graph)
        graph = decompose(graph)
        graph = split_reductions(graph)
        graph = split_scans(graph)
    else:
        graph = decompose(graph, for_tensor_cores=True)
    graph = insert_index_checks(graph)
    log.done("decompose", graph)

    graph = prepare_weights(graph, target, module.quantization, dict(module.block_weights))
    log.done("prepare", graph)

    graph = fuse(graph, target)
    graph = join_separable(graph)
    log.done("fuse", graph)

    plan = schedule(graph, size_checks)
    log.done("schedule", plan, suffix="txt")
    return plan


def lower_to(module: Module, step: str, target: Target | None = None) -> str:
    """Runs the steps up to `step`, and gives the program as text, as its dump would show it."""
    if step not in STEP_NAMES:
        raise InvalidValueError(f"{step!r} is no step; the steps are {', '.join(STEP_NAMES)}")
    try:
        _run(module, target or target_for(module), StepLog(module, last_step=step))
    except StepReached as reached:
        return reached.text
    raise AssertionError(f"the pipeline has no step {step!r}")

"""The pipeline from a staged module to machine code. `_run` lists every step in order."""

from __future__ import annotations

import itertools
import os
import re
import time
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

from stagec.compiler import STEP_NAMES
from stagec.compiler.codegen.cpu import host as cpu_host
from stagec.compiler.lowering import cpu, machine
from stagec.compiler.passes.channel_norms import expand_channel_norms
from stagec.compiler.passes.checks import insert_index_checks, place_size_checks
from stagec.compiler.passes.contracts import check_contract, check_input
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.depthwise import choose_depthwise
from stagec.compiler.passes.extensions import implement_extensions
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.prepare import prepare_weights
from stagec.compiler.passes.recognize import recognize
from stagec.compiler.passes.recurrences import choose_recurrences
from stagec.compiler.passes.resize_layout import choose_resize_layouts
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.passes.separable import join_separable
from stagec.compiler.passes.sink_weights import sink_weights
from stagec.compiler.passes.split_reductions import split_reductions
from stagec.compiler.passes.split_scans import split_scans
from stagec.compiler.passes.split_sorts import split_sorts
from stagec.compiler.passes.winograd import choose_winograd
from stagec.compiler.schedule.plan import Schedule, schedule
from stagec.errors import InvalidValueError
from stagec.ir.graph import Graph, Module
from stagec.ir.mlir import to_mlir, to_text
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import Linkage
from stagec.runtime.target import CpuTarget, GpuTarget, Target, target_for
from stagec.support import config
from stagec.support.process import importing
from stagec.support.progress import showing_progress

_dump_numbers = itertools.count()


def compile_module(module: Module, target: Target | None = None) -> Executable:
    """Compiles for `target`, by default the module's device. It does not ask the cache."""
    log = _StepLog(module)
    with showing_progress(log.describe):
        return _run(module, target or target_for(module), log)


def _run(module: Module, target: Target, log: _StepLog) -> Executable:
    """Runs every step. Each ends in `log.done`, which times it, and dumps and checks its result."""
    graph = module.entry
    _verify(module)
    log.done("stage", graph)

    check_input(graph)
    graph = implement_extensions(graph, target)
    graph, size_checks = place_size_checks(graph)
    graph = simplify(graph)
    graph = sink_weights(graph)
    log.done("simplify", graph)

    graph = recognize(graph)
    log.done("recognize", graph)

    graph = choose_resize_layouts(graph)
    graph = choose_recurrences(graph, target)
    if isinstance(target, CpuTarget):
        graph = choose_winograd(graph, target)
        graph = choose_depthwise(graph, target)
        graph = expand_channel_norms(graph)
        graph = split_sorts(graph)
        graph = decompose(graph)
        graph = split_reductions(graph)
        graph = split_scans(graph)
    else:
        graph = decompose(graph, for_tensor_cores=True)
    graph = insert_index_checks(graph)
    log.done("decompose", graph)

    graph = prepare_weights(graph, target, module.quantization)
    log.done("prepare", graph)

    graph = fuse(graph, target)
    graph = join_separable(graph)
    log.done("fuse", graph)

    plan = schedule(graph, size_checks)
    log.done("schedule", plan, suffix="txt")

    if isinstance(target, CpuTarget):
        return _compile_for_cpu(plan, target, log)
    return _compile_for_gpu(plan, target, log)


def _verify(module: Module) -> None:
    """Has MLIR verify the program, which it does while it builds a module of it."""
    to_mlir(module, hash_snapshots=False)


def _compile_for_cpu(plan: Schedule, target: CpuTarget, log: _StepLog) -> Executable:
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


def _compile_for_gpu(plan: Schedule, target: GpuTarget, log: _StepLog) -> Executable:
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


def lower_to(module: Module, step: str, target: Target | None = None) -> str:
    """Runs the steps up to `step`, and gives the program as text, as its dump would show it."""
    if step not in STEP_NAMES:
        raise InvalidValueError(f"{step!r} is no step; the steps are {', '.join(STEP_NAMES)}")
    try:
        _run(module, target or target_for(module), _StepLog(module, last_step=step))
    except _StepReached as reached:
        return reached.text
    raise AssertionError(f"the pipeline has no step {step!r}")


class _StepReached(Exception):
    """Ends the pipeline after the last step that was asked for."""

    def __init__(self, text: str) -> None:
        self.text = text


class _StepLog:
    """Times, dumps and checks the steps of one compile, and stops it after `last_step`."""

    def __init__(self, module: Module, last_step: str | None = None) -> None:
        self.times: dict[str, float] = {}
        self._module, self._last_step = module, last_step
        self._folder = config.get_dump_dir()
        if self._folder is not None:  # Each compile gets a folder, such as `4711-000-model`.
            name = re.sub("[^A-Za-z0-9_]+", "_", module.entry.name)[:60].strip("_")
            self._folder /= f"{os.getpid()}-{next(_dump_numbers):03}-{name}"
        self._started = time.perf_counter()

    def done(self, step: str, result: object, suffix: str = "mlir") -> None:
        """Ends a step. `result` is a graph, something printable, or a function that gives text."""
        self.times[step] = time.perf_counter() - self._started
        if self._folder is not None:
            self._dump(self._folder / f"{STEP_NAMES.index(step):02}-{step}.{suffix}", result)
        if isinstance(result, Graph):
            check_contract(step, result)
        if step == self._last_step:
            raise _StepReached(self._text(result))
        self._started = time.perf_counter()

    def describe(self) -> str:
        """How far the compile has come."""
        current = min(len(self.times), len(STEP_NAMES) - 1)
        step = f"step {current + 1} of {len(STEP_NAMES)}, {STEP_NAMES[current]}"
        return f"compiling {self._module.entry.name[:24]}, {step}"

    def _text(self, result: object) -> str:
        if isinstance(result, Graph):
            return to_text(to_mlir(replace(self._module, entry=result)))
        return str(result() if callable(result) else result)

    def _dump(self, path: Path, result: object) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self._text(result), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            warnings.warn(f"stagec cannot dump its IR to {path}: {error}", stacklevel=2)
            self._folder = None

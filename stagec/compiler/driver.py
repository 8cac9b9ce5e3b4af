"""The pipeline from a staged module to machine code. `_run` lists every step in order."""

from __future__ import annotations

import itertools
import os
import re
import time
import warnings
import zlib
from dataclasses import replace
from functools import partial
from typing import TypeVar

from stagec.compiler import STEP_NAMES
from stagec.compiler.codegen.cpu import host as cpu_host
from stagec.compiler.lowering import cpu, machine
from stagec.compiler.passes.checks import insert_index_checks, place_size_checks
from stagec.compiler.passes.contracts import check_contract, check_input
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.extensions import implement_extensions
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.prepare import prepare_weights
from stagec.compiler.passes.recognize import recognize
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.passes.sink_weights import sink_weights
from stagec.compiler.passes.split_reductions import split_reductions
from stagec.compiler.passes.winograd import choose_winograd
from stagec.compiler.schedule.plan import Schedule, schedule
from stagec.errors import InvalidValueError
from stagec.ir.graph import Graph, Module
from stagec.ir.mlir import to_mlir, to_text
from stagec.ir.types import HOST
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.program import OPERAND_ALIGNMENT, Linkage
from stagec.runtime.target import CpuTarget, GpuTarget, Target, target_for
from stagec.support import config
from stagec.support.process import importing
from stagec.support.progress import showing_progress

T = TypeVar("T")
#: The suffixes of the dumps that are not MLIR.
_DUMP_SUFFIXES = {"schedule": "txt", "llvm-ir": "ll", "assembly": "s"}
_dump_numbers = itertools.count()


def compile_module(module: Module, target: Target | None = None) -> Executable:
    """Code for `target`, by default the module's device. It does not ask the cache."""
    log = _StepLog(module)
    with showing_progress(log.describe):
        return _run(module, target or target_for(module), log)


def lower_to(module: Module, step: str, target: Target | None = None) -> str:
    """The text of the program after `step`."""
    if step not in STEP_NAMES:
        raise InvalidValueError(f"{step!r} is no step; the steps are {', '.join(STEP_NAMES)}")
    try:
        _run(module, target or target_for(module), _StepLog(module, last_step=step))
    except _StepReached as reached:
        return reached.text
    raise AssertionError(f"the pipeline has no step {step!r}")


def _run(module: Module, target: Target, done: _StepLog) -> Executable:
    """Every step in order. `done` times each, and dumps and checks what it has made."""
    to_mlir(module, hash_snapshots=False)  # Verifies it.
    graph = done("stage", module.entry)
    check_input(graph)
    graph, checks = place_size_checks(implement_extensions(graph, target))
    graph = done("simplify", sink_weights(simplify(graph)))
    graph = done("recognize", recognize(graph))
    if isinstance(target, GpuTarget):
        graph = decompose(graph, rounds_factors=True)
    else:
        graph = split_reductions(decompose(choose_winograd(graph, target)))
    graph = done("decompose", insert_index_checks(graph))
    graph = done("prepare", prepare_weights(graph, target, module.quantization))
    alignment = OPERAND_ALIGNMENT if isinstance(target, GpuTarget) else 1
    graph = done("fuse", fuse(graph, alignment))
    plan = done("schedule", schedule(graph, checks))
    if isinstance(target, GpuTarget):
        return _compile_for_gpu(plan, target, done)
    return _compile_for_cpu(plan, target, done)


def _compile_for_cpu(plan: Schedule, target: CpuTarget, done: _StepLog) -> Executable:
    with cpu.kernel_context():
        kernels, linkage = cpu_host.generate(plan, target)
        done("codegen", kernels)
        cpu.lower_to_llvm_dialect(kernels)
        done("llvm", kernels)
        llvm_ir = done("llvm-ir", cpu.translate(kernels))
    code = _machine_code(llvm_ir, linkage, target)
    done("assembly", partial(machine.emit_assembly, llvm_ir, target))
    return Executable(plan.program, linkage, code, Stats(linkage.kernels, times=done.times))


def _compile_for_gpu(plan: Schedule, target: GpuTarget, done: _StepLog) -> Executable:
    # Imported here, so that a compile for the CPU does not pay for them.
    with importing:
        from stagec.compiler.codegen.gpu import host as gpu_host
        from stagec.compiler.lowering import nvvm
        from stagec.runtime.cuda.executable import GpuCode, GpuExecutable
        from stagec.runtime.cuda.interface import DeviceCode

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


class _StepReached(Exception):
    """Ends the pipeline after the last step that was asked for."""

    def __init__(self, text: str) -> None:
        self.text = text


class _StepLog:
    """Times, dumps and checks the steps of one compile, and stops it after `last_step`.

    It is called after each step with what that has made: a graph, IR, or a function for its text.
    """

    def __init__(self, module: Module, last_step: str | None = None) -> None:
        self.times: dict[str, float] = {}
        self._module, self._last_step = module, last_step
        self._folder = config.get_dump_dir()
        if self._folder is not None:
            name = re.sub("[^A-Za-z0-9_]+", "_", module.entry.name)[:60].strip("_")
            self._folder /= f"{os.getpid()}-{next(_dump_numbers):03}-{name}"
        self._started = time.perf_counter()

    def __call__(self, step: str, made: T) -> T:
        self.times[step] = time.perf_counter() - self._started
        self._dump(step, made)
        if isinstance(made, Graph):
            check_contract(step, made)
        if step == self._last_step:
            raise _StepReached(self._text(made))
        self._started = time.perf_counter()
        return made

    def describe(self) -> str:
        """How far the compile has come."""
        done = min(len(self.times), len(STEP_NAMES) - 1)
        step = f"step {done + 1} of {len(STEP_NAMES)}, {STEP_NAMES[done]}"
        return f"compiling {self._module.entry.name[:24]}, {step}"

    def _text(self, made: object) -> str:
        if isinstance(made, Graph):
            return to_text(to_mlir(replace(self._module, entry=made)))
        return str(made() if callable(made) else made)

    def _dump(self, step: str, made: object) -> None:
        if self._folder is None:
            return
        is_ptx = step == "assembly" and self._module.device != HOST
        suffix = "ptx" if is_ptx else _DUMP_SUFFIXES.get(step, "mlir")
        path = self._folder / f"{STEP_NAMES.index(step):02}-{step}.{suffix}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(self._text(made), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            warnings.warn(f"stagec cannot dump its IR to {path}: {error}", stacklevel=2)
            self._folder = None

"""The compiler as the front end calls it: a module goes in, and a function comes out.

Its executable is found in memory, else on disk, else by compiling it. Importing this module loads
LLVM's linker, so the front end does that on first use.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from dataclasses import fields, replace

from stagec.compiler.cache import disk, fingerprint, memory
from stagec.compiler.cache.labels import Labels
from stagec.compiler.passes.outline import outline
from stagec.errors import ArtifactError, StagecError
from stagec.ir import dims
from stagec.ir.graph import Graph, Module
from stagec.ir.ops import Foreign
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.executables import read_executable, write_executable
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.function import ArrayFunction, UnboundFunction
from stagec.runtime.target import Target, device_for, target_for
from stagec.support import config
from stagec.support.preloading import start_loading_mlir
from stagec.support.process import collector_paused, importing

#: Every other field of a module is an option of the compiler, and enters the key by its `repr`.
#: The target stands for the device, so GPUs of one arch share their code.
_NO_OPTIONS = ("entry", "signature", "snapshots", "omitted_weights", "allow_subgraphs", "device")


def compile_function(
    module: Module, signature: Signature, parameters: Parameters, weights: Mapping[str, TensorType]
) -> UnboundFunction:
    """Outlines the blocks that `module` repeats, and compiles it unless the cache has it."""
    module = outline(module) if module.allow_subgraphs else module
    return UnboundFunction(
        module.entry.name,
        executable_for(module),
        signature,
        parameters,
        weights,
        module.snapshots,
        module.quantization,
        module,
        module.omitted_weights,
    )


@dims.by_form
def compile_graph(graph: Graph, device: DeviceRef) -> ArrayFunction:
    """The function on arrays that a graph without weights computes."""
    signature = Signature.flat(graph)
    parameters = Parameters([value.type for value in graph.parameters], signature.paths)
    program = compile_function(Module(graph, device=device), signature, parameters, {})
    return ArrayFunction(program, {})


@dims.by_form
@collector_paused()
def executable_for(module: Module, target: Target | None = None) -> Executable:
    """Machine code for `target`, by default the module's device. A hit imports no MLIR."""
    started = time.perf_counter()
    target = target or target_for(module)
    device = device_for(module, target)
    if config.get_dump_dir() is not None:  # Dumps need every step, and the user's own labels.
        return replace(_compile(module, target), device=device)
    key, labels = key_of(module, target), Labels(module)
    with memory.lock_for(key):
        executable = memory.get(key) or _read(key, target)
        is_hit = executable is not None
        if executable is None:
            executable = _compile_numbered(labels, target)
            _write(key, executable)
        else:
            memory.count_hit()
        memory.put(key, executable)
    executable = labels.restore(executable)
    steps = {} if is_hit else executable.stats.times
    times = {**steps, "cache": time.perf_counter() - started - sum(steps.values())}
    return replace(executable, stats=Stats(executable.stats.kernels, is_hit, times), device=device)


def _compile(module: Module, target: Target) -> Executable:
    """The time that importing the passes takes is counted to its first step."""
    started = time.perf_counter()
    start_loading_mlir()
    with importing:
        from stagec.compiler.driver import compile_module

    memory.count_miss()
    imported = time.perf_counter()
    executable = compile_module(module, target)
    times = dict(executable.stats.times)
    times["stage"] += imported - started
    return replace(executable, stats=replace(executable.stats, times=times))


def _compile_numbered(labels: Labels, target: Target) -> Executable:
    try:
        return _compile(labels.numbered_module(), target)
    except StagecError as error:
        error.message, error.location = labels.text(error.message), labels.location(error.location)
        raise


def _read(key: str, target: Target) -> Executable | None:
    data = disk.read(key)
    if data is None:
        return None
    try:
        contents = container.unpack(memoryview(data))
        executable = read_executable(contents)
    except ArtifactError:
        return None
    is_ours = contents.header.get("key") == key and executable.target == target
    return executable if is_ours else None


def _write(key: str, executable: Executable) -> None:
    if disk.is_enabled():
        header, sections = write_executable(executable)
        disk.write(key, container.pack(container.Contents({"key": key, **header}, sections)))


def key_of(module: Module, target: Target) -> str:
    """A digest of all that the machine code depends on.

    Modules with one key have the same graphs and nodes, in the same order.
    """
    numbers = {graph: number for number, graph in enumerate(module.entry.reachable())}
    # A graph's digest does not tell whether two equal callees are one body or two.
    callees = [
        [numbers[callee] for node in graph.nodes for callee in node.op.graphs] for graph in numbers
    ]
    options = {f.name: getattr(module, f.name) for f in fields(module) if f.name not in _NO_OPTIONS}
    # An extension op's code runs at compile time, and may have changed since it was applied.
    used = (node.op for graph in numbers for node in graph.nodes)
    foreign = {op.identity: op.definition for op in used if isinstance(op, Foreign)}
    code = [definition.present_digest() for definition in foreign.values()]
    parts = module.entry.digest, callees, code, options, target, fingerprint.digest()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()

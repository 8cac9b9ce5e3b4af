"""The commands that describe something: `info`, `cache`, `inspect` and `visualize`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence

from stagec import __version__, cache
from stagec.cli import programs
from stagec.compilation import StagedGraph
from stagec.compiler.cache import fingerprint
from stagec.compiler.lowering.machine import assembly_of
from stagec.errors import StagecError
from stagec.ir import dims
from stagec.ir.types import BufferType, ShapedType
from stagec.runtime.artifacts.container import FORMAT_VERSION
from stagec.runtime.artifacts.files import read_file
from stagec.runtime.artifacts.functions import Artifact
from stagec.runtime.calling.signature import Signature
from stagec.runtime.calling.trees import leaf_paths
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.executable import Executable
from stagec.runtime.target import GpuTarget, enabled_features, host_target, named_target
from stagec.support import config
from stagec.support.config import CPU_LEVELS
from stagec.support.files import check_is_no_input
from stagec.support.llvm import llvm


def show_info(options: argparse.Namespace) -> None:
    host = host_target()
    met = [name for name in CPU_LEVELS if named_target(name).obstacle_on(host) is None]
    print_facts(
        {
            "stagec": f"{__version__} (sources {fingerprint.digest()[:12]})",
            "artifact format": FORMAT_VERSION,
            **{name: found or "not installed" for name, found in fingerprint.versions().items()},
            "LLVM": ".".join(map(str, llvm.llvm_version_info)),
            "CPU": f"{host.cpu} ({host.triple})",
            "CPU level": config.get_cpu_level() or "not capped",
            "vectors": f"{host.vector_registers} registers of {8 * host.vector_bytes} bits",
            "features": " ".join(sorted(enabled_features(host.features))),
            "runs targets": " ".join(met) or "none",
            "threads": config.get_num_threads(),
            "GPU": _gpus(),
        }
    )


def _gpus() -> list[str]:
    """The GPUs that the driver opens, or why there is none."""
    found: list[str] = []
    while True:
        try:
            gpu = driver_for(len(found)).properties
        except StagecError as error:
            return found or [f"none ({error.message})"]
        found.append(f"{len(found)}: {gpu.name} ({gpu.arch}, {gpu.memory_bytes >> 20} MiB)")


def show_cache(options: argparse.Namespace) -> None:
    if options.action == "clear":
        cache.clear()
    held = cache.info()
    print_facts(
        {
            "folder": config.get_cache_dir(),
            "entries": held.entries,
            "bytes": held.bytes,
            "bound": config.get_cache_bytes() or "0 (switched off)",
        }
    )


def inspect(options: argparse.Namespace) -> None:
    if programs.is_artifact(options.file):
        artifact = read_file(options.file)
        if options.assembly:
            print(assembly_of(artifact.function.executable))
        elif options.module:
            print(programs.module_in(artifact))
        else:
            print_facts(_artifact_facts(artifact))
        return
    staged, _, names = programs.open_uncompiled(options.file)
    if options.assembly:
        print(staged.compile().assembly())
    elif options.module:
        print(staged)
    else:
        print_facts(_module_facts(staged, names))


def _artifact_facts(artifact: Artifact) -> dict[str, object]:
    function, packed = artifact
    executable, types = function.executable, function.parameters.types
    called = sorted({call.family for call in executable.linkage.host_calls.values()})
    return {
        "artifact": function.name,
        **_interface(function.signature, types, executable.program.results, function.weights),
        "packed weights": "none" if packed is None else f"{packed.block.size} bytes",
        "quantization": function.quantization or "none",
        **({"host references": called} if called else {}),
        **_code_facts(executable),
    }


def _code_facts(executable: Executable) -> dict[str, object]:
    target = executable.target
    if isinstance(target, GpuTarget):
        return {
            "code": f"{executable.linkage.kernels} kernels in PTX",
            "target": f"{target.arch} on {executable.device}{', TF32' if target.tf32 else ''}",
            "weights packed by": f"{target.host.cpu} ({target.host.triple})",
        }
    obstacle = target.obstacle_on(host_target())
    return {
        "code": f"{executable.linkage.kernels} kernels, {len(executable.code.object_file)} bytes",
        "target": f"{target.cpu} ({target.triple})",
        "features": " ".join(sorted(enabled_features(target.features))) or "the baseline",
        "runs here": "yes" if obstacle is None else f"no: {obstacle}",
    }


def _module_facts(staged: StagedGraph, names: Sequence[str] | None) -> dict[str, object]:
    entry = staged._program.entry
    parameters, results = [v.type for v in entry.parameters], [v.type for v in entry.results]
    return {
        "module": entry.name,
        **_interface(Signature.read(staged._program), parameters, results, staged.weights, names),
        "functions": [f"{graph.name}: {len(graph.nodes)} ops" for graph in entry.reachable()],
    }


def _interface(
    signature: Signature,
    parameters: Sequence[ShapedType],
    results: Sequence[ShapedType],
    weights: Mapping[str, ShapedType],
    output_names: Sequence[str] | None = None,
) -> dict[str, object]:
    named = dims.symbols(*(size for type in parameters for size in type.shape))
    output_paths = output_names or leaf_paths(signature.result, "result")
    return {
        "inputs": list(map(_typed, signature.paths, parameters)),
        "outputs": list(map(_typed, output_paths, results)),
        "dims": [f"{name}: from {a.bounds[0]} to {a.bounds[1]}" for name, a in named.items()],
        "weights": list(map(_typed, weights, weights.values())),
    }


def _typed(name: str, type: ShapedType) -> str:
    return f"{name}: {type}{', updated in place' if isinstance(type, BufferType) else ''}"


def visualize(options: argparse.Namespace) -> None:
    graph = programs.open_graph(options.file)
    output = options.output or options.file.with_suffix(".html")
    check_is_no_input(output, [options.file])
    graph.visualize(output)
    print(f"wrote {output} ({output.stat().st_size} bytes)")


def print_facts(facts: Mapping[str, object]) -> None:
    """Prints names and values in two columns. A list takes a line for each entry."""
    width = max(map(len, facts))
    for name, value in facts.items():
        first, *others = (value or ["none"]) if isinstance(value, list) else [value]
        print(f"{name:{width}}  {first}")
        for line in others:
            print(f"{'':{width}}  {line}")

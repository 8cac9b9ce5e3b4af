"""Describes an artifact, a module or an ONNX model, without running any of it."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence

from stagec.cli import programs
from stagec.cli.printing import print_facts
from stagec.compilation import StagedGraph
from stagec.compiler.lowering.machine import assembly_of
from stagec.ir import dims
from stagec.ir.types import BufferType, ShapedType
from stagec.runtime.artifacts.artifacts import Artifact
from stagec.runtime.artifacts.files import read_file
from stagec.runtime.calling.signature import Signature
from stagec.runtime.calling.trees import leaf_paths
from stagec.runtime.executable import Executable
from stagec.runtime.target import GpuTarget, enabled_features, host_target


def declare(parser: argparse.ArgumentParser) -> None:
    programs.declare_file(parser)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--module", action="store_true", help="print the module instead")
    shown.add_argument("--assembly", action="store_true", help="print the assembly instead")


def run(options: argparse.Namespace) -> None:
    if programs.is_artifact(options.file):
        _show_artifact(read_file(options.file), options)
    else:
        staged, _, names = programs.open_uncompiled(options.file)
        _show_module(staged, names, options)


def _show_artifact(artifact: Artifact, options: argparse.Namespace) -> None:
    if options.assembly:
        print(assembly_of(artifact.function.executable))
    elif options.module:
        print(programs.module_in(artifact))
    else:
        print_facts(_artifact_facts(artifact))


def _show_module(
    staged: StagedGraph, names: Sequence[str] | None, options: argparse.Namespace
) -> None:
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
    return {
        "inputs": list(map(_typed, signature.paths, parameters)),
        "outputs": list(
            map(_typed, output_names or leaf_paths(signature.result, "result"), results)
        ),
        "dims": [f"{name}: from {a.bounds[0]} to {a.bounds[1]}" for name, a in named.items()],
        "weights": list(map(_typed, weights, weights.values())),
    }


def _typed(name: str, type: ShapedType) -> str:
    return f"{name}: {type}{', updated in place' if isinstance(type, BufferType) else ''}"

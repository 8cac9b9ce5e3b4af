"""The compiler as the front end calls it: a module goes in, and a function comes out.

Importing this module loads LLVM's linker, so the front end does that on first use.
"""

from __future__ import annotations

from collections.abc import Mapping

from stagec.compiler.cache.lookup import executable_for
from stagec.compiler.passes.outline import outline
from stagec.ir import dims
from stagec.ir.graph import Graph, Module
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.function import ArrayFunction, UnboundFunction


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

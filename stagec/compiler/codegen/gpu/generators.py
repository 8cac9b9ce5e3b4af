"""Chooses the generator of a kernel by the ops in it."""

from __future__ import annotations

from collections.abc import Callable

from stagec.compiler.codegen.common.extension import verify_extensions
from stagec.compiler.codegen.gpu.attention import emit_attention
from stagec.compiler.codegen.gpu.elementwise import emit_elementwise
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.blocks import emit_block_lookup
from stagec.compiler.codegen.gpu.matmul.dispatch import emit_matmul
from stagec.compiler.codegen.gpu.reduction import emit_reductions
from stagec.compiler.codegen.gpu.scan import emit_scan
from stagec.compiler.codegen.gpu.scatter import emit_scatter
from stagec.compiler.codegen.gpu.sort import emit_argsort
from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.op import Op
from stagec.runtime.cuda.steps import DeviceKernel

#: Fusion leaves at most one of these ops in a kernel. Its generator gets that node, and evaluates
#: the kernel's other ops as it reads the node's operands and writes its result.
GENERATORS: dict[type[Op], Callable[[GpuKernel, Node], None]] = {
    ops.MatMul: emit_matmul,
    ops.PackedMatMul: emit_matmul,
    ops.Int4MatMul: emit_matmul,
    ops.BlockMatMul: emit_matmul,
    ops.BlockLookup: emit_block_lookup,
    ops.StreamedAttention: emit_attention,
    ops.Scan: emit_scan,
    ops.Scatter: emit_scatter,
    ops.BufferScatter: emit_scatter,
    ops.ArgSort: emit_argsort,
}


def emit_kernel(kernel: GpuKernel) -> DeviceKernel:
    graph = kernel.graph
    if anchor := next((node for node in graph.nodes if type(node.op) in GENERATORS), None):
        GENERATORS[type(anchor.op)](kernel, anchor)
    else:
        reads, reductions = kernel.choose_domain()
        if reductions:
            emit_reductions(kernel, reads, reductions)
        else:
            emit_elementwise(kernel, reads)
    finished = kernel.finish()
    verify_extensions(kernel.unit, graph)
    return finished

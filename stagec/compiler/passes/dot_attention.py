"""Gives attention to the CPU's dot-product instructions for bfloat16."""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes import dots
from stagec.compiler.passes.bfloat16 import holds_bfloat16
from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.patterns import behind
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import Quantization
from stagec.runtime.target import CpuTarget


def choose_dot_attention(
    entry: Graph, target: CpuTarget, quantization: Quantization | None
) -> Graph:
    """Float32 takes them if the program lets its activations be rounded, even to 8 bits.

    Bfloat16 is finer than those, serves both products, and needs no scales.
    """
    instruction = dots.instruction_for(target, DType.bfloat16, DType.bfloat16)
    if instruction is None:
        return entry
    is_requested = quantization is not None and quantization.activations
    known = cache(known_at_binding)

    def may_round(value: Value, graph: Graph) -> bool:
        """A weight keeps the precision that it has by now."""
        return holds_bfloat16(value) or behind(value, View, ops.Cast) not in known(graph)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Attention | ops.StreamedAttention):
            return None
        dtype, operands = node.output.dtype, rewriter.operands(node)
        is_rounded = is_requested and all(may_round(x, rewriter.old) for x in node.inputs[:3])
        if not (dtype is DType.bfloat16 or (dtype is DType.float32 and is_rounded)):
            return None
        if isinstance(op, ops.Attention):
            op, operands = op.streamed(*operands)
        settings = op.steps, op.causal, op.has_length, op.empty_rows_are_zero
        return operands[0].make(ops.DotAttention(*settings, instruction), *operands).cast(dtype)

    return rewrite(entry, rule)

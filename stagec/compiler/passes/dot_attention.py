"""Gives attention in bfloat16 to the CPU's dot-product instructions."""

from __future__ import annotations

from stagec.compiler.passes import dots
from stagec.compiler.passes.bfloat16 import behind_widening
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
    """The instructions round the weights of the values, so float32 takes them only on request."""
    instruction = dots.instruction_for(target, DType.bfloat16, DType.bfloat16)
    if instruction is None:
        return entry
    is_requested = quantization is not None and quantization._rounds_to_bfloat16

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Attention | ops.StreamedAttention):
            return None
        dtype, operands = node.output.dtype, rewriter.operands(node)
        is_rounded = is_requested and all(map(_holds_bfloat16, node.inputs[:3]))
        if not (dtype is DType.bfloat16 or (dtype is DType.float32 and is_rounded)):
            return None
        if isinstance(op, ops.Attention):
            op, operands = op.streamed(*operands)
        settings = op.steps, op.causal, op.has_length, op.empty_rows_are_zero
        return operands[0].make(ops.DotAttention(*settings, instruction), *operands).cast(dtype)

    return rewrite(entry, rule)


def _holds_bfloat16(value: Value) -> bool:
    narrow = behind_widening(behind(value, View)).dtype
    return narrow is DType.bfloat16 or narrow.bits == 8

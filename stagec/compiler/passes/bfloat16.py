"""Rounds the operands of matmuls, convolutions and attention to bfloat16, if a program asks.

Each operand is narrowed and widened again, so every kernel computes with the rounded values. The
step `decompose` then drops the widening before a matmul, which takes bfloat16 as it is.
"""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes import dots
from stagec.compiler.passes.activations import ahead_of_views, stored_as
from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.patterns import behind, widens
from stagec.compiler.passes.quantize import find_quantized
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import Quantization
from stagec.runtime.target import CpuTarget, Target


def round_operands(entry: Graph, quantization: Quantization | None) -> Graph:
    """Rounds the factors of each float32 product, unless one of them is a weight to be skipped."""
    if quantization is None or not quantization._rounds_to_bfloat16:
        return entry
    entry, _, exact = find_quantized(entry, quantization)
    known = cache(known_at_binding)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        count = _count_factors(node.op)
        if not count or node.output.dtype is not DType.float32:
            return None
        sources = (behind(x, View, ops.Cast, ops.MayRound) for x in node.inputs[:count])
        if any(x in exact and x in known(rewriter.old) for x in sources):
            return None
        operands = rewriter.operands(node)
        return operands[0].make(node.op, *map(_rounded, operands[:count]), *operands[count:])

    return rewrite(entry, rule)


def stored_for_tiles(left: Term, right: Term, target: Target) -> Term:
    """A rounded `left` operand in memory, as the dtype in which the target multiplies it.

    The kernel that computes it then rounds it too, and the matmul reads it where it lies.
    """
    has_instruction = dots.instruction_for(target, left.dtype, right.dtype) is not None
    is_widened = isinstance(target, CpuTarget) and not has_instruction
    return stored_as(left, DType.float32 if is_widened else left.dtype)


def behind_widening(value: Value) -> Value:
    """`value` before a cast gave it more bits."""
    return value.operands[0] if value.node is not None and widens(value.node) else value


def holds_bfloat16(value: Value) -> bool:
    """Whether rounding to bfloat16 is certain to leave `value` as it is."""
    narrow = behind_widening(behind(value, View)).dtype
    return narrow is DType.bfloat16 or narrow.bits == 8


def _count_factors(op: Op) -> int:
    """How many of the op's first operands it multiplies as matrices."""
    if isinstance(op, ops.Attention | ops.StreamedAttention):
        return 3
    return 2 if isinstance(op, ops.MatMul | ops.Convolution | ops.TransposedConvolution) else 0


def _rounded(x: Term) -> Term:
    x = Term(x.emit, behind(x.value, ops.MayRound))
    narrow = behind_widening(behind(x.value, View))
    if narrow.dtype.bits == 8:
        return x
    if narrow.dtype.is_half:  # Binding knows a 16-bit weight only as long as it is not widened.
        return ahead_of_views(x, _narrowed).widen()
    return _narrowed(x).widen()


def _narrowed(x: Term) -> Term:
    source = Term(x.emit, behind_widening(x.value))
    return (source if source.dtype.is_half else x).cast(DType.bfloat16)

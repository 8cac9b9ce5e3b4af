"""Chooses how each recurrent layer runs, and lays out the weights of those that become one kernel.

A CPU has a kernel for the cells whose step is one product with a matrix that binding knows. Any
other layer becomes the loops that define it.
"""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes.packing import known_at_binding, packed_weight
from stagec.compiler.passes.quantize import quantized_weight
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.compiler.passes.sink_weights import sink_weights, unwidened
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import SMALLEST_SIDE, Quantization
from stagec.runtime.target import CpuTarget, Target


def choose_recurrences(entry: Graph, target: Target) -> Graph:
    """Replaces each `Recurrence` by a `FusedRecurrence` or by loops."""
    known = cache(known_at_binding)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op, operands = node.op, rewriter.operands(node)
        if not isinstance(op, ops.Recurrence):
            return None
        rewriter.name_replacement(op.cell)
        matrices = unwidened(op.named(node.inputs).matrices)
        has_one_product = not op.has_projection and (op.cell != "gru" or op.linear_before_reset)
        is_fit = has_one_product and matrices in known(rewriter.old) and matrices.type.size != 0
        if not is_fit or not isinstance(target, CpuTarget):
            return op.as_loops(rewriter.make, operands, node.location)
        given = op.named(operands)
        rewriter.name_replacement(f"{op.cell}_input")
        inputs, vectors = op.gate_inputs(given)
        rewriter.name_replacement(op.cell)
        lengths = [] if given.lengths is None else [given.lengths]
        attributes = {name: getattr(op, name) for name in ops.FusedRecurrence.field_kinds()}
        fused = ops.FusedRecurrence(**attributes)
        result = inputs.apply(fused, rewriter.term(matrices), *given.state, *vectors, *lengths)
        return result.apply(ops.Slice((0,) * 4, node.output.shape, (1,) * 4))

    has_any = any(isinstance(node.op, ops.Recurrence) for node in entry.all_nodes())
    return sink_weights(rewrite(entry, rule)) if has_any else entry


def packed_recurrence(
    op: ops.FusedRecurrence, operands: list[Term], target: Target, request: Quantization | None
) -> Term:
    """`op` on matrices in the layout of the register tiles, which are quantized if requested."""
    assert isinstance(target, CpuTarget)
    inputs, matrices, *rest = operands
    units, lanes = int(inputs.shape[-1]), target.lanes(inputs.dtype)
    # Two vectors at a time hide the latency of the activations.
    run = 2 * lanes if units > lanes else lanes
    right = _interleaved(matrices, op.facts.gates, run)
    if request is not None and units >= SMALLEST_SIDE and inputs.dtype is DType.float32:
        matmul, panels, scales = quantized_weight(right, request, target)
    else:
        matmul, panels, scales = packed_weight(right, inputs.dtype, target)
    group_size = matmul.group_size if isinstance(matmul, ops.Int4MatMul) else None
    packed = ops.PackedRecurrence(
        **op.attributes, run=run, group_size=group_size, has_scales=scales is not None
    )
    return inputs.apply(packed, panels, *rest, *([] if scales is None else [scales]))


def _interleaved(matrices: Term, gates: int, run: int) -> Term:
    """`[directions, gates * units, units]` transposed, with a `run` of each gate in turn."""
    directions, _, units = matrices.shape
    padded = dims.round_up(units, run)
    by_gate = matrices.reshape(directions, gates, units, units)
    by_gate = by_gate.apply(ops.Pad((0,) * 4, (0, 0, padded - units, 0)), matrices.like(0))
    runs = by_gate.reshape(directions, gates, padded // run, run, units).permute(0, 4, 2, 1, 3)
    return runs.reshape(directions, units, gates * padded)

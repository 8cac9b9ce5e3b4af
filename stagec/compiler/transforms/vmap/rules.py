"""The rule of each op. An op whose operands are all shared needs none: it runs once, as it is."""

from __future__ import annotations

from stagec.compiler.transforms.vmap import axes, control, extensions, indexing, layers
from stagec.compiler.transforms.vmap.batch import Rule
from stagec.errors import UnsupportedError
from stagec.ir import ops
from stagec.ir.op import Composite, Op

RULES: dict[type[Op], Rule] = {
    ops.Elementwise: axes.elementwise,
    ops.Cast: axes.elementwise,
    ops.Relu: axes.elementwise,
    ops.Sigmoid: axes.elementwise,
    ops.Silu: axes.elementwise,
    ops.MayRound: axes.elementwise,
    ops.Gelu: axes.elementwise,
    ops.ArgSort: axes.on_last_axes,
    ops.LayerNorm: axes.on_last_axes,
    ops.RmsNorm: axes.on_last_axes,
    ops.Concat: axes.on_axis,
    ops.Scan: axes.on_axis,
    ops.Softmax: axes.on_axis,
    ops.LogSoftmax: axes.on_axis,
    ops.ArgExtremum: axes.on_axis,
    ops.Reduce: axes.on_axes,
    ops.Extremum: axes.on_axes,
    ops.Mean: axes.on_axes,
    ops.Windows: axes.on_axes,
    ops.Reshape: axes.reshape,
    ops.Permute: axes.permute,
    ops.Broadcast: axes.broadcast,
    ops.Slice: axes.slice_,
    ops.Pad: axes.pad,
    ops.Gather: indexing.gather,
    ops.Scatter: indexing.scatter,
    ops.DynamicSlice: indexing.dynamic_slice,
    ops.BufferLoad: indexing.buffer_load,
    ops.BufferScatter: indexing.buffer_scatter,
    ops.BufferStore: indexing.buffer_store,
    ops.MatMul: layers.matmul,
    ops.Conv2d: layers.sliding,
    ops.Pool2d: layers.sliding,
    ops.Attention: layers.attention,
    ops.Call: control.call,
    ops.Cond: control.cond,
    ops.While: control.while_loop,
    ops.Extension: extensions.extension,
    ops.ExtensionMap: axes.elementwise,
}


def rule_for(op: Op) -> Rule:
    """A composite without a rule of its own is batched by its definition."""
    if type(op) in RULES:
        return RULES[type(op)]
    if isinstance(op, Composite):
        return layers.decomposed
    raise UnsupportedError(f"vmap has no rule for the op {op.name!r}")

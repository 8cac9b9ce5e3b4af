"""Chooses the depthwise kernel for convolutions whose groups would not fill a matmul's panel."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeVar

from stagec.compiler.passes.packing import panel_width
from stagec.compiler.passes.patterns import scalar_of
from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.convolution import to_channels_first, to_channels_last
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget

#: The kernel adds the terms of an output in one chain, which would drift if it were longer.
_MOST_TERMS = 1024
#: It copies all that its windows span, which must not be far more than what they read.
_MOST_STRIDE, _MOST_SPANNED = 4, 1 << 14
#: Along a row, it loads a vector for each step of the stride, and shuffles those into one.
_MOST_STRIDE_WITHOUT_GAPS = 8
#: It copies each channel of a group apart, and the rows of all of them should stay in cache.
_MOST_DEPTH = 16
#: The fewest whole groups that fill whole vectors must fit this many.
_MOST_VECTORS = 8
#: A dense convolution between so few channels, such as a filter on a photograph, is one group.
_FEW_CHANNELS = 4
#: Fewer outputs for each filter, as in a step of decoding, would leave most of a tile empty.
_FEWEST_OUTPUTS = 3

Entry = TypeVar("Entry")


def choose_depthwise(entry: Graph, target: CpuTarget) -> Graph:
    """Replaces each convolution of narrow groups by a `DepthwiseConv`."""

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, ops.Convolution) or not _gains(node.op, node, target):
            return None
        source, op = _take_over_padding(node.inputs[0], node.op)
        x, weight = rewriter.term(source), rewriter.term(node.inputs[1])
        y = _convolve(op, x.apply(to_channels_last(x.rank)), weight, node.output.shape[2:])
        return y.cast(x.dtype).apply(to_channels_first(x.rank))

    return rewrite_if_any(entry, ops.Convolution, rule)


def _convolve(op: ops.Convolution, x: Term, weight: Term, positions: Shape) -> Term:
    """`op` on channels-last images. Axes of one element are left out, as tiles need a long one."""
    (batch, *extents, channels), (filters, depth, *window) = x.shape, weight.shape
    facts = zip(extents, window, positions, op.before, strict=True)
    axes = [axis for axis, sizes in enumerate(facts) if sizes != (1, 1, 1, 0)]

    def kept(entries: Sequence[Entry]) -> tuple[Entry, ...]:
        return tuple(entries[axis] for axis in axes)

    taps = weight.permute(*range(2, x.rank), 1, 0).reshape(*kept(window), depth, filters)
    geometry = kept(op.stride), kept(op.dilation), kept(op.before), kept(op.after)
    y = x.reshape(batch, *kept(extents), channels).apply(
        ops.DepthwiseConv(*geometry, op.groups), taps
    )
    return y.reshape(batch, *positions, filters)


def _gains(op: ops.Convolution, node: Node, target: CpuTarget) -> bool:
    if any(0 in value.shape for value in node.inputs):
        return False
    filters, depth, *window = map(int, node.inputs[1].shape)
    in_group, dtype = filters // op.groups, node.output.dtype.widened
    lanes = target.lanes(dtype)
    spans = [(size - 1) * step + 1 for size, step in zip(window, op.dilation, strict=True)]
    is_narrow = in_group < panel_width(target, dtype) and depth <= _MOST_DEPTH
    skips_inputs = any(map(operator.gt, op.stride, window))
    return (
        (op.groups > 1 or depth == 1 or max(depth, filters) <= _FEW_CHANNELS)
        and is_narrow
        and dims.bounds(dims.product(node.output.shape[2:]))[1] >= _FEWEST_OUTPUTS
        and math.lcm(in_group, lanes) <= _MOST_VECTORS * lanes
        and depth * math.prod(window) <= _MOST_TERMS
        and max(op.stride) <= (_MOST_STRIDE if skips_inputs else _MOST_STRIDE_WITHOUT_GAPS)
        and math.prod(spans) <= _MOST_SPANNED
    )


def _take_over_padding(x: Value, op: ops.Convolution) -> tuple[Value, ops.Convolution]:
    """The images before the program padded them with zeros, and an op that pads them instead."""
    pad = x.op
    if not isinstance(pad, ops.Pad) or (*pad.before[:2], *pad.after[:2]) != (0, 0, 0, 0):
        return x, op
    source, fill = x.operands
    number = scalar_of(fill)
    if number != 0 or math.copysign(1, number) < 0 or 0 in source.shape:
        return x, op
    before = tuple(map(dims.add, op.before, pad.before[2:]))
    return source, op.replace(before=before, after=tuple(map(dims.add, op.after, pad.after[2:])))

"""Chooses the transposed convolutions that are computed by phases.

The others are a matmul and a sum of its overlapping products. That stores every product, but its
tiles are full however short the lines and however few the filters are.
"""

from __future__ import annotations

import math

from stagec.compiler.passes.packing import packed_weight, panel_width
from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.convolution import to_channels_first, to_channels_last
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget

#: Taps are joined until their filters fill this many panels.
_JOINED_PANELS = 4
#: The kernel reads the filters once for each line. From this depth on they are too large to stay in
#: cache, and storing the products costs little beside computing them.
_DEEP = 256
_SHORTEST_LINE, _SHORTEST_DEEP_LINE = 8, 32
#: A float32 sum of more terms than this would drift.
_MOST_TERMS = 1 << 14


def choose_phases(entry: Graph, target: CpuTarget, quantizes: bool) -> Graph:
    """Replaces each fitting transposed convolution by a `PhasedConv`.

    If the program `quantizes` its weights, those that would be in a matmul stay there.
    """

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.TransposedConvolution) or not _is_plain(op, node):
            return None
        phased = _phased(op, node, target)
        if not _gains(phased, node, target) or (quantizes and not phased.is_depthwise):
            return None
        x, weight = rewriter.term(node.inputs[0]), rewriter.term(_as_stored(node.inputs[1]))
        images = x.apply(to_channels_last(x.rank)).widen().apply(ops.Stored())
        taps = packed_weight(_matrices(phased, weight, op.groups), images.dtype, target).panels
        return images.apply(phased, taps).cast(x.dtype).apply(to_channels_first(x.rank))

    return rewrite_if_any(entry, ops.TransposedConvolution, rule)


def _is_plain(op: ops.TransposedConvolution, node: Node) -> bool:
    if any(0 in value.shape for value in node.inputs):
        return False
    return max(op.dilation) == 1 and all(isinstance(cut, int) and cut >= 0 for cut in op.before)


def _phased(op: ops.TransposedConvolution, node: Node, target: CpuTarget) -> ops.PhasedConv:
    channels, filters, *_, last = map(int, node.inputs[1].shape)
    settings = op.stride, tuple(map(int, op.before)), op.after
    if channels == op.groups > 1 and filters == 1:
        return ops.PhasedConv(*settings, channels, 1, True)
    # Adjacent phases read the same pixels, as long as the window has whole runs of them.
    common = math.gcd(last, op.stride[-1])
    most = _JOINED_PANELS * panel_width(target, node.output.dtype.widened) // filters
    joined = next(count for count in range(max(most, 1), 0, -1) if common % count == 0)
    return ops.PhasedConv(*settings, filters, joined, False)


def _gains(op: ops.PhasedConv, node: Node, target: CpuTarget) -> bool:
    x, weight = node.inputs
    groups = int(node.output.shape[1]) // op.filters
    depth = 1 if op.is_depthwise else int(weight.shape[0]) // groups
    terms = depth * math.prod(map(dims.ceil_divide, weight.shape[2:], op.stride))
    fewest, most = dims.bounds(x.shape[-1])
    # A single axis of unknown length is likely to be long, while a deep image is likely small.
    is_long = (most if len(op.stride) == 1 else fewest) >= _SHORTEST_DEEP_LINE
    fills_rows = is_long or (depth < _DEEP and most >= _SHORTEST_LINE)
    fills_lanes = 2 * op.joined * op.filters > target.lanes(x.dtype.widened)
    return fills_rows and fills_lanes and int(terms) <= _MOST_TERMS


def _as_stored(weight: Value) -> Value:
    """`weight` before the program widened it, which the kernel does as it loads."""
    while isinstance(weight.op, ops.MayRound | ops.Cast):
        (source,) = weight.operands
        if not source.dtype.is_float or source.dtype.widened is not weight.dtype:
            break
        weight = source
    return weight


def _matrices(op: ops.PhasedConv, weight: Term, groups: int) -> Term:
    """A matrix for each group and each run of joined taps."""
    channels, filters, *window, last = weight.shape
    taps = range(3, weight.rank + 1)
    if op.is_depthwise:
        grouped = weight.reshape(1, 1, channels, *window, last)
    else:
        grouped = weight.reshape(groups, channels // groups, filters, *window, last)
    groups, depth = map(int, grouped.shape[:2])
    entries = *window, last // op.joined
    runs = grouped.permute(0, 1, *taps, 2).reshape(groups, depth, *entries, op.joined * op.filters)
    return runs.permute(0, *range(2, weight.rank), 1, weight.rank)

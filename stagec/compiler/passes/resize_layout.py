"""Resizes images channels-last where a convolution follows, and else as they are.

Channels-last, each tap is a whole vector, and the permutes around the resize cancel against those
of the convolutions. A result that is wanted channels-first would have to be transposed again.
"""

from __future__ import annotations

from functools import cache

from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Batching
from stagec.ir.ops.convolution import to_channels_first, to_channels_last
from stagec.ir.ops.terms import Term

#: Fewer channels than this leave most lanes of a vector empty.
_FEWEST_CHANNELS = 8


def choose_resize_layouts(entry: Graph) -> Graph:
    """Wraps in permutes each `Resize` whose result is wanted channels-last."""
    wanted = cache(lambda graph: _wanted_channels_last(graph, is_body=graph is not entry))

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Resize) or node.output not in wanted(rewriter.old):
            return None
        (x,) = rewriter.operands(node)
        if min(op.axes, default=0) < 2 or dims.bounds(x.shape[1])[1] < _FEWEST_CHANNELS:
            return None
        resized = x.apply(to_channels_last(x.rank)).apply(op.map_axes(lambda axis: axis - 1))
        return resized.apply(to_channels_first(x.rank))

    return rewrite_if_any(entry, ops.Resize, rule)


def _wanted_channels_last(graph: Graph, is_body: bool) -> set[Value]:
    """The values that lead to an op on images, a permute of the channels, or another body."""
    wanted = set(graph.results if is_body else ())
    for node in reversed(graph.nodes):
        op = node.op
        if isinstance(op, ops.Permute):
            is_wanted = op.axes[-1:] == (1,)
        else:
            is_end = op.batching is Batching.IMAGES or isinstance(op, ops.Call)
            is_wanted = is_end or not wanted.isdisjoint(node.outputs)
        if is_wanted:
            wanted.update(node.inputs)
    return wanted

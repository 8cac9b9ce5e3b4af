"""Gives a convolution of very few filters, such as a decoder's last, enough columns for its tiles.

Along the window's last axes, each tap becomes a filter of its own. The convolution then gives each
tap's share of an output apart, and the shares are shifted into place and added.
"""

from __future__ import annotations

import itertools
import math
import operator
from functools import partial, reduce

from stagec.compiler.passes.patterns import SHORTEST_RUN
from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import SMALLEST_SIDE
from stagec.runtime.target import CpuTarget

#: More shares would take much memory, and would make the filters wide enough to be quantized.
_MOST_SHARES = SMALLEST_SIDE - 1
#: Storing a share and adding it later takes about as long as this many multiply-adds of vectors.
_SHARE_COST = 4
#: A lone filter uses no tiles, and each of its terms takes about as long as this many.
_LONE_FILTER_COST = 2
#: Beside this many outputs along an axis, the shares of the padding hardly count.
_LONG_AXIS = 256


def spread_few_filters(entry: Graph, target: CpuTarget) -> Graph:
    """Replaces each convolution that gains by it with a wider one, and a sum of its slices."""

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Convolution) or any(0 in x.shape for x in node.inputs):
            return None
        count = min(range(op.axis_count + 1), key=partial(_cost, op, node, target))
        return _by_shares(op, node, count, *rewriter.operands(node)) if count else None

    return rewrite_if_any(entry, ops.Convolution, rule)


def _cost(op: ops.Convolution, node: Node, target: CpuTarget, count: int) -> float:
    """The work for one pixel of one group, if the taps of the last `count` axes become filters."""
    filters, depth, *window = map(int, node.inputs[1].shape)
    first = len(window) - count
    columns = filters // op.groups * math.prod(window[first:])
    vectors = math.ceil(columns / target.lanes(node.output.dtype.widened))
    products = depth * math.prod(window[:first]) * (_LONE_FILTER_COST if columns == 1 else vectors)
    if count == 0:
        return products
    if columns > _MOST_SHARES or depth < SHORTEST_RUN or max(op.stride[first:]) > 1:
        return math.inf
    sizes = [max(min(dims.bounds(size)[1], _LONG_AXIS), 1) for size in node.output.shape[2:]]
    halos = [(taps - 1) * gap for taps, gap in zip(window, op.dilation, strict=True)]
    growth = math.prod(1 + halos[axis] / sizes[axis] for axis in range(first, len(window)))
    return growth * (products + _SHARE_COST * columns)


def _by_shares(op: ops.Convolution, node: Node, count: int, x: Term, weight: Term) -> Term:
    filters, depth, *window = map(int, weight.shape)
    kept, moved = window[:-count], window[-count:]
    taps = math.prod(moved)
    apart = weight.widen().reshape(filters, depth * math.prod(kept), taps).transpose()
    shares = x.widen().apply(op, apart.reshape(filters * taps, depth, *kept, *[1] * count))

    def share(number: int, tap: tuple[int, ...]) -> Term:
        starts = 0, number, *map(operator.mul, tap, op.dilation)
        return shares.apply(ops.Slice(starts, node.output.shape, (1, taps, *[1] * len(window))))

    places = itertools.product(*[[0]] * len(kept), *map(range, moved))
    return reduce(operator.add, itertools.starmap(share, enumerate(places))).cast(x.dtype)

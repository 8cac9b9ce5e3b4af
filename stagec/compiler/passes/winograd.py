"""Chooses Winograd's F(2x2, 3x3) for the convolutions that gain by it.

It computes each 2x2 tile of outputs with 16 products for each pair of channels, where the direct
sum takes 36. Its constants are 1 and 1/2, so it is as accurate; larger tiles are not. With 8-bit
integers it is exact.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from stagec.compiler.passes import dots
from stagec.compiler.passes.bfloat16 import behind_widening
from stagec.compiler.passes.packing import known_at_binding, pack_panels, panel_width
from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.convolution import to_channels_first, to_channels_last
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget

#: Below these, the transforms or the larger weights cost more than the products save.
_FEWEST_CHANNELS = 32
_FEWEST_PIXELS = 36
#: The same against `pmaddubsw`, which takes weights that are marked as small.
_FEWEST_PIXELS_IF_SMALL = 128
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
#: `G g G^T` of a 3x3 filter `g`, as one matrix from its 9 taps to 16 planes.
_TRANSFORM = np.kron(_G, _G)


def choose_winograd(entry: Graph, target: CpuTarget) -> Graph:
    """Gives each fitting convolution whose filters binding knows to Winograd's method."""
    known, kinds = cache(known_at_binding), ops.Conv2d | ops.IntegerConv2d

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, kinds) or not _gains(op, node):
            return None
        if node.inputs[1] not in known(rewriter.old):
            return None
        # The transforms need more bits than the faster instructions take.
        instruction = dots.instruction_for(
            target, *(behind_widening(x).dtype for x in node.inputs[:2])
        )
        if isinstance(op, ops.Conv2d):
            fits = instruction is None and node.output.dtype is DType.float32
            return _of_floats(op, target, *rewriter.operands(node)) if fits else None
        fits = instruction == "pmaddwd" and node.inputs[1].dtype is DType.int8
        fits = fits and int(node.inputs[1].shape[1]) <= ops.IntegerWinogradConv.most_channels
        return _of_integers(op, target, *rewriter.operands(node)) if fits else None

    return rewrite_if_any(entry, kinds, rule)


def _of_floats(op: ops.Conv2d, target: CpuTarget, x: Term, weight: Term) -> Term:
    padded, taps = op.padded(x.apply(to_channels_last(4)), 0), _taps(weight)
    filters, channels = weight.shape[:2]
    transforms = x.make(ops.Constant.of(_TRANSFORM)) @ taps.reshape(9, channels * filters)
    width = panel_width(target, DType.float32)
    planes = [pack_panels(y, width) for y in (transforms.reshape(16, channels, filters), taps)]
    return padded.apply(ops.WinogradConv(int(filters)), *planes).apply(to_channels_first(4))


def _of_integers(
    op: ops.IntegerConv2d, target: CpuTarget, x: Term, weight: Term, zero: Term
) -> Term:
    padding, taps = ops.Pad((0, *op.before, 0), (0, *op.after, 0)), _taps(weight)
    padded = x.apply(to_channels_last(4)).apply(padding, zero)
    panels = dots.interleaved(dots.in_whole_steps(taps, -2, 2), 2, panel_width(target, DType.int32))
    sums = padded.apply(ops.IntegerWinogradConv(int(weight.shape[0])), panels)
    # The padding holds the zero point, so all windows need the same correction.
    totals = weight.cast(DType.int32).reduce("sum", 1, 2, 3).reshape(weight.shape[0])
    return (sums - totals * zero.cast(DType.int32)).apply(to_channels_first(4))


def _taps(weight: Term) -> Term:
    filters, channels = weight.shape[:2]
    return weight.permute(2, 3, 1, 0).reshape(9, channels, filters)


def _gains(op: ops.Conv2d | ops.IntegerConv2d, node: Node) -> bool:
    filters, channels, *window = map(int, node.inputs[1].shape)
    is_plain = (op.stride, op.dilation, op.groups, window) == ((1, 1), (1, 1), 1, [3, 3])
    batch, _, height, width = node.output.shape
    pixels = dims.bounds(batch * height * width)[1]
    fewest = _FEWEST_PIXELS_IF_SMALL if dots.small_weights(node.inputs[1]) else _FEWEST_PIXELS
    is_large = min(filters, channels) >= _FEWEST_CHANNELS and pixels >= fewest
    return is_plain and is_large

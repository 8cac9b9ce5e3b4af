"""Chooses Winograd's F(2x2, 3x3) for the convolutions that gain by it.

It computes each 2x2 tile of outputs with 16 products for each pair of channels, where the direct
sum takes 36. Its constants are 1 and 1/2, so it is as accurate; larger tiles are not.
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
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
#: `G g G^T` of a 3x3 filter `g`, as one matrix from its 9 taps to 16 planes.
_TRANSFORM = np.kron(_G, _G)


def choose_winograd(entry: Graph, target: CpuTarget) -> Graph:
    """Replaces each fitting convolution whose filters binding knows by a `WinogradConv`."""
    known = cache(known_at_binding)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.Conv2d) or not _gains(op, node):
            return None
        if node.inputs[1] not in known(rewriter.old):
            return None
        if dots.instruction_for(target, *(behind_widening(x).dtype for x in node.inputs)):
            return None  # The transforms would need more bits than the faster instruction takes.
        x, weight = rewriter.operands(node)
        padded = op.padded(x.apply(to_channels_last(4)), 0)
        filters, channels = weight.shape[:2]
        taps = weight.permute(2, 3, 1, 0).reshape(9, channels, filters)
        transforms = x.make(ops.Constant.of(_TRANSFORM)) @ taps.reshape(9, channels * filters)
        width = panel_width(target, node.output.dtype)
        planes = [pack_panels(y, width) for y in (transforms.reshape(16, channels, filters), taps)]
        return padded.apply(ops.WinogradConv(int(filters)), *planes).apply(to_channels_first(4))

    return rewrite_if_any(entry, ops.Conv2d, rule)


def _gains(op: ops.Conv2d, node: Node) -> bool:
    filters, channels, *window = map(int, node.inputs[1].shape)
    is_plain = (op.stride, op.dilation, op.groups, window) == ((1, 1), (1, 1), 1, [3, 3])
    batch, _, height, width = node.output.shape
    pixels = dims.bounds(batch * height * width)[1]
    is_large = min(filters, channels) >= _FEWEST_CHANNELS and pixels >= _FEWEST_PIXELS
    return is_plain and is_large and node.output.dtype is DType.float32

"""Expands group and instance norms for a CPU, into two passes over the images in either layout.

The first pass sums each channel and its squares, in blocks of pixels that the threads share. Small
kernels turn the sums into a mean, a scale and a shift for each channel. The second pass applies
those, and is elementwise, so that an activation joins it.

The sums are in float64, which holds the square of a float32 exactly. So the variance loses far less
to cancellation than the input has lost to its own rounding.
"""

from __future__ import annotations

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.convolution import to_channels_last
from stagec.ir.ops.terms import Term

#: With fewer pixels than this, the sums would take about as much memory as the images.
_FEWEST_PIXELS = 8
#: A block has a multiple of this many pixels, which make whole vectors on every CPU.
_BLOCK_UNIT = 256
_MOST_BLOCKS = 64


def expand_channel_norms(entry: Graph) -> Graph:
    """Replaces each such norm that gains by it. The others are left to their decomposition."""
    if not any(isinstance(node.op, ops.ChannelNorm) for node in entry.all_nodes()):
        return entry
    return rewrite(rewrite(entry, _as_group_norm), _expand)


def _as_group_norm(rewriter: Rewriter, node: Node) -> Term | None:
    """An instance norm between two reshapes, which is how PyTorch exports a group norm."""
    if not isinstance(node.op, ops.Reshape) or len(node.output.shape) < 3:
        return None
    (inner,), (batch, channels, *_) = node.inputs, node.output.shape
    if not isinstance(inner.op, ops.InstanceNorm) or rewriter.use_count(inner) != 1:
        return None
    groups = inner.shape[1]
    if inner.shape[0] != batch or not isinstance(groups, int) or not groups or channels % groups:
        return None
    x, *affine = map(rewriter.term, inner.operands)
    columns = [y.broadcast(groups).reshape(groups, 1) for y in affine]
    repeated = [y.broadcast(groups, channels // groups).reshape(channels) for y in columns]
    return x.apply(node.op).apply(ops.GroupNorm(inner.op.eps, groups), *repeated)


def _expand(rewriter: Rewriter, node: Node) -> Term | None:
    if not isinstance(node.op, ops.ChannelNorm) or node.output.dtype is DType.float64:
        return None
    x, *affine = rewriter.operands(node)
    batch, channels, *image = x.shape
    pixels = dims.product(image)
    if 0 in x.shape or dims.bounds(pixels)[1] < _FEWEST_PIXELS:
        return None
    rows = x.apply(to_channels_last(x.rank)).reshape(batch, pixels, channels)
    block = dims.maximum(dims.ceil_divide(pixels, _MOST_BLOCKS * _BLOCK_UNIT), 1) * _BLOCK_UNIT
    table = _table(node.op, rows.apply(ops.Moments(block)), pixels, *affine)
    per_channel = batch, channels, *[1] * len(image)
    mean, scale, shift = (table.part(1, row, 1).reshape(*per_channel) for row in range(3))
    return ((x.widen() - mean) * scale + shift).cast(x.dtype)


def _table(
    op: ops.ChannelNorm,
    moments: Term,
    pixels: Size,
    weight: Term | None = None,
    bias: Term | None = None,
) -> Term:
    """The mean, the scale and the shift of each channel: `[batch, 3, groups, members]`."""
    batch, blocks, _, channels = moments.shape
    groups, members = op.grouping(channels)

    def average(power: int) -> Term:
        sums = moments.part(2, power - 1, 1).reshape(batch, blocks, groups, members)
        return sums.reduce("sum", 1, 3) / (pixels * members)

    def grouped(values: Term) -> Term:
        return values.broadcast(channels).reshape(groups, members).cast(DType.float64)

    exact_mean = average(1)
    mean = exact_mean.cast(DType.float32).cast(DType.float64)
    scale = ((average(2) - exact_mean * exact_mean).map("maximum", 0) + op.eps).map("rsqrt")
    scale = scale if weight is None else scale * grouped(weight)
    shift = (mean - exact_mean) * scale  # This makes up for the rounding of the mean.
    shift = shift if bias is None else shift + grouped(bias)
    row = moments.make(ops.Iota(3)).reshape(3, 1, 1)
    table = mean.where(row < 1, scale.where(row < 2, shift)).cast(DType.float32)
    return table.broadcast(batch, 3, groups, members).apply(ops.Stored())

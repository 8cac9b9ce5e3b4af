"""Converters of the ops that select elements, so that the sizes of their results are data."""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.functions.masks import true_positions
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.node import OnnxNode


@converts("NonZero")
def nonzero(node: OnnxNode, x: Tensor) -> Tensor:
    """As in ONNX Runtime, a scalar counts as a vector of one element."""
    return F.stack(F.nonzero(x if x.ndim else x[None]))


def _along_axis(node: OnnxNode, x: Tensor) -> tuple[Tensor, int]:
    """`x` and the node's axis. Without an axis, `x` is flattened."""
    if node["axis"] is None:
        return views.flattened(x), 0
    return x, as_axis(node["axis"], x.ndim)


@converts("Compress")
def compress(node: OnnxNode, x: Tensor, condition: Tensor) -> Tensor:
    """The condition may be shorter or longer than the axis."""
    x, axis = _along_axis(node, x)
    count = dims.minimum(x.shape[axis], condition.size)
    mask = views.narrowed(views.flattened(condition), 0, 0, count)
    return emit(ops.Gather(axis), x, true_positions(mask))


@converts("Unique")
def unique(node: OnnxNode, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = _along_axis(node, x)
    if x.ndim == 1 and node["sorted"] and node.output_count == 1:
        return (F.unique_values(x),)
    _, firsts, inverse, counts = F.unique_all(x if x.ndim == 1 else _ranks(x, axis))
    if not node["sorted"]:
        order = F.argsort(firsts)
        firsts, inverse, counts = firsts[order], F.argsort(order)[inverse], counts[order]
    return emit(ops.Gather(axis), x, firsts), firsts, inverse, counts


def _ranks(x: Tensor, axis: int) -> Tensor:
    """A number for each slice along `axis`, which compare as the slices do in a dictionary.

    Each turn ranks the pairs of neighboring columns, and so halves their number.
    """
    count, width = x.shape[axis], dims.product(x.shape[:axis] + x.shape[axis + 1 :])
    rows = F.reshape(F.moveaxis(x, axis, 0), (count, width))

    def halve(ranks: Tensor) -> Tensor:
        pairs = dims.ceil_divide(ranks.shape[1], 2)
        even = F.reshape(F.pad(ranks, {1: (0, 2 * pairs - ranks.shape[1])}), (count, pairs, 2))
        keys = even[..., 0] * convert(ranks.size, DType.int64) + even[..., 1]
        return F.unique_inverse(keys).inverse_indices

    first = F.unique_inverse(rows).inverse_indices
    return F.sum(F.while_loop(lambda ranks: F.asarray(ranks.shape[1]) > 1, halve, first), 1)

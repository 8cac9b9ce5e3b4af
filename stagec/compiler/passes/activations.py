"""Rounds the left operand of a quantized matmul to 8 bits, while the program runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.passes.accesses import Variables
from stagec.compiler.passes.dots import in_whole_steps
from stagec.compiler.passes.patterns import moved, moves_behind, windows_behind
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import unflatten_index
from stagec.ir.op import View
from stagec.ir.ops.rounding import GROUP_UNIT, INT8_MAX
from stagec.ir.ops.terms import Term

_LARGEST_GROUP = 128
#: Scaling the sums of a group takes as long as multiplying about so many terms.
_GROUP_COST = 8


class Rounded(NamedTuple):
    """A matrix that stands for `codes * scales`. The scales broadcast along the last axis."""

    codes: Term
    scales: Term


def to_codes(x: Term, peaks: Term) -> Rounded:
    """`x` as int8, given the largest magnitudes of the numbers that share a scale.

    If a peak is not finite, neither is its scale, and its codes are zero.
    """
    scales = peaks.widen() / INT8_MAX
    return Rounded((x.widen() / scales).map("round").cast(DType.int8), scales)


def group_size_for(depth: int) -> int:
    """How many activations share a scale under int8: many, but so that few fill up the last group.

    One scale for a whole row would let the few huge channels of a language model drown the others.
    """
    sizes = range(_LARGEST_GROUP, 0, -GROUP_UNIT)
    return min(sizes, key=lambda size: math.ceil(depth / size) * (size + _GROUP_COST))


def rounded_in_groups(left: Term, group_size: int) -> Term:
    """The float32 numbers that a `RoundGroups` of `left` stands for."""
    padded = in_whole_steps(left, -1, group_size)
    groups = padded.reshape(*left.shape[:-1], padded.shape[-1] // group_size, group_size)
    codes, scales = to_codes(groups, abs(groups).reduce("max", -1))
    rounded = (codes.cast(DType.float32) * scales).apply(ops.Stored()).reshape(*padded.shape)
    return rounded.apply(ops.Slice((0,) * left.rank, left.shape, (1,) * left.rank))


def rounded_images(left: Term) -> Rounded | None:
    """If the rows of `left` are windows that share pixels: `left` with a scale for each image."""
    windows = windows_behind(left.value)
    if windows is None or not _are_windows_of_pixels(left.value, windows):
        return None
    padded = windows.operands[0]
    source, pads = moves_behind(padded, ops.Pad)
    if source.shape[0] != padded.shape[0]:
        source, pads = padded, []
    images = Term(left.emit, source)
    # The peaks of lines come first, so that threads can share a single image.
    peaks = abs(images).reduce("max", *range(2, images.rank)).reduce("max", 1)
    codes, scales = to_codes(images, peaks.map("maximum", 0))  # An empty image has no peak.
    views = moves_behind(left.value, View, end=padded)[1]
    by_pixel = scales.broadcast(*windows.shape[: images.rank - 1], 1)
    return Rounded(moved(codes, pads + views), by_pixel.reshape(left.shape[-2], 1))


def stored_as(x: Term, dtype: DType) -> Term:
    """`x` as a `dtype` in memory. It is stored ahead of its views and padding."""
    return ahead_of_views(x, lambda source: source.cast(dtype).apply(ops.Stored()))


def ahead_of_views(x: Term, convert: Callable[[Term], Term]) -> Term:
    """`convert(x)`, done before the views and the zeros that make `x`. It must keep a zero."""
    source, moves = moves_behind(x.value, View, ops.Pad)
    return moved(convert(Term(x.emit, source)), moves)


def _are_windows_of_pixels(rows: Value, windows: Value) -> bool:
    """Whether each row is a window of several pixels, in the order of channels-last images."""
    assert isinstance(windows.op, ops.Windows)
    if math.prod(windows.op.window) == 1:
        return False
    pixels = windows.shape[: len(windows.operands[0].shape) - 1]
    if windows.op.axes != tuple(range(1, len(pixels))) or rows.shape[-2] != dims.product(pixels):
        return False
    index = Variables("w").over(rows.shape)
    wanted = unflatten_index(index[-2], pixels)
    for view in reversed(moves_behind(rows, View, end=windows)[1]):
        assert isinstance(view.op, View)
        index = view.op.source_index(index, view.inputs[0].shape)
    return index[0] == wanted[0]

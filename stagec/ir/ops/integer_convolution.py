"""Convolutions of 8-bit integers, whose sums are exact."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir import dims
from stagec.ir.dtypes import Array, DType
from stagec.ir.ops.convolution import Filtering, to_channels_last
from stagec.ir.ops.indexing import Pad
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.scheduled import Packed
from stagec.ir.ops.terms import Term
from stagec.ir.ops.views import Windows, window_count
from stagec.ir.rules import Rules, check_rank
from stagec.ir.types import TensorType

BYTES = frozenset({DType.int8, DType.uint8})
#: Dot-product instructions take up to this many neighboring terms at once.
_WORD = 4
#: Fewer terms than this make too short a run of memory.
_SHORTEST_RUN = 8


class IntegerConvolution(Filtering):
    """The cross-correlation of `x - zero` with the filters `weight`, summed in int32."""

    def infer(
        self, rules: Rules, x: TensorType, weight: TensorType, zero: TensorType
    ) -> TensorType:
        check_rank(zero, 0, "the zero point")
        if not {x.dtype, weight.dtype} <= BYTES or zero.dtype is not x.dtype:
            raise InvalidTypeError(
                "the input and the weight must be 8-bit integers, and the zero point like the input"
            )
        return TensorType(DType.int32, self.output_shape(rules, x, weight))

    def decompose(self, x: Term, weight: Term, zero: Term) -> Term:
        filters, depth, *window = map(int, weight.shape)
        images, taps = x.apply(to_channels_last(x.rank)), weight.apply(to_channels_last(x.rank))
        has_lines = self.groups == 1 and depth > 0 and window[-1] > 1 and self.dilation[-1] == 1
        by_lines = has_lines and (depth % _WORD != 0 or depth < _SHORTEST_RUN)
        patches, taps = (self._lines if by_lines else self._pixels)(images, taps, zero)
        image, terms = patches.shape[1 : x.rank], dims.product(taps.shape[1:])
        rows = patches.reshape(self.groups, dims.product(image), terms)
        columns = taps.reshape(self.groups, filters // self.groups, terms).transpose()
        # The padding holds the zero point, so all windows need the same correction.
        excess = columns.cast(DType.int32).reduce("sum", 1) * zero.cast(DType.int32)
        return self.as_images(rows.apply(MatMul(DType.int32), columns) - excess, image)

    def _pixels(self, images: Term, taps: Term, zero: Term) -> tuple[Term, Term]:
        """The windows as `[groups, batch, *positions, *window, depth]`, and their filters."""
        *window, depth = map(int, taps.shape[1:])
        padded = images.apply(Pad((0, *self.before, 0), (0, *self.after, 0)), zero)
        patches, group = self.slide(padded, tuple(window)), images.rank - 1
        grouped = patches.reshape(*patches.shape[:group], self.groups, depth, *window)
        return grouped.permute(
            group, *range(group), *range(group + 2, grouped.rank), group + 1
        ), taps

    def _lines(self, images: Term, taps: Term, zero: Term) -> tuple[Term, Term]:
        """The same, with each line of a window as one run, since its pixels are not whole words.

        A run reads on to the end of a word, where the filters have zeros.
        """
        filters, *window, width, depth = map(int, taps.shape)
        run = max(int(dims.round_up(width * depth, _WORD)), _SHORTEST_RUN)
        spare = run - width * depth
        after = (*self.after[:-1], dims.add(self.after[-1], math.ceil(spare / depth)))
        padded = images.apply(Pad((0, *self.before, 0), (0, *after, 0)), zero)
        lines = padded.reshape(*padded.shape[:-2], dims.multiply(padded.shape[-2], depth))
        steps = (*self.stride[:-1], self.stride[-1] * depth)
        axes = tuple(range(1, lines.rank))
        patches = lines.apply(Windows(axes, (*window, run), steps, self.dilation))
        nothing = (0,) * (taps.rank - 1)
        taps = taps.reshape(filters, *window, width * depth)
        taps = taps.apply(Pad(nothing, (*nothing[1:], spare)), taps.like(0))
        return patches.reshape(1, *patches.shape), taps


class IntegerConv1d(IntegerConvolution):
    """`IntegerConv2d` over one spatial axis."""

    mnemonic = "integer_conv1d"
    axis_count = 1


class IntegerConv2d(IntegerConvolution):
    """`Conv2d` of `x - zero` with `weight`, as exact sums in int32.

    `x` and `weight` are 8-bit integers of either sign. `zero` is a scalar of the dtype of `x`.
    """

    mnemonic = "integer_conv2d"
    axis_count = 2


class IntegerConv3d(IntegerConvolution):
    """`IntegerConv2d` over three spatial axes."""

    mnemonic = "integer_conv3d"
    axis_count = 3


class IntegerWinogradConv(Packed):
    """A `WinogradConv` of 8-bit integers `x` with int8 filters, as exact sums in int32.

    `taps` has the panels of each tap, with two channels side by side in each column:
    `[9, panels, channels / 2, width * 2]`.
    """

    mnemonic = "integer_winograd_conv"
    filters: int
    #: With more, the sum of two products of transforms might not fit 32 bits.
    most_channels: ClassVar[int] = int(DType.int32.highest) // (6 * (2 * 255) * (3 * 128))

    def infer(self, rules: Rules, x: TensorType, taps: TensorType) -> TensorType:
        check_rank(x, 4, "the input")
        check_rank(taps, 4, "the weight")
        if x.dtype not in BYTES or taps.dtype is not DType.int8:
            raise InvalidTypeError("the input must be 8-bit integers, and the weight int8")
        if not taps.is_static or taps.shape[0] != 9 or taps.shape[3] not in (16, 32, 64):
            raise ShapeError("the weight needs 9 planes of panels that are 8, 16 or 32 wide")
        if not isinstance(channels := x.shape[3], int) or channels > self.most_channels:
            raise ShapeError(
                f"the input needs a fixed number of up to {self.most_channels} channels"
            )
        rules.equal(taps.shape[2], dims.ceil_divide(channels, 2), "the channels differ")
        rules.at_least(taps.shape[1] * taps.shape[3] // 2, self.filters, "the panels are too few")
        pixels = [window_count(rules, extent, 3, 1, 1) for extent in x.shape[1:3]]
        return TensorType(DType.int32, (x.shape[0], *pixels, self.filters))

    def evaluate(self, x: Array, taps: Array) -> Array:
        _, count, steps, row = taps.shape
        split = taps.reshape(9, count, steps, row // 2, 2).transpose(2, 4, 0, 1, 3)
        filters = split.reshape(2 * steps, 3, 3, -1)[: x.shape[3], ..., : self.filters]
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        return np.tensordot(windows, filters.astype(np.int32), 3)


#: The class of each op, by its number of spatial axes.
INTEGER_CONVOLUTIONS = {op.axis_count: op for op in (IntegerConv1d, IntegerConv2d, IntegerConv3d)}

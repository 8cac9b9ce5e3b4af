"""The internal op for transposed convolutions that are computed one phase at a time."""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir.dims import Shape
from stagec.ir.dtypes import Array
from stagec.ir.ops.scheduled import Packed
from stagec.ir.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType


class PhasedConv(Packed):
    """A transposed convolution of the channels-last images `x`, without dilation.

    `taps` is `[groups, *window, panels, depth, width]`, with `filters` filters in each group. Along
    the last spatial axis, each run of `joined` taps is one entry, with the filters of those taps
    side by side. If the op `is_depthwise`, there is one group of depth 1, and each filter reads the
    channel of its own number. `stride`, `before` and `after` are those of `ConvTranspose2d`. The
    taps may have a narrower dtype than `x`.
    """

    mnemonic = "phased_conv"
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: Shape
    filters: int
    joined: int
    is_depthwise: bool

    def infer(self, rules: Rules, x: TensorType, taps: TensorType) -> TensorType:
        count = x.rank - 2
        if count not in TRANSPOSED_CONVOLUTIONS or taps.rank != count + 4 or not taps.is_static:
            raise ShapeError("the taps need fixed sizes, and the input's one to three spatial axes")
        if taps.dtype.widened is not x.dtype:
            raise InvalidTypeError(f"taps of {taps.dtype} do not widen to {x.dtype}")
        batch, *extents, channels = x.shape
        groups, *window, last, panels, depth, width = map(int, taps.shape)
        rules.at_least(panels * width, self.joined * self.filters, "the panels are too few")
        filters = self.filters
        if self.is_depthwise:
            groups, filters = filters, 1
        op = TRANSPOSED_CONVOLUTIONS[count](
            self.stride, (1,) * count, self.before, self.after, groups
        )
        images = TensorType(x.dtype, (batch, channels, *extents))
        weight = TensorType(x.dtype, (groups * depth, filters, *window, last * self.joined))
        batch, total, *positions = op.infer(rules, images, weight).shape
        rules.at_least(min(self.before), 0, "a cut before the output is negative")
        rules.equal(self.stride[-1] % self.joined, 0, "the joined taps do not divide the stride")
        return TensorType(x.dtype, (batch, *positions, total))

    def evaluate(self, x: Array, taps: Array) -> Array:
        (batch, *extents, _), (groups, *entries, _, depth, _) = x.shape, taps.shape
        columns = np.moveaxis(taps, -2, 1).reshape(groups, depth, *entries, -1)
        window = *entries[:-1], entries[-1] * self.joined
        matrices = columns[..., : self.joined * self.filters].reshape(groups, depth, *window, -1)
        reach = (np.array(extents) - 1) * self.stride + 1
        whole = reach + window - 1
        ends = whole - np.array(self.after)
        y = np.zeros((batch, *np.maximum(whole, ends), groups * self.filters))
        for tap in np.ndindex(*window):
            matrix = matrices[:, :, *tap].astype(np.float64)
            if self.is_depthwise:
                products = x * matrix[0, 0]
            else:
                rows = x.reshape(batch, *extents, groups, depth)
                products = np.einsum("...gd,gdf->...gf", rows, matrix)
            places = y[:, *map(slice, tap, reach + tap, self.stride)]
            places += products.reshape(places.shape)
        return np.asarray(y[:, *map(slice, self.before, ends)], x.dtype)

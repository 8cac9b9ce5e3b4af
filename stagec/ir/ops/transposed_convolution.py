"""Transposed convolutions, as one matmul and then a sum of the products that overlap.

Each input pixel is multiplied by the whole filter, so no zeros are put between the pixels. Only
the products are padded, since a zero times an infinite factor would be NaN.
"""

from __future__ import annotations

import math

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import replace_axis
from stagec.ir.op import Category
from stagec.ir.ops.convolution import AXIS_NAMES, Sliding, to_channels_first, to_channels_last
from stagec.ir.ops.indexing import Pad
from stagec.ir.ops.terms import Term
from stagec.ir.ops.views import Windows
from stagec.ir.rules import Rules, check_rank, float_dtype
from stagec.ir.types import TensorType


class TransposedConvolution(Sliding):
    """The sum of a copy of the filters `weight` for each pixel of `x`, scaled by that pixel.

    The filters are `[in, out / groups, *window]`, and their copies lie `stride` apart. `before` and
    `after` are cut off the sum, and a negative one adds zeros to it.
    """

    category = Category.CONTRACTION
    groups: int = 1

    def infer(self, rules: Rules, x: TensorType, weight: TensorType) -> TensorType:
        names = AXIS_NAMES[self.axis_count]
        check_rank(weight, self.axis_count + 2, f"the weight ([in, out / groups, {names}])")
        if not weight.is_static:
            raise ShapeError("the weight needs fixed sizes")
        channels, width, *window = map(int, weight.shape)
        if self.groups < 1 or channels % self.groups:
            raise InvalidValueError(f"{channels} channels do not split into {self.groups} groups")
        positions = self.positions(rules, x, tuple(window))
        rules.equal(x.shape[1], channels, "the input's channels do not fit the weight")
        return TensorType(float_dtype(x, weight), (x.shape[0], width * self.groups, *positions))

    def positions(self, rules: Rules, x: TensorType, window: tuple[int, ...]) -> Shape:
        self.check_axes(x, window)
        if min(*window, *self.stride, *self.dilation) < 1:
            raise InvalidValueError(
                "a window's size, stride and dilation must be positive: "
                f"{window}, {self.stride}, {self.dilation}"
            )
        sizes = self.output_sizes(x.shape[2:], window)
        for extent, size in zip(x.shape[2:], sizes, strict=True):
            rules.at_least(extent, 1, "a spatial axis of the input is empty")
            rules.at_least(size, 1, "the padding leaves nothing of the output")
        return sizes

    def output_sizes(self, extents: Shape, window: Shape) -> Shape:
        """The spatial sizes of the output, from those of the input and of the filters."""
        cuts = map(dims.add, self.before, self.after)
        axes = zip(extents, window, self.stride, self.dilation, cuts, strict=True)
        return tuple(
            (n - 1) * step + (taps - 1) * gap + 1 - cut for n, taps, step, gap, cut in axes
        )

    def decompose(self, x: Term, weight: Term) -> Term:
        terms = self._products(x.apply(to_channels_last(x.rank)).widen(), weight.widen())
        sizes = self.output_sizes(x.shape[2:], weight.shape[2:])
        axes = zip(self.stride, self.dilation, self.before, sizes, strict=True)
        for axis, (stride, gap, start, size) in enumerate(axes, start=1):
            terms = zero_extended(_by_output(terms, axis, stride, gap), axis, start, size)
        y = terms.reduce("sum", *range(x.rank, terms.rank)).reshape(*terms.shape[: x.rank])
        return y.cast(x.dtype).apply(to_channels_first(x.rank))

    def _products(self, images: Term, weight: Term) -> Term:
        """Each pixel times each tap, as `[batch, pixels, taps, pixels, taps, ..., filters]`."""
        (*image, _), (channels, width, *window) = images.shape, map(int, weight.shape)
        groups, pixels, taps = self.groups, dims.product(image), math.prod(window)
        depth = channels // groups
        filters = weight.reshape(groups, depth, width, taps).transpose()
        if depth == 1:
            columns = filters.reshape(groups, taps, width).permute(1, 0, 2)
            products = images.reshape(*image, 1, groups, 1) * columns
        else:
            rows = images.reshape(pixels, groups, depth).permute(1, 0, 2)
            grouped = rows @ filters.reshape(groups, depth, taps * width)
            products = grouped.reshape(groups, pixels, taps, width).permute(1, 2, 0, 3)
        count = len(window)
        pairs = [axis for i in range(1, count + 1) for axis in (i, count + i)]
        return products.reshape(*image, *window, groups * width).permute(0, *pairs, 2 * count + 1)


def _by_output(products: Term, axis: int, stride: int, gap: int) -> Term:
    """Regroups `products` by the output that they fall on.

    Before, `axis` runs over the pixels and the next axis over the taps. Afterwards `axis` runs over
    the outputs, and a new last axis over the terms of each, if there are several. Output
    `i * stride + phase` has the terms `products[i - k * gap, k * stride + phase]`.
    """
    taps = axis + 1
    window = int(products.shape[taps])
    span = (window - 1) * gap + 1
    if products.shape[axis] == 1:  # A lone pixel overlaps nothing, so any stride will do.
        stride = span
    if stride > 1 and gap > 1:  # Zeros between the taps take the place of the dilation.
        spread = zero_extended(_split(products, taps, window, 1), taps + 1, 0, gap)
        products, gap = zero_extended(_merged(spread, taps), taps, 0, span), 1
    count = math.ceil(int(products.shape[taps]) / stride)
    terms = zero_extended(products, taps, 0, count * stride)
    if count == 1:
        return _merged(terms, axis)
    reach = (count - 1) * gap
    terms = zero_extended(terms, axis, -reach, terms.shape[axis] + 2 * reach)
    terms = _split(terms, taps, count, stride)
    # Windows pair each shift of the pixels with each k. Only the shift by k itself is wanted.
    pairs = terms.apply(Windows((axis,), (count,), (1,), (gap,)))
    pairs = pairs.part(pairs.rank - 1, count - 1, count, -1)
    pairs = pairs.permute(*range(taps), *range(taps + 1, pairs.rank), taps)
    last = pairs.rank - 2
    diagonal = _merged(pairs, last).part(last, 0, count, count + 1)
    return _merged(diagonal, axis)


def _split(x: Term, axis: int, outer: Size, inner: Size) -> Term:
    return x.reshape(*x.shape[:axis], outer, inner, *x.shape[axis + 1 :])


def _merged(x: Term, axis: int) -> Term:
    """`x` with `axis` and the next axis as one."""
    size = dims.product(x.shape[axis : axis + 2])
    return x.reshape(*x.shape[:axis], size, *x.shape[axis + 2 :])


def zero_extended(x: Term, axis: int, start: Size, size: Size) -> Term:
    """`size` elements of an axis from `start` on. Those that lie outside the axis are zeros."""
    before, after = dims.maximum(-start, 0), dims.maximum(start + size - x.shape[axis], 0)
    widths = (replace_axis((0,) * x.rank, axis, width) for width in (before, after))
    return x.apply(Pad(*widths), x.like(0)).part(axis, start + before, size)


class ConvTranspose1d(TransposedConvolution):
    """`ConvTranspose2d` over one spatial axis."""

    mnemonic = "conv_transpose1d"
    axis_count = 1


class ConvTranspose2d(TransposedConvolution):
    """The sum of a copy of the IOHW filters `weight` for each pixel of the NCHW images `x`.

    Each copy is scaled by its pixel. The copies lie `stride` apart, and their taps `dilation`
    apart. `before` and `after` are cut off the sum, and a negative one adds zeros to it. The
    channels form `groups` groups that do not mix.
    """

    mnemonic = "conv_transpose2d"
    axis_count = 2


class ConvTranspose3d(TransposedConvolution):
    """`ConvTranspose2d` over three spatial axes."""

    mnemonic = "conv_transpose3d"
    axis_count = 3


#: The class of each op, by its number of spatial axes.
TRANSPOSED_CONVOLUTIONS = {
    op.axis_count: op for op in (ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}

"""Convolution and pooling over one to three spatial axes, as sliding windows and then a fold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape
from stagec.ir.op import Batching, Category, Composite
from stagec.ir.ops.indexing import Pad
from stagec.ir.ops.terms import Term
from stagec.ir.ops.views import Permute, Windows, window_count
from stagec.ir.rules import Rules, check_lengths, check_rank, float_dtype, number_dtype
from stagec.ir.types import TensorType

#: What messages call the spatial axes, by their number.
AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
#: Fewer channels than this make too short a run of memory.
_FEW_CHANNELS = 8


def to_channels_last(rank: int) -> Permute:
    """Moves the channels of a tensor of `rank` axes from the second place to the last."""
    return Permute((0, *range(2, rank), 1))


def to_channels_first(rank: int) -> Permute:
    """The inverse of `to_channels_last`."""
    return Permute((0, rank - 1, *range(1, rank - 1)))


class Sliding(Composite):
    """An op that slides a window over the spatial axes of `[batch, channels, *spatial]` images.

    The window moves by `stride`, and its elements are `dilation` apart. The images are padded by
    `before` and `after`. Each of these has an entry for each spatial axis.
    """

    batching = Batching.IMAGES
    #: The number of spatial axes.
    axis_count: ClassVar[int]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        ones, zeros = (1,) * cls.axis_count, (0,) * cls.axis_count
        return {"stride": ones, "dilation": ones, "before": zeros, "after": zeros}

    def check_axes(self, x: TensorType, window: tuple[int, ...]) -> None:
        """Demands the op's number of spatial axes of `x`, the `window` and the attributes."""
        count = self.axis_count
        check_rank(x, count + 2, f"the input ([batch, channels, {AXIS_NAMES[count]}])")
        check_lengths(count, window=window, stride=self.stride, dilation=self.dilation)
        check_lengths(count, before=self.before, after=self.after)

    def positions(self, rules: Rules, x: TensorType, window: tuple[int, ...]) -> Shape:
        """The spatial sizes of the output."""
        self.check_axes(x, window)
        pad = Pad((0, 0, *self.before), (0, 0, *self.after))
        padded = pad.infer(rules, x, TensorType(x.dtype, ())).shape[2:]
        axes = zip(padded, window, self.stride, self.dilation, strict=True)
        return tuple(window_count(rules, *axis) for axis in axes)

    def padded(self, images: Term, fill: float) -> Term:
        """Channels-last `images` with their padding."""
        return images.apply(Pad((0, *self.before, 0), (0, *self.after, 0)), images.like(fill))

    def windows(self, x: Term, window: tuple[int, ...], fill: float) -> Term:
        """The windows of `x`, as `[batch, *positions, channels, *window]`."""
        return self.slide(self.padded(x.apply(to_channels_last(x.rank)), fill), window)

    def slide(self, padded: Term, window: tuple[int, ...]) -> Term:
        """The same for images that are `padded` and channels-last already."""
        axes = tuple(range(1, padded.rank - 1))
        return padded.apply(Windows(axes, window, self.stride, self.dilation))


class Filtering(Sliding):
    """An op that multiplies each window of the images `x` with the filters `weight`.

    The filters are `[out, in / groups, *window]`. The channels form `groups` separate groups.
    """

    category = Category.CONTRACTION
    groups: int = 1

    def output_shape(self, rules: Rules, x: TensorType, weight: TensorType) -> Shape:
        names = AXIS_NAMES[self.axis_count]
        check_rank(weight, self.axis_count + 2, f"the weight ([out, in / groups, {names}])")
        if not weight.is_static:
            raise ShapeError("the weight needs fixed sizes")
        filters, depth, *window = map(int, weight.shape)
        if self.groups < 1 or filters % self.groups:
            raise InvalidValueError(f"{filters} filters do not split into {self.groups} groups")
        positions = self.positions(rules, x, tuple(window))
        rules.equal(x.shape[1], depth * self.groups, "the input's channels do not fit the weight")
        return x.shape[0], filters, *positions

    def as_images(self, product: Term, image: Shape) -> Term:
        """`[groups, pixels, filters / groups]` as the output. `image` is `[batch, *positions]`."""
        y = product.permute(1, 0, 2).reshape(*image, dims.multiply(self.groups, product.shape[2]))
        return y.apply(to_channels_first(y.rank))


class Convolution(Filtering):
    """The cross-correlation of the images `x` with the filters `weight`."""

    def infer(self, rules: Rules, x: TensorType, weight: TensorType) -> TensorType:
        shape = self.output_shape(rules, x, weight)
        return TensorType(float_dtype(x, weight), shape)

    def decompose(self, x: Term, weight: Term) -> Term:
        filters, depth, *window = map(int, weight.shape)
        if depth * self.groups < _FEW_CHANNELS:
            # A CPU stores the padded images, whose rows are then the runs that it reads.
            padded = x.apply(Pad((0, 0, *self.before), (0, 0, *self.after)), x.like(0))
            patches = self.slide(padded.apply(to_channels_last(x.rank)), tuple(window))
        else:
            patches = self.windows(x, tuple(window), 0)
        image = patches.shape[: x.rank - 1]
        if depth == 1 and filters == self.groups:  # Depthwise: each channel has its own filter.
            products = patches.widen() * weight.reshape(filters, *window).widen()
            y = products.reduce("sum", *range(x.rank, patches.rank)).reshape(*image, filters)
            return y.cast(x.dtype).apply(to_channels_first(x.rank))
        # A matmul with one row for each pixel, which is never stored. Its terms run along the
        # channels, unless those are few and the window is wider, as in a photograph.
        taps = range(2, x.rank)
        order = (*taps, 1) if depth >= min(window[-1], _FEW_CHANNELS) else (1, *taps)
        pixels, terms = dims.product(image), depth * math.prod(window)
        grouped = patches.reshape(*image, self.groups, depth, *window)
        group = len(image)
        rows = grouped.permute(group, *range(group), *(group + axis for axis in order))
        columns = weight.permute(0, *order).reshape(self.groups, filters // self.groups, terms)
        return self.as_images(rows.reshape(self.groups, pixels, terms) @ columns.transpose(), image)


class Conv1d(Convolution):
    """`Conv2d` over one spatial axis."""

    mnemonic = "conv1d"
    axis_count = 1


class Conv2d(Convolution):
    """The cross-correlation of the NCHW images `x` with the OIHW filters `weight`.

    The channels form `groups` groups that do not mix. `stride`, `dilation`, and the padding
    `before` and `after` each have an entry for the height and one for the width.
    """

    mnemonic = "conv2d"
    axis_count = 2


class Conv3d(Convolution):
    """`Conv2d` over three spatial axes."""

    mnemonic = "conv3d"
    axis_count = 3


class Pool(Sliding):
    """The "max" or the "sum" of each `window` of the images `x`, as `reducer` says."""

    category = Category.REDUCTION
    reducer: Literal["max", "sum"]
    window: tuple[int, ...]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults(shape, given) | {"stride": given.get("window", ())}

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        number_dtype(x)
        return TensorType(x.dtype, (*x.shape[:2], *self.positions(rules, x, self.window)))

    def decompose(self, x: Term) -> Term:
        patches = self.windows(x, self.window, x.dtype.lowest if self.reducer == "max" else 0)
        pooled = patches.reduce(self.reducer, *range(x.rank, patches.rank))
        return pooled.reshape(*patches.shape[: x.rank]).apply(to_channels_first(x.rank))


class Pool1d(Pool):
    """`Pool2d` over one spatial axis."""

    mnemonic = "pool1d"
    axis_count = 1


class Pool2d(Pool):
    """The "max" or the "sum" of each `window` of the NCHW images `x`, as `reducer` says.

    `stride`, `dilation`, `before` and `after` are those of `Conv2d`. Padding never wins a maximum,
    and adds nothing to a sum.
    """

    mnemonic = "pool2d"
    axis_count = 2


class Pool3d(Pool):
    """`Pool2d` over three spatial axes."""

    mnemonic = "pool3d"
    axis_count = 3


#: The class of each op, by its number of spatial axes.
CONVOLUTIONS = {op.axis_count: op for op in (Conv1d, Conv2d, Conv3d)}
POOLS = {op.axis_count: op for op in (Pool1d, Pool2d, Pool3d)}

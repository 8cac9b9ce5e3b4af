"""Convolution and pooling over NCHW images, as sliding windows followed by a fold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape
from stagec.ir.op import Batching, Category, Composite
from stagec.ir.ops.indexing import Pad
from stagec.ir.ops.terms import Term
from stagec.ir.ops.views import Permute, Windows, window_count
from stagec.ir.rules import Rules, check_lengths, check_rank, float_dtype, number_dtype
from stagec.ir.types import TensorType

TO_CHANNELS_LAST = Permute((0, 2, 3, 1))
TO_CHANNELS_FIRST = Permute((0, 3, 1, 2))


class Sliding(Composite):
    """An op that slides a window over the last two axes of NCHW images.

    The window moves by `stride`, and its elements are `dilation` apart. The images are padded by
    `before` and `after`. Each of these has an entry for the height and one for the width.
    """

    batching = Batching.IMAGES
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"stride": (1, 1), "dilation": (1, 1), "before": (0, 0), "after": (0, 0)}

    def positions(self, rules: Rules, x: TensorType, window: tuple[int, ...]) -> Shape:
        """The height and width of the output."""
        check_rank(x, 4, "the input ([batch, channels, height, width])")
        check_lengths(2, window=window, stride=self.stride, dilation=self.dilation)
        pad = Pad((0, 0, *self.before), (0, 0, *self.after))
        padded = pad.infer(rules, x, TensorType(x.dtype, ())).shape[2:]
        axes = zip(padded, window, self.stride, self.dilation, strict=True)
        return tuple(window_count(rules, *axis) for axis in axes)

    def padded(self, images: Term, fill: float) -> Term:
        """Channels-last `images` with their padding."""
        return images.apply(Pad((0, *self.before, 0), (0, *self.after, 0)), images.like(fill))

    def windows(self, x: Term, window: tuple[int, ...], fill: float) -> Term:
        """The windows of `x`, as `[batch, height, width, channels, *window]`."""
        padded = self.padded(x.apply(TO_CHANNELS_LAST), fill)
        return padded.apply(Windows((1, 2), window, self.stride, self.dilation))


class Conv2d(Sliding):
    """The cross-correlation of the NCHW images `x` with the OIHW filters `weight`.

    The channels form `groups` groups that do not mix. `stride`, `dilation`, and the padding
    `before` and `after` each have an entry for the height and one for the width.
    """

    mnemonic = "conv2d"
    category = Category.CONTRACTION
    groups: int = 1

    def infer(self, rules: Rules, x: TensorType, weight: TensorType) -> TensorType:
        check_rank(weight, 4, "the weight ([out, in / groups, height, width])")
        if not weight.is_static:
            raise ShapeError("the weight needs fixed sizes")
        filters, depth, *window = map(int, weight.shape)
        if self.groups < 1 or filters % self.groups:
            raise InvalidValueError(f"{filters} filters do not split into {self.groups} groups")
        positions = self.positions(rules, x, tuple(window))
        rules.equal(x.shape[1], depth * self.groups, "the input's channels do not fit the weight")
        return TensorType(float_dtype(x, weight), (x.shape[0], filters, *positions))

    def decompose(self, x: Term, weight: Term) -> Term:
        filters, depth, *window = map(int, weight.shape)
        patches = self.windows(x, tuple(window), 0)
        image = patches.shape[:3]
        if depth == 1 and filters == self.groups:  # Depthwise: each channel has its own filter.
            taps = weight.reshape(filters, *window).widen()
            y = (patches.widen() * taps).reduce("sum", 4, 5).reshape(*image, filters).cast(x.dtype)
            return y.apply(TO_CHANNELS_FIRST)
        # A matmul with one row for each pixel, which is never stored. Its terms run along the
        # channels, unless those are fewer than the columns of the window, as in a photograph.
        order = (2, 3, 1) if depth >= window[1] else (1, 2, 3)
        pixels, terms = dims.product(image), depth * window[0] * window[1]
        grouped = patches.reshape(*image, self.groups, depth, *window)
        rows = grouped.permute(3, 0, 1, 2, *(3 + axis for axis in order))
        columns = weight.permute(0, *order).reshape(self.groups, filters // self.groups, terms)
        y = rows.reshape(self.groups, pixels, terms) @ columns.transpose()
        return y.permute(1, 0, 2).reshape(*image, filters).apply(TO_CHANNELS_FIRST)


class Pool2d(Sliding):
    """The "max" or the "sum" of each `window` of the NCHW images `x`, as `reducer` says.

    `stride`, `dilation`, `before` and `after` are those of `Conv2d`. Padding never wins a maximum,
    and adds nothing to a sum.
    """

    mnemonic = "pool2d"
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
        pooled = patches.reduce(self.reducer, 4, 5).reshape(*patches.shape[:4])
        return pooled.apply(TO_CHANNELS_FIRST)

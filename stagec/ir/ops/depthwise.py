"""The internal op for convolutions whose groups are too narrow to be matmuls."""

from __future__ import annotations

import numpy as np

from stagec.errors import ShapeError
from stagec.ir.dims import Shape
from stagec.ir.dtypes import Array
from stagec.ir.op import Category, Op
from stagec.ir.ops.convolution import CONVOLUTIONS
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType


class DepthwiseConv(Op):
    """A convolution of the channels-last images `x`, each filter of which reads a few channels.

    `taps` is `[*window, channels / groups, filters]`. The attributes are those of `Conv2d`, for
    one to three spatial axes. The result of 16-bit operands is float32.
    """

    mnemonic = "depthwise_conv"
    category = Category.CONTRACTION
    is_internal = True
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int

    def infer(self, rules: Rules, x: TensorType, taps: TensorType) -> TensorType:
        if x.rank - 2 not in CONVOLUTIONS or taps.rank != x.rank:
            raise ShapeError("the input and the taps need the same one to three spatial axes")
        (batch, *spatial, channels), (*window, depth, filters) = x.shape, taps.shape
        batch, _, *positions = (
            CONVOLUTIONS[len(window)](**self.attributes)
            .infer(
                rules,
                TensorType(x.dtype, (batch, channels, *spatial)),
                TensorType(taps.dtype, (filters, depth, *window)),
            )
            .shape
        )
        return TensorType(x.dtype.widened, (batch, *positions, filters))

    def evaluate(self, x: Array, taps: Array) -> Array:
        *window, _, filters = taps.shape
        widths = [(int(a), int(b)) for a, b in zip(self.before, self.after, strict=True)]
        padded = np.pad(x.astype(np.float64), [(0, 0), *widths, (0, 0)])
        spans = [(size - 1) * step + 1 for size, step in zip(window, self.dilation, strict=True)]
        axes = tuple(range(1, x.ndim - 1))
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
        steps = 1, *self.stride, 1, *self.dilation
        windows = windows[tuple(slice(None, None, step) for step in steps)]
        image, terms = windows.shape[: x.ndim - 1], taps.size // filters
        rows = windows.reshape(*image, self.groups, terms)
        columns = np.moveaxis(taps, -2, 0).reshape(terms, self.groups, -1).astype(np.float64)
        sums = np.einsum("...gt,tgf->...gf", rows, columns).reshape(*image, filters)
        return np.asarray(sums, np.promote_types(x.dtype, np.float32))

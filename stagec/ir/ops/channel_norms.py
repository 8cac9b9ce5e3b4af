"""Group and instance norms, and the internal ops in which a CPU computes them."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.op import Batching, Category, Composite, Op
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_rank, float_dtype
from stagec.ir.types import TensorType


class ChannelNorm(Composite):
    """Normalizes groups of adjacent channels in each example of `x`: `[batch, channels, ...]`.

    `eps` is added to the variance. A `weight` and a `bias` may follow, with an entry per channel.
    """

    category = Category.REDUCTION
    batching = Batching.IMAGES
    keeps_type = True
    operand_defaults: ClassVar = {1: 1}

    eps: float = 1e-5

    def grouping(self, channels: Size) -> tuple[Size, Size]:
        """The number of groups, and the channels in each."""
        raise NotImplementedError

    def infer(
        self,
        rules: Rules,
        x: TensorType,
        weight: TensorType | None = None,
        bias: TensorType | None = None,
    ) -> TensorType:
        if x.rank < 2:
            raise ShapeError(f"the input needs the axes [batch, channels, ...], not {x}")
        float_dtype(x)
        channels = x.shape[1]
        groups, members = self.grouping(channels)
        rules.equal(groups * members, channels, f"the channels do not split into {groups} groups")
        for role, operand in (("weight", weight), ("bias", bias)):
            if operand is not None:
                float_dtype(x, operand)
                reason = f"the {role} needs one number for each channel"
                rules.broadcasts_to(operand.shape, (channels,), reason)
        return x

    def decompose(self, x: Term, *affine: Term) -> Term:
        batch, channels, *image = x.shape
        y = x.widen().reshape(batch, *self.grouping(channels), *image)
        axes = range(2, y.rank)
        y = y - y.mean(*axes)
        y = y * ((y * y).mean(*axes) + self.eps).map("rsqrt")
        return self.weighted(y.reshape(*x.shape), *affine).cast(x.dtype)

    @staticmethod
    def weighted(y: Term, weight: Term | None = None, bias: Term | None = None) -> Term:
        """The normalized `y`, which is widened, times `weight` plus `bias`."""

        def per_channel(values: Term) -> Term:
            return values.widen().reshape(*values.shape, *[1] * (y.rank - 2))

        y = y if weight is None else y * per_channel(weight)
        return y if bias is None else y + per_channel(bias)


class GroupNorm(ChannelNorm):
    """Scales each of `groups` groups of channels to a mean of 0 and a variance of 1.

    `x` is `[batch, channels, ...]`, and each example has its own statistics. `eps` is added to the
    variance. A weight and then a bias may follow `x`, with an entry for each channel.
    """

    mnemonic = "group_norm"
    groups: int = 1

    def grouping(self, channels: Size) -> tuple[Size, Size]:
        if self.groups < 1:
            raise InvalidValueError(f"the number of groups must be positive, not {self.groups}")
        return self.groups, channels // self.groups


class InstanceNorm(ChannelNorm):
    """A `GroupNorm` in which each channel is a group."""

    mnemonic = "instance_norm"

    def grouping(self, channels: Size) -> tuple[Size, Size]:
        return channels, 1


class Moments(Op):
    """The float64 sums of `x` and of its squares, over each `block` of pixels.

    `x` is `[batch, pixels, channels]`, and the output is `[batch, blocks, 2, channels]`.
    """

    mnemonic = "moments"
    is_sequential = True
    category = Category.REDUCTION
    is_internal = True
    block: Size

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_rank(x, 3, "the input ([batch, pixels, channels])")
        float_dtype(x)
        if dims.bounds(self.block)[0] < 1:
            raise ShapeError("the blocks must not be empty")
        batch, pixels, channels = x.shape
        return TensorType(DType.float64, (batch, dims.ceil_divide(pixels, self.block), 2, channels))

    def evaluate(self, x: Array) -> Array:
        wide, starts = x.astype(np.float64), np.arange(0, x.shape[1], int(self.block))
        with np.errstate(all="ignore"):
            return np.add.reduceat(np.stack([wide, wide * wide], 2), starts, 1)

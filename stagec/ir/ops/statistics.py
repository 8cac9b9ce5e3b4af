"""Composite ops over an axis: means, softmax, norms and the positions of extremes."""

from __future__ import annotations

from typing import ClassVar, Literal

from stagec.errors import InvalidTypeError
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.op import Batching, Category, Composite
from stagec.ir.ops.reductions import Extremum, Reduce, Reduction
from stagec.ir.ops.sources import Iota
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_axes, float_dtype
from stagec.ir.types import TensorType


class Mean(Reduction, Composite):
    """The mean of the float `x` over `axes`, which stay with size 1."""

    mnemonic = "mean"
    axes: tuple[int, ...]

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        float_dtype(x)
        return Reduce("sum", self.axes).infer(rules, x)

    def decompose(self, x: Term) -> Term:
        return x.widen().mean(*self.axes).cast(x.dtype)


class ArgExtremum(Composite):
    """The int64 position of the first "max" or "min" of `x` along `axis`, as `reducer` says.

    The first NaN wins, if there is one. The axis stays with size 1, and must not be empty.
    """

    mnemonic = "arg_extremum"
    category = Category.REDUCTION
    batching = Batching.NAMED_AXES
    reducer: Literal["max", "min"]
    axis: int

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(DType.int64, Extremum(self.reducer, (self.axis,)).infer(rules, x).shape)

    def decompose(self, x: Term) -> Term:
        found = x.map("equal", x.reduce(self.reducer, self.axis))
        if x.dtype.is_float:
            found = found | x.map("isnan")
        length, later_axes = x.shape[self.axis], x.rank - 1 - self.axis
        # A vector holds twice as many positions of 32 bits, and every CPU can find their minimum.
        dtype = DType.int32 if dims.bounds(length)[1] <= DType.int32.highest else DType.int64
        positions = x.make(Iota(length)).cast(dtype).reshape(length, *[1] * later_axes)
        return positions.where(found, dtype.highest).reduce("min", self.axis).cast(DType.int64)


class Softmax(Composite):
    """`exp(x)` divided by its sum along `axis`."""

    mnemonic = "softmax"
    category = Category.REDUCTION
    batching = Batching.NAMED_AXES
    keeps_type = True
    promotes = True
    axis: int = -1

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_axes([self.axis], x.rank)
        float_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        wide = x.widen()
        powers = (wide - wide.reduce("max", self.axis)).map("exp")
        return (powers * (1 / powers.reduce("sum", self.axis))).cast(x.dtype)


class LogSoftmax(Softmax):
    """The logarithm of the softmax of `x` along `axis`."""

    mnemonic = "log_softmax"

    def decompose(self, x: Term) -> Term:
        wide = x.widen()
        shifted = wide - wide.reduce("max", self.axis)
        # The peak's own 1 stays out of the sum, where it would swallow the small terms.
        is_peak = shifted.map("equal", 0)
        others = shifted.like(0).where(is_peak, shifted.map("exp")).reduce("sum", self.axis)
        ties = is_peak.cast(wide.dtype).reduce("sum", self.axis) - 1
        return (shifted - (others + ties).map("log1p")).cast(x.dtype)


class Norm(Composite):
    """Normalizes the last `axis_count` axes of `x`, then applies a `weight` and a `bias`, if given.

    `eps` is added to the variance. The weight and the bias broadcast to `x`.
    """

    category = Category.REDUCTION
    batching = Batching.LAST_AXES
    keeps_type = True
    eps: float = 1e-5
    axis_count: int = 1

    def infer(
        self,
        rules: Rules,
        x: TensorType,
        weight: TensorType | None = None,
        bias: TensorType | None = None,
    ) -> TensorType:
        if not 1 <= self.axis_count <= x.rank:
            raise InvalidTypeError(f"{self.axis_count} axes cannot be normalized at rank {x.rank}")
        float_dtype(x)
        for role, operand in (("weight", weight), ("bias", bias)):
            if operand is not None:
                float_dtype(x, operand)
                rules.broadcasts_to(operand.shape, x.shape, f"the {role} does not fit the input")
        return x

    def decompose(self, x: Term, weight: Term | None = None, bias: Term | None = None) -> Term:
        axes = range(-self.axis_count, 0)
        y = self.center(x.widen(), axes)
        y = y * ((y * y).mean(*axes) + self.eps).map("rsqrt")
        y = y if weight is None else y * weight.widen()
        return (y if bias is None else y + bias.widen()).cast(x.dtype)

    def center(self, x: Term, axes: range) -> Term:
        """`x` with its mean removed, for the norms that do so."""
        return x


class LayerNorm(Norm):
    """Scales the last `axis_count` axes of `x` to a mean of 0 and a variance of 1.

    `eps` is added to the variance. A weight and then a bias may follow `x`, and broadcast to it.
    """

    mnemonic = "layer_norm"
    operand_defaults: ClassVar = {1: 1}

    def center(self, x: Term, axes: range) -> Term:
        return x - x.mean(*axes)


class RmsNorm(Norm):
    """Scales the last `axis_count` axes of `x` to a mean square of 1.

    `eps` is added to the mean square. A weight and then a bias may follow `x`, and broadcast to it.
    """

    mnemonic = "rms_norm"
    max_operands = 2  # `F.rms_norm` takes no bias.
    eps: float = 1e-6

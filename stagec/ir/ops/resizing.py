"""Resizing, as gathers by small tables that say which elements each result mixes, and how."""

from __future__ import annotations

from stagec.ir.indices import replace_axis
from stagec.ir.op import Batching
from stagec.ir.ops.mixing import resampled
from stagec.ir.ops.samplers import CroppingSampler, Resampling, ResizedAxis, Sampler, ScalingSampler
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, float_dtype
from stagec.ir.types import TensorType

#: Up to this whole factor, the roundings of float32 never pick another nearest element.
_MOST_REPEATS = 16
_REPEATING = {
    "asymmetric": ("floor", "ceil_if_shrinking"),
    "tf_half_pixel_for_nn": ("floor",),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


class Resize(Resampling):
    """`x` with `sizes[i]` elements along `axes[i]`, which are sampled at even steps.

    `mode` is "nearest", "linear", "cubic", or "area", which is an adaptive average pool. `scales`
    has the factor of each axis, or is empty if the ratios of the sizes are the factors.
    `coordinates`, `rounding`, `cubic_coefficient`, `antialias` and `excludes_outside` are the
    attributes of ONNX's `Resize`. `convention` says whose arithmetic finds the positions, "onnx"
    or "pytorch": their roundings differ, and so does what they do if a scale changes no size.
    """

    mnemonic = "resize"
    batching = Batching.NAMED_AXES

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return self.resized_type(x)

    def repeats(self, axis: ResizedAxis) -> int | None:
        """How often each element of `axis` is repeated, if the op does no more to it than that."""
        count = axis.new // axis.old if axis.old != 0 else 0
        is_whole = isinstance(count, int) and axis.new == count * axis.old
        picks_evenly = self.rounding in _REPEATING.get(self.coordinates, ())
        if self.mode == "nearest" and picks_evenly and is_whole and axis.scale in (None, count):
            return int(count) if 1 <= int(count) <= _MOST_REPEATS else None
        return None

    def decompose(self, x: Term) -> Term:
        axes = self.resized_axes(x.shape)
        y = resampled(x, [Sampler(self, x, a).taps() for a in axes if self.repeats(a) is None])
        for axis in axes:
            y = _repeated(y, axis.number, self.repeats(axis) or 1)
        return y


class ResizeBy(Resampling):
    """A `Resize` whose scales are the operand `factors`, which has one for each of `axes`.

    Each of `sizes` is the old size times its factor, rounded down or to the nearest.
    """

    mnemonic = "resize_by"

    def infer(self, rules: Rules, x: TensorType, factors: TensorType) -> TensorType:
        float_dtype(factors)
        rules.same_shape(factors.shape, (len(self.axes),), "the factors do not fit the axes")
        return self.resized_type(x)

    def decompose(self, x: Term, factors: Term) -> Term:
        axes = self.resized_axes(x.shape)
        return resampled(x, [ScalingSampler(self, x, axis, factors).taps() for axis in axes])


class CropAndResize(Resampling):
    """A `Resize` of the part of `x` that `region` marks. A sample outside `x` is `fill`.

    `region` has a row of starts and a row of ends, with a column for each of `axes`, in which 0 is
    the first element and 1 the last. It takes the place of `coordinates`.
    """

    mnemonic = "crop_and_resize"
    fill: float = 0.0

    def infer(self, rules: Rules, x: TensorType, region: TensorType) -> TensorType:
        float_dtype(region)
        rules.same_shape(region.shape, (2, len(self.axes)), "the region does not fit the axes")
        return self.resized_type(x)

    def decompose(self, x: Term, region: Term) -> Term:
        samplers = [CroppingSampler(self, x, axis, region) for axis in self.resized_axes(x.shape)]
        y = resampled(x, [sampler.taps() for sampler in samplers])
        for sampler in samplers:
            y = y.like(self.fill).where(sampler.is_outside(), y)
        return y


def _repeated(x: Term, axis: int, count: int) -> Term:
    size = x.shape[axis]
    column = x.reshape(*replace_axis(x.shape, axis, size, 1))
    copies = column.broadcast(*replace_axis(x.shape, axis, size, count))
    return copies.reshape(*replace_axis(x.shape, axis, size * count)) if count > 1 else x

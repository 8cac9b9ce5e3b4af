"""Where a resize samples one axis: the tables of the taps' places and of their weights."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.op import Category, Composite
from stagec.ir.ops.sources import Constant, Iota
from stagec.ir.ops.taps import Stored, cubic_weight, index_into, tap_of
from stagec.ir.ops.terms import Term
from stagec.ir.rules import check_axes, check_lengths, float_dtype
from stagec.ir.types import TensorType

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding: TypeAlias = Literal[
    "round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "ceil_if_shrinking"
]

#: A position that lies this close to a half counts as one, as in ONNX Runtime.
_TIE = 1e-6
#: A table of fixed sizes is a constant if it has at most this many entries.
_LARGEST_CONSTANT_TABLE = 1 << 15


class ResizedAxis(NamedTuple):
    """One axis goes from `old` to `new` elements. Without a `scale`, their ratio is the scale."""

    number: int
    old: Size
    new: Size
    scale: float | None

    @property
    def may_grow(self) -> bool:
        return dims.bounds(self.new - self.old)[1] > 0 if self.scale is None else self.scale > 1


class Resampling(Composite):
    """An op that samples axes at even steps. `Resize` explains the attributes."""

    category = Category.LAYOUT
    axes: tuple[int, ...]
    sizes: Shape
    scales: tuple[float, ...] = ()
    mode: Literal["nearest", "linear", "cubic", "area"] = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    convention: Literal["onnx", "pytorch"] = "onnx"

    def resized_type(self, x: TensorType) -> TensorType:
        """The type of the output."""
        check_axes(self.axes, x.rank)
        check_lengths(len(self.axes), sizes=self.sizes, scales=self.scales or self.axes)
        if not all(0 < scale < math.inf for scale in self.scales):
            raise InvalidValueError(f"the scales must be positive and finite, not {self.scales}")
        if self.mode != "nearest":
            float_dtype(x)
        shape = x.shape
        for number, old, new, _ in self.resized_axes(x.shape):
            if old == 0 and new != 0:
                raise ShapeError(f"axis {number} is empty, so it cannot get {new} elements")
            shape = replace_axis(shape, number, new)
        return TensorType(x.dtype, shape)

    def resized_axes(self, shape: Shape) -> list[ResizedAxis]:
        """What becomes of each of `axes` of a tensor of `shape`, from the first axis on."""
        columns = zip(self.axes, self.sizes, self.scales or [None] * len(self.axes), strict=True)
        return [ResizedAxis(a, shape[a], new, scale) for a, new, scale in sorted(columns)]


class Taps(NamedTuple):
    """Tables of `[taps, samples]` for one axis. A single tap has no `weights`."""

    axis: ResizedAxis
    indices: Term
    weights: Term | None
    #: Whether a weight may be zero. Such a tap must add nothing, even if its element is infinite.
    has_idle_taps: bool = True

    @property
    def per_sample(self) -> Size:
        return self.indices.shape[0]


class Sampler:
    """Makes the tables with which `op` samples one `axis` of `x`."""

    def __init__(self, op: Resampling, x: Term, axis: ResizedAxis) -> None:
        self.op, self.x, self.axis = op, x, axis
        is_double = x.dtype is DType.float64 and op.mode != "nearest"
        self.dtype = DType.float64 if is_double else DType.float32
        zero = x.make(Constant.scalar(0, self.dtype))
        self.old, self.new = zero.like(axis.old), zero.like(axis.new)

    def taps(self) -> Taps:
        match self.op.mode:
            case "nearest":
                return self._tables(self._nearest(), None)
            case "area":
                return self._tables(*self._window())
            case "linear" if not self.op.antialias and not self.op.excludes_outside:
                return self._tables(*self._neighbors())._replace(has_idle_taps=False)
        return self._tables(*self._filter())

    def positions(self, at: Term) -> Term:
        """Where in the input the elements `at` of the output lie."""
        op = self.op
        positions = self._as_onnx(at) if op.convention == "onnx" else self._as_pytorch(at)
        # A scale that changes no size copies. ONNX Runtime asks that of all axes at once.
        if op.convention == "pytorch" and op.mode != "linear" and not op.antialias:
            return positions
        by_all = op.convention == "onnx" and not op.antialias
        axes = op.resized_axes(self.x.shape) if by_all else [self.axis]
        change = sum((axis.new - axis.old) * (axis.new - axis.old) for axis in axes)
        if dims.bounds(change)[0] > 0:
            return positions
        return positions.where(at.like(change) > 0, at)

    def _as_onnx(self, at: Term) -> Term:
        """The steps, and their order, are those that runtimes take.

        A scale of 1/3 is stored a little too large, and only float32's rounding takes 1 back to 3.
        """
        old, new, scale = self.old, self.new, self._scale()
        match self.op.coordinates:
            case "half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                offset = (old / 2 * (1 - new / (old * scale))).cast(DType.float64)
                exact = (at.cast(DType.float64) + 0.5) / scale.cast(DType.float64)
                return (offset + exact - 0.5).cast(self.dtype)
            case "pytorch_half_pixel":
                return ((at + 0.5) / scale - 0.5).where(new > 1, 0)
            case "align_corners":
                return (at * (old - 1) / (new - 1)).where(new > 1, 0)
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale

    def _as_pytorch(self, at: Term) -> Term:
        """PyTorch multiplies by a rounded step. With `antialias`, it always samples at centers."""
        match self.op.coordinates:
            case "asymmetric" | "align_corners" if not self.op.antialias:
                return at * self._step()
            case "tf_half_pixel_for_nn":
                return (at + 0.5) * self._step()
        return (at + 0.5) * self._step() - 0.5

    def _scale(self) -> Term:
        scale = self.axis.scale
        return self.new / self.old if scale is None else self.old.like(scale)

    def _step(self) -> Term:
        """How many elements of the input lie between two samples."""
        old, new, scale = self.old, self.new, self.axis.scale
        if self._steps_by_corners:
            return ((old - 1) / (new - 1)).where(new > 1, 0)
        return old / new if scale is None else old.like(1 / scale)

    @property
    def _steps_by_corners(self) -> bool:
        return (self.op.convention, self.op.coordinates) == ("pytorch", "align_corners")

    def _counters(self, taps: Size) -> tuple[Term, Term]:
        """The numbers of the tap and of the sample, for each entry of a table.

        Where they are constants, all that follows from them folds into one.
        """
        samples, make = self.axis.new, self.x.make
        is_fixed = isinstance(taps, int) and isinstance(samples, int)
        if is_fixed and 0 < int(taps * samples) <= _LARGEST_CONSTANT_TABLE:
            tap, sample = np.indices((int(taps), int(samples)), np.int64)
            return make(Constant.of(tap)), make(Constant.of(sample))
        return make(Iota(taps)).reshape(taps, 1), make(Iota(samples)).reshape(1, samples)

    def _taps_and_positions(self, taps: Size) -> tuple[Term, Term]:
        tap, sample = self._counters(taps)
        return tap.cast(self.dtype), self.positions(sample.cast(self.dtype))

    def _nearest(self) -> Term:
        _, at = self._taps_and_positions(1)
        below, above = at.map("floor"), at.map("ceil")
        match self.op.rounding:
            case "round_prefer_floor":
                return below.where(at - below <= 0.5 + _TIE, above)
            case "round_prefer_ceil":
                return below.where(at - below < 0.5 - _TIE, above)
            case "ceil_if_shrinking":
                return above.where(self._scale() < 1, below)
        return below if self.op.rounding == "floor" else above

    def _neighbors(self) -> tuple[Term, Term]:
        """The elements on both sides. A sample that hits an element takes half of it twice."""
        tap, at = self._taps_and_positions(2)
        below, above = at.map("floor"), at.map("ceil")
        places = below.where(tap < 1, above)
        return places, (1 - abs(places - at)).where(below < above, 0.5)

    def _filter(self) -> tuple[Term, Term]:
        """With `antialias`, the filter is as much wider as the axis shrinks."""
        op, radius = self.op, 2 if self.op.mode == "cubic" else 1
        reach = self._widened(radius) if op.antialias else radius
        tap, at = self._taps_and_positions(2 * reach)
        places = at.map("floor") + (tap + (1 - reach))
        distances = abs(places - at)
        if op.antialias:
            distances = distances / self._step().map("maximum", 1)
        if op.mode == "cubic":
            weights = cubic_weight(distances, op.cubic_coefficient)
        else:
            weights = (1 - distances).map("maximum", 0)
        if op.excludes_outside:
            weights = weights.where((places >= 0) & (places < self.old), 0)
        if op.excludes_outside or op.antialias:
            weights = weights / weights.reduce("sum", 0)
        return places, weights

    def _widened(self, radius: int) -> Size:
        """`radius` times the step, rounded up, but no less than `radius`."""
        _, old, new, scale = self.axis
        if self._steps_by_corners:
            old, new = dims.maximum(old - 1, 0), new - 1
        elif scale is not None:
            new, old = Fraction(scale).as_integer_ratio()
        return dims.maximum(dims.ceil_divide(radius * old, dims.maximum(new, 1)), radius)

    def _window(self) -> tuple[Term, Term]:
        """The elements that a sample's share of the axis touches, with equal weights."""
        old, new = self.axis.old, dims.maximum(self.axis.new, 1)
        tap, sample = self._counters(dims.ceil_divide(old, new) + dims.minimum(old % new, 1))
        first = (sample * old).map("floor_divide", new)
        count = ((sample + 1) * old + (new - 1)).map("floor_divide", new) - first
        return first + tap, (1 / count.cast(self.dtype)).where(tap < count, 0)

    def _tables(self, places: Term, weights: Term | None) -> Taps:
        # An unsigned index spares the kernel the test for one that counts from the end.
        indices = index_into(places, self.axis.old).cast(DType.uint64).apply(Stored())
        return Taps(self.axis, indices, weights and weights.apply(Stored()))


class ScalingSampler(Sampler):
    """Samples an axis by its entry of `factors`."""

    def __init__(self, op: Resampling, x: Term, axis: ResizedAxis, factors: Term) -> None:
        super().__init__(op, x, axis)
        self.factor = tap_of(factors, op.axes.index(axis.number)).cast(self.dtype)

    def _scale(self) -> Term:
        return self.factor

    def _step(self) -> Term:
        return 1 / self.factor

    def _widened(self, radius: int) -> Size:
        """The factor is at least the ratio of the sizes, unless the new one was rounded up."""
        _, old, new, _ = self.axis
        return dims.maximum(
            dims.ceil_divide(2 * radius * old, dims.maximum(2 * new - 1, 1)), radius
        )


class CroppingSampler(Sampler):
    """Samples the stretch of an axis that a column of `region` marks."""

    def __init__(self, op: Resampling, x: Term, axis: ResizedAxis, region: Term) -> None:
        super().__init__(op, x, axis)
        column = tap_of(region.transpose(), op.axes.index(axis.number)).cast(self.dtype)
        self.start, self.end = tap_of(column, 0), tap_of(column, 1)

    def positions(self, at: Term) -> Term:
        start, end, last = self.start, self.end, self.old - 1
        along = start * last + at * (end - start) * last / (self.new - 1)
        return along.where(self.new > 1, (start + end) / 2 * last)

    def is_outside(self) -> Term:
        """Whether each sample misses the axis, shaped to broadcast against the output."""
        _, at = self._taps_and_positions(1)
        later_axes = self.x.rank - 1 - self.axis.number
        return ((at < 0) | (at > self.old - 1)).reshape(self.axis.new, *[1] * later_axes)

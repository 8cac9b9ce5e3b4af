"""Sampling images at positions that are data, as gathers of each sample's taps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from stagec.errors import ShapeError, UnsupportedError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Category, Composite
from stagec.ir.ops.indexing import Gather
from stagec.ir.ops.sources import Constant
from stagec.ir.ops.taps import FEW_TAPS, Stored, clamped, cubic_weight, sum_of_taps, tap_of
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_rank, float_dtype
from stagec.ir.types import TensorType

#: Where the taps of each mode lie, from the element at or before the sample.
_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC_COEFFICIENT = -0.75
#: Each spatial axis multiplies the number of taps.
_MOST_AXES = 6
#: No tap of a sample this far outside an image lies in it.
_OUT_OF_REACH = 4
#: Few channels need no tables. Many are best read as vectors, from a channels-last copy.
_FEW_CHANNELS, _MANY_CHANNELS = 4, 8
#: That copy pays while there is a tap for every so many pixels.
_SPARSEST = 3
#: Up to this many taps from tables are added one by one, and more by a reduction.
_MOST_ADDED_TAPS = 16
#: Places along an axis are counted in 32 bits.
_LONGEST_AXIS = 2**30

#: The offsets of each tap, one for each axis.
_Corners: TypeAlias = Sequence[Sequence[int]]


class GridSample(Composite):
    """The images `x`, `[batch, channels, *sizes]`, sampled at the points of `grid`.

    `grid` is `[batch, *points, len(sizes)]`, and the output `[batch, channels, *points]`. A point
    has its coordinates from the last axis to the first. They run from -1 to 1 over the centers of
    the outermost elements if `align_corners` is set, and else over their edges. `mode` is
    "nearest", "linear" or "cubic". `padding_mode` says what lies outside the image: "zeros", the
    "border", or its "reflection".
    """

    mnemonic = "grid_sample"
    category = Category.LAYOUT
    mode: Literal["nearest", "linear", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, rules: Rules, x: TensorType, grid: TensorType) -> TensorType:
        if x.rank < 3:
            raise ShapeError(f"the input needs a batch, channels and a further axis, but is {x}")
        if x.rank > _MOST_AXES:
            raise UnsupportedError(f"it samples an image of over {_MOST_AXES} axes")
        check_rank(grid, x.rank, "the grid ([batch, *points, coordinates])")
        rules.equal(grid.shape[-1], x.rank - 2, "a point needs a coordinate for each spatial axis")
        batch = rules.equal(
            x.shape[0], grid.shape[0], "the input and the grid differ in batch size"
        )
        for size in x.shape[2:]:
            rules.at_least(size, 1, "an image to sample cannot be empty")
            rules.at_least(_LONGEST_AXIS, size, "an axis of the image is too long to sample")
        return TensorType(float_dtype(x, grid), (batch, x.shape[1], *grid.shape[1:-1]))

    def decompose(self, x: Term, grid: Term) -> Term:
        batch, channels, *sizes = x.shape
        pixels, points = dims.product(sizes), dims.product(grid.shape[1:-1])
        planes = x.reshape(batch, channels, pixels)
        columns = grid.reshape(batch, 1, points, len(sizes)).permute(3, 0, 1, 2)
        coordinates = [tap_of(columns, column) for column in reversed(range(len(sizes)))]
        corners = list(itertools.product(_OFFSETS[self.mode], repeat=len(sizes)))
        most_channels = dims.bounds(channels)[1]
        if most_channels <= _FEW_CHANNELS and len(corners) <= FEW_TAPS:
            y = self._in_one_pass(planes.apply(Stored()), sizes, coordinates, corners)
            return y.reshape(batch, channels, *grid.shape[1:-1])
        tables = self._tables(sizes, coordinates, corners)
        # The copy would cost more than it saves if most of its pixels were never read.
        is_read = dims.bounds(points * len(corners) * _SPARSEST - pixels)[1] >= 0
        if most_channels >= _MANY_CHANNELS and is_read:
            y = self._by_tables(planes.transpose().apply(Stored()), 1, *tables)
            y = y.apply(Stored()).transpose()
        else:
            y = self._by_tables(planes.apply(Stored()), 2, *tables)
        return y.reshape(batch, channels, *grid.shape[1:-1])

    def _in_one_pass(
        self, planes: Term, sizes: Sequence[Size], coordinates: Sequence[Term], corners: _Corners
    ) -> Term:
        """Finds the taps anew for each channel, which for a few is cheaper than tables."""
        batch, channels, pixels = planes.shape
        spread = [x.broadcast(batch, channels, x.shape[-1]).widen() for x in coordinates]
        positions = list(map(self._position, spread, sizes))

        def weighted(number: int) -> Term:
            index, is_inside, weight = self._tap(sizes, positions, corners[number])
            inside = clamped(index, 0, pixels - 1).cast(DType.uint64)
            return _weighted(_picked(planes, 2, inside), is_inside, weight)

        return sum_of_taps(len(corners), weighted).cast(planes.dtype)

    def _tables(
        self, sizes: Sequence[Size], coordinates: Sequence[Term], corners: _Corners
    ) -> tuple[Term, Term | None]:
        """Each tap's pixel and weight, as `[taps, batch, 1, points]`. Outside is the pixel -1."""
        pairs = zip(coordinates, sizes, strict=True)
        positions = [self._position(x.widen(), size).apply(Stored()) for x, size in pairs]
        columns = np.array(corners, np.int32).T.reshape(len(sizes), -1, 1, 1, 1)
        offsets = [positions[0].make(Constant.of(column)) for column in columns]
        index, is_inside, weight = self._tap(sizes, positions, offsets)
        index = index if is_inside is None else index.where(is_inside, -1)
        indices = clamped(index, -1, dims.product(sizes) - 1)
        return indices.apply(Stored()), weight and weight.apply(Stored())

    def _by_tables(self, image: Term, axis: int, indices: Term, weights: Term | None) -> Term:
        """The samples of an `image` of three axes, of which `axis` has the pixels."""
        if axis == 1:
            indices, weights = indices.transpose(), weights and weights.transpose()

        def weighted(index: Term, weight: Term | None) -> Term:
            is_inside = index >= 0 if self.padding_mode == "zeros" else None
            return _weighted(_picked(image, axis, index), is_inside, weight)

        def weighted_tap(number: int) -> Term:
            return weighted(tap_of(indices, number), weights and tap_of(weights, number))

        if (taps := int(indices.shape[0])) <= _MOST_ADDED_TAPS:
            return sum_of_taps(taps, weighted_tap).cast(image.dtype)
        total = weighted(indices, weights).reduce("sum", 0)
        return total.reshape(*total.shape[1:]).cast(image.dtype)

    def _tap(
        self, sizes: Sequence[Size], positions: Sequence[Term], offsets: Sequence[Term | int]
    ) -> tuple[Term, Term | None, Term | None]:
        """A tap's pixel, whether that is inside, and its weight. None stands for True and 1."""
        dtype = DType.int32 if dims.bounds(dims.product(sizes))[1] < 2**31 else DType.int64
        index, insides, weights = positions[0].make(Constant.scalar(0, dtype)), [], []
        for size, at, step in zip(sizes, positions, offsets, strict=True):
            first = at.map("round" if self.mode == "nearest" else "floor")
            whole = first.cast(DType.int32)
            offset = whole.like(step)
            place = whole + offset
            if self.padding_mode == "zeros":
                insides.append((place >= 0) & (place < size))
            elif self.mode == "cubic":
                place = self._moved_inside(first + offset.cast(at.dtype), size).cast(DType.int32)
            else:
                place = place.map("minimum", size - 1)
            index = index * size + place.cast(dtype)
            distance = abs(at - first - offset.cast(at.dtype))
            is_cubic = self.mode == "cubic"
            weights.append(cubic_weight(distance, _CUBIC_COEFFICIENT) if is_cubic else 1 - distance)
        weight = None if self.mode == "nearest" else reduce(Term.__mul__, weights)
        return index, reduce(Term.__and__, insides) if insides else None, weight

    def _position(self, coordinate: Term, size: Size) -> Term:
        """Where along an axis of `size` each sample lies, in elements."""
        if self.align_corners:
            at = (coordinate + 1) / 2 * (size - 1)
        else:
            at = ((coordinate + 1) * size - 1) / 2
        if self.padding_mode == "zeros":
            low, high = at.like(-_OUT_OF_REACH), at.like(size + _OUT_OF_REACH)
            # A NaN stays to spoil the weights. Without weights, it must lie outside.
            at = at.where(at > low, low) if self.mode == "nearest" else low.where(at < low, at)
            return high.where(at > high, at)
        return at if self.mode == "cubic" else self._moved_inside(at, size)

    def _moved_inside(self, at: Term, size: Size) -> Term:
        """Positions, moved into the image as `padding_mode` says. NaN becomes the first element."""
        if self.padding_mode == "reflection":
            low, span = (0.0, at.like(size - 1)) if self.align_corners else (-0.5, at.like(size))
            distance = abs(at - low)
            phase = distance - (distance / (2 * span)).map("floor") * (2 * span)
            at = phase.map("minimum", 2 * span - phase) + low
        at = at.where(at > 0, 0)
        return at.where(at < size - 1, size - 1)


def _picked(image: Term, axis: int, indices: Term) -> Term:
    """The pixels of each image at `indices`, which have size 1 along the axis of the channels."""
    if axis == 2:
        return image.apply(Gather(0), image.positions(0), image.positions(1), indices)
    images = image.positions(0).reshape(image.shape[0], 1)
    return image.apply(Gather(0), images, indices.reshape(*indices.shape[:-1]))


def _weighted(elements: Term, is_inside: Term | None, weights: Term | None) -> Term:
    """A weight of 0 would not hide an infinite element, so one that is outside is replaced."""
    elements = elements if is_inside is None else elements.where(is_inside, 0)
    return elements if weights is None else elements.widen() * weights

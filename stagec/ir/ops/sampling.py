"""Sampling images at positions that are data, as gathers by a table of each sample's taps."""

from __future__ import annotations

from functools import reduce
from typing import Literal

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
#: From this many channels on, a tap is best read as vectors from a channels-last copy.
_MANY_CHANNELS = 8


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
        return TensorType(float_dtype(x, grid), (batch, x.shape[1], *grid.shape[1:-1]))

    def decompose(self, x: Term, grid: Term) -> Term:
        batch, channels, *sizes = x.shape
        pixels, points = dims.product(sizes), dims.product(grid.shape[1:-1])
        coordinates = grid.widen().reshape(batch, points, len(sizes)).permute(2, 0, 1)
        indices, weights = self._tables(coordinates, sizes)
        planes = x.reshape(batch, channels, pixels)
        # The copy would cost more than it saves if most of its pixels were never read.
        is_read = dims.bounds(points * indices.shape[0] - pixels)[1] >= 0
        if dims.bounds(channels)[1] >= _MANY_CHANNELS and is_read:
            y = self._mixed(planes.transpose().apply(Stored()), indices, weights, 1)
            y = y.apply(Stored()).transpose()
        else:
            y = self._mixed(planes.apply(Stored()), indices, weights, 2)
        return y.reshape(batch, channels, *grid.shape[1:-1])

    def _mixed(self, image: Term, indices: Term, weights: Term | None, axis: int) -> Term:
        """The samples of an `image` of three axes, of which `axis` has the pixels."""
        taps, batch, points = indices.shape
        shape = (taps, batch, points, 1) if axis == 1 else (taps, batch, 1, points)

        def weighted(number: int | None) -> Term:
            """One tap of each sample, or for None all of them."""

            def entries(table: Term) -> Term:
                return (
                    table.reshape(*shape)
                    if number is None
                    else tap_of(table.reshape(*shape), number)
                )

            places = entries(indices)
            if axis == 1:
                rows = image.positions(0).reshape(batch, 1)
                elements = image.apply(Gather(0), rows, places.reshape(*places.shape[:-1]))
            else:
                elements = image.apply(Gather(0), image.positions(0), image.positions(1), places)
            if self.padding_mode == "zeros":  # A weight of 0 would not hide an infinite element.
                elements = elements.where(places >= 0, 0)
            return elements if weights is None else elements.widen() * entries(weights)

        if int(taps) <= FEW_TAPS:
            return sum_of_taps(int(taps), weighted).cast(image.dtype)
        total = weighted(None).reduce("sum", 0)
        return total.reshape(*total.shape[1:]).cast(image.dtype)

    def _tables(self, coordinates: Term, sizes: list[Size]) -> tuple[Term, Term | None]:
        """The pixel and the weight of each tap, as `[taps, batch, points]`. Outside is pixel -1."""
        corners = np.meshgrid(*[_OFFSETS[self.mode]] * len(sizes), indexing="ij")
        pixels = dims.product(sizes)
        dtype = DType.int32 if dims.bounds(pixels)[1] < 2**31 else DType.int64
        index, insides, weights = coordinates.make(Constant.scalar(0, dtype)), [], []
        for axis, size in enumerate(sizes):
            at = self._position(tap_of(coordinates, len(sizes) - 1 - axis), size).apply(Stored())
            offsets = corners[axis].reshape(-1, 1, 1).astype(at.dtype.dtype)
            place = at.map("round" if self.mode == "nearest" else "floor")
            place = place + at.make(Constant.of(offsets))
            distance = abs(place - at)
            is_cubic = self.mode == "cubic"
            weights.append(cubic_weight(distance, _CUBIC_COEFFICIENT) if is_cubic else 1 - distance)
            if self.padding_mode == "zeros":
                insides.append((place >= 0) & (place < size))
            else:
                place = self._moved_inside(place, size) if is_cubic else clamped(place, 0, size - 1)
            index = index * size + place.cast(dtype)
        if insides:
            index = index.where(reduce(Term.__and__, insides), -1)
        indices = clamped(index, -1 if insides else 0, pixels - 1).apply(Stored())
        if self.mode == "nearest":
            return indices, None
        return indices, reduce(Term.__mul__, weights).apply(Stored())

    def _position(self, coordinate: Term, size: Size) -> Term:
        """Where along an axis of `size` each sample lies, in elements."""
        if self.align_corners:
            at = (coordinate + 1) / 2 * (size - 1)
        else:
            at = ((coordinate + 1) * size - 1) / 2
        if self.padding_mode == "zeros":
            return clamped(at, -_OUT_OF_REACH, size + _OUT_OF_REACH)
        return at if self.mode == "cubic" else self._moved_inside(at, size)

    def _moved_inside(self, at: Term, size: Size) -> Term:
        """Positions, moved into the image as `padding_mode` says. NaN becomes the first element."""
        if self.padding_mode == "reflection":
            low, span = (0.0, at.like(size - 1)) if self.align_corners else (-0.5, at.like(size))
            distance = abs(at - low)
            phase = distance - (distance / (2 * span)).map("floor") * (2 * span)
            at = phase.map("minimum", 2 * span - phase) + low
        return at.where(at > 0, 0).map("minimum", size - 1)

"""Elementwise functions of NumPy arrays that hold symbolic sizes.

An integer is a size, a bool is a size of 0 or 1, and a float is a `Ratio`. Floats occur because
exporters write `floor(height * 0.5)` for the shape of a resized image.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType, as_dtype

#: A float with at most this denominator is taken as exact. With more, its products would round.
_MOST_EXACT_DENOMINATOR = 1024
#: Any other float stands for a fraction of at most this denominator, or is not folded.
_MOST_GUESSED_DENOMINATOR = 100
#: Each `where` or comparison may double the length of a formula. A longer one is not folded.
_LONGEST_FORMULA = 10_000


class NotFoldable(Exception):
    """No symbolic size expresses a result."""


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float that is a size over a positive int."""

    size: Size
    divisor: int = 1
    #: 1 or -1 if the float may lie above or below the ratio where that is a whole number.
    drift: int = 0
    #: The size and the positive number whose product in float32 this is, if it is one.
    factors: tuple[Size, np.float32] | None = None

    @staticmethod
    def of(number: Any) -> Ratio:
        """A NumPy float that is a simple fraction, or the nearest to one, as 0.7 is."""
        if not math.isfinite(number):
            raise NotFoldable
        exact = Fraction(float(number))
        if exact.denominator <= _MOST_EXACT_DENOMINATOR:
            return Ratio(exact.numerator, exact.denominator)
        simple = exact.limit_denominator(_MOST_GUESSED_DENOMINATOR)
        if not isinstance(number, np.float32 | np.float64) or type(number)(simple) != number:
            raise NotFoldable
        # A product rounds back to the whole number if the error is under half of the finest step.
        is_harmless = abs(exact / simple - 1) <= float(np.finfo(number.dtype).eps) / 4
        direction = 1 if exact > simple else -1
        factors = (1, number) if isinstance(number, np.float32) and number > 0 else None
        return Ratio(simple.numerator, simple.denominator, 0 if is_harmless else direction, factors)

    def exact(self) -> Ratio:
        """This ratio, if floats hold it exactly. Sums and quotients of others are not folded."""
        if self.divisor.bit_count() != 1:
            raise NotFoldable
        return self

    def floor(self) -> Ratio:
        if self.drift >= 0:
            return Ratio(dims.floor_divide(self.size, self.divisor))
        if self.factors is None:
            raise NotFoldable
        return Ratio(floor_of_product(*self.factors))

    def ceil(self) -> Ratio:
        if self.drift > 0:
            raise NotFoldable
        return Ratio(dims.ceil_divide(self.size, self.divisor))

    def truncated(self) -> Size:
        if self.is_nonnegative:
            return self.floor().size
        return _choose(_at_least(self.size, 0), self.floor().size, self.ceil().size)

    @property
    def is_nonnegative(self) -> bool:
        return dims.bounds(self.size)[0] >= 0

    def plus(self, other: Ratio, sign: int = 1) -> Ratio:
        own = dims.multiply(self.exact().size, other.exact().divisor)
        return Ratio(dims.add(own, other.size, sign * self.divisor), self.divisor * other.divisor)

    def negated(self) -> Ratio:
        return Ratio(-self.exact().size, self.divisor)

    def maximum(self, other: Ratio) -> Ratio:
        excess = self.plus(other, -1)
        return other.plus(Ratio(dims.maximum(excess.size, 0), excess.divisor))

    def times(self, other: Ratio) -> Ratio:
        for whole, factor in ((self, other), (other, self)):
            if whole.divisor == 1 and whole.is_nonnegative and isinstance(factor.size, int):
                size, stored = dims.multiply(whole.size, factor.size), factor.factors
                factors = (whole.size, stored[1]) if stored and stored[0] == 1 else None
                return Ratio(size, factor.divisor, factor.drift, factors)
        size = dims.multiply(self.exact().size, other.exact().size)
        return Ratio(size, self.divisor * other.divisor)

    def over(self, other: Ratio) -> Ratio:
        if not isinstance(other.exact().size, int) or other.size == 0:
            raise NotFoldable
        factor = other.divisor if int(other.size) > 0 else -other.divisor
        return Ratio(dims.multiply(self.exact().size, factor), self.divisor * abs(int(other.size)))


def floor_of_product(size: Size, factor: np.float32) -> Size:
    """`size` times a positive float, rounded to a float32 and then down."""
    with suppress(NotFoldable):
        if (product := Ratio(size).times(Ratio.of(factor))).drift >= 0:
            return product.floor().size
    # A product that is within half an ulp below a whole number rounds up to it. So that half is
    # added before the floor. It doubles each time the product reaches a power of two.
    exact, least = Fraction(float(factor)), Fraction(1, 2**25)
    half_step: Size = 1
    for power in range(23):
        is_reached = _at_least(size, math.ceil(2**power / exact))
        half_step = dims.add(half_step, is_reached, 2**power)
    unit = max(exact.denominator, least.denominator)
    total = dims.add(dims.multiply(size, int(exact * unit)), half_step, int(least * unit))
    return dims.floor_divide(total, unit)


def _at_least(left: Size, right: Size) -> Size:
    """1 if `left >= right`, and otherwise 0."""
    margin = dims.add(dims.subtract(left, right), 1)
    return dims.minimum(dims.maximum(margin, 0), 1)


def _equal(left: Size, right: Size) -> Size:
    return dims.multiply(_at_least(left, right), _at_least(right, left))


def _not(truth: Size) -> Size:
    return dims.subtract(1, truth)


def _choose(truth: Size, first: Size, second: Size) -> Size:
    return dims.add(second, dims.multiply(truth, dims.subtract(first, second)))


_Rules = dict[str, Callable[..., Any]]

_OF_INTEGERS: _Rules = {
    "add": dims.add,
    "subtract": dims.subtract,
    "multiply": dims.multiply,
    "floor_divide": dims.floor_divide,
    "remainder": dims.modulo,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "negative": lambda x: -x,
    "abs": abs,
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "greater_equal": _at_least,
    "less_equal": lambda a, b: _at_least(b, a),
    "less": lambda a, b: _not(_at_least(a, b)),
    "greater": lambda a, b: _not(_at_least(b, a)),
    "where": _choose,
}
_OF_BOOLS: _Rules = _OF_INTEGERS | {
    "bitwise_and": dims.minimum,
    "bitwise_or": dims.maximum,
    "bitwise_xor": _OF_INTEGERS["not_equal"],
    "bitwise_invert": _not,
}
_OF_FLOATS: _Rules = {
    "add": Ratio.plus,
    "subtract": lambda a, b: a.plus(b, -1),
    "multiply": Ratio.times,
    "divide": Ratio.over,
    "maximum": Ratio.maximum,
    "minimum": lambda a, b: a.negated().maximum(b.negated()).negated(),
    "negative": Ratio.negated,
    "floor": Ratio.floor,
    "ceil": Ratio.ceil,
}


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    arrays = tuple(np.broadcast_arrays(*arrays))
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = function(*(array[index] for array in arrays))
    return result


def as_objects(entries: object) -> Array:
    """An array, or one size, as an array of objects."""
    if not isinstance(entries, np.ndarray):
        array = np.empty((), object)
        array[()] = entries
        return array
    if entries.dtype == object:
        return entries
    is_float = as_dtype(entries.dtype).is_float
    return _each(lambda x: Ratio.of(x) if is_float else int(x), entries)


def simplified(entries: object, dtype: DType) -> Array:
    """The entries as plain numbers, if none depends on a dim."""
    array = as_objects(entries)
    if not dtype.is_float:
        return array.astype(dtype.dtype) if all(isinstance(x, int) for x in array.flat) else array
    if all(isinstance(x.size, int) for x in array.flat):
        return _each(lambda x: x.size / x.divisor, array).astype(dtype.dtype)
    return array


def is_late(array: Array | None) -> bool:
    """Whether an entry has a size that depends on data."""
    entries = array.flat if array is not None and array.dtype == object else ()
    return dims.is_late(*(x.size if isinstance(x, Ratio) else x for x in entries))


def apply(function: str, dtype: DType, *arrays: Array) -> Array:
    """One of the elementwise `FUNCTIONS`, on operands of `dtype`."""
    rules = _OF_FLOATS if dtype.is_float else _OF_BOOLS if dtype.is_bool else _OF_INTEGERS
    if function not in rules:
        raise NotFoldable
    sizes = (x.size if isinstance(x, Ratio) else x for array in arrays for x in array.flat)
    if any(len(dims.key_of(size)) > _LONGEST_FORMULA for size in sizes):
        raise NotFoldable
    return _each(rules[function], *arrays)


def cast(array: Array, dtype: DType) -> Array:
    """A cast in which sizes do not wrap. `ConstantFolder` tracks those that may not fit int32."""

    def convert(x: Size | Ratio) -> Size | Ratio:
        if dtype in (DType.float32, DType.float64):
            return x if isinstance(x, Ratio) else Ratio(x)
        if dtype in (DType.int32, DType.int64):
            return x.truncated() if isinstance(x, Ratio) else x
        if dtype.is_bool:
            return _not(_equal(x.size if isinstance(x, Ratio) else x, 0))
        raise NotFoldable

    return _each(convert, array)

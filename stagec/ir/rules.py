"""What type rules are written with: demands on the dtypes, ranks and sizes of operands.

A demand on sizes is decided at staging if it can be. Otherwise it becomes a `Check` for the call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stagec.errors import AxisError, InvalidTypeError, Location, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.types import ShapedType


@dataclass(frozen=True)
class Check:
    """A relation between sizes that only the call can decide."""

    left: Size
    relation: Literal["==", ">="]
    right: Size
    reason: str
    error: type[Exception] = ShapeError

    def enforce(self, values: Mapping[str, int], location: Location | None) -> None:
        """Raises unless the relation holds for these values of the named dims."""
        left, right = dims.evaluate(self.left, values), dims.evaluate(self.right, values)
        holds = left == right if self.relation == "==" else left >= right
        if not holds:
            names = dims.symbols(self.left, self.right)
            given = ", ".join(f"{name} = {values[name]}" for name in names)
            needed = f"{self.left} {self.relation} {self.right}"
            detail = f": {needed} is needed, but {given}" if names else ""
            raise self.error(self.reason + detail, location)


class Rules:
    """Collects the checks of one op while its type rule runs."""

    def __init__(self) -> None:
        self.checks: list[Check] = []

    def equal(self, left: Size, right: Size, reason: str) -> Size:
        """Demands `left == right`, and gives that size, as an `int` if either is one."""
        if left is not right and not dims.always_equal(left, right):
            low, high = dims.bounds(dims.subtract(left, right))
            if low > 0 or high < 0:
                raise ShapeError(f"{reason} ({left} and {right})")
            self.checks.append(Check(left, "==", right, reason))
        return right if isinstance(right, int) else left

    def at_least(
        self, size: Size, least: Size, reason: str, error: type[Exception] = ShapeError
    ) -> None:
        """Demands `size >= least`."""
        low, high = dims.bounds(dims.subtract(size, least))
        if high < 0:
            raise error(f"{reason} ({size} is less than {least})")
        if low < 0:
            self.checks.append(Check(size, ">=", least, reason, error))

    def same_shape(self, left: Shape, right: Shape, reason: str) -> Shape:
        """Demands equal ranks and sizes."""
        if len(left) != len(right):
            raise ShapeError(f"{reason} (ranks {len(left)} and {len(right)})")
        return tuple(self.equal(a, b, reason) for a, b in zip(left, right, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that `shapes` broadcast to. Only a static 1 stretches."""
        result = max(shapes, key=len)
        for shape in shapes:
            if shape and shape != result:
                added = len(result) - len(shape)
                result = (*result[:added], *map(self._broadcast_sizes, result[added:], shape))
        return result

    def _broadcast_sizes(self, left: Size, right: Size) -> Size:
        if left == 1:
            return right
        return left if right == 1 else self.equal(left, right, "sizes do not broadcast")

    def broadcasts_to(self, shape: Shape, target: Shape, reason: str) -> None:
        """Demands that `shape` stretches to `target`."""
        if len(shape) > len(target):
            raise ShapeError(f"{reason} (rank {len(shape)} exceeds {len(target)})")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if size != 1:
                self.equal(size, wanted, reason)


def same_dtype(*types: ShapedType) -> DType:
    """The one dtype of `types`."""
    dtype = types[0].dtype
    for other in types:
        if other.dtype is not dtype:
            raise InvalidTypeError(f"dtypes differ ({dtype} and {other.dtype})")
    return dtype


def float_dtype(*types: ShapedType) -> DType:
    """The one dtype of `types`, which must be a float."""
    dtype = same_dtype(*types)
    if not dtype.is_float:
        raise InvalidTypeError(f"a float dtype is needed, not {dtype}")
    return dtype


def number_dtype(*types: ShapedType) -> DType:
    """The one dtype of `types`, which must not be bool."""
    dtype = same_dtype(*types)
    if dtype.is_bool:
        raise InvalidTypeError("it is not defined for bool")
    return dtype


def check_axes(axes: Sequence[int], rank: int) -> None:
    """Demands distinct axes from 0 to `rank - 1`."""
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise AxisError(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")


def check_rank(type: ShapedType, rank: int, role: str) -> None:
    """Demands exactly `rank` axes."""
    if type.rank != rank:
        raise ShapeError(f"{role} must have rank {rank}, not {type.rank}")


def check_lengths(length: int, **attributes: Sequence[object]) -> None:
    """Demands `length` entries in each attribute."""
    for name, entries in attributes.items():
        if len(entries) != length:
            raise ShapeError(f"{name} must have {length} entries, not {len(entries)}")


def check_indices(*indices: ShapedType) -> None:
    """Demands integer dtypes."""
    for index in indices:
        if not index.dtype.is_integer:
            raise InvalidTypeError(f"an index must have an integer dtype, not {index.dtype}")

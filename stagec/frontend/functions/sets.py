"""The functions whose results have a size that depends on data: `nonzero` and the `unique` ones."""

from __future__ import annotations

from typing import NamedTuple

from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.functions.masks import true_positions
from stagec.frontend.functions.predicates import truth
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.eager import as_one_program
from stagec.frontend.tracing.emit import constant, emit
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.ops import ArgSort, Gather, Scan, Scatter, Sort

__all__ = ["nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    """What `unique_all` gives."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """What `unique_counts` gives."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` gives."""

    values: Tensor
    inverse_indices: Tensor


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """For each axis of `x`, the int64 indices of the nonzero elements, in row-major order.

    Their length depends on data. In a capture it is a `Dim`, and one binary serves all its values.
    """
    tensor = to_tensor(x)
    if not tensor.ndim:
        raise ShapeError("nonzero needs at least one axis; reshape a scalar to (1,) first")
    return _nonzero(tensor)


@as_one_program
def _nonzero(x: Tensor) -> tuple[Tensor, ...]:
    rest, indices = true_positions(truth(x)), []
    for size in reversed(x.shape[1:]):
        extent = dims.maximum(size, 1)
        quotient = rest // extent
        indices.append(rest - quotient * extent)
        rest = quotient
    return rest, *reversed(indices)


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements of `x`, in ascending order. How many there are depends on data.

    As in the Array API standard, each NaN is distinct, and the two zeros are equal.
    """
    return _unique_values(to_tensor(x))[0]


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The named pair of the `values` that `unique_values` gives, and the int64 `counts` of each."""
    return UniqueCounts(*_unique_counts(to_tensor(x)))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The named pair of the `values` that `unique_values` gives, and the `inverse_indices`.

    Those have the shape of `x`, and say where each of its elements is among the values.
    """
    return UniqueInverse(*_unique_inverse(to_tensor(x)))


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The named tuple of `values`, `indices`, `inverse_indices` and `counts`.

    `indices` says where each value first occurs in the flattened `x`. The others are those of
    `unique_inverse` and `unique_counts`.
    """
    return UniqueAll(*_unique_all(to_tensor(x)))


@as_one_program
def _unique_values(x: Tensor) -> tuple[Tensor]:
    return (_Runs(emit(Sort(), views.flattened(x))).values(),)


@as_one_program
def _unique_counts(x: Tensor) -> tuple[Tensor, Tensor]:
    runs = _Runs(emit(Sort(), views.flattened(x)))
    return runs.values(), runs.lengths()


@as_one_program
def _unique_inverse(x: Tensor) -> tuple[Tensor, Tensor]:
    values, _, inverse_indices, _ = _unique_all(x)
    return values, inverse_indices


@as_one_program
def _unique_all(x: Tensor) -> tuple[Tensor, ...]:
    flat = views.flattened(x)
    order = emit(ArgSort(False, flat.size), flat)
    runs = _Runs(emit(Gather(0), flat, order))
    numbers = emit(Scan("sum", 0), convert(runs.is_start, DType.int64)) - 1
    inverse = emit(Scatter(), views.stretched(constant(0, DType.int64), flat.shape), numbers, order)
    firsts = emit(Gather(0), order, runs.starts)
    return runs.values(), firsts, views.reshaped(inverse, x.shape), runs.lengths()


class _Runs:
    """The runs of equal elements in a sorted vector."""

    def __init__(self, ordered: Tensor) -> None:
        self._ordered = ordered
        first = views.stretched(constant(True, DType.bool), ordered[:1].shape)
        joined = views.joined([first, ordered[1:] != ordered[:-1]], 0)
        self.is_start = views.reshaped(joined, ordered.shape)
        self.starts = true_positions(self.is_start)

    def values(self) -> Tensor:
        return emit(Gather(0), self._ordered, self.starts)

    def lengths(self) -> Tensor:
        end = views.reshaped(convert(self._ordered.size, DType.int64), (1,))
        return views.joined([self.starts, end], 0)[1:] - self.starts

"""Matrices that hold zeros on one side of a diagonal, or on both."""

from __future__ import annotations

from stagec.errors import ShapeError
from stagec.frontend.functions.arguments import as_sizes, dtype_or
from stagec.frontend.functions.promotion import (
    TensorLike,
    convert,
    to_tensor,
)
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.views import positions
from stagec.frontend.tensor import Tensor, check_device
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.types import DeviceRef, SizeLike


def _diagonal_offsets(rows: Size, columns: Size) -> Tensor:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return positions(columns) - positions(rows, 1)


def eye(
    n_rows: SizeLike,
    n_cols: SizeLike | None = None,
    /,
    k: int | Dim | Tensor = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k`, and zeros elsewhere."""
    check_device(device)
    rows, columns = as_sizes((n_rows, n_rows if n_cols is None else n_cols))
    is_on_diagonal = _diagonal_offsets(rows, columns) == to_tensor(k)
    return convert(is_on_diagonal, dtype_or(dtype, DType.float32))._placed(device)


def _triangle(x: TensorLike, k: int | Dim | Tensor, is_lower: bool) -> Tensor:
    matrices = to_tensor(x)
    if matrices.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, not {matrices.type}")
    offsets = _diagonal_offsets(*matrices.shape[-2:])
    return where(offsets <= k if is_lower else offsets >= k, matrices, False)


def tril(x: TensorLike, /, k: int | Dim | Tensor = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return _triangle(x, k, is_lower=True)


def triu(x: TensorLike, /, k: int | Dim | Tensor = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return _triangle(x, k, is_lower=False)

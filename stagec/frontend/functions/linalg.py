"""Matrix products and other contractions of two tensors."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.errors import AxisError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import Axes, as_axes, as_axis, as_int, as_tuple
from stagec.frontend.functions.conveniences import swapaxes
from stagec.frontend.functions.precision import working_dtype
from stagec.frontend.functions.promotion import (
    TensorLike,
    as_operands,
    convert,
    promoted,
    result_dtype,
    to_tensor,
)
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.ops import MatMul
from stagec.ir.rules import Rules


@replayed
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast. A vector is a row on the left, else a column."""
    operands = as_operands(x1, x2)
    dtype = result_dtype(operands)
    working = working_dtype(operands, dtype)
    left, right = (convert(operand, working) for operand in operands)
    if not left.ndim or not right.ndim:
        raise ShapeError(f"matmul takes no scalars ({left.type} and {right.type}); use * instead")
    if left.dtype.is_bool:
        counts = matmul(convert(left, DType.int64), convert(right, DType.int64))
        return convert(counts, DType.bool)
    rows = left if left.ndim > 1 else views.reshaped(left, (1, left.size))
    columns = right if right.ndim > 1 else views.reshaped(right, (right.size, 1))
    product = convert(emit(MatMul(), rows, columns), dtype)
    added = [product.ndim - back for back, x in ((2, left), (1, right)) if x.ndim == 1]
    return views.without_axes(product, added)


@replayed
def matrix_transpose(x: TensorLike, /) -> Tensor:
    """`x` with its last two axes swapped."""
    tensor = to_tensor(x)
    if tensor.ndim < 2:
        raise ShapeError(f"a transpose needs at least two axes, not {tensor.type}")
    return swapaxes(tensor, -1, -2)


def vecdot(x1: TensorLike, x2: TensorLike, /, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    left, right = (views.moved(x, [as_axis(axis, x.ndim)], [x.ndim - 1]) for x in promoted(x1, x2))
    rows = views.reshaped(left, (*left.shape[:-1], 1, left.shape[-1]))
    product = matmul(rows, views.reshaped(right, (*right.shape, 1)))
    return views.reshaped(product, product.shape[:-2])


def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[Axes] = 2) -> Tensor:
    """The sum of products over pairs of axes: two sequences, or a count of last and first ones."""
    left, right = promoted(x1, x2)
    if isinstance(axes, Sequence) and len(axes) == 2:
        first, second = (
            as_axes(as_tuple(axes[0]), left.ndim),
            as_axes(as_tuple(axes[1]), right.ndim),
        )
    else:
        count = as_int(axes, "axes, unless it is a pair,")
        if not 0 <= count <= min(left.ndim, right.ndim):
            raise AxisError(f"{left.type} and {right.type} do not have {count} axes to contract")
        first, second = tuple(range(left.ndim - count, left.ndim)), tuple(range(count))
    if len(first) != len(second):
        raise AxisError(f"the axes {first} and {second} do not pair up")
    left = views.moved(left, first, range(left.ndim - len(first), left.ndim))
    right = views.moved(right, second, range(len(second)))
    return contract(left, right, 0, len(first))


def contract(left: Tensor, right: Tensor, batch_rank: int, summed_rank: int) -> Tensor:
    """`[*batch, *rows, *summed]` times `[*batch, *summed, *columns]`, as one matmul."""
    split, end = left.ndim - summed_rank, batch_rank + summed_rank
    rows, summed, columns = left.shape[batch_rank:split], left.shape[split:], right.shape[end:]
    rules = Rules()
    rules.same_shape(summed, right.shape[batch_rank:end], "the contracted sizes differ")
    if rules.checks and summed_rank > 1:
        # Equal products would not show that the sizes agree one by one; a broadcast does.
        right = views.stretched(right, (*right.shape[:batch_rank], *summed, *columns))
    depths = dims.product(summed), dims.product(right.shape[batch_rank:end])
    product = matmul(
        views.reshaped(left, (*left.shape[:batch_rank], dims.product(rows), depths[0])),
        views.reshaped(right, (*right.shape[:batch_rank], depths[1], dims.product(columns))),
    )
    return views.reshaped(product, (*product.shape[:-2], *rows, *columns))

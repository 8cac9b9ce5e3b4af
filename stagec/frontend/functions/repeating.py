"""Functions that repeat elements, or a whole tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import (
    ShapeLike,
    as_axis,
    as_sizes,
)
from stagec.frontend.functions.casts import to_tensor
from stagec.frontend.functions.searching import where
from stagec.frontend.operands import TensorLike, is_symbolic
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.eager import as_one_program, mark_varying
from stagec.frontend.tracing.emit import (
    as_tensor,
    emit,
    is_capturing,
    read_size,
)
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.limits import MAX_SIZE
from stagec.ir.ops import Gather, RunNumbers, Scan
from stagec.ir.rules import Rules
from stagec.ir.types import SizeLike
from stagec.runtime.arrays.memory import allocating

__all__ = ["repeat", "tile"]

_ONE_COUNT_EACH = "repeats needs one count for each element"


def _repeat_axes(x: Tensor, pairs: Sequence[tuple[Size, Size]], as_whole: bool) -> Tensor:
    """Repeats each axis by its `(size, count)`: `as_whole` like `tile`, or else like `repeat`."""
    spaced: list[Size] = []
    repeated: list[Size] = []
    for size, count in pairs:
        if count == 1:
            spaced.append(size)
            repeated.append(size)
        else:  # The copies get an axis of their own, which is then merged with this one.
            spaced += (1, size) if as_whole else (size, 1)
            repeated += (count, size) if as_whole else (size, count)
    copies = views.stretched(views.reshaped(x, spaced), repeated)
    return views.reshaped(copies, [dims.multiply(size, count) for size, count in pairs])


def tile(x: TensorLike, repetitions: ShapeLike, /) -> Tensor:
    """`x` laid out a given number of times along each of its last axes."""
    tensor, counts = to_tensor(x), as_sizes(repetitions)
    shape = (1,) * (len(counts) - tensor.ndim) + tensor.shape
    counts = (1,) * (len(shape) - len(counts)) + counts
    return _repeat_axes(tensor, list(zip(shape, counts, strict=True)), as_whole=True)


def repeat(x: TensorLike, repeats: SizeLike | TensorLike, /, axis: int | None = None) -> Tensor:
    """Each element repeated along `axis`, or in the flattened `x` for None.

    `repeats` is one count, or a vector with one for each element. If it is a traced tensor, the
    size of the result depends on data.
    """
    tensor = views.flattened(to_tensor(x)) if axis is None else to_tensor(x)
    axis = as_axis(0 if axis is None else axis, tensor.ndim)
    is_vector = isinstance(repeats, Tensor) and repeats.ndim == 1 and repeats.size != 1
    if is_vector and (is_symbolic(repeats) or not is_capturing()):
        vector = to_tensor(repeats)
        Rules().equal(tensor.shape[axis], vector.size, _ONE_COUNT_EACH)
        (rows,) = _repeated_rows(views.moved(tensor, [axis], [0]), vector)
        return views.moved(rows, [0], [axis])
    counts = as_sizes(repeats)
    if len(counts) == 1:
        pairs = [(size, counts[0] if a == axis else 1) for a, size in enumerate(tensor.shape)]
        result = _repeat_axes(tensor, pairs, as_whole=False)
        return (
            mark_varying(result, result.shape[axis], *counts)
            if isinstance(repeats, Tensor)
            else result
        )
    fixed = [int(count) for count in counts]
    if min(fixed, default=0) < 0:
        raise InvalidValueError(f"repeats cannot be negative: {fixed}")
    Rules().equal(tensor.shape[axis], len(fixed), _ONE_COUNT_EACH)
    checked = views.reshaped(tensor, replace_axis(tensor.shape, axis, len(fixed)))
    with allocating(8 * sum(fixed), "the positions that repeat gathers"):
        positions = np.repeat(np.arange(len(fixed)), fixed)
    return mark_varying(emit(Gather(axis), checked, as_tensor(positions)), len(positions))


@as_one_program
def _repeated_rows(x: Tensor, counts: Tensor) -> tuple[Tensor]:
    if not counts.dtype.is_integer:
        raise InvalidTypeError(f"repeats must be integers, not {counts.dtype}")
    counts = views.reshaped(counts.astype(DType.int64), x.shape[:1])
    # A sum of integers would wrap around unnoticed.
    is_wrong = (counts < 0).any() | (counts.astype(DType.float64).sum() > float(MAX_SIZE))
    reason = "repeats cannot be negative, or add up to more than 2**62"
    total = read_size(where(is_wrong, -1, counts.sum()), reason)
    return (emit(Gather(0), x, emit(RunNumbers(total), emit(Scan("sum", 0), counts))),)

"""Matrix products and other contractions. Each pair of operands is contracted by one matmul."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from stagec.errors import AxisError, InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions import statistics, views
from stagec.frontend.functions.arguments import Axes, as_axes, as_axis, as_int, as_tuple
from stagec.frontend.functions.casts import convert, promoted, to_tensor
from stagec.frontend.functions.manipulation import swapaxes
from stagec.frontend.operands import TensorLike
from stagec.frontend.promotion import as_operands, result_dtype, working_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import Broadcast, MatMul, Permute, Reshape
from stagec.ir.rules import Rules
from stagec.support.process import importing

__all__ = ["einsum", "matmul", "matrix_transpose", "tensordot", "vecdot"]


#: The subscripts of one operand of `einsum`.
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
#: The size that is assumed for a dim when the order of contractions is chosen.
_ASSUMED_SIZE = 256
#: The search for the best order of more operands than this could take seconds.
_MOST_SEARCHED_IN_FULL = 10


@replayed
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast. A vector is a row on the left, and a column on the right.

    16-bit floats are summed in float32, and rounded once.
    """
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
    row_axis = [product.ndim - 2] if left.ndim == 1 else []
    column_axis = [product.ndim - 1] if right.ndim == 1 else []
    return views.without_axes(product, row_axis + column_axis)


@replayed
def matrix_transpose(x: TensorLike, /) -> Tensor:
    """A view of `x` with its last two axes swapped."""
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
    """The sum of products over pairs of axes.

    `axes` is a pair of sequences, with the axes of `x1` and those of `x2`. An int `n` stands for
    the last `n` axes of `x1` and the first `n` of `x2`.
    """
    left, right = promoted(x1, x2)
    if isinstance(axes, Sequence) and len(axes) == 2:
        first = as_axes(as_tuple(axes[0]), left.ndim)
        second = as_axes(as_tuple(axes[1]), right.ndim)
    else:
        count = as_int(axes, "axes, unless it is a pair,")
        if not 0 <= count <= min(left.ndim, right.ndim):
            raise AxisError(f"{left.type} and {right.type} do not have {count} axes to contract")
        first, second = tuple(range(left.ndim - count, left.ndim)), tuple(range(count))
    if len(first) != len(second):
        raise AxisError(f"the axes {first} and {second} do not pair up")
    left = views.moved(left, first, range(left.ndim - len(first), left.ndim))
    right = views.moved(right, second, range(len(second)))
    return _contract(left, right, 0, len(first))


def _contract(left: Tensor, right: Tensor, batch_rank: int, summed_rank: int) -> Tensor:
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


class _Factor(NamedTuple):
    """A tensor with a label for each axis. Those of an ellipsis are numbered from its end."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return views.view(self.tensor, Permute(tuple(map(self.labels.index, labels))))

    def size_of(self, label: str) -> Size:
        return self.tensor.shape[self.labels.index(label)]


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """The sum of products that `subscripts` spells in Einstein's notation, as in NumPy.

    Operands are contracted two at a time by `matmul`, in the order that `opt_einsum` finds
    cheapest. If it only reorders the axes of one operand, the result is a view.
    """
    if not isinstance(subscripts, str):
        raise InvalidTypeError(f"einsum takes its subscripts first, as text, not {subscripts!r}")
    given = as_operands(*operands)
    dtype = result_dtype(given)
    tensors = [convert(operand, working_dtype(given, dtype)) for operand in given]
    inputs, output = _parse(subscripts, tensors)
    uses = Counter(label for labels in [*inputs, output] for label in set(labels))
    sums_alone = 1 in uses.values()  # An axis that only one operand has is summed beforehand.
    if len(tensors) > 2 or sums_alone:  # Partial results are not rounded to 16 bits.
        tensors = [convert(tensor, tensor.dtype.widened) for tensor in tensors]
    factors = _without_stretched_axes(list(map(_diagonal, tensors, inputs)))
    for positions in _order(factors, output):
        product, *others = [factors[position] for position in sorted(positions)]
        factors = [factor for position, factor in enumerate(factors) if position not in positions]
        while others:
            other = others.pop(0)
            later = (label for factor in factors + others for label in factor.labels)
            product = _multiply(product, other, {*output, *later})
        factors.append(product)
    result = convert(_summed(factors[0], output).arranged(output), dtype)
    is_view = len(tensors) == 1 and not sums_alone
    return result if is_view else views.unchanged(result)


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and those of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(_TERM.fullmatch(term) for term in (*terms, right)):
        raise InvalidValueError(f"{subscripts!r} is no einsum of the form 'ab,...bc->...ac'")
    if len(terms) != len(tensors):
        raise InvalidValueError(f"{subscripts!r} needs {len(terms)} operands, not {len(tensors)}")
    inputs, unnamed = [], 0
    for term, tensor in zip(terms, tensors, strict=True):
        spare = tensor.ndim - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ShapeError(f"the subscripts {term!r} do not fit the axes of {tensor.type}")
        inputs.append(_labels(term, spare))
        unnamed = max(unnamed, spare)
    uses = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if uses[label] == 1))
    if unnamed and "..." not in right:
        raise InvalidValueError(f"the result of {subscripts!r} needs an ellipsis too")
    for label in filter(str.isalpha, right):
        if label not in uses or right.count(label) > 1:
            problem = "twice" if label in uses else "without an operand that has it"
            raise InvalidValueError(f"the result of {subscripts!r} names {label!r} {problem}")
    return inputs, _labels(right, unnamed)


def _labels(term: str, unnamed: int) -> list[str]:
    before, _, after = term.partition("...")
    return [*before, *map(str, range(unnamed, 0, -1)), *after]


def _diagonal(tensor: Tensor, labels: list[str]) -> _Factor:
    """Takes the diagonal of axes with one label, as a strided slice of their flattened square."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            tensor = views.view(tensor, views.moving(tensor.ndim, pair, [0, 1]))
            labels = [label, *(other for axis, other in enumerate(labels) if axis not in pair)]
            height, width, *rest = tensor.shape
            size = Rules().equal(height, width, f"the axes labelled {label!r} differ in size")
            square = views.view(tensor, Broadcast((size, size, *rest)))
            line = views.view(square, Reshape((size * size, *rest)))
            if isinstance(size, int):
                tensor = line[:: size + 1]
            else:
                tensor = line[views.positions(size) * (size + 1)]
    return _Factor(tensor, labels)


def _without_stretched_axes(factors: list[_Factor]) -> list[_Factor]:
    """Drops each axis of size 1 that broadcasts against a longer one with its label."""
    long = {label for f in factors for label in f.labels if f.size_of(label) != 1}
    result = []
    for factor in factors:
        kept = [label for label in factor.labels if label not in long or factor.size_of(label) != 1]
        shape = tuple(map(factor.size_of, kept))
        result.append(_Factor(views.view(factor.tensor, Reshape(shape)), kept))
    return result


def _order(factors: list[_Factor], output: list[str]) -> Sequence[tuple[int, ...]]:
    """The factors that each step takes from the list. Their product then joins it at the end."""
    if len(factors) < 3:
        return [tuple(range(len(factors)))]
    sizes = {label: factor.size_of(label) for factor in factors for label in factor.labels}
    number_of = list(sizes).index
    inputs = tuple(frozenset(map(number_of, factor.labels)) for factor in factors)
    result = frozenset(map(number_of, output))
    return _cheapest_order(inputs, result, tuple(map(_typical, sizes.values())))


def _typical(size: Size) -> int:
    low, high = dims.bounds(size)
    return int(max(min(_ASSUMED_SIZE, high), low, 1))


@lru_cache(maxsize=256)
def _cheapest_order(
    inputs: tuple[frozenset[int], ...], output: frozenset[int], sizes: tuple[int, ...]
) -> Sequence[tuple[int, ...]]:
    with importing:
        from opt_einsum import paths  # type: ignore[import-untyped]

    search = paths.auto_hq if len(inputs) <= _MOST_SEARCHED_IN_FULL else paths.auto
    order: Sequence[tuple[int, ...]] = search(list(inputs), output, dict(enumerate(sizes)))
    return order


def _summed(factor: _Factor, needed: Collection[str]) -> _Factor:
    """`factor` summed over every axis whose label is not `needed`."""
    axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
    if not axes:
        return factor
    total = statistics.sum(factor.tensor, axes, dtype=factor.tensor.dtype)
    return _Factor(total, [label for label in factor.labels if label in needed])


def _multiply(left: _Factor, right: _Factor, needed: set[str]) -> _Factor:
    """The product of two factors, summed over every axis whose label is not `needed`."""
    left, right = _summed(left, {*needed, *right.labels}), _summed(right, {*needed, *left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    first, second = left.arranged(batch + rows + summed), right.arranged(batch + summed + columns)
    if summed:
        product = _contract(first, second, len(batch), len(summed))
    else:
        spaced = (*second.shape[: len(batch)], *[1] * len(rows), *second.shape[len(batch) :])
        first = views.reshaped(first, (*first.shape, *[1] * len(columns)))
        product = first * views.reshaped(second, spaced)
    return _Factor(product, batch + rows + columns)

"""Reductions and running totals. 16-bit floats are summed in float32, and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from stagec.errors import AxisError, InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import Axes, as_axes, as_axis, as_float, as_int
from stagec.frontend.functions.casts import convert, promoted, to_tensor
from stagec.frontend.functions.elementwise import apply, square
from stagec.frontend.functions.predicates import truth
from stagec.frontend.operands import TensorLike
from stagec.frontend.promotion import floating, rounded
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import constant, emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops import Extremum, Mean, Pad, Reduce, Scan
from stagec.ir.ops.reductions import Reducer, identity_of

__all__ = [
    "all",
    "any",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def _reduce(
    make_op: Callable[[tuple[int, ...]], Op], x: Tensor, axis: Axes | None, keepdims: bool
) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    if not axes:
        return views.unchanged(x)
    result = emit(make_op(axes), x)
    return result if keepdims else views.without_axes(result, axes)


def _total_dtype(x: Tensor, dtype: DTypeLike | None) -> DType:
    """The dtype of a sum or a product: integers get 64 bits, as the Array API has it."""
    if dtype is not None:
        return as_dtype(dtype)
    if x.dtype.is_float:
        return x.dtype
    return DType.uint64 if x.dtype.kind == "unsigned" else DType.int64


def _for_totals(x: Tensor, dtype: DType) -> Tensor:
    """`x` rounded to `dtype`, and then widened to the dtype that accumulates its totals."""
    return convert(convert(x, dtype), DType.int64 if dtype.is_bool else dtype.widened)


def _total(
    reducer: Reducer, x: Tensor, axis: Axes | None, dtype: DTypeLike | None, keepdims: bool
) -> Tensor:
    wanted = _total_dtype(x, dtype)
    total = _reduce(partial(Reduce, reducer), _for_totals(x, wanted), axis, keepdims)
    return convert(total, wanted)


@replayed
def sum(
    x: TensorLike,
    /,
    axis: Axes | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The sum over the given axes; by default, all.

    Unless `dtype` is given, bools and signed integers give int64, and unsigned integers uint64.
    16-bit floats are summed in float32, and rounded once.
    """
    return _total("sum", to_tensor(x), axis, dtype, keepdims)


def prod(
    x: TensorLike,
    /,
    axis: Axes | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The product over the given axes; by default, all. Its dtype is chosen as for `sum`."""
    return _total("prod", to_tensor(x), axis, dtype, keepdims)


@replayed
def max(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. An empty axis is an error."""
    return _reduce(partial(Extremum, "max"), to_tensor(x), axis, keepdims)


def min(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. An empty axis is an error."""
    return _reduce(partial(Extremum, "min"), to_tensor(x), axis, keepdims)


def all(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    return _reduce(partial(Reduce, "min"), truth(x), axis, keepdims)


def any(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is nonzero."""
    return _reduce(partial(Reduce, "max"), truth(x), axis, keepdims)


def count_nonzero(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are nonzero."""
    return sum(truth(x), axis, keepdims=keepdims)


@replayed
def mean(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the given axes; by default, all. Integers give float32, and no elements NaN."""
    tensor = to_tensor(x)
    wide = tensor if tensor.dtype.is_float else convert(tensor, _statistics_dtype(tensor))
    return _as_statistic_of(tensor, _reduce(Mean, wide, axis, keepdims))


def _statistics_dtype(x: Tensor) -> DType:
    """The float in which the statistics of `x` are computed."""
    if x.dtype.is_float:
        return x.dtype.widened
    return DType.float64 if x.dtype.itemsize > 2 else DType.float32


def _as_statistic_of(x: Tensor, statistic: Tensor) -> Tensor:
    """A statistic in the dtype of its result. One of wide integers keeps its unrounded value."""
    if statistic.dtype is DType.float64 and not x.dtype.is_float:
        return rounded(statistic)
    return convert(statistic, floating(x.dtype))


def _deviations(x: Tensor, axis: Axes | None) -> Tensor:
    """`x` less its mean. A second pass takes off the rounding error of the first mean."""
    x = views.unchanged(x)
    if x.dtype.is_integer and x.dtype.bits == 64:  # float64 would drop their last digits.
        x = convert(x - _reduce(partial(Reduce, "min"), x, axis, True), DType.uint64)
    wide = convert(x, _statistics_dtype(x))
    centered = wide - mean(wide, axis, keepdims=True)
    return centered - mean(centered, axis, keepdims=True)


def _wide_variance(x: Tensor, axis: Axes | None, correction: float, keepdims: bool) -> Tensor:
    squares = square(_deviations(x, axis))
    if as_float(correction, "correction") == 0:
        return mean(squares, axis, keepdims=keepdims)
    count = dims.product(x.shape[a] for a in as_axes(axis, x.ndim))
    freedom = apply("maximum", convert(count - float(correction), squares.dtype), 0)
    return sum(squares, axis, keepdims=keepdims) / freedom


@replayed
def var(
    x: TensorLike, /, axis: Axes | None = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance: the squared deviations, summed and divided by their count less `correction`.

    It keeps its digits far from zero, for integers up to the ends of their range.
    """
    tensor = to_tensor(x)
    return _as_statistic_of(tensor, _wide_variance(tensor, axis, correction, keepdims))


def std(
    x: TensorLike, /, axis: Axes | None = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The standard deviation, which is the square root of `var`."""
    tensor = to_tensor(x)
    deviation = apply("sqrt", _wide_variance(tensor, axis, correction, keepdims))
    return _as_statistic_of(tensor, deviation)


def _running_total(
    reducer: Reducer, x: Tensor, axis: int | None, dtype: DTypeLike | None, include_initial: bool
) -> Tensor:
    x = x if x.ndim else views.flattened(x)
    if axis is None and x.ndim != 1:
        raise AxisError(f"a tensor of rank {x.ndim} needs an axis; only a vector does not")
    axis, wanted = as_axis(0 if axis is None else axis, x.ndim), _total_dtype(x, dtype)
    totals = convert(emit(Scan(reducer, axis), _for_totals(x, wanted)), wanted)
    if not include_initial:
        return totals
    nothing = (0,) * x.ndim
    initial = constant(identity_of(reducer, wanted), wanted)
    return emit(Pad(replace_axis(nothing, axis, 1), nothing), totals, initial)


def cumulative_sum(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`, which may be left out only for a vector.

    With `include_initial`, it begins with a 0. Its dtype is chosen as for `sum`.
    """
    return _running_total("sum", to_tensor(x), axis, dtype, include_initial)


def cumulative_prod(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product, like `cumulative_sum`. With `include_initial`, it begins with a 1."""
    return _running_total("prod", to_tensor(x), axis, dtype, include_initial)


def diff(
    x: TensorLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """The differences of neighbours, taken `n` times, after joining `prepend` and `append`."""
    tensor = views.unchanged(to_tensor(x))
    axis = as_axis(axis, tensor.ndim)
    if as_int(n, "n") < 0:
        raise InvalidValueError(f"n cannot be negative: {n}")
    if n == 0:
        return tensor
    edge = replace_axis(tensor.shape, axis, 1)
    parts = promoted(*(part for part in (prepend, tensor, append) if part is not None))
    tensor = views.joined([p if p.ndim else views.stretched(p, edge) for p in parts], axis)
    for _ in range(n):
        size = dims.maximum(dims.subtract(tensor.shape[axis], 1), 0)
        later, earlier = (views.narrowed(tensor, axis, start, size) for start in (1, 0))
        tensor = apply("not_equal" if tensor.dtype.is_bool else "subtract", later, earlier)
    return tensor

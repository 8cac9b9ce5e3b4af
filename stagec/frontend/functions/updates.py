"""`x.at[key]`, whose methods give an updated copy of `x`."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import assignable
from stagec.frontend.functions.regions import combined, updated_copy
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.subscripts import Selection, lone_mask, parse, region_of
from stagec.frontend.hints import explaining_calls
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.ir.ops.indexing import Combiner

#: As in NumPy, a sum of bools is their `or`, and a product their `and`.
_FOR_BOOLS: dict[Combiner, Combiner] = {"add": "maximum", "multiply": "minimum"}


class Positions:
    """What `x.at` gives. It takes any subscript that `x` takes."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, key: object) -> Selected:
        return Selected(self._x, key)

    def __setitem__(self, key: object, value: object) -> None:
        raise InvalidTypeError("write x = x.at[key].set(value), or x[key] = value")

    __iter__ = None  # Python would otherwise try each subscript from 0 on, and never stop.


class Selected:
    """What `x.at[key]` gives. A value broadcasts to the shape of `x[key]`, in the dtype of `x`."""

    def __init__(self, x: Tensor, key: object) -> None:
        self._x, self._key = x, key

    @explaining_calls
    def get(self) -> Tensor:
        """A copy of `x[key]`."""
        return views.unchanged(self._x[self._key])

    @explaining_calls
    def set(self, values: TensorLike) -> Tensor:
        """`x` with `values` in those places. The last value for a place stays."""
        return self._updated(values, "replace")

    @explaining_calls
    def add(self, values: TensorLike) -> Tensor:
        """`x` with each of `values` added in its place."""
        return self._updated(values, "add")

    @explaining_calls
    def multiply(self, values: TensorLike) -> Tensor:
        """`x` with each of `values` multiplied into its place."""
        return self._updated(values, "multiply")

    @explaining_calls
    def min(self, values: TensorLike) -> Tensor:
        """`x` with the least of each element and its `values`. NaN wins."""
        return self._updated(values, "minimum")

    @explaining_calls
    def max(self, values: TensorLike) -> Tensor:
        """`x` with the greatest of each element and its `values`. NaN wins."""
        return self._updated(values, "maximum")

    def _updated(self, given: TensorLike, combiner: Combiner) -> Tensor:
        x = self._x
        entries, values = parse(self._key, x.ndim), assignable(given, x.dtype)
        if x.dtype.is_bool:
            combiner = _FOR_BOOLS.get(combiner, combiner)
        if (mask := lone_mask(entries, x.shape, values.ndim)) is not None:
            return views.reshaped(where(mask, combined(x, values, combiner), x), x.shape)
        region, steps = region_of(x, Selection(entries, x.shape, values.shape), values)
        return updated_copy(x, region, steps, combiner)

"""`Parameter`: a weight that a module declares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from stagec.errors import CaptureError, InvalidTypeError, ShapeError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import OpenSite, Scope, current_scope
from stagec.frontend.tracing.subgraphs import NamedWeight
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.graph import Value
from stagec.ir.types import HOST, DeviceRef, TensorType
from stagec.nn.naming import naming_of
from stagec.nn.paths import Part
from stagec.runtime.arrays.host import is_array


class Parameter(Tensor, Part, NamedWeight):
    """A weight of this shape and dtype (float32 by default), named by its attribute path.

    It holds no data. In a capture it acts as a tensor, and reading it declares the weight.
    """

    _view, _writes, _is_number, _is_weight = None, 0, False, True

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike | None = None) -> None:
        if is_array(shape):
            raise InvalidTypeError(
                "a Parameter takes a shape, not data; give the data to compile(fn, weights=...)"
            )
        sizes = shape if isinstance(shape, Iterable) else [shape]
        self._declared = TensorType(DType.float32 if dtype is None else dtype, sizes)
        if not self._declared.is_static:
            raise ShapeError(f"a Parameter needs fixed sizes, not {self._declared}")
        # This value only carries the type: `_value_in` gives each graph one of its own.
        self._traced_value = Value(self._declared)

    @property
    def device(self) -> DeviceRef:
        """The device of the program being traced."""
        scope = current_scope()
        return HOST if scope is None else scope.capture.device

    def _value_in(self, scope: Scope) -> Value:
        return naming_of(scope.capture).weight(self, self._declared, scope)

    def _placeholder_at(self, scope: Scope, sites: Sequence[OpenSite]) -> tuple[str, str] | None:
        name = naming_of(scope.capture).placeholder(self, sites)
        return None if name is None else (name, self._declared._key)

    def _claim(self, scope: Scope, name: str) -> None:
        naming_of(scope.capture).claim(name, self)

    def _memory(self, use: str = "data") -> NoReturn:
        raise CaptureError(
            f"{self!r} holds no data, so it cannot be used as {use}; give its module to "
            "compilation.compile(model, weights=...), and call the result"
        )

    def __copy__(self) -> Parameter:
        return Parameter(map(int, self.shape), self.dtype)

    def __deepcopy__(self, memo: object) -> Parameter:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Parameter({self._declared})"

"""What NumPy's ufuncs do with tensors. An array's operators arrive here too, `+=` among them."""

from __future__ import annotations

from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, user_location
from stagec.frontend.operators import function_named
from stagec.frontend.storage import Contents
from stagec.frontend.tracing.capture import current_scope

#: The ufuncs behind Python's operators, with their functions in F.
_OPERATORS: dict[np.ufunc, str] = {
    getattr(np, name): name
    for name in """add subtract multiply divide floor_divide remainder pow matmul bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift less less_equal greater
    greater_equal equal not_equal""".split()  # noqa: SIM905
}


def apply_ufunc(ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """`array + tensor` is a tensor, `array += tensor` writes the array, and all else is NumPy's."""
    targets = options.get("out", operands[:1] if method == "at" else ())
    if any(isinstance(target, Contents) for target in targets):
        raise InvalidTypeError(
            f"np.{ufunc.__name__} cannot write a tensor; use the tensor's own operators, as in "
            "x += y, or share its memory through np.from_dlpack(x)"
        )
    first, last = operands[0], operands[-1]
    is_operator = method == "__call__" and ufunc in _OPERATORS and isinstance(last, Contents)
    if is_operator and isinstance(first, np.ndarray | np.generic):
        scope = current_scope()
        is_traced_update = scope and targets and targets[0] is first and last._traced_values()
        if scope and is_traced_update:
            # No array can hold the result, so the name gets a tensor instead.
            scope.capture.unwritten_arrays.append((np.asarray(first), user_location()))
        if is_traced_update or not options:
            return function_named(_OPERATORS[ufunc])(first, last)
    options = {name: _for_numpy(value) for name, value in options.items()}
    return getattr(ufunc, method)(*map(_for_numpy, operands), **options)


def _for_numpy(value: object) -> object:
    return np.asarray(value) if isinstance(value, Contents) else value

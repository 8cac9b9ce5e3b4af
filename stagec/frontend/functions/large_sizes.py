"""Sizes such as `n ** 4`, which may leave int64 where Python's own ints go on."""

from __future__ import annotations

import math
from typing import Any

from stagec.frontend.operators import function_named
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, emit_all, resolve_size, size_as_tensor
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import Cast, CheckSizes
from stagec.ir.rules import Rules

_HIGHEST = int(DType.int64.highest)
#: No count of elements has a larger fixed factor.
_LARGEST_FACTOR = 2**31


def size_as_float64(size: Dim) -> Tensor:
    """`size`, whose sum is estimated in floats where it would wrap around."""
    resolved = resolve_size(size)
    _require_operands_fit(resolved)
    estimate: Any = sum(
        math.prod(map(_float64, map(dims.from_atom, monomial)), start=float(factor))
        for monomial, factor in dims.terms_of(resolved).items()
    )
    result: Tensor = function_named("where")(abs(estimate) < _HIGHEST / 2, _float64(size), estimate)
    return result


def may_wrap(size: Size) -> bool:
    """Whether `size` may not fit in int64. A product of distinct dims counts elements, and does."""
    terms = dims.terms_of(size).items()
    if not any(len(set(m)) < len(m) or (m and abs(f) > _LARGEST_FACTOR) for m, f in terms):
        return False
    return max(map(abs, dims.bounds(resolve_size(size)))) > _HIGHEST


def require_int64(size: Size) -> None:
    """Has each call check that computing `size` does not wrap around."""
    _require_operands_fit(size)
    _require_fit(size)


def _require_operands_fit(size: Size) -> None:
    for atom in dims.all_atoms(size):
        for operand in atom.operands:
            _require_fit(operand)


def _require_fit(size: Size) -> None:
    if not may_wrap(size):
        return
    rules, resolved = Rules(), resolve_size(size)
    reason = f"{size} does not fit in int64; compute with F.asarray(dim, F.float64) instead"
    rules.at_least(_HIGHEST, resolved, reason)
    rules.at_least(resolved, -_HIGHEST, reason)
    for check in rules.checks:
        emit_all(CheckSizes.of(check))


def _float64(size: Size) -> Tensor | float:
    return emit(Cast(DType.float64), size_as_tensor(size)) if isinstance(size, Dim) else float(size)

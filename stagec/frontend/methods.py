"""The functions of F that tensors also have as methods, so that `x.sum(0)` is `F.sum(x, 0)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stagec.frontend.operators import function_named

if TYPE_CHECKING:
    from stagec.frontend.tensor import Tensor


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *args: Any, **options: Any) -> Tensor:
        return function_named(name)(self, *args, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`F.{name}` of this tensor."
    return method


def _spread_method(name: str) -> Callable[..., Tensor]:
    """For a function whose second argument is a sequence, which may be given entry by entry."""

    def method(self: Tensor, /, *entries: Any, **options: Any) -> Tensor:
        is_whole = len(entries) == 1 or bool(options and not entries)
        return function_named(name)(self, *(entries if is_whole else [entries]), **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`F.{name}` of this tensor, given one sequence or its entries."
    return method


class Methods:
    """The methods of `Tensor` that only call F."""

    __slots__ = ()

    astype = _method("astype")
    reshape = _spread_method("reshape")
    permute = _spread_method("permute_dims")
    broadcast_to = _method("broadcast_to")
    transpose = _method("transpose")
    swapaxes = _method("swapaxes")
    flatten = _method("flatten")
    squeeze = _method("squeeze")
    unsqueeze = _method("expand_dims")

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    prod = _method("prod")
    std = _method("std")
    sum = _method("sum")
    var = _method("var")

    clip = _method("clip")

"""Plain descriptions of inputs, values and renamings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stagec.errors import InvalidTypeError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.types import ShapedType, SizeLike

#: How a list of dims shows a size that only a run decides.
DYNAMIC = -1


def dims_of(type: ShapedType) -> tuple[int, ...]:
    """The sizes of `type`, with -1 for each that is symbolic."""
    return tuple([size if isinstance(size, int) else DYNAMIC for size in type.shape])


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A named tensor type. A dim of -1 is dynamic, and its entry of `dim_names` may name it.

    A name or a `Dim` may also stand in `dims` itself.
    """

    name: str
    dtype: DType
    dims: tuple[SizeLike, ...]
    dim_names: tuple[str | None, ...]

    def __init__(
        self,
        name: str,
        dtype: DTypeLike,
        dims: Sequence[SizeLike],
        dim_names: Sequence[str | None] | None = None,
    ) -> None:
        names = () if dim_names is None else dim_names
        for role, entries in (("dims", dims), ("dim_names", names)):
            if isinstance(entries, str) or not isinstance(entries, Sequence):
                raise InvalidTypeError(f"{role} must be a sequence, not {entries!r}")
        vars(self).update(
            name=name, dtype=as_dtype(dtype), dims=tuple(dims), dim_names=tuple(names)
        )


def spec_of(name: str, type: ShapedType) -> TensorSpec:
    """The spec of a tensor of `type`. A fixed dim's name is empty."""
    names = [size.name or str(size) if isinstance(size, Dim) else "" for size in type.shape]
    return TensorSpec(name, type.dtype, dims_of(type), names)


class Rename(NamedTuple):
    """A name that `merge` had to change, since the graph already used it."""

    kind: Literal["input", "output", "node", "constant", "dim"]
    old_name: str
    new_name: str

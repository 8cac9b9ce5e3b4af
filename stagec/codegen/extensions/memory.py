"""The tensors and the scratch memory of an extension op's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from stagec.codegen.builder.pointers import Ptr
from stagec.codegen.builder.values import Val as OwnVal
from stagec.codegen.extensions.values import Operand, Val, as_own, check_lanes, describe
from stagec.codegen.numerics import conversions
from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size

Position: TypeAlias = "Val | Size"
Element: TypeAlias = "Position | tuple[Position, ...]"


class Memory:
    """Elements of `dtype`, in row-major order. Only an index that is an int is checked."""

    __iter__ = None  # Indexing until it fails would never end on a symbolic axis.

    def __init__(
        self, pointer: Ptr, shape: Shape, index: Callable[[Position], OwnVal], is_writable: bool
    ) -> None:
        self.dtype, self.shape = pointer.dtype, shape
        self._pointer, self._index, self._is_writable = pointer, index, is_writable

    def reshape(self, *shape: Size) -> Memory:
        """The same elements under another shape. One size may be -1, if it is the first."""
        if shape and isinstance(shape[0], int) and shape[0] == -1:
            rest = dims.maximum(dims.product(shape[1:]), 1)
            shape = (dims.floor_divide(dims.product(self.shape), rest), *shape[1:])
        low, high = dims.bounds(dims.subtract(dims.product(shape), dims.product(self.shape)))
        if low > 0 or high < 0:
            raise ShapeError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        return Memory(self._pointer, shape, self._index, self._is_writable)

    def __getitem__(self, element: Element) -> Val:
        return self.load(element)

    def __setitem__(self, element: Element, value: Operand) -> None:
        self.store(element, value)

    def load(self, element: Element, lanes: int = 1, mask: Val | None = None) -> Val:
        """`lanes` consecutive elements. Those outside `mask` are not read, and give zero."""
        check_lanes(lanes)
        loaded = self._address(element).load(lanes, _mask_of(mask, lanes))
        return Val(conversions.from_storage(loaded))

    def store(self, element: Element, value: Operand, mask: Val | None = None) -> None:
        """Writes the lanes of `value` that are within `mask` to consecutive elements."""
        if not self._is_writable:
            raise InvalidValueError("a kernel cannot write its inputs")
        stored = as_own(self._pointer.builder, value, self.dtype)
        if stored.dtype is not self.dtype.widened:
            raise InvalidTypeError(f"{describe(value)} cannot be stored as {self.dtype}; cast it")
        if isinstance(mask, Val) and stored.lanes == 1:
            stored = stored.spread(mask.lanes)
        within = _mask_of(mask, stored.lanes)
        self._address(element).store(conversions.to_storage(stored, self.dtype), within)

    def _address(self, element: Element) -> Ptr:
        positions = element if isinstance(element, tuple) else (element,)
        if len(positions) != len(self.shape):
            raise ShapeError(f"{len(positions)} indices are given for {len(self.shape)} axes")
        pointer = self._pointer
        for axis, (position, size) in enumerate(zip(positions, self.shape, strict=True)):
            if isinstance(position, int) and not 0 <= position < dims.bounds(size)[1]:
                raise OutOfRangeError(
                    f"index {position} is out of range for an axis of size {size}"
                )
            pointer += self._index(position) * self._index(dims.product(self.shape[axis + 1 :]))
        return pointer


def _mask_of(mask: object, lanes: int) -> OwnVal | None:
    if mask is None:
        return None
    if not (isinstance(mask, Val) and mask.dtype.is_bool and mask.lanes in (1, lanes)):
        raise InvalidTypeError(f"a mask of {lanes} bool lanes is needed, not {describe(mask)}")
    return mask._own

"""The tensors and the scratch memory of an extension op's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from stagec.codegen import conversions
from stagec.codegen.extensions.arithmetic import describe
from stagec.codegen.pointers import Ptr
from stagec.codegen.values import Operand, Val
from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size

Position: TypeAlias = "Val | Size"
Element: TypeAlias = "Position | tuple[Position, ...]"

_LANES = (1, 2, 4, 8, 16, 32, 64)


class Memory:
    """Elements of `dtype`, in row-major order. Only an index that is an int is checked."""

    def __init__(
        self, pointer: Ptr, shape: Shape, index: Callable[[Position], Val], is_writable: bool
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
        _check_mask(mask, lanes)
        return conversions.from_storage(self._address(element).load(lanes, mask))

    def store(self, element: Element, value: Operand, mask: Val | None = None) -> None:
        """Writes the lanes of `value` that are within `mask` to consecutive elements."""
        if not self._is_writable:
            raise InvalidValueError("a kernel cannot write its inputs")
        if not isinstance(value, Val):
            value = self._pointer.builder.constant(value, self.dtype.widened)
        if value.dtype is not self.dtype.widened:
            raise InvalidTypeError(f"{describe(value)} cannot be stored as {self.dtype}; cast it")
        if isinstance(mask, Val) and value.lanes == 1:
            value = value.spread(mask.lanes)
        _check_mask(mask, value.lanes)
        self._address(element).store(conversions.to_storage(value, self.dtype), mask)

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


def check_lanes(lanes: int) -> None:
    if type(lanes) is not int or lanes not in _LANES:
        raise InvalidValueError(f"a vector has a power of two of lanes up to 64, not {lanes!r}")


def _check_mask(mask: object, lanes: int) -> None:
    if mask is not None and not (
        isinstance(mask, Val) and mask.dtype.is_bool and mask.lanes in (1, lanes)
    ):
        raise InvalidTypeError(f"a mask of {lanes} bool lanes is needed, not {describe(mask)}")

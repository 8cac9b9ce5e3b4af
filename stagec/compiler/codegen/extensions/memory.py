"""The tensors and the scratch memory of an extension op's kernel, and the checks on indices."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val as OwnVal
from stagec.compiler.codegen.extensions.values import Operand, Val, as_own, check_lanes, describe
from stagec.compiler.codegen.math import conversions
from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType

Position: TypeAlias = "Val | Size"
Element: TypeAlias = "Position | tuple[Position, ...]"


class Memory:
    """An input, an output or the scratch memory of a kernel, dense and in row-major order.

    `x[i, j]` reads one element and `y[i, j] = value` writes one. Inputs are read-only, and outputs
    start as zeros.

    Every index is checked when the kernel runs, and a negative one does not count from the end. An
    access that is out of range touches no memory. No later kernel runs, and the call raises
    `IndexError`.
    """

    #: The dtype of the elements.
    dtype: DType
    #: The size of each axis, which may be symbolic.
    shape: Shape

    __iter__ = None  # Indexing until it fails would never end on a symbolic axis.

    def __init__(
        self,
        pointer: Ptr,
        shape: Shape,
        index: Callable[[Position], OwnVal],
        guard: Guard,
        is_writable: bool,
    ) -> None:
        self.dtype, self.shape = pointer.dtype, shape
        self._pointer, self._index, self._is_writable = pointer, index, is_writable
        self._guard: Guard | None = guard
        #: The real number of elements. A reshape by symbolic sizes might claim more.
        self._count = dims.product(shape)

    def unchecked(self) -> Memory:
        """The same memory with no check of its indices. A bad one reaches other memory, as in C."""
        view = copy.copy(self)
        view._guard = None
        return view

    @dims.by_form
    def reshape(self, *shape: Size) -> Memory:
        """The same elements under another shape. One size may be -1, if it is the first."""
        if shape and isinstance(shape[0], int) and shape[0] == -1:
            rest = dims.maximum(dims.product(shape[1:]), 1)
            shape = (dims.product(self.shape) // rest, *shape[1:])
        low, high = dims.bounds(dims.product(shape) - dims.product(self.shape))
        if low > 0 or high < 0:
            raise ShapeError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        view = copy.copy(self)
        view.shape = shape
        return view

    def __getitem__(self, element: Element) -> Val:
        return self.load(element)

    def __setitem__(self, element: Element, value: Operand) -> None:
        self.store(element, value)

    @dims.by_form
    def load(self, element: Element, lanes: int = 1, mask: Val | None = None) -> Val:
        """Reads `lanes` consecutive elements from the index `element` on.

        They may run on into the next row. Lanes where `mask` is false are not read, and give zero.
        """
        check_lanes(lanes)
        within, b = _mask_of(mask, lanes), self._pointer.builder
        zeros = [b.constant(0, self.dtype, lanes)]
        (loaded,) = self._access(element, lanes, within, lambda at: [at.load(lanes, within)], zeros)
        return Val(conversions.from_storage(loaded))

    @dims.by_form
    def store(self, element: Element, value: Operand, mask: Val | None = None) -> None:
        """Writes the lanes of `value` to consecutive elements from the index `element` on.

        They may run on into the next row. Lanes where `mask` is false are not written.
        """
        if not self._is_writable:
            raise InvalidValueError("a kernel cannot write its inputs")
        stored = as_own(self._pointer.builder, value, self.dtype)
        if stored.dtype is not self.dtype.widened:
            raise InvalidTypeError(f"{describe(value)} cannot be stored as {self.dtype}; cast it")
        if isinstance(mask, Val) and stored.lanes == 1:
            stored = stored.spread(mask.lanes)
        within = _mask_of(mask, stored.lanes)

        def write(address: Ptr) -> list[OwnVal]:
            address.store(conversions.to_storage(stored, self.dtype), within)
            return []

        self._access(element, stored.lanes, within, write, [])

    def _access(
        self,
        element: Element,
        lanes: int,
        mask: OwnVal | None,
        access: Callable[[Ptr], list[OwnVal]],
        otherwise: list[OwnVal],
    ) -> list[OwnVal]:
        """What `access` gives at the address of `element`, or `otherwise` if that is refused."""
        b, guard, positions = self._pointer.builder, self._guard, self._positions(element)
        offset = b.index(0)
        for axis, position in enumerate(positions):
            offset += position * self._index(dims.product(self.shape[axis + 1 :]))
        address = self._pointer + offset
        if guard is None:
            return access(address)

        def bounds(first: OwnVal | int, last: OwnVal | int) -> list[_Bound]:
            """The first lane lies in each axis. The others may run on into the next row."""
            start = [*positions[:-1], *(position + first for position in positions[-1:])]
            pairs = [*zip(start, self.shape, strict=True), (offset + last, self._count)]
            return [_Bound(index, extent, self._index(extent)) for index, extent in pairs]

        def reported() -> list[OwnVal]:
            guard.allows(bounds(0, lanes - 1))
            return otherwise

        def by_lanes() -> list[OwnVal]:
            """The lanes that are out of range may be just those outside the mask."""
            assert mask is not None
            numbers, active = b.vector(range(lanes), DType.int64), mask.spread(lanes)
            first = active.select(numbers, lanes).fold(OwnVal.minimum)
            last = active.select(numbers, -1).fold(OwnVal.maximum)
            (is_allowed,) = b.choose(
                last >= 0,
                lambda: [guard.allows(bounds(first, last))],
                lambda: [b.constant(False, DType.bool)],
            )
            return b.choose(is_allowed, lambda: access(address), lambda: otherwise)

        is_inside = _all_hold(bounds(0, lanes - 1))
        return b.choose(is_inside, lambda: access(address), reported if mask is None else by_lanes)

    def _positions(self, element: Element) -> list[OwnVal]:
        positions = element if isinstance(element, tuple) else (element,)
        if len(positions) != len(self.shape):
            raise ShapeError(f"{len(positions)} indices are given for {len(self.shape)} axes")
        for position, size in zip(positions, self.shape, strict=True):
            if isinstance(position, int) and not 0 <= position < dims.bounds(size)[1]:
                raise OutOfRangeError(
                    f"index {position} is out of range for an axis of size {size}"
                )
        return [*map(self._index, positions)]


def _mask_of(mask: object, lanes: int) -> OwnVal | None:
    if mask is None:
        return None
    if not (isinstance(mask, Val) and mask.dtype.is_bool and mask.lanes in (1, lanes)):
        raise InvalidTypeError(f"a mask of {lanes} bool lanes is needed, not {describe(mask)}")
    return mask._own


#: Gives the number, among the program's checks, of the one for an axis of this size.
CheckNumbers: TypeAlias = Callable[[Size], int]

#: LLVM's weakest atomic ordering.
_MONOTONIC = "2 : i64"


class _Bound(NamedTuple):
    """`position` must lie in an axis of `extent`, whose value in the kernel is `end`."""

    position: OwnVal
    extent: Size
    end: OwnVal

    def holds(self) -> OwnVal:
        return self.position.to(DType.uint64) < self.end.to(DType.uint64)


class Guard(NamedTuple):
    """Reports the first index that is out of range, which ends the run once the kernel is done.

    `status` points to two words. The first is 0, or one more than the number of the check that
    failed. The second is the bad index.
    """

    status: Ptr
    numbers: CheckNumbers

    def allows(self, bounds: Sequence[_Bound]) -> OwnVal:
        """Whether all of `bounds` hold. One that does not is reported."""
        for bound in bounds:
            with self.status.builder.when(~bound.holds()):
                self._report(bound)
        return _all_hold(bounds)

    def _report(self, bound: _Bound) -> None:
        """Of several threads that fail at once, only one gets to write its index."""
        b = self.status.builder
        passing, failed = b.index(0), b.index(self.numbers(bound.extent) + 1)
        orderings = {"success_ordering": _MONOTONIC, "failure_ordering": _MONOTONIC}
        pair_type = b.unit.type("!llvm.struct<(i64, i1)>")
        outcome = b.emit("llvm.cmpxchg", [self.status, passing, failed], [pair_type], orderings)
        pair = passing.alike(outcome.result, b.scope)
        is_first = b.pure("llvm.extractvalue", [pair], DType.bool, 1, position="array<i64: 1>")
        with b.when(is_first):
            self.status[1] = bound.position


def _all_hold(bounds: Sequence[_Bound]) -> OwnVal:
    return reduce(operator.and_, (bound.holds() for bound in bounds))

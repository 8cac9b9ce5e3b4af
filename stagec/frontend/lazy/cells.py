"""Cells: the values of tensors outside a capture, computed or still pending."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stagec.errors import Location
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.placement import Memory, mixed_devices

#: A dtype and a fixed shape. It is quicker to make and to hash than a `TensorType`.
Layout = tuple[DType, tuple[int, ...]]


class _Reference(weakref.ref[Any]):
    """Compares by identity, since `==` of tensors is an op."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Cell:
    """A value that never changes: an `array`, or until that is known, `op` on `operands`.

    A cell keeps its operands alive, and knows its users without keeping them: the tensors that
    hold it, and the cells that read it.

    A cell that comes from numbers and host arrays alone has no `device`. It goes wherever its
    reader is computed, and any array of its own is on the host.
    """

    __slots__ = (
        "__weakref__",
        "_users",
        "_views",
        "array",
        "depth",
        "device",
        "held_bytes",
        "landmark",
        "layout",
        "location",
        "op",
        "operands",
        "was_passed_over",
    )

    op: Op
    _views: set[_Reference]
    #: The user's line, if the op may fail when it is computed.
    location: Location | None
    #: Whether a program has had the value in its registers, and did not store it.
    was_passed_over: bool
    #: Of the pending chains that lead here: the most ops, the most bytes read, the largest op key.
    depth: int
    held_bytes: int
    landmark: str

    def __init__(
        self, layout: Layout, array: Memory | None = None, device: DeviceRef | None = None
    ) -> None:
        self.layout, self.array, self.device = layout, array, device
        self.operands: Sequence[Cell] = ()
        self._users: set[_Reference] = set()

    @staticmethod
    def pending(op: Op, operands: Sequence[Cell], layout: Layout) -> Cell:
        """The only output of `op`."""
        cell = Cell(layout, None, common_device(operands))
        cell.op, cell.operands, cell.location, cell.was_passed_over = op, operands, None, False
        depth, inherited_bytes, own_bytes, landmark = 0, 0, 0, op.key
        for operand in operands:
            operand.add_user(cell)
            if operand.array is None:
                depth = max(depth, operand.depth)
                inherited_bytes = max(inherited_bytes, operand.held_bytes)
                landmark = max(landmark, operand.landmark)
            else:
                own_bytes += operand.array.nbytes
        cell.depth, cell.landmark = depth + 1, landmark
        cell.held_bytes = inherited_bytes + own_bytes
        return cell

    @property
    def type(self) -> TensorType:
        return TensorType(*self.layout)

    @property
    def nbytes(self) -> int:
        dtype, shape = self.layout
        return math.prod(shape) * dtype.itemsize

    def add_user(self, user: object) -> None:
        self._users.add(_Reference(user, self._users.discard))

    def users(self) -> list[Any]:
        """The tensors that hold this cell, and the pending cells that read it."""
        return [
            user
            for user in _alive(self._users)
            if (user.array is None if type(user) is Cell else user._cell is self)
        ]

    def add_view(self, view: object) -> None:
        """Notes a view that keeps what it has read from this cell, until its base is written."""
        self._views = getattr(self, "_views", set())
        self._views.add(_Reference(view, self._views.discard))

    def views(self) -> list[Any]:
        return _alive(getattr(self, "_views", set()))

    def fill(self, array: Memory) -> None:
        """Gives the cell its value, and lets go of what that was computed from."""
        self.array, self.operands = array, ()


def _alive(references: set[_Reference]) -> list[Any]:
    return [found for reference in references.copy() if (found := reference()) is not None]


def common_device(cells: Iterable[Cell]) -> DeviceRef | None:
    """Where an op on `cells` runs, if any of them has a device."""
    device = None
    for cell in cells:
        if device is None:
            device = cell.device
        elif cell.device is not device and cell.device not in (None, device):
            assert cell.device is not None
            raise mixed_devices("one operand", device, f"another, {cell.type},", cell.device)
    return device


def pending_in_order(roots: Iterable[Cell]) -> list[Cell]:
    """The pending cells that `roots` need, themselves included, each after its operands."""
    order: dict[Cell, None] = {}
    stack: list[tuple[Cell | None, Iterator[Cell]]] = [(None, iter(roots))]
    while stack:
        cell, operands = stack[-1]
        for operand in operands:
            if operand.array is None and operand not in order:
                stack.append((operand, iter(operand.operands)))
                break
        else:
            stack.pop()
            if cell is not None:
                order[cell] = None
    return list(order)

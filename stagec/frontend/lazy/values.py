"""Values: the values of tensors outside a capture, computed or still pending."""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from stagec.errors import Location
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.arrays.placement import Memory, mixed_devices
from stagec.support.process import lock_freed_by_fork

#: A dtype and a fixed shape. It is quicker to make and to hash than a `TensorType`.
Layout = tuple[DType, tuple[int, ...]]

#: A list of weak references is looked at each time that it has grown by this many.
_SWEEP_EVERY = 64
_sweeping = lock_freed_by_fork()
_HASH_MASK = 2**60 - 1


@lru_cache(maxsize=4096)
def _hash_of(key: str) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32(key.encode())


class LazyValue:
    """A value that never changes: an `array`, or until that is known, `op` on `operands`.

    A value keeps its operands alive, and knows its users without keeping them: the tensors that
    hold it, and the values that read it.

    A value that comes from numbers and host arrays alone has no `device`. It goes wherever its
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
        "history",
        "landmark",
        "layout",
        "level",
        "location",
        "op",
        "operands",
        "was_passed_over",
    )

    op: Op
    #: The user's line, if the op may fail when it is computed.
    location: Location | None
    #: Whether a program has had the value in its registers, and did not store it.
    was_passed_over: bool
    #: Of the longest chain that leads here, computed or not: its length, and a rolling hash of its
    #: last 30 ops.
    level: int
    history: int
    #: Of the pending chains that lead here: the most ops, the most bytes read, the largest history.
    #: A computed value has no depth or landmark, unless a long chain was cut at it.
    depth: int
    held_bytes: int
    landmark: int

    def __init__(
        self, layout: Layout, array: Memory | None = None, device: DeviceRef | None = None
    ) -> None:
        self.layout, self.array, self.device = layout, array, device
        self.operands: Sequence[LazyValue] = ()
        self.depth = self.level = self.history = self.landmark = 0
        self._users: list[weakref.ref[Any]] = []
        self._views: list[weakref.ref[Any]] | None = None

    @staticmethod
    def pending(op: Op, operands: Sequence[LazyValue], layout: Layout) -> LazyValue:
        """The only output of `op`. It is made for every op, so it spares itself calls."""
        value = LazyValue(layout)
        value.op, value.operands, value.location, value.was_passed_over = op, operands, None, False
        depth = inherited_bytes = own_bytes = level = history = landmark = 0
        device, reference = None, weakref.ref(value)
        for operand in operands:
            if operand.device is not None and operand.device is not device:
                device = operand.device if device is None else common_device(operands)
            operand._users.append(reference)
            if not len(operand._users) % _SWEEP_EVERY:
                _sweep(operand._users)
            if operand.level > level:
                level, history = operand.level, operand.history
            if operand.depth > depth:
                depth = operand.depth
            if operand.landmark > landmark:
                landmark = operand.landmark
            if operand.array is not None:
                own_bytes += operand.array.nbytes
            elif operand.held_bytes > inherited_bytes:
                inherited_bytes = operand.held_bytes
        value.history = history = (4 * history + _hash_of(op.key)) & _HASH_MASK
        value.device, value.depth, value.level = device, depth + 1, level + 1
        value.landmark = history if history > landmark else landmark
        value.held_bytes = inherited_bytes + own_bytes
        return value

    @property
    def type(self) -> TensorType:
        return TensorType(*self.layout)

    @property
    def nbytes(self) -> int:
        dtype, shape = self.layout
        return math.prod(shape) * dtype.itemsize

    def add_user(self, user: object) -> None:
        self._users.append(weakref.ref(user))
        if not len(self._users) % _SWEEP_EVERY:
            _sweep(self._users)

    def users(self) -> list[Any]:
        """The tensors that hold this value, and the pending values that read it."""
        return [
            user
            for reference in self._users.copy()
            if (user := reference()) is not None
            and (user.array is None if type(user) is LazyValue else user._lazy is self)
        ]

    def add_view(self, view: object) -> None:
        """Notes a view that keeps what it has read from this value, until its base is written."""
        self._views = self._views or []
        self._views.append(weakref.ref(view))
        if not len(self._views) % _SWEEP_EVERY:
            _sweep(self._views)

    def views(self) -> list[Any]:
        return [view for found in list(self._views or ()) if (view := found()) is not None]

    def fill(self, array: Memory) -> None:
        """Gives the value its value, and lets go of what that was computed from."""
        self.array, self.operands, self.depth, self.landmark = array, (), 0, 0


def _sweep(references: list[weakref.ref[Any]]) -> None:
    """Drops the dead ones if the list has just doubled, and they are most of it.

    That takes constant time for each entry. Other threads may append meanwhile.
    """
    with _sweeping:
        end = len(references)
        if end.bit_count() == 1:
            alive = [reference for reference in references[:end] if reference() is not None]
            if 2 * len(alive) < end:
                references[:end] = alive


def common_device(values: Iterable[LazyValue]) -> DeviceRef | None:
    """Where an op on `values` runs, if any of them has a device."""
    device = None
    for value in values:
        if device is None:
            device = value.device
        elif value.device is not device and value.device not in (None, device):
            assert value.device is not None
            raise mixed_devices("one operand", device, f"another, {value.type},", value.device)
    return device


def pending_in_order(roots: Iterable[LazyValue]) -> list[LazyValue]:
    """The pending values that `roots` need, themselves included, each after its operands."""
    order: dict[LazyValue, None] = {}
    stack: list[tuple[LazyValue | None, Iterator[LazyValue]]] = [(None, iter(roots))]
    while stack:
        value, operands = stack[-1]
        for operand in operands:
            if operand.array is None and operand not in order:
                stack.append((operand, iter(operand.operands)))
                break
        else:
            stack.pop()
            if value is not None:
                order[value] = None
    return list(order)

"""The values of tensors outside a capture, which are computed or still pending."""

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
FixedType = tuple[DType, tuple[int, ...]]

#: A list of weak references is swept of dead ones each time that it has grown by this many.
_SWEEP_EVERY = 64
_sweeping = lock_freed_by_fork()
_HASH_MASK = 2**60 - 1
_NONE = frozenset[int]()


@lru_cache(maxsize=4096)
def _hash_of(key: str) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32(key.encode())


class LazyValue:
    """A value that never changes: an `array`, or until that is known, `op` on `operands`.

    It keeps its operands alive, and knows its users without keeping them alive. They are the
    tensors that hold it, and the pending values that read it.

    A value that comes from numbers and host arrays alone has no `device`. It goes wherever its
    reader is computed, and any array of its own is on the host.
    """

    __slots__ = (
        "__weakref__",
        "_users",
        "array",
        "chain_hash",
        "depth",
        "device",
        "fixed_type",
        "held_bytes",
        "level",
        "location",
        "op",
        "operands",
        "peak_hash",
        "varying",
        "was_discarded",
    )

    op: Op
    #: The user's line, if the op may fail when it is computed.
    location: Location | None
    #: Whether a program has computed the value on the way to others, and did not store it.
    was_discarded: bool
    #: The number of ops in the longest chain that leads here, whether they are computed or not.
    level: int
    #: A rolling hash of the last 30 ops of that chain.
    chain_hash: int
    #: The number of ops in the longest pending chain that leads here. It is 0 once the value is
    #: computed, unless a long chain was cut here.
    depth: int
    #: The most bytes that a pending chain to here keeps alive.
    held_bytes: int
    #: The largest `chain_hash` along the pending chains. A long chain is cut where that recurs.
    peak_hash: int
    #: Those of its sizes that have come from data: see `varying.py`.
    varying: frozenset[int]

    def __init__(
        self, fixed_type: FixedType, array: Memory | None = None, device: DeviceRef | None = None
    ) -> None:
        self.fixed_type, self.array, self.device = fixed_type, array, device
        self.operands: Sequence[LazyValue] = ()
        self.depth = self.level = self.chain_hash = self.peak_hash = 0
        self.varying = _NONE
        self._users: list[weakref.ref[Any]] = []

    @staticmethod
    def pending(op: Op, operands: Sequence[LazyValue], fixed_type: FixedType) -> LazyValue:
        """The only output of `op`. This runs for every op, so it avoids calls such as `max`."""
        value = LazyValue(fixed_type)
        value.op, value.operands, value.location, value.was_discarded = op, operands, None, False
        depth = inherited_bytes = own_bytes = level = chain_hash = peak_hash = 0
        device, reference = None, weakref.ref(value)
        for operand in operands:
            if operand.device is not None and operand.device is not device:
                device = operand.device if device is None else common_device(operands)
            operand._users.append(reference)
            if not len(operand._users) % _SWEEP_EVERY:
                _sweep(operand._users)
            if operand.varying:
                value.varying = _varying_sizes(fixed_type[1], operands)
            if operand.level > level:
                level, chain_hash = operand.level, operand.chain_hash
            if operand.depth > depth:
                depth = operand.depth
            if operand.peak_hash > peak_hash:
                peak_hash = operand.peak_hash
            if operand.array is not None:
                own_bytes += operand.array.nbytes
            elif operand.held_bytes > inherited_bytes:
                inherited_bytes = operand.held_bytes
        value.chain_hash = chain_hash = (4 * chain_hash + _hash_of(op.key)) & _HASH_MASK
        value.device, value.depth, value.level = device, depth + 1, level + 1
        value.peak_hash = chain_hash if chain_hash > peak_hash else peak_hash
        value.held_bytes = inherited_bytes + own_bytes
        return value

    @property
    def type(self) -> TensorType:
        return TensorType(*self.fixed_type)

    @property
    def nbytes(self) -> int:
        dtype, shape = self.fixed_type
        return math.prod(shape) * dtype.itemsize

    def add_user(self, user: object) -> None:
        """Notes a tensor that holds this value, or a view that has read from it."""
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

    def views_of(self, base: object) -> list[Any]:
        """The views of `base` that have read from this value, and keep that until it is written."""
        noted = [reference() for reference in self._users.copy()]
        tensors = [user for user in noted if user is not None and type(user) is not LazyValue]
        return [tensor for tensor in tensors if tensor is not base and tensor._base is base]

    def fill(self, array: Memory) -> None:
        """Gives the value its array, and lets go of what that was computed from."""
        self.array, self.operands, self.depth, self.peak_hash = array, (), 0, 0


def _varying_sizes(shape: tuple[int, ...], operands: Sequence[LazyValue]) -> frozenset[int]:
    """The sizes of a result that are, or are derived from, varying sizes of its operands."""
    varying = {size for operand in operands for size in operand.varying}
    fixed = {size for operand in operands for size in operand.fixed_type[1]} - varying
    return frozenset(shape).difference(fixed, (0, 1))


def _sweep(references: list[weakref.ref[Any]]) -> None:
    """Drops the dead references if the list has just doubled, and they are most of it.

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

"""Runs the host references of extension ops when a program's code calls back.

Each compiled callable has a cache for what its host references prepare, such as FFT plans.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims, families
from stagec.ir.dtypes import Array, DType
from stagec.ir.families import blaming
from stagec.ir.types import ShapedType, format_shape
from stagec.runtime.arrays.memory import address_of, allocate
from stagec.runtime.program import HostCall, Linkage
from stagec.support.process import lock_freed_by_fork

T = TypeVar("T")


@dataclass(frozen=True)
class ExtensionCacheLimits:
    """What an `ExtensionCacheStore` may hold."""

    #: The most entries, of all families together.
    max_entries: int = 256
    #: The most bytes. A value that is larger by itself is not kept.
    max_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        if not all(type(limit) is int and limit >= 0 for limit in astuple(self)):
            raise InvalidValueError(f"limits are ints from 0 up, not {self}")


@dataclass(frozen=True)
class ExtensionCacheStats:
    """What a cache holds, and what it has done since it was last cleared."""

    #: The entries that it holds.
    entries: int = 0
    #: The bytes that they count.
    bytes: int = 0
    #: The calls of `cached` that found their value.
    hits: int = 0
    #: The calls of `cached` that made their value.
    misses: int = 0
    #: The entries that were dropped to keep within the limits.
    evictions: int = 0


#: A family, the op's class, its payload, and the user's key. The class is part of it because one
#: that is defined again must not get the old one's entries.
_Key = tuple[str, type, str, Hashable]


class ExtensionCacheStore:
    """The values that `cached` keeps for one compiled callable or one `jit` function.

    Each family and payload has keys of its own. What was used longest ago is dropped first. Threads
    may share it.
    """

    def __init__(self) -> None:
        self._limits = ExtensionCacheLimits()
        self._entries: OrderedDict[_Key, tuple[Any, int]] = OrderedDict()
        #: For each family, the fields of its `ExtensionCacheStats`.
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._lock = lock_freed_by_fork()

    @property
    def limits(self) -> ExtensionCacheLimits:
        """The bounds, which may be replaced. Lowering them drops entries at once."""
        return self._limits

    @limits.setter
    def limits(self, limits: ExtensionCacheLimits) -> None:
        if not isinstance(limits, ExtensionCacheLimits):
            raise InvalidTypeError(f"limits are an ExtensionCacheLimits, not {limits!r:.80}")
        with self._lock:
            self._limits = limits
            self._trim()

    def stats(self, family_id: str | None = None) -> ExtensionCacheStats:
        """The counts of one family, or of all."""
        total: Counter[str] = Counter()
        with self._lock:
            for family, counts in self._counts.items():
                if family_id in (None, family):
                    total.update(counts)
        return ExtensionCacheStats(**total)

    def clear(self, family_id: str | None = None) -> None:
        """Drops the entries and the counts of one family, or of all."""
        with self._lock:
            for key in [key for key in self._entries if family_id in (None, key[0])]:
                del self._entries[key]
            for family in [family for family in self._counts if family_id in (None, family)]:
                del self._counts[family]

    def _fetch(self, key: _Key, make: Callable[[], T], nbytes: int | None) -> T:
        """The entry under `key`, made if there is none. Threads that race may each make one."""
        family = key[0]
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                self._counts[family].update(hits=1)
                found: T = self._entries[key][0]
                return found
            self._counts[family].update(misses=1)
        value = make()
        size = _bytes_of(value, set()) if nbytes is None else nbytes
        with self._lock:
            if key not in self._entries and size <= self._limits.max_bytes:
                self._entries[key] = value, size
                self._counts[family].update(entries=1, bytes=size)
                self._trim()
        return value

    def _trim(self) -> None:
        limits = self._limits
        while len(self._entries) > limits.max_entries or self.stats().bytes > limits.max_bytes:
            key, (_, size) = self._entries.popitem(last=False)
            self._counts[key[0]].update(entries=-1, bytes=-size, evictions=1)


def _bytes_of(value: Any, seen: set[int]) -> int:
    """Roughly, the memory of `value` and of what it holds."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if isinstance(value, tuple | list | set | frozenset):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.values())
    else:
        is_data = not callable(value) and not isinstance(value, ModuleType)
        parts = list(getattr(value, "__dict__", {}).values()) if is_data else []
    return sys.getsizeof(value) + sum(_bytes_of(part, seen) for part in parts)


#: `copy(target, source, nbytes)` moves bytes between the host and a program's memory.
Copy = Callable[[int, int, int], object]

_running: ContextVar[tuple[ExtensionCacheStore, HostCall, type] | None] = ContextVar(
    "stagec.host_call", default=None
)


def cached(key: Hashable, make: Callable[[], T], *, nbytes: int | None = None) -> T:
    """What `make()` gives, kept under `key` by the callable that is running this host reference.

    Each family and payload has keys of its own. The value counts against the cache's limit with the
    bytes of the arrays that it holds, or with `nbytes` if that is given. Outside a run, this only
    calls `make`.
    """
    if nbytes is not None and (type(nbytes) is not int or nbytes < 0):
        raise InvalidValueError(f"nbytes is an int from 0 up, not {nbytes!r}")
    if (running := _running.get()) is None:
        return make()
    store, call, owner = running
    return store._fetch((call.family, owner, call.payload, key), make, nbytes)


def host_references(linkage: Linkage) -> HostReferences | None:
    """The ops that the code calls back, if any, with a new cache. Their families must exist."""
    return HostReferences(linkage) if linkage.host_calls else None


class HostReferences:
    """The ops that a program calls on the host, and their cache."""

    def __init__(self, linkage: Linkage) -> None:
        self.cache = ExtensionCacheStore()
        self._calls = linkage.host_calls
        named = {(call.family, call.payload): None for call in self._calls.values()}
        self._ops = {identity: families.rebuild(*identity) for identity in named}

    def run(
        self, number: int, values: Mapping[str, int], addresses: Any, fetch: Copy, send: Copy
    ) -> None:
        """Makes one call. `addresses[i]` is the place of each operand, and then of each result.

        The op gets copies, so it may keep or change them.
        """
        call = self._calls[number]
        inputs = [allocate(_shape(t, values), t.dtype, "an op's input") for t in call.operands]
        for position, array in enumerate(inputs):
            if array.size:
                fetch(address_of(array), addresses[position], array.nbytes)
        op = self._ops[call.family, call.payload]
        token = _running.set((self.cache, call, type(op)))
        try:
            with blaming(call.family, "host_reference", call.location):
                returned = op.host_reference(*inputs)
                outputs = _checked(returned, call.results, values)
        finally:
            _running.reset(token)
        for position, array in enumerate(outputs, start=len(inputs)):
            if array.size:
                send(addresses[position], address_of(array), array.nbytes)


def _shape(type: ShapedType, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([dims.evaluate(size, values) for size in type.shape])


def _checked(returned: Any, types: Sequence[ShapedType], values: Mapping[str, int]) -> list[Array]:
    if not isinstance(returned, list | tuple):
        raise InvalidTypeError(f"it must return a list of arrays, not {type(returned).__name__}")
    if len(returned) != len(types):
        raise InvalidValueError(f"it returned {len(returned)} outputs, but declares {len(types)}")
    outputs = []
    for position, (given, inferred) in enumerate(zip(returned, types, strict=True)):
        if not hasattr(given, "__array__"):
            raise InvalidTypeError(f"output {position} is a {type(given).__name__}, not an array")
        array, dtype, shape = np.asarray(given), inferred.dtype, _shape(inferred, values)
        # In NumPy, bfloat16 with a Python float gives float32.
        is_widened = dtype is DType.bfloat16 and array.dtype == np.float32
        fits = array.dtype == dtype.dtype or array.dtype.name == dtype.name or is_widened
        if not fits or array.shape != shape:
            raise (ShapeError if fits else InvalidTypeError)(
                f"output {position} is {array.dtype.name}{format_shape(array.shape)}, "
                f"but {dtype}{format_shape(shape)} was inferred"
            )
        outputs.append(np.asarray(array, dtype.dtype, order="C"))
    return outputs

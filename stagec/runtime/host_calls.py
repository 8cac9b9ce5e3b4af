"""Runs the host references of extension ops, when a program's code calls back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims, families
from stagec.ir.dtypes import Array, DType
from stagec.ir.families import blaming
from stagec.ir.types import ShapedType, format_shape
from stagec.runtime.extension_cache import ExtensionCacheKey, ExtensionCacheStore
from stagec.runtime.memory import address_of, allocate
from stagec.runtime.program import HostCall, Linkage

T = TypeVar("T")

#: `copy(target, source, nbytes)` moves bytes between the host and a program's memory.
Copy = Callable[[int, int, int], object]

_running: ContextVar[tuple[ExtensionCacheStore, HostCall, type] | None] = ContextVar(
    "stagec.host_call", default=None
)


def cached(key: Hashable, make: Callable[[], T], *, nbytes: int | None = None) -> T:
    """What `make()` gives, kept under `key` by the callable that is running this host reference.

    Each family and payload has keys of its own. `nbytes` is what the value counts against the
    cache's limit, if its arrays do not tell. Outside a run, this only calls `make`.
    """
    if nbytes is not None and (type(nbytes) is not int or nbytes < 0):
        raise InvalidValueError(f"nbytes is an int from 0 up, not {nbytes!r}")
    if (running := _running.get()) is None:
        return make()
    store, call, owner = running
    return store._fetch(ExtensionCacheKey(call.family, owner, call.payload, key), make, nbytes)


class HostReferences:
    """The ops that a program calls on the host, and their cache. Making it finds each family."""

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
